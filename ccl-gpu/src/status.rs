//! The words in pinned memory through which the host and running kernels talk.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ccl_core::call::Signature;
use ccl_core::executor::Fault;
use ccl_core::transport::Span;

use crate::layout::{
    FAULT_WITHDRAWN, MAX_BLOCKS, STATUS_ABORT, STATUS_FAULT, STATUS_FINISHED, STATUS_REPLAYED,
    STATUS_STARTED, STATUS_WAITS, WAIT_BYTES,
};
use crate::{Driver, Result, memory};

#[derive(Clone)]
pub struct Status(Span);

/// What a block says of its wait.
pub struct Stall {
    /// The same for as long as the block makes no progress.
    pub episode: u64,
    pub peer: usize,
    pub signature: Signature,
}

impl Status {
    pub fn new(driver: &Arc<dyn Driver>) -> Result<Self> {
        let span = memory::pinned(driver, STATUS_WAITS + MAX_BLOCKS * WAIT_BYTES)?;
        // SAFETY: it has just been allocated.
        unsafe { memory::clear(&span) };
        Ok(Self(span))
    }

    pub fn address(&self) -> usize {
        self.0.address()
    }

    /// Frees every spinning kernel, now and later.
    pub fn abort(&self) {
        // Pairs with the acquire in the kernel's `leave`.
        self.word(STATUS_ABORT).store(1, Ordering::Release);
    }

    /// The ticket of the last exposing launch that began.
    pub fn started(&self) -> u64 {
        self.read(STATUS_STARTED)
    }

    /// The ticket of the last launch that ended.
    pub fn finished(&self) -> u64 {
        self.read(STATUS_FINISHED)
    }

    /// How many carried launches have ended as part of a graph.
    pub fn replayed(&self) -> u64 {
        self.read(STATUS_REPLAYED)
    }

    pub fn stall(&self, block: usize) -> Option<Stall> {
        let record = STATUS_WAITS + block * WAIT_BYTES;
        let word = self.read(record);
        let peer = usize::from(word as u16).checked_sub(1)?;
        Some(Stall { episode: word >> 16, peer, signature: self.signature(record + 16) })
    }

    pub fn fault(&self) -> Option<Fault> {
        let word = Some(self.read(STATUS_FAULT)).filter(|&word| word != 0)?;
        let (peer, lengths) = ((word >> 32) as usize, self.read(STATUS_FAULT + 8));
        let (ours, theirs) = (self.signature(STATUS_FAULT + 16), self.signature(STATUS_FAULT + 32));
        let reason = if word & FAULT_WITHDRAWN != 0 {
            "it failed while its buffer was being read".to_owned()
        } else if ours == theirs {
            format!("it sent {} bytes where {} were due, in {ours}", lengths >> 32, lengths as u32)
        } else {
            return Some(Fault::Mismatch { peer, ours, theirs });
        };
        Some(Fault::Link { peer, error: io::Error::other(reason) })
    }

    fn signature(&self, offset: usize) -> Signature {
        Signature([self.read(offset), self.read(offset + 8)])
    }

    /// Pairs with the fences in the kernel's `leave` and `report_fault`.
    fn read(&self, offset: usize) -> u64 {
        self.word(offset).load(Ordering::Acquire)
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset < self.0.len());
        // SAFETY: the word is aligned host memory that we keep, and kernels access it atomically too.
        unsafe { AtomicU64::from_ptr((self.0.address() + offset) as *mut u64) }
    }
}
