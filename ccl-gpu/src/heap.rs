//! Pinned memory for the programs that are too long for a launch's arguments.

use std::collections::BTreeMap;
use std::sync::Arc;

use ccl_core::transport::Span;
use parking_lot::Mutex;

pub struct Heap {
    memory: Span,
    /// The start and the end of each piece in use.
    used: Mutex<BTreeMap<usize, usize>>,
}

/// Words that kernels can read until this is dropped.
pub struct Piece {
    heap: Arc<Heap>,
    start: usize,
}

impl Heap {
    pub fn new(memory: Span) -> Arc<Self> {
        Arc::new(Self { memory, used: Mutex::default() })
    }

    /// Copies `words`, which are not none, into the first gap that holds them.
    pub fn store(self: &Arc<Self>, words: &[u64]) -> Option<Piece> {
        let (mut used, bytes) = (self.used.lock(), size_of_val(words));
        let mut start = 0;
        for (&next, &end) in &*used {
            if next - start >= bytes {
                break;
            }
            start = end;
        }
        let place = self.memory.get(start, bytes)?;
        used.insert(start, start + bytes);
        // SAFETY: the gap is aligned host memory that no piece covers.
        unsafe {
            (place.address() as *mut u64).copy_from_nonoverlapping(words.as_ptr(), words.len())
        };
        Some(Piece { heap: self.clone(), start })
    }
}

impl Piece {
    pub fn address(&self) -> usize {
        self.heap.memory.address() + self.start
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        self.heap.used.lock().remove(&self.start);
    }
}

#[test]
fn gaps_are_reused_and_never_overfilled() {
    let heap = Heap::new(Span::whole(ccl_core::transport::Memory::private(64).unwrap()));
    let [first, second, _third] = [2, 3, 2].map(|words| heap.store(&vec![1; words]).unwrap());
    assert!(heap.store(&[1; 2]).is_none());
    let gap = second.address();
    drop(second);
    assert!(heap.store(&[1; 4]).is_none());
    assert_eq!(heap.store(&[1; 3]).unwrap().address(), gap);
    assert_eq!(gap - first.address(), 16);
}
