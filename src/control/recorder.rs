//! The flight recorder: a rank's recent collectives, which any thread can read without a lock.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use ccl_core::call::Signature;

const DEPTH: usize = 256;

pub(crate) struct Recorder {
    /// How many collectives were ever submitted.
    count: AtomicU64,
    entries: [[AtomicU64; 2]; DEPTH],
}

impl Recorder {
    pub fn new() -> Self {
        Self {
            count: AtomicU64::new(0),
            entries: [const { [const { AtomicU64::new(u64::MAX) }; 2] }; DEPTH],
        }
    }

    /// Gives the next collective its signature. Only one thread may record at a time.
    #[inline]
    pub fn record(&self, signature: impl FnOnce(u32) -> Signature) -> Signature {
        let count = self.count.load(Ordering::Relaxed) + 1;
        let signature = signature(count as u32);
        let [first, second] = &self.entries[count as usize % DEPTH];
        // A sequence lock, with the first word as its version. Pairs with the fence in `get`.
        first.store(u64::MAX, Ordering::Relaxed);
        fence(Ordering::Release);
        second.store(signature.0[1], Ordering::Relaxed);
        first.store(signature.0[0], Ordering::Release);
        self.count.store(count, Ordering::Release);
        signature
    }

    /// Numbers the next collective `count + 1`. None may have been recorded yet.
    pub fn resume_from(&self, count: u64) {
        self.count.store(count, Ordering::Release);
    }

    pub fn count(&self) -> u64 {
        self.count.load(Ordering::Acquire)
    }

    /// The collective with this sequence number, if it was submitted lately.
    pub fn get(&self, sequence: u32) -> Option<Signature> {
        let [first, second] = &self.entries[sequence as usize % DEPTH];
        let words = [first.load(Ordering::Acquire), second.load(Ordering::Relaxed)];
        fence(Ordering::Acquire);
        let is_whole = words[0] != u64::MAX && words[0] == first.load(Ordering::Relaxed);
        Some(Signature(words)).filter(|signature| is_whole && signature.sequence() == sequence)
    }

    /// Up to `most` collectives, the latest last.
    pub fn recent(&self, most: u64) -> Vec<Signature> {
        let count = self.count();
        (count.saturating_sub(most) + 1..=count)
            .filter_map(|number| self.get(number as u32))
            .collect()
    }

    pub fn latest(&self) -> Option<Signature> {
        loop {
            // A reader that was descheduled may find its entry overwritten.
            let count = self.count();
            let latest = self.get(count as u32);
            if latest.is_some() || count == self.count() {
                return latest;
            }
        }
    }
}

/// Whether a rank whose latest collective is `latest` has submitted `call`. Numbers wrap around.
pub(crate) fn has_reached(latest: Option<Signature>, call: Signature) -> bool {
    latest.is_some_and(|latest| latest.sequence().wrapping_sub(call.sequence()) as i32 >= 0)
}
