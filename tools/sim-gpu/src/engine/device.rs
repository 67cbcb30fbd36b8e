//! The thread that is one device. It gives turns to a limited number of resident blocks, and sleeps when all wait.

use std::sync::{Arc, Condvar, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use super::queue::{Task, Work};
use super::{Handle, STATE, State, copy, spawn, watchdog};
use crate::config::config;
use crate::error::Result;
use crate::memory::lock;
use crate::random::Random;
use crate::vm::{Block, Outcome, Storage};

/// A waiting device sleeps for an eighth of the time it has waited, within these bounds.
const SHORTEST_SLEEP: Duration = Duration::from_micros(20);
const LONGEST_SLEEP: Duration = Duration::from_millis(4);
/// Before that it yields this often, which suffices when its peer is ready to run.
const YIELDS: u32 = 8;

#[derive(Default)]
pub struct Device {
    /// The handle of the primary context, and how often it is retained.
    pub primary: Handle,
    pub retained: usize,
    pub status: Status,
    inbox: Vec<Task>,
    wake: Option<Arc<Condvar>>,
}

#[derive(Default)]
pub enum Status {
    #[default]
    Idle,
    Working,
    Stalled(Stall),
}

/// Everything on the device is waiting.
pub struct Stall {
    pub since: Instant,
    /// When the device last found it so.
    pub confirmed: Instant,
    /// Whether the wait could end with no help from this process.
    pub may_end_alone: bool,
    pub waiters: Vec<String>,
    pub blocks_without_room: u64,
}

impl Device {
    pub fn accept(&mut self, task: Task) {
        self.inbox.push(task);
        self.status = Status::Working;
        self.wake.iter().for_each(|wake| wake.notify_one());
    }
}

impl State {
    pub(super) fn start_device(&mut self, device: usize) {
        self.devices[device].wake.get_or_insert_with(|| {
            let wake = Arc::new(Condvar::new());
            let runner = Runner {
                device,
                jobs: Vec::new(),
                spare: Vec::new(),
                random: Random(config().seed ^ device as u64),
            };
            let own_wake = wake.clone();
            spawn(watchdog::OWN_THREADS, move || runner.run(&own_wake));
            watchdog::start();
            wake
        });
    }
}

struct Job {
    task: Task,
    resident: Vec<Block>,
    /// How many blocks have been made resident, out of how many.
    started: u64,
    blocks: u64,
    /// Blocks start in order from this one, wrapping around.
    first: u64,
    watches_shared_memory: bool,
}

struct Runner {
    device: usize,
    jobs: Vec<Job>,
    spare: Vec<Storage>,
    random: Random,
}

impl Runner {
    fn run(mut self, wake: &Condvar) {
        let (mut quiet_rounds, mut quiet_since, mut described) =
            (0, Instant::now(), Instant::now());
        loop {
            let mut state = lock(&STATE);
            let device = &mut state.devices[self.device];
            if !device.inbox.is_empty() {
                for task in std::mem::take(&mut device.inbox) {
                    self.admit(task);
                }
                quiet_rounds = 0;
            } else if self.jobs.is_empty() {
                device.status = Status::Idle;
                drop(wake.wait(state));
                continue;
            }
            if quiet_rounds == 0 {
                device.status = Status::Working;
                quiet_since = Instant::now();
            } else if quiet_rounds > YIELDS {
                if quiet_since.max(described).elapsed() > config().patience / 8 {
                    device.status = Status::Stalled(self.stall(quiet_since));
                    described = Instant::now();
                }
                let sleep = (quiet_since.elapsed() / 8).clamp(SHORTEST_SLEEP, LONGEST_SLEEP);
                state = wake.wait_timeout(state, sleep).unwrap_or_else(PoisonError::into_inner).0;
            }
            drop(state);
            if (1..=YIELDS).contains(&quiet_rounds) {
                thread::yield_now();
            }
            quiet_rounds = if self.round() { 0 } else { quiet_rounds.saturating_add(1) };
        }
    }

    fn admit(&mut self, task: Task) {
        let blocks = if let Work::Kernel(launch) = &task.work { launch.blocks() } else { 0 };
        let first = if config().seed == 0 { 0 } else { self.random.next() % blocks.max(1) };
        self.jobs.push(Job {
            task,
            resident: Vec::new(),
            started: 0,
            blocks,
            first,
            watches_shared_memory: false,
        });
    }

    /// Gives everything one turn, and says whether anything got further.
    fn round(&mut self) -> bool {
        let mut progressed = false;
        self.random.shuffle(&mut self.jobs);
        let mut room = config().resident_blocks
            - self.jobs.iter().map(|job| job.resident.len()).sum::<usize>();
        for index in (0..self.jobs.len()).rev() {
            let result = match self.take_turn(index, &mut room) {
                Ok(Outcome::Waiting) => continue,
                Ok(Outcome::Progressed) => None,
                Ok(Outcome::Finished) => Some(Ok(())),
                Err(error) => Some(Err(error)),
            };
            progressed = true;
            if let Some(result) = result {
                let job = self.jobs.swap_remove(index);
                lock(&STATE).finish(job.task, result);
            }
        }
        progressed
    }

    fn take_turn(&mut self, index: usize, room: &mut usize) -> Result<Outcome> {
        let Self { jobs, spare, random, .. } = self;
        let job = &mut jobs[index];
        let launch = match &job.task.work {
            _ if job.task.owner.fault.get().is_some() => return Ok(Outcome::Finished),
            Work::Kernel(launch) => launch,
            Work::Transfer(transfer) => return transfer.run().map(|()| Outcome::Finished),
            &Work::WaitValue { address, size, value, comparison } => {
                let satisfied;
                (satisfied, job.watches_shared_memory) =
                    copy::compare(address, size, value, comparison)?;
                return Ok(if satisfied { Outcome::Finished } else { Outcome::Waiting });
            }
            _ => unreachable!("other work needs no device"),
        };
        while *room > 0 && job.started < job.blocks {
            let index = (job.first + job.started) % job.blocks;
            job.resident.push(Block::new(
                launch.clone(),
                job.task.owner.clone(),
                index,
                random.next(),
                spare,
            ));
            (job.started, *room) = (job.started + 1, *room - 1);
        }
        random.shuffle(&mut job.resident);
        let mut outcome = Outcome::Waiting;
        for index in (0..job.resident.len()).rev() {
            match job.resident[index].take_turn()? {
                Outcome::Waiting => continue,
                Outcome::Progressed => {}
                Outcome::Finished => job.resident.swap_remove(index).recycle(spare),
            }
            outcome = Outcome::Progressed;
        }
        Ok(if job.resident.is_empty() && job.started == job.blocks {
            Outcome::Finished
        } else {
            outcome
        })
    }

    fn stall(&self, since: Instant) -> Stall {
        let blocks = || self.jobs.iter().flat_map(|job| &job.resident);
        let describe = |job: &Job| match job.task.work {
            Work::WaitValue { address, .. } => {
                Some(format!("a stream waits for a value at {address:#x}"))
            }
            _ => job.resident.first().map(Block::describe),
        };
        Stall {
            since,
            confirmed: Instant::now(),
            may_end_alone: blocks().any(Block::wakes_itself)
                || self.jobs.iter().any(|job| job.watches_shared_memory),
            waiters: self.jobs.iter().filter_map(describe).collect(),
            blocks_without_room: self.jobs.iter().map(|job| job.blocks - job.started).sum(),
        }
    }
}
