//! A communicator's state of health, as all its threads share it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use ccl_core::call::Signature;
use ccl_core::executor::Fault;
use parking_lot::{Condvar, Mutex};

use super::machine::{Machine, Vigil};
use super::recorder::Recorder;
use crate::log::Log;
use crate::net::Waker;
use crate::rendezvous::Roster;
use crate::{Error, Result};

/// A broken link is usually a symptom. This is how long the news of its cause may take.
const CAUSE_TIME: Duration = Duration::from_millis(700);
/// How many of the flight recorder's calls are printed on failure.
const PRINTED_CALLS: u64 = 8;

type Hook = Box<dyn FnOnce() + Send>;

pub(crate) struct Health {
    pub recorder: Arc<Recorder>,
    pub log: Log,
    /// Set once there is a failure. It also cancels every wait on a socket.
    pub failed: Arc<AtomicBool>,
    /// Wakes the control thread.
    pub(super) waker: Waker,
    rank: usize,
    roster: Arc<Roster>,
    started: Instant,
    machine: Mutex<Machine>,
    changed: Condvar,
    hooks: Mutex<Vec<Hook>>,
}

impl Health {
    pub fn new(rank: usize, roster: Arc<Roster>, timeout: Duration, log: Log) -> io::Result<Self> {
        let recorder = Arc::new(Recorder::new());
        Ok(Self {
            machine: Mutex::new(Machine::new(rank, roster.clone(), timeout, recorder.clone())),
            recorder,
            log,
            failed: Arc::default(),
            waker: Waker::new()?,
            rank,
            roster,
            started: Instant::now(),
            changed: Condvar::new(),
            hooks: Mutex::default(),
        })
    }

    /// The control plane's clock.
    pub fn now(&self) -> Duration {
        self.started.elapsed()
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.failed.load(Ordering::Acquire) { Err(self.failure()) } else { Ok(()) }
    }

    #[cold]
    fn failure(&self) -> Error {
        self.machine.lock().failure().expect("the flag follows the failure").clone()
    }

    /// Fails the communicator on every rank. Returns the first failure, which may be another.
    pub fn fail(&self, error: Error) -> Error {
        self.update(|machine| machine.fail(error));
        self.failure()
    }

    /// Ends every wait of a rank that has left, and makes `error` the answer to any later call.
    pub fn close(&self, error: Error) {
        let mut machine = self.machine.lock();
        machine.fail(error);
        self.failed.store(true, Ordering::Release);
        drop(machine);
        self.changed.notify_all();
        self.hooks.lock().drain(..).for_each(|hook| hook());
    }

    /// Fails the communicator for what an executor found during `call`.
    #[cold]
    pub fn fault(&self, call: Signature, fault: Fault) -> Error {
        match fault {
            Fault::Mismatch { peer, ours, theirs } => {
                let error = self.machine.lock().mismatch(peer, ours, theirs);
                self.fail(error)
            }
            Fault::Link { peer, error } => {
                let mut machine = self.machine.lock();
                let is_unexplained =
                    |machine: &mut Machine| machine.failure().is_none() && !machine.has_left(peer);
                self.changed.wait_while_for(&mut machine, is_unexplained, CAUSE_TIME);
                let error = match machine.has_left(peer) {
                    true => Error::Left { peer: self.roster.peer(peer), call: call.to_string() },
                    false => {
                        let peers = [self.rank, peer].map(|rank| self.roster.peer(rank));
                        Error::Link { peers, reason: format!("{error}, in {call}") }
                    }
                };
                drop(machine);
                self.fail(error)
            }
        }
    }

    /// Reports that a wait goes on. Call it every few milliseconds: it warns, and fails at the timeout.
    pub fn waiting(&self, vigil: &mut Vigil) -> Result<()> {
        if let Some(warning) = self.update(|machine| machine.waiting(self.now(), vigil)) {
            let _log = self.log.enter();
            tracing::warn!("{warning}");
        }
        self.check()
    }

    /// The part of the timeout that [`waiting`](Self::waiting) needs to find a culprit.
    pub fn answer_time(&self) -> Duration {
        self.machine.lock().answer_time()
    }

    /// Runs `hook` at the first failure, on whichever thread learns of it. It must not wait.
    #[expect(dead_code, reason = "for the device path")]
    pub fn on_failure(&self, hook: impl FnOnce() + Send + 'static) {
        let mut hooks = self.hooks.lock();
        if self.failed.load(Ordering::Acquire) { hook() } else { hooks.push(Box::new(hook)) }
    }

    /// Changes the machine from outside the control thread.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Machine) -> T) -> T {
        let (result, has_output) =
            self.update_quietly(|machine| (change(machine), machine.has_output()));
        if has_output {
            self.waker.wake();
        }
        result
    }

    pub(super) fn update_quietly<T>(&self, change: impl FnOnce(&mut Machine) -> T) -> T {
        let mut machine = self.machine.lock();
        let result = change(&mut machine);
        let news = machine.failure().filter(|_| !self.failed.swap(true, Ordering::AcqRel)).cloned();
        drop(machine);
        self.changed.notify_all();
        if let Some(error) = news {
            self.hooks.lock().drain(..).for_each(|hook| hook());
            self.print(&error);
        }
        result
    }

    fn print(&self, error: &Error) {
        let _log = self.log.enter();
        let calls =
            Vec::from_iter(self.recorder.recent(PRINTED_CALLS).iter().map(Signature::to_string));
        let calls = if calls.is_empty() { "none".into() } else { calls.join(", ") };
        match error {
            Error::Aborted { peer } if peer.rank == self.rank => {
                tracing::info!("aborted; recent collectives: {calls}")
            }
            _ => tracing::error!("{error}; recent collectives here: {calls}"),
        }
    }
}
