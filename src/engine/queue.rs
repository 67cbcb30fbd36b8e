//! The calls in flight, and the order in which they may run.

use std::any::Any;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ccl_core::call::Signature;
use ccl_core::executor::{Backoff, Poll, Port, Program, Run, Workspace};
use ccl_core::plan::Cursor;

use super::programs::Programs;
use super::{Tickets, Work, work};
use crate::control::{Health, Vigil};
use crate::links::{HostOpener, LinkTable};
use crate::raw::Transfer;
use crate::stats::{Meter, Timer};
use crate::{Error, Result};

/// How often a call that is stuck looks at its link and reports to the control plane.
const REPORT_EVERY: Duration = Duration::from_millis(10);

/// The communicator has failed, and its [`Health`] says why. Unlike an error, this fits a register.
pub(super) struct Failed;

struct Job {
    ticket: u64,
    program: Arc<Program>,
    run: Run,
    /// For a transfer, the index of its stream. Collectives form a single one.
    stream: Option<usize>,
    stuck: Option<Stuck>,
    timer: Option<Timer>,
    /// The buffers of a call that nobody waits for.
    _buffers: Option<Box<dyn Any + Send>>,
}

/// A call in which nothing moves.
struct Stuck {
    vigil: Vigil,
    last_seen: Duration,
    next_report: Duration,
}

impl Stuck {
    fn new(call: Signature, peer: usize, now: Duration) -> Self {
        Self { vigil: Vigil::new(call, peer, now), last_seen: now, next_report: now + REPORT_EVERY }
    }

    fn still(&mut self, now: Duration, port: &mut Port, health: &Health) -> Result<()> {
        port.usage.waited += now - std::mem::replace(&mut self.last_seen, now);
        if now < self.next_report {
            return Ok(());
        }
        self.next_report = now + REPORT_EVERY;
        port.check();
        health.waiting(&mut self.vigil)
    }
}

/// The transfers in one direction of one link, which run in order.
#[derive(Clone, Copy, Default)]
struct Stream {
    submitted: u32,
    completed: u32,
}

pub(super) struct Queue {
    programs: Programs,
    health: Arc<Health>,
    workspace: Workspace,
    /// In order of their tickets.
    jobs: VecDeque<Job>,
    streams: Vec<Stream>,
    next_ticket: u64,
    /// Once closed, the tickets that will never complete.
    failed: Vec<u64>,
    first_failed: Option<Signature>,
    meter: Meter,
}

impl Queue {
    pub fn new(links: Arc<LinkTable<HostOpener>>) -> Self {
        Self {
            health: links.opener.peers.health.clone(),
            programs: Programs::new(links),
            workspace: Workspace::default(),
            jobs: VecDeque::new(),
            streams: Vec::new(),
            next_ticket: 0,
            failed: Vec::new(),
            first_failed: None,
            meter: Meter::default(),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn next_ticket(&self) -> u64 {
        self.next_ticket
    }

    pub fn has_completed(&self, tickets: &Tickets) -> bool {
        let first = self.jobs.partition_point(|job| job.ticket < tickets.start);
        self.jobs.get(first).is_none_or(|job| job.ticket >= tickets.end)
            && !self.failed.iter().any(|ticket| tickets.contains(ticket))
    }

    #[inline]
    pub fn check(&mut self) -> Result<()> {
        self.health.check().map_err(|error| self.stop(error))
    }

    /// Fails the communicator, and lets go of every buffer. Returns its first failure.
    #[cold]
    pub fn stop(&mut self, error: Error) -> Error {
        let error = self.health.fail(error);
        self.close();
        error
    }

    /// Lets go of every buffer after [`Failed`], and returns the failure.
    #[cold]
    pub fn stopped(&mut self) -> Error {
        self.check().expect_err("the communicator has failed")
    }

    pub fn close(&mut self) {
        (self.meter, self.first_failed) = (self.meter(), self.first_unfinished());
        self.programs.close();
        let withdraw = |job: Job| {
            job.run.withdraw();
            job.ticket
        };
        self.failed.extend(self.jobs.drain(..).map(withdraw));
    }

    /// The oldest call that is in flight or has failed.
    pub fn first_unfinished(&self) -> Option<Signature> {
        self.jobs.front().map(|job| job.run.signature).or(self.first_failed)
    }

    pub fn meter(&self) -> Meter {
        let mut meter = self.meter.clone();
        self.programs.ports.iter().for_each(|port| meter.add_usage(port.peer, port.usage));
        meter
    }

    /// Queues a collective, unless it is first in line and completes before `backoff` would sleep.
    ///
    /// # Safety
    ///
    /// The buffers fit the call, and stay valid until this returns and while it is queued.
    #[inline(always)]
    pub unsafe fn submit(
        &mut self,
        work: &Work<'_>,
        signature: Signature,
        backoff: Option<Backoff>,
    ) -> Result<Tickets, Failed> {
        let timer = self.meter.start(&work.call);
        if !self.programs.is_prepared(work)
            && let Err(error) = self.programs.prepare(work, signature)
        {
            self.health.fail(error);
            self.push(Run::new(signature, 0, 0), None, None);
            return Err(Failed);
        }
        let mut backoff = backoff.filter(|_| self.jobs.is_empty());
        let shared = work::shared(&work.input, &work.output);
        let (mut cursor, buffers) = (Cursor::default(), [work.input.start, work.output.start]);
        if let (Some(backoff), [None, None]) = (&mut backoff, &shared) {
            let Programs { current, ports, .. } = &mut self.programs;
            // SAFETY: the program is this work's, nothing is queued, and the caller vouches for the buffers.
            match unsafe { current.sprint(signature, buffers, ports, &mut backoff.spins_left) } {
                Ok(()) => {
                    self.meter.stop(timer);
                    return Ok(0..0);
                }
                Err(stopped) => cursor = stopped,
            }
        }
        let mut run = Run::new(signature, buffers[0], buffers[1]);
        [run.shared_input, run.shared_output] = shared;
        run.resume_at(cursor);
        // SAFETY: as above.
        Ok(unsafe { self.run_or_queue(run, timer, backoff) }?
            .map_or(0..0, |ticket| ticket..ticket + 1))
    }

    /// Returns its ticket, if it was queued.
    ///
    /// # Safety
    ///
    /// As for [`run_alone`](Self::run_alone), except that calls may be queued if there is no `backoff`.
    #[inline(never)]
    unsafe fn run_or_queue(
        &mut self,
        mut run: Run,
        timer: Option<Timer>,
        backoff: Option<Backoff>,
    ) -> Result<Option<u64>, Failed> {
        let outcome = backoff.map_or(Ok(false), |backoff| {
            // SAFETY: passed on to the caller.
            self.guarded(|queue| unsafe { queue.run_alone(&mut run, backoff) })
        });
        if let Ok(true) = outcome {
            self.meter.stop(timer);
            return Ok(None);
        }
        let ticket = self.push(run, None, timer);
        outcome.map(|_| Some(ticket))
    }

    /// Returns whether the run is done.
    ///
    /// # Safety
    ///
    /// It is for the work that was prepared last, nothing is queued, and its buffers are valid.
    #[inline(always)]
    unsafe fn run_alone(&mut self, run: &mut Run, mut backoff: Backoff) -> Result<bool, Failed> {
        let Programs { current, ports, .. } = &mut self.programs;
        loop {
            let (workspace, spins) = (&mut self.workspace, &mut backoff.spins_left);
            // SAFETY: passed on to the caller.
            match unsafe { poll(run, current, ports, workspace, spins, &self.health) }? {
                Poll::Done => return Ok(true),
                Poll::Advanced => backoff.reset(),
                Poll::Blocked { .. } if backoff.spin() => {}
                Poll::Blocked { port } => match backoff.give_way() {
                    Some(waited) => ports[port].usage.waited += waited,
                    None => return Ok(false),
                },
            }
        }
    }

    /// Turns a panic into a failure, since unwinding would free buffers that queued calls point into.
    #[inline(always)]
    fn guarded(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<bool, Failed>,
    ) -> Result<bool, Failed> {
        catch_unwind(AssertUnwindSafe(|| work(self))).unwrap_or_else(|_| {
            self.health.fail(Error::System {
                action: "go on".into(),
                reason: "a bug in ccl caused a panic".into(),
            });
            Err(Failed)
        })
    }

    /// # Safety
    ///
    /// The buffer stays valid while the transfer is queued.
    pub unsafe fn push_transfer(&mut self, transfer: &Transfer) -> Result<()> {
        self.programs.prepare_transfer(transfer)?;
        self.streams.resize(2 * self.programs.ports.len(), Stream::default());
        let index = 2 * self.programs.current.ports()[0] + transfer.direction as usize;
        let stream = &mut self.streams[index];
        let signature = Signature::new(stream.submitted, &transfer.call());
        stream.submitted = stream.submitted.wrapping_add(1);
        let timer = self.meter.start(&transfer.call());
        let buffer =
            transfer.address..transfer.address + transfer.count * transfer.data_type.size();
        let mut run = Run::new(signature, buffer.start, buffer.start);
        [run.shared_input, run.shared_output] = work::shared(&buffer, &buffer);
        self.push(run, Some(index), timer);
        Ok(())
    }

    fn push(&mut self, run: Run, stream: Option<usize>, timer: Option<Timer>) -> u64 {
        let (ticket, program) = (self.next_ticket, self.programs.current.clone());
        self.jobs.push_back(Job {
            ticket,
            program,
            run,
            stream,
            stuck: None,
            timer,
            _buffers: None,
        });
        self.next_ticket += 1;
        ticket
    }

    /// `tickets` is a single call's.
    pub fn keep_until_done(&mut self, tickets: &Tickets, buffers: Box<dyn Any + Send>) {
        if let Some(job) = self.jobs.iter_mut().find(|job| tickets.contains(&job.ticket)) {
            job._buffers = Some(buffers);
        }
    }

    /// Polls every call whose turn it is, and says whether any moved. Only if `is_slow` does it read the
    /// clock, to watch those that did not.
    pub fn drive(&mut self, is_slow: bool) -> Result<bool> {
        self.check()?;
        self.guarded(|queue| queue.poll_jobs(is_slow)).map_err(|Failed| self.stopped())
    }

    fn poll_jobs(&mut self, is_slow: bool) -> Result<bool, Failed> {
        let (mut index, mut advanced) = (0, false);
        while let Some(job) = self.jobs.get_mut(index) {
            let has_turn = match job.stream {
                Some(stream) => self.streams[stream].completed == job.run.signature.sequence(),
                None if index == 0 => true,
                None => break,
            };
            index += 1;
            if !has_turn {
                continue;
            }
            let ports = &mut self.programs.ports;
            // SAFETY: the buffers were vouched for when it was queued. It has its stream to itself, and
            // only collectives, one at a time, need the workspace.
            match unsafe {
                poll(&mut job.run, &job.program, ports, &mut self.workspace, &mut 0, &self.health)
            }? {
                Poll::Done => {
                    if let Some(stream) = job.stream {
                        self.streams[stream].completed =
                            job.run.signature.sequence().wrapping_add(1);
                    }
                    self.meter.stop(job.timer.take());
                    index -= 1;
                    self.jobs.remove(index);
                    advanced = true;
                }
                Poll::Advanced => (job.stuck, advanced) = (None, true),
                Poll::Blocked { port } if is_slow => {
                    let (now, port) = (self.health.now(), &mut ports[port]);
                    let begin = || Stuck::new(job.run.signature, port.peer, now);
                    job.stuck
                        .get_or_insert_with(begin)
                        .still(now, port, &self.health)
                        .or(Err(Failed))?;
                }
                Poll::Blocked { .. } => {}
            }
        }
        Ok(advanced)
    }

    /// Lets the carriers of idle links work. Returns whether all could be closed without loss.
    pub fn upkeep(&mut self) -> bool {
        if self.check().is_err() {
            return true;
        }
        let mut is_settled = true;
        self.programs.ports.iter_mut().for_each(|port| is_settled &= port.upkeep());
        self.programs.links.for_each_waiting(|port| is_settled &= port.upkeep());
        is_settled
    }
}

/// # Safety
///
/// As for [`Run::poll`].
#[inline(always)]
unsafe fn poll(
    run: &mut Run,
    program: &Program,
    ports: &mut [Port],
    workspace: &mut Workspace,
    spins: &mut u32,
    health: &Health,
) -> Result<Poll, Failed> {
    // SAFETY: passed on to the caller.
    match unsafe { run.poll(program, ports, workspace, spins) } {
        Ok(poll) if poll == Poll::Done || !health.failed.load(Ordering::Acquire) => Ok(poll),
        Ok(_) => Err(Failed),
        Err(fault) => {
            health.fault(run.signature, fault);
            Err(Failed)
        }
    }
}
