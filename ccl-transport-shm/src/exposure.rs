//! The record by which a rank tells its neighbour where the current call's output lies.

use std::sync::atomic::{AtomicU64, Ordering};

use ccl_core::transport::{Signature, Span};

/// A range of memory that the neighbour has been offered.
pub struct Exposed {
    pub key: u64,
    pub offset: u64,
    pub len: u64,
}

/// Five shared words: a signature, then an [`Exposed`].
///
/// The neighbour reads it only while it owes us a message of that call, and we change it only once
/// we have them all, so a record that matches is never torn.
pub struct Exposure(Span);

impl Exposure {
    pub const BYTES: usize = 128;

    pub fn new(span: Span) -> Self {
        assert!(span.len() == Self::BYTES && span.address().is_multiple_of(Self::BYTES));
        Self(span)
    }

    pub fn set(&self, call: Signature, output: Exposed) {
        let [first, rest @ ..] = self.words();
        for (word, value) in rest.iter().zip([call.0[1], output.key, output.offset, output.len]) {
            word.store(value, Ordering::Relaxed);
        }
        // Pairs with the acquire in `get`. It also orders our earlier use of the output.
        first.store(!call.0[0], Ordering::Release);
    }

    pub fn clear(&self) {
        self.words()[0].store(0, Ordering::Relaxed);
    }

    pub fn get(&self, call: Signature) -> Option<Exposed> {
        let [first, rest @ ..] = self.words();
        // Inverted, since no signature has all bits set but one may have none.
        if first.load(Ordering::Acquire) != !call.0[0] {
            return None;
        }
        let [count, key, offset, len] = rest.each_ref().map(|word| word.load(Ordering::Relaxed));
        (count == call.0[1]).then_some(Exposed { key, offset, len })
    }

    fn words(&self) -> &[AtomicU64; 5] {
        // SAFETY: the span is aligned, long enough, kept by `self`, and only accessed atomically.
        unsafe { &*(self.0.address() as *const [AtomicU64; 5]) }
    }
}
