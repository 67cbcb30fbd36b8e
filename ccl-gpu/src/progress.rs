//! The thread that carries slots across the network and watches the kernels. It never calls the driver.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use ccl_core::call::Signature;
use ccl_core::executor::{Backoff, Fault};
use ccl_core::transport::{Link, Span};
use parking_lot::Mutex;

use crate::status::Status;
use crate::{Error, Network, NetworkLink, Result, Team, Wait};

/// How often kernels and idle links are looked at.
const TICK: Duration = Duration::from_millis(20);
/// A launch may sit behind a training step's kernels, and should find the thread awake after them.
const STAY_AWAKE: Duration = Duration::from_millis(500);

/// An output that peers may write once its launch has begun.
pub struct Exposure {
    pub ticket: u64,
    pub signature: Signature,
    pub output: Span,
    pub links: Arc<[Arc<NetworkLink>]>,
}

/// How other threads tell the progress thread of work.
#[derive(Default)]
pub struct Inbox {
    thread: OnceLock<Thread>,
    stops: AtomicBool,
    /// How many carried launches have begun as part of a graph.
    replays: AtomicU64,
    exposures: Mutex<VecDeque<Exposure>>,
}

impl Inbox {
    pub fn wake(&self) {
        self.thread.get().inspect(|thread| thread.unpark());
    }

    pub fn announce_replay(&self) {
        self.replays.fetch_add(1, Ordering::Release);
        self.wake();
    }

    pub fn expose(&self, exposure: Exposure) {
        self.exposures.lock().push_back(exposure);
    }

    /// Makes the thread drop the carriers and then free the kernels.
    pub fn stop(&self) {
        self.stops.store(true, Ordering::Release);
        self.wake();
    }
}

/// Stops the thread when it is dropped.
pub struct Progress {
    pub inbox: Arc<Inbox>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Progress {
    pub fn start(
        team: Arc<dyn Team>,
        network: Arc<Network>,
        status: Status,
        blocks: usize,
        crowded: bool,
    ) -> Result<Self> {
        let inbox = Arc::<Inbox>::default();
        let (links, stalls) = (Vec::new(), vec![None; blocks]);
        let worker = Worker {
            inbox: inbox.clone(),
            team: team.clone(),
            network,
            status,
            links,
            stalls,
            exposed: None,
        };
        let thread = team.spawn("ccl-gpu", Box::new(move || worker.run(crowded)));
        let thread =
            thread.map_err(|error| Error::Device(format!("cannot start a thread: {error}")))?;
        inbox.thread.get_or_init(|| thread.thread().clone());
        Ok(Self { inbox, thread: Mutex::new(Some(thread)) })
    }

    pub fn stop(&self) {
        self.inbox.stop();
        // The thread itself may hold the last reference to a communicator.
        let other = self
            .thread
            .lock()
            .take()
            .filter(|thread| thread.thread().id() != thread::current().id());
        other.map(JoinHandle::join);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.stop();
    }
}

/// What the thread knows of a link.
struct Served {
    link: Arc<NetworkLink>,
    /// The link has nothing more to do for the launches up to this ticket and this replay.
    done: (u64, u64),
    /// The messages that have left its rings.
    moved: u64,
    /// A peer that has finished may close its end, so an error counts only once the link is needed.
    broken: Option<io::Error>,
}

struct Worker {
    inbox: Arc<Inbox>,
    team: Arc<dyn Team>,
    network: Arc<Network>,
    status: Status,
    links: Vec<Served>,
    /// Per block: its episode of waiting, and when that was first seen.
    stalls: Vec<Option<(u64, Instant)>>,
    exposed: Option<Exposure>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Activity {
    Idle,
    Waiting,
    Moving,
}

impl Worker {
    fn run(mut self, crowded: bool) {
        if let Err(fault) = self.serve(crowded) {
            self.team.fail(fault);
        }
    }

    fn serve(&mut self, crowded: bool) -> Result<(), Fault> {
        let mut backoff = Backoff::new(crowded);
        let (mut ticked, mut moved) = (Instant::now(), Instant::now());
        while !self.inbox.stops.load(Ordering::Acquire) {
            let now = Instant::now();
            let ticks = now - ticked >= TICK;
            if ticks {
                ticked = now;
                if self.team.has_failed() {
                    break;
                }
                self.watch(now)?;
            }
            self.update_exposure()?;
            match self.carry(ticks)? {
                Activity::Waiting if crowded || now - moved > STAY_AWAKE => backoff.pause(),
                Activity::Waiting => thread::yield_now(),
                activity => {
                    if activity == Activity::Idle {
                        thread::park_timeout(TICK);
                    }
                    backoff.reset();
                    moved = Instant::now();
                }
            }
        }
        Ok(())
    }

    fn carry(&mut self, even_idle: bool) -> Result<Activity, Fault> {
        let new = self.network.links_after(self.links.len());
        self.links.extend(new.into_iter().map(|link| Served {
            link,
            done: (0, 0),
            moved: 0,
            broken: None,
        }));
        let replays = self.inbox.replays.load(Ordering::Acquire);
        // Read first: a link that is flushed after its launches have ended is done with them.
        let ended = (self.status.finished(), self.status.replayed());
        let mut activity = Activity::Idle;
        for served in &mut self.links {
            let in_graph = served.link.is_in_graph.load(Ordering::Acquire);
            let due =
                (served.link.ticket.load(Ordering::Acquire), if in_graph { replays } else { 0 });
            if due == served.done && !even_idle {
                continue;
            }
            let mut link = served.link.lock();
            let Some(link) = link.as_mut() else { continue };
            let flushed = served.broken.is_some()
                || pump(link).map_err(|error| served.broken = Some(error)).unwrap_or(true);
            if let Some(error) =
                served.broken.take_if(|_| link.outgoing.is_published(link.outgoing.consumed()))
            {
                return Err(Fault::Link { peer: served.link.peer, error });
            }
            let moved = link.outgoing.consumed() + link.incoming.consumed();
            if flushed && due.0 <= ended.0 && due.1 <= ended.1 {
                served.done = due;
            } else {
                activity = activity.max(if moved == served.moved {
                    Activity::Waiting
                } else {
                    Activity::Moving
                });
            }
            served.moved = moved;
        }
        Ok(activity)
    }

    fn update_exposure(&mut self) -> Result<(), Fault> {
        let finished = self.status.finished();
        if let Some(exposure) = self.exposed.take_if(|exposure| exposure.ticket <= finished) {
            exposure
                .links
                .iter()
                .for_each(|link| link.lock().iter_mut().for_each(|link| link.carrier.conceal()));
        }
        let mut exposures = self.inbox.exposures.lock();
        while self.exposed.is_none()
            && exposures.front().is_some_and(|next| next.ticket <= self.status.started())
        {
            self.exposed = exposures.pop_front().filter(|exposure| exposure.ticket > finished);
            let Some(Exposure { signature, output, links, .. }) = &self.exposed else { continue };
            for link in links.iter() {
                let exposed = link
                    .lock()
                    .as_mut()
                    .map_or(Ok(()), |link| link.carrier.expose(*signature, output));
                exposed.map_err(|error| Fault::Link { peer: link.peer, error })?;
            }
        }
        Ok(())
    }

    fn watch(&mut self, now: Instant) -> Result<(), Fault> {
        if let Some(fault) = self.status.fault() {
            return Err(fault);
        }
        let mut waits = Vec::new();
        for (block, known) in self.stalls.iter_mut().enumerate() {
            match (self.status.stall(block), *known) {
                (Some(stall), Some((episode, since))) if stall.episode == episode => {
                    waits.push(Wait { peer: stall.peer, signature: stall.signature, since });
                }
                (stall, _) => *known = stall.map(|stall| (stall.episode, now)),
            }
        }
        for served in &mut self.links {
            let peer = served.link.peer;
            let is_starved = |link: &Link| !link.incoming.is_published(link.incoming.consumed());
            let is_awaited = || {
                waits.iter().any(|wait| wait.peer == peer)
                    && served.link.lock().as_ref().is_some_and(is_starved)
            };
            if let Some(error) = served.broken.take_if(|_| is_awaited()) {
                return Err(Fault::Link { peer, error });
            }
        }
        self.team.watch(waits.into_iter().min_by_key(|wait| wait.since));
        Ok(())
    }
}

/// Returns whether all that was published will reach the peer.
fn pump(link: &mut Link) -> io::Result<bool> {
    // SAFETY: no destination is given.
    unsafe { link.carrier.fetch(None)? };
    link.carrier.progress()
}

/// However the thread ends, no kernel is left spinning, and no NIC outlasts a kernel's failure.
impl Drop for Worker {
    fn drop(&mut self) {
        self.network.close();
        self.status.abort();
        self.inbox.exposures.lock().clear();
    }
}
