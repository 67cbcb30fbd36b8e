//! Shares out a GPU's resident blocks among this process's communicators.
//!
//! A block that waits for a peer keeps its place. If all places were taken so, the block that the
//! peer waits for might never start.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::driver::Gpu;

static TAKEN: Mutex<BTreeMap<[u8; 16], usize>> = Mutex::new(BTreeMap::new());

/// The most blocks that one communicator's launches may wait in.
pub struct Blocks {
    gpu: [u8; 16],
    count: usize,
}

impl Blocks {
    /// Takes at most half of what is left, so that later communicators get some too. `sharers` is how
    /// many of this communicator's ranks use the GPU.
    pub fn take(gpu: &Gpu, wanted: usize, sharers: usize) -> Self {
        let mut ledger = TAKEN.lock();
        let taken = ledger.entry(gpu.uuid).or_default();
        let left = gpu.resident_blocks.saturating_sub(*taken);
        if left == 0 {
            tracing::warn!(
                "{} has more communicators than it can run at once, so calls on all of them at the same time may \
                 time out. Lower CCL_GPU_BLOCKS.",
                gpu.name
            );
        }
        let count = wanted.min(left / 2).min(gpu.resident_blocks / sharers).max(1);
        *taken += count;
        Self { gpu: gpu.uuid, count }
    }

    pub fn count(&self) -> usize {
        self.count
    }
}

impl Drop for Blocks {
    fn drop(&mut self) {
        TAKEN.lock().entry(self.gpu).and_modify(|taken| *taken -= self.count);
    }
}

#[test]
fn communicators_never_take_more_than_is_resident() {
    let (name, pci_address) = Default::default();
    let gpu = Gpu { name, uuid: [7; 16], pci_address, ordinal: 0, context: 0, resident_blocks: 40 };
    let taken: Vec<_> = (0..7).map(|_| Blocks::take(&gpu, 16, 1)).collect();
    assert_eq!(taken.iter().map(Blocks::count).collect::<Vec<_>>(), [16, 12, 6, 3, 1, 1, 1]);
    drop(taken);
    assert_eq!(Blocks::take(&gpu, 16, 4).count(), 10);
}
