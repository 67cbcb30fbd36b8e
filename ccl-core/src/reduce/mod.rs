//! The arithmetic of one step, on the CPU. `docs/numerics.md` states the rules.

pub mod reference;

use crate::element::{DataType, Op};

/// The most sources, and the most targets, of one step.
pub const MAX_OPERANDS: usize = 8;

/// Elements that a step reads.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    /// The first element. It need not be aligned.
    pub data: *const u8,
    /// How many ranks' contributions each element holds.
    pub terms: u32,
    /// Whether the elements are unrounded accumulators, of [`DataType::wide_size`] bytes each.
    pub wide: bool,
}

/// Elements that a step writes.
#[derive(Clone, Copy, Debug)]
pub struct Destination {
    /// The first element. It need not be aligned.
    pub data: *mut u8,
    /// Whether the elements are unrounded accumulators, of [`DataType::wide_size`] bytes each.
    pub wide: bool,
    /// A hint to write past the cache. Such stores are fenced before the step returns.
    pub stream: bool,
}

/// Runs the steps of one collective.
#[derive(Clone, Copy, Debug)]
pub struct Reducer {
    data_type: DataType,
    op: Op,
    ranks: u32,
}

impl Reducer {
    /// A reducer for a collective among `ranks` ranks.
    pub fn new(data_type: DataType, op: Op, ranks: u32) -> Self {
        Self { data_type, op, ranks }
    }

    /// Folds `count` elements of the sources from left to right, and writes them to every target.
    ///
    /// # Safety
    ///
    /// There are 1 to [`MAX_OPERANDS`] sources and as many targets at most, each valid for `count`
    /// elements of its width. Only the first source may be wide, and a wide target is the only
    /// one. A target may start exactly where a source of its width does; nothing else overlaps it.
    pub unsafe fn run(&self, sources: &[Operand], targets: &[Destination], count: usize) {
        if count == 0 || targets.is_empty() {
            return;
        }
        let Self { data_type, op, ranks } = *self;
        let sources = sources.iter().map(|&Operand { data, terms, wide }| {
            let size = if wide { data_type.wide_size(op) } else { data_type.size() };
            // SAFETY: the caller vouches for `count` elements, and nothing is written yet.
            let bytes = unsafe { std::slice::from_raw_parts(data, count * size) };
            reference::Source { bytes, terms, wide }
        });
        let sources: Vec<_> = sources.collect();
        let result = reference::step(data_type, op, ranks, &sources, targets[0].wide);
        // SAFETY: the caller vouches for `count` elements in each target.
        unsafe { copy(result.as_ptr(), targets, result.len()) }
    }
}

/// Copies `bytes` bytes to every target.
///
/// # Safety
///
/// The source and the targets are valid for `bytes` bytes. A target may be the source itself;
/// nothing else overlaps it.
pub unsafe fn copy(source: *const u8, targets: &[Destination], bytes: usize) {
    for target in targets {
        // SAFETY: the caller vouches for both ranges.
        unsafe { target.data.copy_from(source, bytes) }
    }
}
