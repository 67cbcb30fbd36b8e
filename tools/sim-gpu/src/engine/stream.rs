//! Streams and events.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use super::capture::Membership;
use super::graph::Action;
use super::queue::{Signal, Work};
use super::watchdog::Blocked;
use super::{Call, Handle, State, lookup};
use crate::config::config;
use crate::error::{Code, Result, bail, ensure};
use crate::memory::Owner;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// The context's default stream, which takes turns with all blocking streams.
    Legacy,
    PerThread(ThreadId),
    Blocking,
    NonBlocking,
}

pub struct Stream {
    pub owner: Arc<Owner>,
    pub kind: Kind,
    pub capture: Option<Membership>,
    queue: usize,
    /// What its next task must wait for.
    after: Vec<Signal>,
}

pub struct Event {
    pub owner: Arc<Owner>,
    pub recorded: Recorded,
    timed: bool,
}

#[derive(Clone)]
pub enum Recorded {
    Never,
    Task(Signal),
    Captured(Membership),
}

impl State {
    pub(super) fn stream(&mut self, handle: Handle) -> Result<&mut Stream> {
        lookup(&mut self.streams, handle, "stream")
    }

    pub(super) fn event(&mut self, handle: Handle) -> Result<&mut Event> {
        lookup(&mut self.events, handle, "event")
    }

    /// New streams go to the hardware queue that has the fewest.
    fn add_stream(&mut self, owner: Arc<Owner>, kind: Kind) -> Handle {
        let own = || self.streams.values().filter(|stream| stream.owner.context == owner.context);
        let queue = (0..config().hardware_queues)
            .min_by_key(|&queue| own().filter(|stream| stream.queue == queue).count());
        let handle = self.new_handle();
        self.streams.insert(
            handle,
            Stream { owner, kind, capture: None, queue: queue.unwrap_or(0), after: Vec::new() },
        );
        handle
    }

    fn default_stream(&mut self, owner: Arc<Owner>, kind: Kind) -> Handle {
        let found = self
            .streams
            .iter()
            .find(|(_, stream)| stream.owner.context == owner.context && stream.kind == kind);
        found.map(|entry| *entry.0).unwrap_or_else(|| self.add_stream(owner, kind))
    }

    /// The streams that the legacy stream's rules tie to this one.
    pub(super) fn implicit_partners(&self, handle: Handle) -> impl Iterator<Item = &Stream> {
        let own = &self.streams[&handle];
        self.streams.values().filter(move |other| {
            let kinds = [own.kind, other.kind];
            let tied = kinds.contains(&Kind::Legacy)
                && !kinds.contains(&Kind::NonBlocking)
                && own.kind != other.kind;
            tied && other.owner.context == own.owner.context
        })
    }

    /// All that new work on the stream would wait for.
    fn frontier(&mut self, handle: Handle) -> Result<Vec<Signal>> {
        self.stream(handle)?;
        self.forbid_legacy_beside_capture(handle)?;
        let streams = self.implicit_partners(handle).chain([&self.streams[&handle]]);
        Ok(streams
            .flat_map(|stream| &stream.after)
            .filter(|signal| !signal.is_set())
            .cloned()
            .collect())
    }

    /// Adds work to a stream that is not being captured.
    pub(super) fn submit_now(&mut self, handle: Handle, work: Work) -> Result<Signal> {
        let after = self.frontier(handle)?;
        let &mut Stream { ref owner, queue, .. } = self.stream(handle)?;
        let owner = owner.clone();
        let done = self.enqueue(&owner, Some(queue), after, work)?;
        self.stream(handle)?.after = vec![done.clone()];
        self.advance();
        Ok(done)
    }

    pub(super) fn make_wait(
        &mut self,
        handle: Handle,
        signals: impl IntoIterator<Item = Signal>,
    ) -> Result {
        let after = &mut self.stream(handle)?.after;
        after.extend(signals);
        after.retain(|signal| !signal.is_set());
        Ok(())
    }

    pub fn submit(&mut self, stream: Handle, work: Work) -> Result {
        if self.is_captured(stream)? {
            self.capture(stream, Action::Work(work))
        } else {
            self.submit_now(stream, work).map(drop)
        }
    }

    pub fn stream_owner(&mut self, stream: Handle) -> Result<Arc<Owner>> {
        Ok(self.stream(stream)?.owner.clone())
    }

    pub fn is_blocking(&mut self, stream: Handle) -> Result<bool> {
        Ok(self.stream(stream)?.kind != Kind::NonBlocking)
    }

    pub fn destroy_event(&mut self, event: Handle) -> Result {
        self.event(event)?;
        self.events.remove(&event);
        Ok(())
    }

    pub fn destroy_stream(&mut self, handle: Handle) -> Result {
        let stream = self.stream(handle)?;
        let (owner, after) = (stream.owner.clone(), std::mem::take(&mut stream.after));
        if stream.kind == Kind::Blocking && after.iter().any(|signal| !signal.is_set()) {
            let legacy = self.default_stream(owner, Kind::Legacy);
            self.make_wait(legacy, after)?;
        }
        self.captures.retain(|_, capture| capture.origin != handle);
        self.streams.remove(&handle);
        Ok(())
    }
}

impl Call {
    pub fn create_stream(&mut self, blocking: bool) -> Result<Handle> {
        let owner = self.current()?;
        Ok(self.add_stream(owner, if blocking { Kind::Blocking } else { Kind::NonBlocking }))
    }

    /// Begins a call on a stream as the API names it: 0 and 1 mean the legacy stream, and 2 the thread's own.
    pub fn enter_stream(&mut self, named: usize) -> Result<Handle> {
        let kind = match named {
            0 | 1 => Kind::Legacy,
            2 => Kind::PerThread(thread::current().id()),
            _ => {
                let context = self.stream(named)?.owner.context;
                return self.enter(context).map(|_| named);
            }
        };
        let owner = self.current()?;
        Ok(self.default_stream(owner, kind))
    }

    /// Waits for the stream, or only says whether that would take time.
    pub fn synchronise_stream(&mut self, stream: Handle, wait: bool) -> Result {
        if self.is_captured(stream)? {
            self.invalidate(stream);
            bail!(
                CaptureUnsupported,
                "a stream that is being captured cannot be waited for or queried"
            );
        }
        let (owner, pending) = (self.stream_owner(stream)?, self.frontier(stream)?);
        self.settle(&owner, pending, wait)
    }

    fn settle(&mut self, owner: &Arc<Owner>, pending: Vec<Signal>, wait: bool) -> Result {
        if !wait && !pending.iter().all(Signal::is_set) {
            return Err(Code::NotReady.into());
        }
        self.wait_for(owner, Blocked::Explicitly, pending)
    }

    pub fn create_event(&mut self, timed: bool) -> Result<Handle> {
        let (owner, handle) = (self.current()?, self.new_handle());
        self.events.insert(handle, Event { owner, recorded: Recorded::Never, timed });
        Ok(handle)
    }

    /// During capture, an `external` record becomes a node that records the event at each replay.
    pub fn record_event(&mut self, event: Handle, stream: Handle, external: bool) -> Result {
        let same = self.event(event)?.owner.context == self.stream(stream)?.owner.context;
        ensure!(same, InvalidHandle, "the event and the stream belong to different contexts");
        self.event(event)?.recorded = match (self.is_captured(stream)?, external) {
            (true, true) => return self.capture(stream, Action::Record(event)),
            (true, false) => Recorded::Captured(self.membership(stream)?.clone()),
            (false, true) => {
                bail!(IllegalState, "an external record needs a stream that is being captured")
            }
            (false, false) => Recorded::Task(self.submit_now(stream, Work::Marker)?),
        };
        Ok(())
    }

    pub fn wait_event(&mut self, stream: Handle, event: Handle, external: bool) -> Result {
        match (self.event(event)?.recorded.clone(), self.is_captured(stream)?) {
            (_, true) if external => self.capture(stream, Action::Wait(event)),
            (_, false) if external => {
                bail!(IllegalState, "an external wait needs a stream that is being captured")
            }
            (Recorded::Never, _) => Ok(()),
            (Recorded::Captured(membership), _) => self.join_capture(stream, membership),
            (Recorded::Task(signal), false) => self.make_wait(stream, [signal]),
            (Recorded::Task(_), true) => {
                self.invalidate(stream);
                bail!(
                    CaptureIsolation,
                    "a stream that is being captured cannot wait for an event recorded outside"
                );
            }
        }
    }

    fn signal_of(&mut self, event: Handle) -> Result<(Arc<Owner>, Option<Signal>)> {
        let context = self.event(event)?.owner.context;
        let owner = self.enter(context)?;
        match self.event(event)?.recorded.clone() {
            Recorded::Never => Ok((owner, None)),
            Recorded::Task(signal) => Ok((owner, Some(signal))),
            Recorded::Captured(membership) => {
                self.captures.entry(membership.graph).and_modify(|capture| capture.invalid = true);
                bail!(CapturedEvent, "the event was last recorded during a capture");
            }
        }
    }

    pub fn synchronise_event(&mut self, event: Handle, wait: bool) -> Result {
        let (owner, signal) = self.signal_of(event)?;
        self.forbid_during_capture("waiting for or querying an event")?;
        self.settle(&owner, Vec::from_iter(signal), wait)
    }

    /// Seconds from `start` to `end`, which are negative if `end` came first.
    pub fn seconds_between(&mut self, start: Handle, end: Handle) -> Result<f64> {
        ensure!(
            self.event(start)?.timed && self.event(end)?.timed,
            InvalidHandle,
            "the events keep no time"
        );
        let (Some(start), Some(end)) = (self.signal_of(start)?.1, self.signal_of(end)?.1) else {
            bail!(InvalidHandle, "an event has not been recorded");
        };
        let (start, end) = start.time().zip(end.time()).ok_or(Code::NotReady)?;
        Ok((end - start).as_secs_f64() - (start - end).as_secs_f64())
    }
}
