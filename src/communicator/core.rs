//! A communicator's parts, and their life from assembly to closing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ccl_core::algorithm::{Planner, Topology};
use ccl_core::plan::Route;
use parking_lot::Mutex;

use super::request::{Place, Request};
use super::tuning;
use crate::control::{self, ControlThread, Health};
use crate::device::Device;
use crate::engine::{self, Engine, Progress, Tickets, Work};
use crate::links::{Peers, Traffic, Transports};
use crate::log::Log;
use crate::net::{Admitted, Gate, Purpose};
use crate::rendezvous::Roster;
use crate::shared::locate;
use crate::{Error, Options, Result};

/// How long calls in flight get to finish when their communicator is dropped.
const GRACE: Duration = Duration::from_millis(400);
/// How often a rank that waits for its neighbours looks whether they are still alive.
const KNOCK_EVERY: Duration = Duration::from_millis(300);

/// What a communicator shares with those that descend from it.
pub(crate) struct Lineage {
    pub options: Options,
    pub gate: Gate,
    pub transports: Transports,
}

/// A place in a communicator that all its ranks have agreed on.
pub(crate) struct Membership {
    pub lineage: Arc<Lineage>,
    pub id: u64,
    pub rank: usize,
    pub roster: Arc<Roster>,
}

pub(crate) struct Core {
    pub place: Place,
    pub options: Options,
    pub transports: Transports,
    pub peers: Arc<Peers>,
    pub health: Arc<Health>,
    #[expect(dead_code, reason = "for the device path")]
    pub topology: Arc<Topology>,
    pub collectives: Arc<Engine>,
    pub device: Device,
    transfers: Arc<Engine>,
    progress: Arc<Progress>,
    control: Arc<ControlThread>,
    /// `None` once closed.
    lineage: Mutex<Option<Arc<Lineage>>>,
    /// A forked child has a copy of all this, but none of the threads.
    process: u32,
}

impl Core {
    pub fn new(Membership { lineage, id, rank, roster }: Membership) -> std::io::Result<Self> {
        let (options, transports) = (lineage.options.clone(), lineage.transports.clone());
        let log = Log::new(options.log, rank);
        let health = Arc::new(Health::new(rank, roster.clone(), options.timeout, log.clone())?);
        let secret = lineage.gate.secret().clone();
        let peers =
            Arc::new(Peers::new(id, rank, roster.clone(), health.clone(), options.timeout, secret));
        let topology = Arc::new(Topology::new(&roster.hosts()));
        let planner = Arc::new(Planner::new(
            rank,
            topology.clone(),
            tuning::for_host(&options, &transports, &roster),
        ));

        let progress = Arc::new(Progress::default());
        let [collectives, transfers] =
            [Traffic::Collective, Traffic::PointToPoint].map(|traffic| {
                Arc::new(Engine::new(&peers, &transports, &planner, traffic, &progress))
            });
        let control = Arc::new(ControlThread::start(
            health.clone(),
            control::neighbours(rank, roster.size()),
        )?);
        progress
            .start([collectives.clone(), transfers.clone()], &log)
            .inspect_err(|_| control.stop())?;

        let (gate_peers, gate_control) = (peers.clone(), control.clone());
        lineage.gate.subscribe(id, move |Admitted { socket, rank, purpose }| match purpose {
            Purpose::Control => gate_control.add(rank, socket),
            Purpose::Link { traffic, channel } => {
                gate_peers.accept(traffic, Route { peer: rank, channel }, socket)
            }
            _ => {}
        });
        Ok(Self {
            place: Place { rank, size: roster.size() },
            options,
            transports,
            peers,
            health,
            topology,
            collectives,
            device: Device,
            transfers,
            progress,
            control,
            lineage: Mutex::new(Some(lineage)),
            process: std::process::id(),
        })
    }

    /// Joins the control plane.
    pub fn connect(&self) -> Result<()> {
        let Place { rank, size } = self.place;
        let deadline = Instant::now() + self.options.timeout;
        let unreachable = |peer: usize, error: std::io::Error| {
            let peers = [rank, peer].map(|rank| self.peers.roster.peer(rank));
            self.health.fail(Error::Link { peers, reason: format!("{error}, during start-up") })
        };
        for peer in control::dialed_by(rank, size) {
            let wire = self
                .peers
                .dial(peer, Purpose::Control, false, deadline)
                .map_err(|error| unreachable(peer, error))?;
            self.control.add(peer, wire.into_socket());
        }
        while let [first, ..] = self.control.missing_after(KNOCK_EVERY)[..] {
            self.health.check()?;
            // It may have dialed us and left again just now.
            if let Err(error) = self.peers.dial(first, Purpose::Knock, false, deadline)
                && self.control.missing_after(KNOCK_EVERY).contains(&first)
            {
                return Err(unreachable(first, error));
            }
        }
        Ok(())
    }

    pub fn lineage(&self) -> Result<Arc<Lineage>> {
        self.lineage.lock().clone().ok_or_else(|| self.aborted())
    }

    /// Hands a request on host buffers to its engine.
    ///
    /// # Safety
    ///
    /// As for [`Engine::submit`].
    #[inline]
    pub unsafe fn submit(
        &self,
        request: Request<'_>,
        runs_now: bool,
    ) -> Result<(&Arc<Engine>, Tickets)> {
        match request {
            Request::Collective { call, input, output, in_place, uneven } => {
                let (input, output) =
                    (locate(input.start, input.len()), locate(output.start, output.len()));
                // SAFETY: passed on to the caller.
                let tickets = unsafe {
                    self.collectives
                        .submit(Work { call, input, output, in_place, uneven }, runs_now)
                };
                Ok((&self.collectives, tickets?))
            }
            Request::Transfers(transfers) => {
                let located = transfers.iter().map(
                    |&crate::raw::Transfer { direction, address, count, data_type, peer }| {
                        engine::Transfer {
                            direction,
                            peer,
                            buffer: locate(address, count * data_type.size()),
                            count,
                            data_type,
                        }
                    },
                );
                let located: smallvec::SmallVec<[_; 2]> = located.collect();
                // SAFETY: passed on to the caller.
                Ok((&self.transfers, unsafe { self.transfers.submit_transfers(&located) }?))
            }
        }
    }

    fn aborted(&self) -> Error {
        Error::Aborted { peer: self.peers.roster.peer(self.place.rank) }
    }

    pub fn abort(&self) {
        if self.process == std::process::id() {
            self.health.fail(self.aborted());
            self.release();
        }
    }

    /// Leaves in good order, or aborts if calls are still in flight after a moment's grace.
    pub fn leave(&self) {
        if self.process != std::process::id() || self.lineage.lock().is_none() {
            return;
        }
        let deadline = Instant::now() + GRACE;
        let engines = [&self.collectives, &self.transfers];
        if !engines.iter().all(|engine| engine.drain(deadline)) {
            return self.abort();
        }
        // What a call has sent must arrive, even though the call has returned.
        let deadline = Instant::now() + self.options.timeout;
        let mut backoff = ccl_core::executor::Backoff::new(true);
        while !engines.iter().all(|engine| engine.is_settled()) && Instant::now() < deadline {
            backoff.pause();
        }
        self.release();
    }

    /// Frees every thread, descriptor and registration.
    fn release(&self) {
        let mut lineage = self.lineage.lock();
        let Some(lineage) = lineage.take() else { return };
        self.control.stop();
        self.health.close(self.aborted());
        lineage.gate.unsubscribe(self.peers.id);
        self.peers.finish_accepting();
        self.device.close();
        self.progress.stop();
        self.collectives.stop();
        self.transfers.stop();
    }
}
