//! Carries the control plane's messages.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use ccl_core::transport::{Descriptor, Wire};
use parking_lot::{Condvar, Mutex};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::Health;
use super::machine::Message;
use crate::net::{self, Waker};

/// A neighbour with this much unread is frozen, and misses heartbeats and roll calls until it wakes.
const MAX_BACKLOG: usize = 1 << 20;

pub(crate) struct ControlThread {
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

struct Shared {
    health: Arc<Health>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// The neighbours that have not connected yet.
    awaited: BTreeSet<usize>,
    arrivals: Vec<Edge>,
    is_stopping: bool,
    /// How often the thread was asked to catch up, and how many of those times it has.
    asked: u64,
    caught_up: u64,
}

impl ControlThread {
    pub fn start(health: Arc<Health>, neighbours: BTreeSet<usize>) -> io::Result<Self> {
        let state = Mutex::new(State { awaited: neighbours, ..State::default() });
        let shared = Arc::new(Shared { health, state, changed: Condvar::new() });
        let waker = Arc::new(Waker::new()?);
        shared.health.waker.get_or_init(|| Arc::downgrade(&waker));
        let thread = shared.health.log.spawn("ccl-control", {
            let shared = shared.clone();
            move || shared.serve(&waker)
        })?;
        Ok(Self { shared, thread: Mutex::new(Some(thread)) })
    }

    /// Takes a neighbour's connection, and drops anyone else's.
    pub fn add(&self, rank: usize, socket: Descriptor) {
        let mut state = self.shared.state.lock();
        if state.awaited.remove(&rank) {
            state.arrivals.push(Edge { rank, socket, unsent: Vec::new(), unread: Vec::new() });
            self.shared.health.wake();
            self.shared.changed.notify_all();
        }
    }

    /// The neighbours that have not connected after waiting up to `limit` for all.
    pub fn missing_after(&self, limit: Duration) -> Vec<usize> {
        let mut state = self.shared.state.lock();
        self.shared.changed.wait_while_for(&mut state, |state| !state.awaited.is_empty(), limit);
        state.awaited.iter().copied().collect()
    }

    /// Returns once the messages that have arrived so far have been read.
    pub fn catch_up(&self) {
        let mut state = self.shared.state.lock();
        state.asked += 1;
        let ticket = state.asked;
        self.shared.health.wake();
        self.shared
            .changed
            .wait_while(&mut state, |state| state.caught_up < ticket && !state.is_stopping);
    }

    /// Says goodbye, unless there is a failure to pass on instead, and closes the connections.
    pub fn stop(&self) {
        if let Some(thread) = self.thread.lock().take() {
            self.shared.health.update(|machine| machine.leave());
            let mut state = self.shared.state.lock();
            state.is_stopping = true;
            state.awaited.clear();
            drop(state);
            self.shared.changed.notify_all();
            self.shared.health.wake();
            let _ = thread.join();
        }
    }
}

impl Shared {
    fn serve(&self, waker: &Waker) {
        let health = &self.health;
        let mut edges: Vec<Edge> = Vec::new();
        loop {
            // In this order, so that last words are never missed, nor is anyone who should hear them.
            let State { is_stopping, asked, caught_up, .. } = *self.state.lock();
            let (now, is_behind) = (health.now(), caught_up < asked);
            let (next_tick, messages) =
                health.update_quietly(|machine| (machine.tick(now), machine.take_messages()));
            let arrivals = std::mem::take(&mut self.state.lock().arrivals);
            for mut edge in arrivals {
                // Those who connect after a failure was announced must hear of it too.
                edge.unsent.extend(
                    health.announcement().map(Message::Failure).iter().flat_map(Wire::frame),
                );
                edges.push(edge);
            }
            for message in messages {
                let is_vital = message.is_vital();
                let frame = Wire::frame(&message);
                let listening =
                    edges.iter_mut().filter(|edge| is_vital || edge.unsent.len() < MAX_BACKLOG);
                listening.for_each(|edge| edge.unsent.extend(&frame));
            }
            edges.iter_mut().for_each(Edge::flush);
            if is_stopping {
                // Closing with unread bytes would reset the connection, and could lose our last words.
                return edges.iter_mut().for_each(|edge| drop(edge.fill()));
            }

            let wanted = |edge: &Edge| {
                if edge.unsent.is_empty() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT }
            };
            let sockets = edges.iter().map(|edge| (edge.socket.as_fd(), wanted(edge)));
            let limit = if is_behind { Duration::ZERO } else { next_tick.saturating_sub(now) };
            let mut ready = net::poll(waker, sockets, Some(limit)).into_iter();
            edges.retain_mut(|edge| ready.next() != Some(true) || self.read(edge));
            if is_behind {
                self.state.lock().caught_up = asked;
                self.changed.notify_all();
            }
        }
    }

    /// Returns whether the edge is still open.
    fn read(&self, edge: &mut Edge) -> bool {
        let filled = edge.fill();
        let taken = edge.take_messages(|from, message| {
            self.health.update_quietly(|machine| machine.receive(self.health.now(), from, message));
        });
        let Err(error) = taken.and(filled) else { return true };
        match error.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                self.health.update_quietly(|machine| machine.disconnected(edge.rank));
            }
            // Silence proves no death. If it matters, a roll call will show it.
            _ => tracing::warn!("lost the control connection to rank {}: {error}", edge.rank),
        }
        false
    }
}

/// The connection to one neighbour.
struct Edge {
    rank: usize,
    socket: Descriptor,
    unsent: Vec<u8>,
    unread: Vec<u8>,
}

impl Edge {
    fn flush(&mut self) {
        if self.unsent.is_empty() {
            return;
        }
        match send(&self.socket, &self.unsent, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Ok(count) => drop(self.unsent.drain(..count)),
            Err(Errno::AGAIN | Errno::INTR) => {}
            // Its goodbye may still be unread, so only reading decides what became of it.
            Err(_) => self.unsent.clear(),
        }
    }

    fn fill(&mut self) -> io::Result<()> {
        let mut chunk = [0; 16 << 10];
        for _ in 0..MAX_BACKLOG / chunk.len() {
            match recv(&self.socket, &mut chunk[..], RecvFlags::DONTWAIT) {
                Ok((0, _)) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok((count, _)) => self.unread.extend_from_slice(&chunk[..count]),
                Err(Errno::AGAIN | Errno::INTR) => break,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn take_messages(&mut self, mut deliver: impl FnMut(usize, Message)) -> io::Result<()> {
        let mut rest = &self.unread[..];
        while let Some((&prefix, after)) = rest.split_first_chunk()
            && let Some((body, after)) = after.split_at_checked(Wire::body_len(prefix)?)
        {
            deliver(self.rank, Wire::decode(body)?);
            rest = after;
        }
        self.unread = rest.to_vec();
        Ok(())
    }
}
