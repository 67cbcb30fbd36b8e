//! Contexts, and the calls that wait for everything in one.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;

use super::queue::{Signal, Task};
use super::watchdog::Blocked;
use super::{CHANGED, Call, Handle, State, healthy};
use crate::config::config;
use crate::error::{Code, Result, bail, ensure, error};
use crate::memory::{self, Owner, lock};

pub struct Context {
    pub owner: Arc<Owner>,
    /// The in-order hardware queues that its streams share.
    pub queues: Vec<VecDeque<Task>>,
    /// The nodes of running graphs, which wait for nothing but their own dependencies.
    pub unordered: Vec<Task>,
    /// All that may be unfinished, oldest first.
    pub pending: VecDeque<Signal>,
    /// How many calls are loading code, which keeps all others out.
    loaders: usize,
}

thread_local! {
    static STACK: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

/// A thread that is exiting has none.
pub fn current_context() -> Option<Handle> {
    STACK.try_with(|stack| stack.borrow().last().copied()).ok().flatten()
}

pub fn pop_context() -> Option<Handle> {
    STACK.try_with(|stack| stack.borrow_mut().pop()).ok().flatten()
}

impl State {
    pub(super) fn context(&mut self, handle: Handle) -> Result<&mut Context> {
        self.contexts
            .get_mut(&handle)
            .ok_or_else(|| error!(ContextIsDestroyed, "context {handle:#x} is destroyed"))
    }

    pub fn check_device(&self, ordinal: i32) -> Result<usize> {
        let device = usize::try_from(ordinal).ok().filter(|&device| device < self.devices.len());
        device.ok_or_else(|| Code::InvalidDevice.into())
    }

    pub fn device_of(&mut self, context: Handle) -> Result<usize> {
        ensure!(context != 0, InvalidContext, "no context is current in this thread");
        Ok(self.context(context)?.owner.device)
    }

    pub fn push_context(&mut self, handle: Handle) -> Result {
        let known = self.contexts.contains_key(&handle) || self.is_primary(handle);
        ensure!(known, InvalidContext, "{handle:#x} is not a context");
        STACK
            .try_with(|stack| stack.borrow_mut().push(handle))
            .map_err(|_| Code::InvalidContext.into())
    }

    fn is_primary(&self, handle: Handle) -> bool {
        handle != 0 && self.devices.iter().any(|device| device.primary == handle)
    }

    pub fn create_context(&mut self, device: usize) -> Handle {
        let handle = self.new_handle();
        self.open_context(handle, device);
        handle
    }

    fn open_context(&mut self, context: Handle, device: usize) {
        let owner = Arc::new(Owner {
            context,
            device,
            peers: Default::default(),
            fault: Default::default(),
        });
        let queues = (0..config().hardware_queues).map(|_| VecDeque::new()).collect();
        self.contexts.insert(
            context,
            Context { owner, queues, unordered: Vec::new(), pending: VecDeque::new(), loaders: 0 },
        );
        self.start_device(device);
    }

    pub fn retain_primary(&mut self, device: usize) -> Handle {
        if self.devices[device].primary == 0 {
            self.devices[device].primary = self.new_handle();
        }
        self.devices[device].retained += 1;
        let handle = self.devices[device].primary;
        if !self.contexts.contains_key(&handle) {
            self.open_context(handle, device);
        }
        handle
    }

    pub fn primary_is_active(&self, device: usize) -> bool {
        self.devices[device].retained > 0
    }
}

impl Call {
    /// The thread's context, once no code is being loaded into it.
    pub fn current(&mut self) -> Result<Arc<Owner>> {
        let Some(handle) = current_context() else {
            bail!(InvalidContext, "no context is current in this thread")
        };
        self.enter(handle)
    }

    pub(super) fn enter(&mut self, handle: Handle) -> Result<Arc<Owner>> {
        let context = self.context(handle)?;
        let owner = context.owner.clone();
        if context.loaders > 0 {
            let unlocked = |state: &State| {
                state.contexts.get(&handle).is_none_or(|context| context.loaders == 0)
            };
            self.wait(&owner, Blocked::ContextLock, unlocked)?;
        }
        healthy(&owner).map(|()| owner)
    }

    pub(super) fn wait_for(
        &mut self,
        owner: &Arc<Owner>,
        why: Blocked,
        mut signals: Vec<Signal>,
    ) -> Result {
        self.wait(owner, why, |_| {
            while signals.pop_if(|signal| signal.is_set()).is_some() {}
            signals.is_empty()
        })
    }

    /// Waits for all work so far in the context, on behalf of the named action.
    fn drain(&mut self, owner: &Arc<Owner>, action: &'static str) -> Result {
        let pending = self.context(owner.context)?.pending.iter().cloned().collect();
        self.wait_for(owner, Blocked::WholeContext(action), pending)
    }

    pub fn synchronise_context(&mut self, handle: Handle) -> Result {
        let owner = self.enter(handle)?;
        self.forbid_in_capturing_context(handle)?;
        self.drain(&owner, "synchronising the context")
    }

    /// Begins a call that hardware may synchronise implicitly. The simulator always does.
    pub fn current_when_idle(&mut self, action: &'static str) -> Result<Arc<Owner>> {
        let owner = self.current()?;
        self.forbid_during_capture(action)?;
        self.drain(&owner, action).map(|()| owner)
    }

    /// Loading code waits for the GPU while holding the context's lock.
    pub(super) fn load_code(&mut self, owner: &Arc<Owner>) -> Result {
        self.context(owner.context)?.loaders += 1;
        let result = self.drain(owner, "loading a kernel");
        let context = self.context(owner.context)?;
        context.loaders = context.loaders.saturating_sub(1);
        CHANGED.notify_all();
        result
    }

    pub fn release_primary(&mut self, device: usize) -> Result {
        let device = &mut self.devices[device];
        ensure!(device.retained > 0, InvalidContext, "the primary context is not retained");
        device.retained -= 1;
        let handle = device.primary;
        if device.retained == 0 { self.close_context(handle) } else { Ok(()) }
    }

    pub fn destroy_context(&mut self, handle: Handle) -> Result {
        let created = self.contexts.contains_key(&handle) && !self.is_primary(handle);
        ensure!(created, InvalidContext, "{handle:#x} is not a context that was created");
        if current_context() == Some(handle) {
            pop_context();
        }
        self.close_context(handle)
    }

    fn close_context(&mut self, handle: Handle) -> Result {
        let owner = self.context(handle)?.owner.clone();
        // A context that has faulted has no work left, and can still be destroyed.
        let _ = self.drain(&owner, "destroying the context");
        if self.is_primary(handle) && self.primary_is_active(owner.device) {
            return Ok(()); // Another thread retained it meanwhile.
        }
        self.contexts.remove(&handle);
        self.streams.retain(|_, stream| stream.owner.context != handle);
        self.events.retain(|_, event| event.owner.context != handle);
        self.modules.retain(|_, module| module.owner.context != handle);
        self.contexts
            .values()
            .for_each(|other| lock(&other.owner.peers).retain(|&peer| peer != handle));
        memory::release_context(handle);
        Ok(())
    }

    pub fn set_peer_access(&mut self, peer: Handle, enable: bool) -> Result {
        let owner = self.current()?;
        let other = self.contexts.get(&peer).filter(|_| peer != owner.context);
        let Some(other) = other else {
            bail!(InvalidContext, "the peer must be another live context")
        };
        let mut peers = lock(&owner.peers);
        match (enable, peers.contains(&peer)) {
            (true, _) if !config().peer_access || other.owner.device == owner.device => {
                return Err(Code::PeerAccessUnsupported.into());
            }
            (true, true) => return Err(Code::PeerAccessAlreadyEnabled.into()),
            (false, false) => return Err(Code::PeerAccessNotEnabled.into()),
            (true, false) => peers.push(peer),
            (false, true) => peers.retain(|&other| other != peer),
        }
        Ok(())
    }
}
