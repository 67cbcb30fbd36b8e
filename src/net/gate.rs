//! The thread that listens, lets in only the job's own connections, and hands them to their owners.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use ccl_core::transport::{Descriptor, Wire};
use parking_lot::Mutex;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, SendFlags};

use super::caller::Caller;
use super::{Listener, Presence, Purpose, Request, Secret, Waker, poll};
use crate::control::shrink::{Ballot, Standing};
use crate::log::Log;

/// Beyond this many unfinished handshakes, each new one displaces the oldest that has proved nothing.
const MAX_CALLERS: usize = 128;
/// How long a handshake may take, and how long a connection waits for its communicator to appear.
const PATIENCE: Duration = Duration::from_secs(60);
/// The most connections that wait for their communicator. Only its control neighbours come that early.
const MAX_EARLY: usize = 512;
/// How many closed communicators are remembered, so that their late callers get an answer.
const REMEMBERED: usize = 256;

/// A connection that has proved the secret and said what it wants.
#[derive(Debug)]
pub(crate) struct Admitted {
    pub socket: Descriptor,
    /// The caller's word, not yet checked against any size.
    pub rank: usize,
    pub purpose: Purpose,
}

impl Admitted {
    /// Answers and hangs up, without waiting. A new socket has room for any but the rarest answer, and
    /// its caller takes a part of one for silence.
    pub fn reply(self, answer: &impl serde::Serialize) {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let _ = net::send(&self.socket, &Wire::frame(answer), flags);
    }
}

/// Runs on the gate's thread, so it must not wait.
type Handler = Box<dyn Fn(Admitted) + Send>;

/// One rank's listeners, shared by all communicators that descend from its first.
pub(crate) struct Gate {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    secret: Secret,
    waker: Waker,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    listeners: Vec<Arc<Listener>>,
    handlers: HashMap<u64, Handler>,
    early: Vec<(u64, Instant, Admitted)>,
    closed: VecDeque<(u64, Ballot)>,
}

impl Gate {
    pub fn open(listeners: Vec<Listener>, secret: Secret, log: &Log) -> io::Result<Self> {
        let state =
            State { listeners: listeners.into_iter().map(Arc::new).collect(), ..State::default() };
        let shared = Arc::new(Shared { secret, waker: Waker::new()?, state: Mutex::new(state) });
        let thread = log.spawn("ccl-gate", {
            let shared = shared.clone();
            move || shared.serve()
        })?;
        Ok(Self { shared, thread: Some(thread) })
    }

    pub fn secret(&self) -> &Secret {
        &self.shared.secret
    }

    /// Sends `handler` this communicator's connections, starting with those that came early.
    pub fn subscribe(&self, communicator: u64, handler: impl Fn(Admitted) + Send + 'static) {
        let mut state = self.shared.state.lock();
        state
            .early
            .extract_if(.., |(id, ..)| *id == communicator)
            .for_each(|(.., admitted)| handler(admitted));
        state.handlers.insert(communicator, Box::new(handler));
    }

    /// From now on, the gate answers for the communicator from `ballot`.
    pub fn unsubscribe(&self, communicator: u64, mut ballot: Ballot) {
        ballot.is_closed = true;
        let mut state = self.shared.state.lock();
        let handler = state.handlers.remove(&communicator);
        if state.closed.len() == REMEMBERED {
            state.closed.pop_front();
        }
        state.closed.push_back((communicator, ballot));
        drop(state);
        drop(handler);
    }

    /// Stops listening for other hosts.
    pub fn keep_local(&self) {
        self.shared.state.lock().listeners.retain(|listener| !listener.is_public());
        self.shared.waker.wake();
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.shared.state.lock().listeners.clear();
        self.shared.waker.wake();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl Shared {
    fn serve(&self) {
        let mut callers: Vec<Caller> = Vec::new();
        loop {
            let (listeners, has_early) = {
                let mut state = self.state.lock();
                state.early.retain(|(_, since, _)| since.elapsed() < PATIENCE);
                (state.listeners.clone(), !state.early.is_empty())
            };
            if listeners.is_empty() {
                return;
            }
            let sockets = callers
                .iter()
                .map(|caller| caller.socket.as_fd())
                .chain(listeners.iter().map(AsFd::as_fd));
            let limit = (has_early || !callers.is_empty()).then_some(Duration::from_secs(1));
            let mut ready =
                poll(&self.waker, sockets.map(|socket| (socket, PollFlags::IN)), limit).into_iter();

            for (mut caller, is_ready) in
                std::mem::take(&mut callers).into_iter().zip(ready.by_ref())
            {
                match if is_ready { caller.advance(&self.secret) } else { Ok(None) } {
                    Ok(Some(request)) => self.deliver(caller, request),
                    Ok(None) if caller.since.elapsed() < PATIENCE => callers.push(caller),
                    Ok(None) => {}
                    Err(error) => tracing::debug!("dropped a connection: {error}"),
                }
            }
            for (listener, _) in listeners.iter().zip(ready).filter(|(_, is_ready)| *is_ready) {
                self.accept(listener, &mut callers);
            }
        }
    }

    fn accept(&self, listener: &Listener, callers: &mut Vec<Caller>) {
        match listener.accept() {
            Ok(socket) => {
                if callers.len() >= MAX_CALLERS {
                    callers.remove(
                        callers.iter().position(|caller| caller.rank.is_none()).unwrap_or(0),
                    );
                }
                callers.extend(Caller::greet(socket, &self.secret));
            }
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => {}
            Err(error) => {
                tracing::warn!("cannot accept a connection on {}: {error}", listener.address);
                // The listener stays readable until a descriptor is freed.
                std::thread::sleep(Duration::from_millis(200));
            }
        }
    }

    fn deliver(&self, caller: Caller, Request { communicator, purpose }: Request) {
        let admitted =
            Admitted { socket: caller.socket, rank: caller.rank.unwrap_or_default(), purpose };
        let mut state = self.state.lock();
        if let Some(handler) = state.handlers.get(&communicator) {
            return handler(admitted);
        }
        let closed = state.closed.iter().find(|(id, _)| *id == communicator);
        match (&admitted.purpose, closed) {
            (&Purpose::Canvass(attempt), Some((_, ballot))) => {
                let standing = ballot.answer(attempt, admitted.rank);
                admitted.reply(&standing);
            }
            (Purpose::Canvass(_), None) => admitted.reply(&Standing::Idle),
            (Purpose::Knock, Some(_)) => admitted.reply(&Presence::Closed),
            (Purpose::Knock, None) => admitted.reply(&Presence::Expected),
            (_, None) if state.early.len() < MAX_EARLY => {
                state.early.push((communicator, Instant::now(), admitted));
            }
            _ => {}
        }
    }
}
