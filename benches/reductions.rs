//! The speed of one step's arithmetic on one core: `cargo bench --bench reductions [-- SET]`, where
//! `SET` is an instruction set such as `avx2`.

use std::hint::black_box;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use ccl_core::element::{DataType, Op};
use ccl_core::reduce::{Destination, InstructionSet, Operand, Reducer, copy};

/// Bytes per operand: a few elements, then sizes for each level of cache, then for memory.
const SIZES: [usize; 5] = [8, 8 << 10, 128 << 10, 2 << 20, 64 << 20];
/// The whole table is measured this often, so that a busy spell does not spoil any one row.
const ROUNDS: usize = 5;
const MOST_SOURCES: usize = 4;
const MOST_TARGETS: usize = 2;

#[derive(Clone, Copy)]
struct Case {
    data_type: DataType,
    op: Op,
    sources: usize,
    targets: usize,
    stream: bool,
    /// Shortens the operands by one element, and moves operand `i` by this many elements.
    shift: Option<fn(usize) -> usize>,
}

const SUM: Case = Case {
    data_type: DataType::F32,
    op: Op::Sum,
    sources: 2,
    targets: 1,
    stream: false,
    shift: None,
};

struct Bench {
    /// First the sources', then the targets'.
    buffers: Vec<Vec<u8>>,
    /// Each row's name, and its best nanoseconds per call at each size.
    rows: Vec<(String, [f64; SIZES.len()])>,
}

impl Bench {
    fn data(&mut self, index: usize) -> *mut u8 {
        let start = self.buffers[index].as_mut_ptr();
        start.wrapping_add(start.align_offset(4096))
    }

    /// Fills the sources with values that are neither subnormal nor all alike.
    fn fill(&mut self, data_type: DataType) {
        let mut pattern = [0; 4096];
        for (index, element) in pattern.chunks_mut(data_type.size()).enumerate() {
            data_type.write_f64(1.0 + (index * 37 % 101) as f64 / 16.0, element);
        }
        for chunk in self.buffers[..MOST_SOURCES].iter_mut().flat_map(|x| x.chunks_exact_mut(4096))
        {
            chunk.copy_from_slice(&pattern);
        }
    }

    /// Records what `run(sources, targets, count)` achieves at each size.
    fn row(&mut self, name: &str, case: Case, run: impl Fn(&[Operand], &[Destination], usize)) {
        self.fill(case.data_type);
        let size = case.data_type.size();
        let mut data = |i| self.data(i).wrapping_add(case.shift.map_or(0, |shift| shift(i)) * size);
        let sources: Vec<_> =
            (0..case.sources).map(|i| Operand { data: data(i), terms: 1, wide: false }).collect();
        let targets: Vec<_> = (0..case.targets)
            .map(|i| Destination {
                stream: case.stream,
                ..Destination::new(data(MOST_SOURCES + i))
            })
            .collect();

        let row = self.rows.iter().position(|row| row.0 == name).unwrap_or_else(|| {
            self.rows.push((name.to_owned(), [f64::MAX; SIZES.len()]));
            self.rows.len() - 1
        });
        for (best, bytes) in self.rows[row].1.iter_mut().zip(SIZES) {
            let count = bytes / size - usize::from(case.shift.is_some());
            let call = || run(black_box(&sources), black_box(&targets), black_box(count));
            *best = best.min(best_time(bytes, call));
        }
    }

    fn reduce(&mut self, set: InstructionSet, remark: &str, case: Case) {
        let reducer = Reducer::using(set, case.data_type, case.op, case.sources as u32);
        let name = format!("{} {}{remark}", case.data_type, case.op);
        // SAFETY: `row` passes separate buffers of `count` elements.
        self.row(&name, case, |sources, targets, count| unsafe {
            reducer.run(sources, targets, count)
        });
    }
}

/// Nanoseconds per call in the fastest of several batches, which other processes disturbed least.
fn best_time(bytes: usize, run: impl Fn()) -> f64 {
    let calls = ((4 << 20) / bytes).clamp(1, 10_000);
    let (began, mut best, mut batches) = (Instant::now(), Duration::MAX, 0);
    while batches < 2 || began.elapsed() < Duration::from_millis(8) {
        let start = Instant::now();
        (0..calls).for_each(|_| run());
        best = best.min(start.elapsed());
        batches += 1;
    }
    best.as_nanos() as f64 / calls as f64
}

/// The yardstick: nothing but loads, an addition and a store, with no tail and no care for NaNs.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
unsafe fn bare_sum(a: *const f32, b: *const f32, sum: *mut f32, count: usize) {
    use std::arch::x86_64::{_mm512_add_ps, _mm512_loadu_ps, _mm512_storeu_ps};
    for i in (0..count / 16).map(|vector| vector * 16) {
        // SAFETY: the caller vouches for `count` elements.
        unsafe {
            let vector = _mm512_add_ps(_mm512_loadu_ps(a.add(i)), _mm512_loadu_ps(b.add(i)));
            _mm512_storeu_ps(sum.add(i), vector);
        }
    }
}

fn measure(bench: &mut Bench, set: InstructionSet) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512f") {
        // SAFETY: the CPU has AVX-512, and `row` passes separate buffers of `count` elements.
        bench.row("f32 sum, bare AVX-512 loop", SUM, |from, to, count| unsafe {
            bare_sum(from[0].data.cast(), from[1].data.cast(), to[0].data.cast(), count);
        });
    }
    for &data_type in DataType::ALL {
        bench.reduce(set, "", Case { data_type, ..SUM });
    }
    for data_type in [DataType::F32, DataType::Bf16, DataType::I32] {
        for op in [Op::Avg, Op::Max] {
            bench.reduce(set, "", Case { data_type, op, ..SUM });
        }
    }
    for data_type in [DataType::F32, DataType::Bf16] {
        let sum = Case { data_type, ..SUM };
        bench.reduce(set, ", two targets", Case { targets: 2, ..sum });
        bench.reduce(set, ", four sources", Case { sources: 4, ..sum });
        bench.reduce(set, ", streamed", Case { stream: true, ..sum });
        bench.reduce(set, ", odd, misaligned alike", Case { shift: Some(|_| 1), ..sum });
        bench.reduce(set, ", odd, each misaligned", Case { shift: Some(|i| i + 1), ..sum });
    }

    let bytes = Case { data_type: DataType::U8, sources: 1, ..SUM };
    // SAFETY: `row` passes separate buffers of `count` bytes.
    bench.row("memcpy", bytes, |from, to, count| unsafe {
        to[0].data.copy_from_nonoverlapping(from[0].data, count);
    });
    for (name, case) in [("copy", bytes), ("copy, streamed", Case { stream: true, ..bytes })] {
        // SAFETY: `row` passes separate buffers of `count` bytes.
        bench.row(name, case, |from, to, count| unsafe { copy(from[0].data, to[0], count) });
    }
}

fn main() -> ExitCode {
    let plain = |name: &str| name.to_lowercase().replace('-', "");
    let wanted = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let Some(set) = InstructionSet::supported()
        .find(|set| wanted.as_ref().is_none_or(|wanted| plain(wanted) == plain(set.name())))
    else {
        let names: Vec<_> = InstructionSet::supported().map(InstructionSet::name).collect();
        eprintln!("this CPU has no {:?}, only {}", wanted.unwrap_or_default(), names.join(", "));
        return ExitCode::FAILURE;
    };

    let buffers = vec![vec![1; SIZES[4] + 8192]; MOST_SOURCES + MOST_TARGETS];
    let mut bench = Bench { buffers, rows: Vec::new() };
    (0..ROUNDS).for_each(|_| measure(&mut bench, set));

    println!("{}: two sources and one target unless said; GB/s of one operand", set.name());
    println!(
        "{:34}{:>9}{:>9}{:>9}{:>9}{:>9}",
        "", "8 B, ns", "8 KiB", "128 KiB", "2 MiB", "64 MiB"
    );
    for (name, times) in &bench.rows {
        print!("{name:34}{:9.1}", times[0]);
        SIZES
            .iter()
            .zip(times)
            .skip(1)
            .for_each(|(&bytes, time)| print!("{:9.1}", bytes as f64 / time));
        println!();
    }
    ExitCode::SUCCESS
}
