//! What a GPU driver does, whichever vendor's API asks: contexts, streams, graphs and the threads that run them.
//!
//! All state is under one lock, which calls give up while they wait. Handles are numbers that are never reused.

mod capture;
mod context;
mod copy;
mod device;
mod graph;
mod module;
mod queue;
mod stream;
mod watchdog;

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::ops::{Deref, DerefMut};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError, mpsc};
use std::{process, thread};

pub use capture::{CaptureMode, CaptureStatus, exchange_capture_mode};
pub use context::{current_context, pop_context};
pub use copy::{Pointer, Timing};
pub use graph::Action;
pub use module::Shape;
pub use queue::{Comparison, Work};

use crate::config;
use crate::error::{Code, Result, ensure, error};
use crate::memory::{Owner, lock};

pub type Handle = usize;

#[derive(Default)]
pub struct State {
    last_handle: Handle,
    devices: Vec<device::Device>,
    contexts: BTreeMap<Handle, context::Context>,
    streams: HashMap<Handle, stream::Stream>,
    events: HashMap<Handle, stream::Event>,
    modules: HashMap<Handle, module::Module>,
    functions: HashMap<Handle, module::Function>,
    captures: HashMap<Handle, capture::Capture>,
    graphs: HashMap<Handle, graph::Graph>,
    executables: HashMap<Handle, graph::Executable>,
    user_objects: HashMap<Handle, graph::UserObject>,
    /// What each blocked call is waiting for, by a number of its own.
    blocked: BTreeMap<Handle, watchdog::Blocked>,
    /// Counts finished tasks.
    finished: u64,
}

static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
/// Wakes blocked calls.
static CHANGED: Condvar = Condvar::new();
static READY: AtomicBool = AtomicBool::new(false);
static FORKED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_CALLBACK_THREAD: Cell<bool> = const { Cell::new(false) };
}

pub fn initialise() -> Result {
    extern "C" fn in_child() {
        FORKED.store(true, Relaxed);
    }
    let config = config::checked()?;
    if config.devices.is_empty() {
        return Err(Code::NoDevice.into());
    }
    static ONCE: OnceLock<()> = OnceLock::new();
    ONCE.get_or_init(|| {
        lock(&STATE).devices.resize_with(config.devices.len(), Default::default);
        // SAFETY: the handler only sets a flag, and this library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        READY.store(true, Relaxed);
    });
    Call::begin().map(drop)
}

/// Runs `job` on the one thread that serves all host functions and destructors.
fn call_back(job: impl FnOnce() + Send + 'static) {
    static JOBS: LazyLock<mpsc::Sender<Box<dyn FnOnce() + Send>>> = LazyLock::new(|| {
        let (sender, jobs) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        spawn("gpu callbacks", move || {
            IS_CALLBACK_THREAD.set(true);
            jobs.into_iter().for_each(|job| job());
        });
        sender
    });
    JOBS.send(Box::new(job)).expect("the callback thread never ends");
}

fn spawn(name: &str, body: impl FnOnce() + Send + 'static) {
    // Calls would wait for ever on a thread that died.
    let body = || panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| process::abort());
    thread::Builder::new()
        .name(name.to_owned())
        .spawn(body)
        .expect("the simulated GPU needs a thread");
}

impl State {
    fn new_handle(&mut self) -> Handle {
        // Spaced out so as to look like pointers, and to stay clear of the numbers of the default streams.
        self.last_handle += 0x100;
        self.last_handle
    }
}

fn lookup<'a, T>(
    table: &'a mut HashMap<Handle, T>,
    handle: Handle,
    what: &str,
) -> Result<&'a mut T> {
    table.get_mut(&handle).ok_or_else(|| error!(InvalidHandle, "{handle:#x} is not a live {what}"))
}

/// One call into the driver, holding its lock.
pub struct Call(Option<MutexGuard<'static, State>>);

impl Deref for Call {
    type Target = State;

    fn deref(&self) -> &State {
        self.0.as_ref().expect("the lock is held except in a wait")
    }
}

impl DerefMut for Call {
    fn deref_mut(&mut self) -> &mut State {
        self.0.as_mut().expect("the lock is held except in a wait")
    }
}

impl Call {
    pub fn begin() -> Result<Self> {
        ensure!(READY.load(Relaxed), NotInitialized, "the driver is not initialised");
        ensure!(
            !FORKED.load(Relaxed),
            NotInitialized,
            "a forked child cannot use its parent's driver"
        );
        ensure!(
            !IS_CALLBACK_THREAD.get(),
            NotPermitted,
            "a host function or destructor may not call the driver"
        );
        Ok(Self(Some(lock(&STATE))))
    }

    /// Waits until `done`, telling the watchdog why. A fault in the context ends the wait.
    fn wait(
        &mut self,
        owner: &Arc<Owner>,
        why: watchdog::Blocked,
        mut done: impl FnMut(&State) -> bool,
    ) -> Result {
        let ticket = self.new_handle();
        self.blocked.insert(ticket, why);
        let guard = self.0.take().expect("the lock is held except in a wait");
        let guard = CHANGED.wait_while(guard, |state| owner.fault.get().is_none() && !done(state));
        self.0 = Some(guard.unwrap_or_else(PoisonError::into_inner));
        self.blocked.remove(&ticket);
        healthy(owner)
    }
}

/// A fault is reported once, when it happens. From then on every call returns its code.
fn healthy(owner: &Owner) -> Result {
    owner.fault.get().map_or(Ok(()), |fault| Err(fault.code.into()))
}
