//! Submitted work, from its queue to whichever thread does it.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::copy::Transfer;
use super::graph::Resource;
use super::{CHANGED, STATE, State, call_back};
use crate::error::{Error, Result, report};
use crate::memory::{self, Owner, lock};
use crate::vm::Launch;

/// Set, with the time, when a task has finished.
#[derive(Clone, Default)]
pub struct Signal(Arc<OnceLock<Instant>>);

impl Signal {
    pub fn is_set(&self) -> bool {
        self.time().is_some()
    }

    pub fn time(&self) -> Option<Instant> {
        self.0.get().copied()
    }

    fn set(&self) {
        self.0.get_or_init(Instant::now);
    }
}

#[derive(Clone, Copy)]
pub enum Comparison {
    /// In wrapping arithmetic.
    AtLeast,
    Equal,
    AnyBit,
    AnyBitClearInBoth,
}

#[derive(Clone)]
pub enum Work {
    Marker,
    /// A marker that keeps a graph's resources alive until it is reached.
    Hold(#[expect(dead_code, reason = "held only to be dropped")] Vec<Arc<Resource>>),
    Kernel(Arc<Launch>),
    Transfer(Arc<Transfer>),
    Host(Arc<dyn Fn() + Send + Sync>),
    Free(u64),
    /// Holds up its whole hardware queue until the memory compares so with the value.
    WaitValue {
        address: u64,
        size: u64,
        value: u64,
        comparison: Comparison,
    },
}

pub struct Task {
    pub owner: Arc<Owner>,
    pub after: Vec<Signal>,
    pub work: Work,
    pub done: Signal,
    /// Whether it has been started but still occupies the head of its queue.
    pub blocks_queue: bool,
}

impl Task {
    pub fn is_ready(&self) -> bool {
        !self.blocks_queue && self.after.iter().all(Signal::is_set)
    }
}

impl State {
    /// Adds work to a hardware queue or, given none, lets it start as soon as it is ready. Call `advance` next.
    pub(super) fn enqueue(
        &mut self,
        owner: &Arc<Owner>,
        queue: Option<usize>,
        after: Vec<Signal>,
        work: Work,
    ) -> Result<Signal> {
        let (context, done) = (self.context(owner.context)?, Signal::default());
        while context.pending.front().is_some_and(Signal::is_set) {
            context.pending.pop_front();
        }
        context.pending.push_back(done.clone());
        let task =
            Task { owner: owner.clone(), after, work, done: done.clone(), blocks_queue: false };
        match queue {
            Some(queue) => context.queues[queue].push_back(task),
            None => context.unordered.push(task),
        }
        Ok(done)
    }

    /// Starts all that can start.
    pub(super) fn advance(&mut self) {
        let mut ready = Vec::new();
        loop {
            for context in self.contexts.values_mut() {
                let failed = context.owner.fault.get().is_some();
                ready.extend(context.unordered.extract_if(.., |task| failed || task.is_ready()));
                for queue in &mut context.queues {
                    while let Some(head) = queue.front_mut() {
                        if head.done.is_set() {
                            queue.pop_front();
                        } else if !failed && !head.is_ready() {
                            break;
                        } else if !failed && matches!(head.work, Work::WaitValue { .. }) {
                            head.blocks_queue = true;
                            let (owner, work, done) =
                                (head.owner.clone(), head.work.clone(), head.done.clone());
                            ready.push(Task {
                                owner,
                                work,
                                done,
                                after: Vec::new(),
                                blocks_queue: true,
                            });
                        } else {
                            ready.extend(queue.pop_front());
                        }
                    }
                }
            }
            if ready.is_empty() {
                return;
            }
            ready.drain(..).for_each(|task| self.start(task));
        }
    }

    fn start(&mut self, task: Task) {
        match task.work.clone() {
            Work::Free(address) => memory::release(address),
            _ if task.owner.fault.get().is_some() => {}
            Work::Marker | Work::Hold(_) => {}
            Work::Host(function) => {
                return call_back(move || {
                    function();
                    lock(&STATE).finish(task, Ok(()));
                });
            }
            Work::Kernel(_) | Work::Transfer(_) | Work::WaitValue { .. } => {
                return self.devices[task.owner.device].accept(task);
            }
        }
        task.done.set();
        CHANGED.notify_all();
    }

    pub(super) fn finish(&mut self, task: Task, result: Result) {
        if let Err(error) = result {
            self.fail(&task.owner, *error);
        }
        task.done.set();
        self.finished += 1;
        self.advance();
        CHANGED.notify_all();
    }

    /// Makes the context unusable. Its remaining work is dropped.
    pub(super) fn fail(&mut self, owner: &Owner, error: Error) {
        owner.fault.get_or_init(|| {
            if !error.message.is_empty() {
                report(&error.message);
            }
            error
        });
        self.advance();
        CHANGED.notify_all();
    }
}
