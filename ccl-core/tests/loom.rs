//! The slot ring under loom: `RUSTFLAGS='--cfg loom' cargo test -p ccl-core --test loom`.
#![cfg(loom)]

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use ccl_core::transport::{Geometry, Label, Payload, Ring, Signature};
use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread;

/// Inline and slot messages take turns, so that each kind overwrites the other.
const LENGTHS: [usize; 3] = [8, 64, 40];

fn label(n: u64) -> Label {
    Label::new(Signature([n, !n]), LENGTHS[n as usize % LENGTHS.len()], Payload::Slot)
}

/// Sends `count` messages through `slots` slots. With `is_hasty`, the consumer frees a slot before it
/// has read it.
///
/// A side that would have to wait stops instead. A poll that fails changes nothing, so this loses no
/// behaviour, and keeps the search finite.
fn exchange(slots: usize, count: u64, is_hasty: bool) {
    let runs = std::sync::Arc::new(AtomicUsize::new(0));
    let delivered = std::sync::Arc::new(AtomicU64::new(0));
    let (counter, furthest) = (runs.clone(), delivered.clone());
    loom::model(move || {
        counter.fetch_add(1, Ordering::Relaxed);
        let ring = Ring::allocate(Geometry::new(slots, 64)).unwrap();
        // A cell for each slot, through which loom sees the accesses to its bytes.
        let cells = Arc::new(Vec::from_iter((0..slots).map(|_| UnsafeCell::new(()))));
        let (far_ring, far_cells) = (ring.clone(), cells.clone());
        let producer = thread::spawn(move || {
            for n in 0..count {
                if !far_ring.has_room_for(n) {
                    return;
                }
                let len = label(n).len;
                // SAFETY: this is the only producer, and it has seen room.
                unsafe {
                    far_cells[n as usize % slots]
                        .with_mut(|_| far_ring.slot(n, len).write_bytes(n as u8, len));
                    far_ring.publish(n, label(n));
                }
            }
        });
        for n in 0..count {
            let Some(received) = ring.label(n) else { break };
            furthest.fetch_max(n + 1, Ordering::Relaxed);
            assert_eq!(received, label(n));
            if is_hasty {
                ring.consume(n + 1);
            }
            // SAFETY: the message is published, and loom's threads never run at once.
            let read = |_| {
                unsafe { std::slice::from_raw_parts(ring.slot(n, received.len), received.len) }
                    .to_vec()
            };
            let bytes = cells[n as usize % slots].with(read);
            assert!(is_hasty || bytes == vec![n as u8; received.len]);
            if !is_hasty {
                ring.consume(n + 1);
            }
        }
        producer.join().unwrap();
    });
    assert_eq!(delivered.load(Ordering::Relaxed), count, "no execution got to the end");
    println!("{slots} slots, {count} messages: {} executions", runs.load(Ordering::Relaxed));
}

#[test]
fn messages_arrive_whole_and_in_order_as_the_ring_wraps() {
    exchange(1, 4, false);
    exchange(2, 5, false);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn a_slot_that_is_freed_too_soon_is_caught() {
    exchange(1, 2, true);
}
