//! Tells a deadlock from a long wait.
//!
//! A stall is a deadlock only if nothing could end it: the kernels watch neither the clock nor memory that another
//! process can write, and every thread of the program sleeps with no timeout. Then the work is killed. Any other
//! stall is left alone, with a warning if it holds up something that did not ask to wait for it.

use std::sync::Once;
use std::time::Instant;
use std::{fs, thread};

use super::device::{Device, Status};
use super::queue::Task;
use super::{STATE, State, spawn};
use crate::config::config;
use crate::error::{Code, Error, report};
use crate::memory::lock;

/// The name of the threads that run none of the program's code.
pub const OWN_THREADS: &str = "simulated gpu";

/// Why a call is waiting.
#[derive(Clone, Copy)]
pub enum Blocked {
    /// For a stream or an event, as it asked.
    Explicitly,
    WholeContext(&'static str),
    ContextLock,
}

pub fn start() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| spawn(OWN_THREADS, watch));
}

fn watch() {
    /// One look at the threads is not a snapshot, so several in a row must agree.
    const LOOKS: u32 = 3;
    let (mut finished, mut hopeless_looks, mut stalled_looks) = (0, 0, 0);
    let mut last_look = Instant::now();
    loop {
        thread::sleep(config().patience / 8);
        let stalled = lock(&STATE).stall();
        let asleep = stalled == Some(false) && program_sleeps_forever();
        let mut state = lock(&STATE);
        if stalled.is_none() || state.stall() != stalled || state.finished != finished {
            (finished, hopeless_looks, stalled_looks) = (state.finished, 0, 0);
            continue;
        }
        // A device that has had no CPU since the last look may not have seen what would end its wait.
        let is_stale = |device: &Device| matches!(&device.status, Status::Stalled(stall) if stall.confirmed < last_look);
        if asleep && state.devices.iter().any(is_stale) {
            continue;
        }
        last_look = Instant::now();
        stalled_looks += 1;
        hopeless_looks = if asleep { hopeless_looks + 1 } else { 0 };
        if hopeless_looks == LOOKS {
            report(&format!(
                "deadlock: {}",
                [state.waiters(), state.hostages()].concat().join("; ")
            ));
            let busy = state
                .contexts
                .values()
                .filter(|context| context.pending.iter().any(|task| !task.is_set()));
            for owner in busy.map(|context| context.owner.clone()).collect::<Vec<_>>() {
                state.fail(&owner, Error { code: Code::LaunchTimeout, message: String::new() });
            }
        } else if stalled_looks == LOOKS + 1 && !state.hostages().is_empty() {
            report(&format!(
                "possible deadlock, still waiting: {}",
                [state.waiters(), state.hostages()].concat().join("; ")
            ));
        }
    }
}

impl State {
    /// If all work has long been waiting, whether it could get further with no help from this process.
    fn stall(&self) -> Option<bool> {
        let mut may_end_alone = None;
        for device in &self.devices {
            match &device.status {
                Status::Idle => {}
                Status::Stalled(stall) if stall.since.elapsed() > config().patience => {
                    *may_end_alone.get_or_insert(false) |= stall.may_end_alone;
                }
                _ => return None,
            }
        }
        may_end_alone
    }

    fn waiters(&self) -> Vec<String> {
        let mut waiters = Vec::new();
        for (number, device) in self.devices.iter().enumerate() {
            if let Status::Stalled(stall) = &device.status {
                waiters.extend(
                    stall.waiters.iter().map(|waiter| format!("on device {number}, {waiter}")),
                );
            }
        }
        waiters
    }

    /// What is held up by the stall without depending on it.
    fn hostages(&self) -> Vec<String> {
        let mut hostages = Vec::new();
        for blocked in self.blocked.values() {
            match blocked {
                Blocked::Explicitly => {}
                Blocked::WholeContext(action) => {
                    hostages.push(format!("{action} waits for all work in the context"))
                }
                Blocked::ContextLock => {
                    hostages.push("a call waits for the context lock, which the load holds".into())
                }
            }
        }
        let mut queues = self.contexts.values().flat_map(|context| &context.queues);
        if queues.any(|queue| queue.iter().skip(1).any(Task::is_ready)) {
            let count = config().hardware_queues;
            hostages.push(format!(
                "work that is ready is behind another stream's in a hardware queue (one of {count})"
            ));
        }
        for device in &self.devices {
            if let Status::Stalled(stall) = &device.status
                && stall.blocks_without_room > 0
            {
                let (count, limit) = (stall.blocks_without_room, config().resident_blocks);
                hostages.push(format!(
                    "{count} more blocks cannot start, since only {limit} can be resident"
                ));
            }
        }
        hostages
    }
}

/// Whether every thread but ours is in a futex wait with no timeout. False where Linux does not say.
fn program_sleeps_forever() -> bool {
    let Ok(mut threads) = fs::read_dir("/proc/self/task") else { return false };
    threads.all(|thread| {
        let read = |name| thread.as_ref().ok().and_then(|thread| fs::read_to_string(thread.path().join(name)).ok());
        let call = read("syscall").unwrap_or_default();
        let call: Vec<_> = call.split(' ').collect();
        let sleeps = matches!(call[..], [number, _, _, _, "0x0", ..] if number.parse() == Ok(libc::SYS_futex));
        sleeps || read("comm").is_some_and(|name| name.trim_end() == OWN_THREADS)
    })
}
