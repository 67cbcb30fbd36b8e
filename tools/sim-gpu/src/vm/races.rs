//! Finds missing barriers: two threads touch the same shared memory, one writes, and nothing orders them.
//!
//! Each warp has a vector clock. Each word remembers its last writer and two of its readers, so a race among
//! many readers may need another seed to show.

use std::fmt;

use super::access::Access;
use super::each;
use crate::error::{Result, bail};

/// Words are tracked in pages of this many, made at first use.
const PAGE: usize = 64;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Accessor {
    pub warp: u8,
    /// `None` for several lanes at once.
    pub lane: Option<u8>,
}

impl fmt::Display for Accessor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.lane {
            Some(lane) => write!(f, "thread {}", 32 * u32::from(self.warp) + u32::from(lane)),
            None => write!(f, "warp {}", self.warp),
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Record {
    by: Accessor,
    /// A bit for each byte of the word.
    bytes: u8,
    strong: bool,
    time: u32,
}

#[derive(Clone, Copy, Default)]
struct Word {
    write: Record,
    reads: [Record; 2],
}

/// For each warp, how many of its epochs are known to be over.
pub type Clock = [u32; 32];

pub struct Races {
    pages: Vec<Option<Box<[Word; PAGE]>>>,
    clocks: Vec<Clock>,
    /// What has been published by volatile or atomic writes to shared memory.
    published: Option<Clock>,
}

impl Races {
    pub fn new(shared_bytes: usize, warps: usize) -> Self {
        Self {
            pages: vec![None; shared_bytes.div_ceil(4 * PAGE)],
            clocks: vec![[0; 32]; warps],
            published: None,
        }
    }

    /// Ends the warp's epoch, and adds all it knows to `clock`.
    pub fn release(&mut self, warp: usize, clock: &mut Clock) {
        self.end_epoch(warp);
        join(clock, &self.clocks[warp]);
    }

    pub fn acquire(&mut self, warps: u32, clock: &Clock) {
        each(warps).for_each(|warp| join(&mut self.clocks[warp], clock));
    }

    /// Orders the lanes of one warp.
    pub fn end_epoch(&mut self, warp: usize) {
        self.clocks[warp][warp] += 1;
    }

    pub fn access(
        &mut self,
        by: Accessor,
        offset: usize,
        Access { size, writes, strong }: Access,
    ) -> Result {
        let warp = usize::from(by.warp);
        let clock = &self.clocks[warp];
        let now = Record {
            by,
            bytes: (((1u32 << size.min(4)) - 1) << (offset % 4)) as u8,
            strong,
            time: clock[warp],
        };
        let conflicts = |earlier: &Record| {
            let unordered =
                earlier.time >= clock[usize::from(earlier.by.warp % 32)] && earlier.by != by;
            unordered && earlier.bytes & now.bytes != 0 && !(strong && earlier.strong)
        };
        let page =
            self.pages[offset / 4 / PAGE].get_or_insert_with(|| Box::new([Word::default(); PAGE]));
        for word in &mut page[offset / 4 % PAGE..][..size.div_ceil(4)] {
            // Lanes that all write one word do so to agree on a value, and then may read it.
            let agreed = || {
                word.write.by.lane.is_none()
                    && (word.write.by.warp == by.warp || writes && by.lane.is_none())
            };
            if conflicts(&word.write) && !agreed() {
                return race(by, writes, offset, word.write.by, "wrote");
            }
            if writes {
                if let Some(read) = word.reads.iter().find(|read| conflicts(read)) {
                    return race(by, writes, offset, read.by, "read");
                }
                word.write = now;
            } else {
                word.reads = [now, word.reads[usize::from(word.reads[0].by == by)]];
            }
        }
        // A flag in shared memory is given the benefit of the doubt: as if it came with its fences.
        if strong && let Some(published) = self.published {
            self.acquire(1 << warp, &published);
        }
        if strong && writes {
            self.end_epoch(warp);
            self.published = Some(self.clocks[warp]);
        }
        Ok(())
    }
}

#[cold]
fn race(by: Accessor, writes: bool, offset: usize, other: Accessor, did: &str) -> Result {
    let does = if writes { "writes" } else { "reads" };
    bail!(
        LaunchFailed,
        "missing barrier: {by} {does} byte {offset} of shared memory, which {other} {did}"
    )
}

fn join(into: &mut Clock, other: &Clock) {
    into.iter_mut().zip(other).for_each(|(own, other)| *own = (*own).max(*other));
}
