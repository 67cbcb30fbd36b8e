//! A communicator's GPU side: its life, from `attach` until it is dropped.

mod calls;
mod compile;

use std::collections::{BTreeMap, HashMap};
use std::mem::ManuallyDrop;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use ccl_core::algorithm::Planner;
use ccl_core::executor::{Backoff, Usage};
use parking_lot::Mutex;

pub use self::calls::Scalar;
use self::compile::Shape;
use crate::attach::Resources;
use crate::buffers::Buffers;
use crate::deferred::{self, Hold};
use crate::order::{Order, Traffic};
use crate::program::Program;
use crate::progress::Progress;
use crate::team::agree;
use crate::{Buffer, Driver, Error, Meeting, Path, Result, Settings, Team};

/// How long each stage of a drop may take: running launches, aborted ones, and peers that map our memory.
const DROP_PATIENCE: Duration = Duration::from_millis(250);

/// Runs one rank's calls on its GPU.
pub struct Executor {
    settings: Settings,
    team: Arc<dyn Team>,
    progress: Progress,
    hold: Option<Hold>,
    /// Apart from the queue, so that reading it waits for no call.
    traffic: Arc<Traffic>,
    /// Each peer's first channel in an uneven all_to_all.
    uneven_channels: OnceLock<HashMap<usize, u8>>,
    /// These outlive the executor while a launch may still run.
    queue: ManuallyDrop<Mutex<Queue>>,
    resources: ManuallyDrop<Resources>,
}

struct Queue {
    order: Order,
    programs: HashMap<Shape, Arc<Program>>,
    buffers: Buffers,
}

impl Executor {
    /// All ranks call this together. If one has no driver, or cannot set up, all fail.
    pub fn attach(
        driver: Result<Arc<dyn Driver>>,
        settings: Settings,
        team: Arc<dyn Team>,
        meeting: &mut dyn Meeting,
    ) -> Result<Self> {
        let attached = Resources::new(meeting, driver, &settings).and_then(|(resources, hold)| {
            let (network, status) = (&resources.network, &resources.status);
            meeting.accept_links(network);
            let progress = Progress::start(
                team.clone(),
                network.clone(),
                status.clone(),
                resources.blocks.count(),
                settings.crowded,
            );
            let order = |progress: Progress| {
                Ok((
                    Order::new(&resources.driver, progress.inbox.clone(), status.clone())?,
                    progress,
                ))
            };
            // No rank launches, or opens a link, while another is still calling the driver.
            deferred::sweep();
            let (order, progress) = agree(meeting, progress.and_then(order))?;
            let traffic = order.traffic.clone();
            let buffers = Buffers::new(resources.importers.clone(), settings.gpu_direct);
            let queue =
                ManuallyDrop::new(Mutex::new(Queue { order, programs: HashMap::new(), buffers }));
            let (resources, uneven_channels) = (ManuallyDrop::new(resources), OnceLock::new());
            Ok(Self { settings, team, progress, hold, traffic, uneven_channels, queue, resources })
        });
        attached.inspect_err(|_| _ = deferred::sweep_unless_held())
    }

    /// The GPU's driver.
    pub fn driver(&self) -> &Arc<dyn Driver> {
        &self.resources.driver
    }

    /// Makes this executor's plans.
    pub fn planner(&self) -> &Planner {
        &self.resources.planner
    }

    /// The way by which data goes to `peer`.
    pub fn path(&self, peer: usize) -> Path {
        self.resources.neighbours.path(peer)
    }

    /// The bytes of the calls enqueued outside graphs, by peer.
    pub fn traffic(&self) -> BTreeMap<usize, Usage> {
        self.traffic.lock().clone()
    }

    /// A function that frees all kernels, now and later. It never waits, so any thread may call it.
    pub fn abort_hook(&self) -> impl Fn() + Send + Sync + use<> {
        let inbox = self.progress.inbox.clone();
        move || inbox.stop()
    }

    /// Waits until every launch so far has ended, and what they sent is on its way.
    pub fn synchronize(&self) -> Result<()> {
        let mut failed_at = None;
        self.wait_until(self.settings.timeout, || {
            if !self.team.has_failed() {
                return Ok(self.is_drained()? && self.is_sent(false));
            }
            // Aborted kernels end at once, unless they sit behind other work.
            Ok(self.is_drained()?
                || failed_at.get_or_insert_with(Instant::now).elapsed() > DROP_PATIENCE)
        })?;
        if self.team.has_failed() { Err(Error::Failed) } else { Ok(()) }
    }

    /// All ranks call this together, each with a size of its own. It waits for earlier launches.
    pub fn allocate(&self, bytes: usize, meeting: &mut dyn Meeting) -> Result<Buffer> {
        self.synchronize()?;
        let Queue { programs, buffers, .. } = &mut *self.queue.lock();
        programs.clear();
        buffers.allocate(
            meeting,
            self.driver(),
            (self.settings.rank, &self.resources.neighbours),
            bytes,
        )
    }

    /// Gives launches a moment to end, and then waits for their messages to arrive. Returns false if
    /// dropping the executor would abort some.
    pub fn finish(&self) -> bool {
        let has_failed = || self.team.has_failed();
        self.wait_until(DROP_PATIENCE, || Ok(has_failed() || self.is_drained()?)).is_ok()
            && self
                .wait_until(self.settings.timeout, || Ok(has_failed() || self.is_sent(true)))
                .is_ok()
    }

    fn is_drained(&self) -> Result<bool> {
        self.queue.lock().order.is_drained()
    }

    /// Whether the outgoing rings are empty, and if `settled`, whether the carriers could be dropped.
    fn is_sent(&self, settled: bool) -> bool {
        self.resources.network.links_after(0).iter().all(|link| {
            link.lock().as_mut().is_none_or(|link| match settled {
                true => link.carrier.is_settled(),
                // An error is for the progress thread to judge.
                false => link
                    .carrier
                    .progress()
                    .unwrap_or(!link.outgoing.is_published(link.outgoing.consumed())),
            })
        })
    }

    /// Gives up after `patience` in which no launch has ended. A kernel that waits for a peer is left
    /// to the watchdog, which can name the culprit, unless we are in a hurry.
    fn wait_until(
        &self,
        patience: Duration,
        mut is_done: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        let (status, mut backoff) = (&self.resources.status, Backoff::new(self.settings.crowded));
        let is_stalled =
            || (0..self.resources.blocks.count()).any(|block| status.stall(block).is_some());
        let (mut finished, mut since) = (status.finished(), Instant::now());
        while !is_done()? {
            if status.finished() != finished || patience > DROP_PATIENCE && is_stalled() {
                (finished, since) = (status.finished(), Instant::now());
            } else if since.elapsed() > patience {
                let cause = "other work on its stream has not ended, or a peer takes no more data";
                return Err(Error::Device(format!(
                    "no call has finished on the GPU for {patience:.1?}: {cause}"
                )));
            }
            backoff.pause();
        }
        Ok(())
    }
}

/// Aborts the launches that have not ended.
impl Drop for Executor {
    fn drop(&mut self) {
        self.progress.stop();
        let _ = self.wait_until(DROP_PATIENCE, || self.is_drained());
        // SAFETY: neither is used again.
        let (queue, resources) = unsafe {
            (ManuallyDrop::take(&mut self.queue), ManuallyDrop::take(&mut self.resources))
        };
        let queue = Arc::new(queue);
        let watched = queue.clone();
        deferred::defer(move || watched.lock().order.is_over(), move || drop((queue, resources)));
        self.hold = None;
        let deadline = Instant::now() + DROP_PATIENCE;
        while !deferred::sweep_unless_held() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(2));
        }
    }
}
