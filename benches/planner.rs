//! The time and the memory that one rank's plan takes, per rank of the communicator:
//! `cargo bench --bench planner`. Figures that do not rise from left to right show linear growth.

use std::alloc::{GlobalAlloc, Layout, System};
use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use ccl_core::algorithm::{Algorithm, Planner, Topology, Tuning};
use ccl_core::call::{Call, Collective, MAX_RANKS};
use ccl_core::element::DataType;

const RANKS: [usize; 4] = [16, 128, 1024, MAX_RANKS];
const PER_HOST: usize = 8;
const ROUNDS: usize = 7;

struct Counting;

static IN_USE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every request goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(IN_USE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        IN_USE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The best time in nanoseconds and the peak of the heap in bytes, both divided by `ranks`.
fn measure<T>(ranks: usize, work: impl Fn() -> T) -> String {
    let before = IN_USE.load(Relaxed);
    PEAK.store(before, Relaxed);
    let time = |_| {
        let start = Instant::now();
        black_box(work());
        start.elapsed().as_nanos() as f64
    };
    let nanos = (0..ROUNDS).map(time).fold(f64::INFINITY, f64::min) / ranks as f64;
    let bytes = (PEAK.load(Relaxed) - before) as f64 / ranks as f64;
    format!("{nanos:.1} ns {bytes:6.1} B")
}

fn planner(ranks: usize, tuning: Tuning) -> Planner {
    Planner::new(0, Arc::new(Topology::uniform(ranks, PER_HOST)), tuning)
}

fn row(name: &str, cells: [String; RANKS.len()]) {
    println!("{name:28}{}", cells.map(|cell| format!("{cell:>22}")).concat());
}

fn main() {
    row("ranks", RANKS.map(|ranks| ranks.to_string()));
    row("topology", RANKS.map(|ranks| measure(ranks, || planner(ranks, Tuning::default()))));
    for &collective in Collective::ALL.iter().filter(|it| !it.counts_per_pair()) {
        for &algorithm in Algorithm::ALL {
            let cells = RANKS.map(|ranks| {
                let planner =
                    planner(ranks, Tuning { choice: algorithm.into(), ..Tuning::default() });
                // As large as the algorithm allows.
                let calls = [1 << 30, 16].map(|count| Call::new(collective, count, DataType::U8));
                let call =
                    calls.into_iter().find(|call| planner.algorithm(call) == Some(algorithm));
                call.map(|call| measure(ranks, || planner.plan(&call, false))).unwrap_or_default()
            });
            if cells.iter().any(|cell| !cell.is_empty()) {
                row(&format!("{collective} {algorithm}"), cells);
            }
        }
    }
}
