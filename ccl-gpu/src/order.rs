//! Keeps a communicator's launches in order across streams and graphs, and keeps alive what they use.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ccl_core::executor::Usage;
use parking_lot::Mutex;

use crate::driver::Capture;
use crate::layout::Launch;
use crate::memory::Owned;
use crate::program::Program;
use crate::progress::Inbox;
use crate::status::Status;
use crate::{Driver, Result, Stream};

/// A graph holds one reference to this for as long as it can run.
struct Token(Arc<Inbox>);

struct Graph {
    capture: u64,
    token: Arc<Token>,
    /// Orders the launches within the capture.
    last: Owned,
    programs: Vec<Arc<Program>>,
}

/// The bytes of the launches outside graphs, by peer.
pub type Traffic = Mutex<BTreeMap<usize, Usage>>;

pub struct Order {
    driver: Arc<dyn Driver>,
    inbox: Arc<Inbox>,
    status: Status,
    pub traffic: Arc<Traffic>,
    /// Recorded after every launch and replay.
    last: Owned,
    tickets: u64,
    running: VecDeque<(u64, Arc<Program>)>,
    graphs: Vec<Graph>,
}

impl Order {
    pub fn new(driver: &Arc<dyn Driver>, inbox: Arc<Inbox>, status: Status) -> Result<Self> {
        let (last, running, graphs) = (Owned::event(driver)?, VecDeque::new(), Vec::new());
        Ok(Self {
            driver: driver.clone(),
            inbox,
            status,
            traffic: Arc::default(),
            last,
            tickets: 0,
            running,
            graphs,
        })
    }

    /// The ticket of the next launch outside a graph.
    pub fn next_ticket(&self) -> u64 {
        self.tickets + 1
    }

    /// Whether every launch so far has ended.
    pub fn is_drained(&self) -> Result<bool> {
        // SAFETY: the event is ours.
        unsafe { self.driver.is_complete(self.last.as_event()) }
    }

    /// Lets go of what ended launches and destroyed graphs used. Returns whether any launch is running.
    pub fn retire(&mut self) -> bool {
        let finished = self.status.finished();
        while self.running.front().is_some_and(|(ticket, _)| *ticket <= finished) {
            self.running.pop_front();
        }
        self.graphs.retain(|graph| Arc::strong_count(&graph.token) > 1);
        !self.running.is_empty()
    }

    /// Whether no launch is running or can run again. A GPU that has failed runs nothing.
    pub fn is_over(&self) -> bool {
        self.graphs.iter().all(|graph| Arc::strong_count(&graph.token) == 1)
            && self.is_drained().unwrap_or(true)
    }

    /// # Safety
    ///
    /// `launch` runs `program` on valid buffers, and `capture` is what `stream` is recording.
    pub unsafe fn enqueue(
        &mut self,
        stream: Stream,
        capture: Option<Capture>,
        launch: &mut Launch,
        program: &Arc<Program>,
    ) -> Result<()> {
        self.retire();
        if let Some(capture) = capture {
            // SAFETY: passed on to the caller.
            return unsafe { self.record(stream, capture, launch, program) };
        }
        launch.ticket = self.next_ticket();
        // SAFETY: the event is ours, and the caller vouches for the rest.
        unsafe {
            let (last, argument) = (self.last.as_event(), bytemuck::bytes_of(launch));
            self.driver.wait(stream, last, false)?;
            self.driver.launch(stream, launch.blocks, launch.threads, argument, Some(last))?;
        }
        self.tickets += 1;
        let mut traffic = self.traffic.lock();
        for (&peer, [sent, received]) in &program.traffic {
            let usage = traffic.entry(peer).or_default();
            usage.bytes_sent += sent;
            usage.bytes_received += received;
        }
        drop(traffic);
        self.running.push_back((self.tickets, program.clone()));
        if !program.links.is_empty() {
            program
                .links
                .iter()
                .for_each(|link| link.ticket.store(self.tickets, Ordering::Release));
            self.inbox.wake();
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`enqueue`](Self::enqueue).
    unsafe fn record(
        &mut self,
        stream: Stream,
        capture: Capture,
        launch: &Launch,
        program: &Arc<Program>,
    ) -> Result<()> {
        let known = self.graphs.iter().position(|graph| graph.capture == capture.id);
        if known.is_none() {
            let (token, last) = (Arc::new(Token(self.inbox.clone())), Owned::event(&self.driver)?);
            // SAFETY: `release` gives back the reference that the graph gets here.
            unsafe {
                self.driver.when_destroyed(
                    capture,
                    release,
                    Arc::into_raw(token.clone()) as *mut c_void,
                )?
            };
            self.graphs.push(Graph { capture: capture.id, token, last, programs: Vec::new() });
        }
        let index = known.unwrap_or(self.graphs.len() - 1);
        let (driver, graph) = (&self.driver, &mut self.graphs[index]);
        graph.programs.push(program.clone());
        program.links.iter().for_each(|link| link.is_in_graph.store(true, Ordering::Release));
        // SAFETY: the events and the token outlive the graph, and the caller vouches for the rest.
        unsafe {
            match known {
                Some(_) => driver.wait(stream, graph.last.as_event(), false)?,
                None => driver.wait(stream, self.last.as_event(), true)?,
            }
            if !program.links.is_empty() {
                driver.enqueue_callback(
                    stream,
                    announce,
                    Arc::as_ptr(&graph.token) as *mut c_void,
                )?;
            }
            driver.launch(
                stream,
                launch.blocks,
                launch.threads,
                bytemuck::bytes_of(launch),
                None,
            )?;
            driver.record(stream, self.last.as_event(), true)?;
            driver.record(stream, graph.last.as_event(), false)
        }
    }
}

unsafe extern "C" fn announce(token: *mut c_void) {
    // SAFETY: the graph that calls this holds a reference to the token.
    unsafe { &*token.cast::<Token>() }.0.announce_replay();
}

unsafe extern "C" fn release(token: *mut c_void) {
    // SAFETY: this is called once, with the reference that `Order::record` gave to the graph.
    drop(unsafe { Arc::from_raw(token.cast::<Token>()) });
}
