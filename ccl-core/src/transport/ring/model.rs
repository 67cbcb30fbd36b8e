//! Lets loom try the ring's own code under every order that the memory model allows.

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;

use super::{Header, Ring};

/// Loom's atomics cannot lie in mapped memory, so these stand in for those of the control block.
#[derive(Debug)]
pub(super) struct Model {
    counter: AtomicU64,
    /// Each header's stamp, and a cell that is accessed whenever the rest of it is.
    headers: Vec<(AtomicU64, UnsafeCell<()>)>,
}

// SAFETY: the cells hold nothing.
unsafe impl Sync for Model {}

impl Model {
    pub fn new(slots: usize) -> Arc<Self> {
        let headers = (0..slots).map(|_| Default::default()).collect();
        Arc::new(Self { counter: AtomicU64::new(0), headers })
    }
}

impl Ring {
    pub(super) fn counter(&self) -> &AtomicU64 {
        &self.model.counter
    }

    pub(super) fn stamp(&self, n: u64) -> &AtomicU64 {
        &self.model.headers[self.index(n)].0
    }

    pub(super) fn header_to_read(&self, n: u64) -> *const Header {
        self.model.headers[self.index(n)].1.with(|_| self.header(n))
    }

    pub(super) fn header_to_write(&self, n: u64) -> *mut Header {
        self.model.headers[self.index(n)].1.with_mut(|_| self.header(n))
    }
}
