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
use crate::net;

/// A neighbour with this much unread is frozen, and misses heartbeats and roll calls until it wakes.
const MAX_BACKLOG: usize = 1 << 20;

pub(crate) struct ControlThread {
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

struct Shared {
    health: Arc<Health>,
    state: Mutex<State>,
    connected: Condvar,
}

#[derive(Default)]
struct State {
    /// The neighbours that have not connected yet.
    awaited: BTreeSet<usize>,
    arrivals: Vec<Edge>,
    is_stopping: bool,
}

impl ControlThread {
    pub fn start(health: Arc<Health>, neighbours: BTreeSet<usize>) -> io::Result<Self> {
        let state = Mutex::new(State { awaited: neighbours, ..State::default() });
        let shared = Arc::new(Shared { health, state, connected: Condvar::new() });
        let thread = shared.health.log.spawn("ccl-control", {
            let shared = shared.clone();
            move || shared.serve()
        })?;
        Ok(Self { shared, thread: Mutex::new(Some(thread)) })
    }

    /// Takes a neighbour's connection, and drops anyone else's.
    pub fn add(&self, rank: usize, socket: Descriptor) {
        let mut state = self.shared.state.lock();
        if state.awaited.remove(&rank) {
            state.arrivals.push(Edge { rank, socket, unsent: Vec::new(), unread: Vec::new() });
            self.shared.health.waker.wake();
            self.shared.connected.notify_all();
        }
    }

    /// The neighbours that have not connected after waiting up to `limit` for all.
    pub fn missing_after(&self, limit: Duration) -> Vec<usize> {
        let mut state = self.shared.state.lock();
        self.shared.connected.wait_while_for(&mut state, |state| !state.awaited.is_empty(), limit);
        state.awaited.iter().copied().collect()
    }

    /// Says goodbye, unless there is a failure to pass on instead, and closes the connections.
    pub fn stop(&self) {
        if let Some(thread) = self.thread.lock().take() {
            self.shared.health.update(|machine| machine.leave());
            self.shared.state.lock().is_stopping = true;
            self.shared.health.waker.wake();
            let _ = thread.join();
        }
    }
}

impl Shared {
    fn serve(&self) {
        let health = &self.health;
        let mut edges: Vec<Edge> = Vec::new();
        loop {
            let (mut arrivals, is_stopping) = {
                let mut state = self.state.lock();
                (std::mem::take(&mut state.arrivals), state.is_stopping)
            };
            // Those who connect after a failure was announced must hear of it too.
            if let Some(error) = health.check().err().filter(|_| !arrivals.is_empty()) {
                let frame = Wire::frame(&Message::Failure(error));
                arrivals.iter_mut().for_each(|edge| edge.unsent.extend(&frame));
            }
            edges.append(&mut arrivals);

            let now = health.now();
            let (next_tick, messages) =
                health.update_quietly(|machine| (machine.tick(now), machine.take_messages()));
            for message in messages {
                let is_vital = matches!(message, Message::Failure(_) | Message::Goodbye(_));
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
            let mut ready =
                net::poll(&health.waker, sockets, Some(next_tick.saturating_sub(now))).into_iter();
            edges.retain_mut(|edge| ready.next() != Some(true) || self.read(edge));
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
