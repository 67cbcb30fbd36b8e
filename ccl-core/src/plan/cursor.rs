//! Unrolls a lane's loops.

use super::{Lane, Step};

/// One round of one step.
#[derive(Clone, Copy, Debug)]
pub struct Action<'a> {
    pub step: &'a Step,
    /// Elements that earlier rounds covered. Add it to input, output and landing offsets.
    pub start: usize,
    /// Elements that this round covers.
    pub len: usize,
}

/// A position in a lane. No phase of the lane may be empty.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cursor {
    phase: usize,
    step: usize,
    start: usize,
}

impl Cursor {
    /// What the lane does next, or `None` when it has finished.
    #[inline(always)]
    pub fn action<'a>(&self, lane: &'a Lane) -> Option<Action<'a>> {
        let phase = lane.phases.get(self.phase)?;
        let step = &phase.steps[self.step];
        Some(Action { step, start: self.start, len: (step.len - self.start).min(phase.slice) })
    }

    /// Moves past the current action.
    #[inline(always)]
    pub fn advance(&mut self, lane: &Lane) {
        let phase = &lane.phases[self.phase];
        let first_with_work = |from: usize, start: usize| {
            (from..phase.steps.len()).find(|&step| start == 0 || phase.steps[step].len > start)
        };
        let next_round = self.start + phase.slice;
        *self = if let Some(step) = first_with_work(self.step + 1, self.start) {
            Self { step, ..*self }
        } else if let Some(step) = first_with_work(0, next_round) {
            Self { phase: self.phase, step, start: next_round }
        } else {
            Self { phase: self.phase + 1, step: 0, start: 0 }
        };
    }
}
