//! The sixteen barriers of a block.

use super::races::{Clock, Races};
use super::warp::{State, Warp};
use super::{Register, each};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tally {
    Count,
    All,
    Any,
}

/// Some lanes of a warp reaching a barrier.
#[derive(Clone, Copy, Default)]
pub struct Arrival {
    pub number: usize,
    /// How many threads it waits for; `None` for all that have not exited.
    pub threads: Option<u32>,
    /// Whether the whole warp must use one instruction.
    pub aligned: bool,
    pub waits: bool,
    /// For `bar.red`: the lanes that voted yes, and what becomes of the votes.
    pub votes: u32,
    pub tally: Option<(Tally, Register)>,
}

#[derive(Default)]
pub struct Barrier {
    /// For each warp, the lanes that have arrived and their votes.
    arrived: [(u32, u32); 32],
    threads: Option<u32>,
    clock: Clock,
}

impl Barrier {
    pub fn arrive(&mut self, warp: usize, lanes: u32, arrival: &Arrival, races: &mut Races) {
        self.arrived[warp].0 |= lanes;
        self.arrived[warp].1 += arrival.votes;
        self.threads = arrival.threads;
        races.release(warp, &mut self.clock);
    }

    /// Lets the warps go if enough of them have arrived with all their lanes, and returns which went.
    pub fn open(&mut self, number: usize, warps: &mut [Warp], races: &mut Races) -> u32 {
        let (mut complete, mut missing) = (0u32, false);
        for (index, (warp, (lanes, _))) in warps.iter().zip(self.arrived).enumerate() {
            complete |= u32::from(lanes != 0 && warp.live & !lanes == 0) << index;
            missing |= warp.live & !lanes != 0;
        }
        if complete == 0
            || self.threads.map_or(missing, |threads| 32 * complete.count_ones() < threads)
        {
            return 0;
        }
        let (mut voters, mut votes) = (0, 0);
        for (lanes, yes) in each(complete).map(|index| std::mem::take(&mut self.arrived[index])) {
            (voters, votes) = (voters + lanes.count_ones(), votes + yes);
        }
        for index in each(complete) {
            let Warp { groups, storage, .. } = &mut warps[index];
            for group in groups {
                let State::Barrier(waits_at, tally) = group.state else { continue };
                if usize::from(waits_at) != number {
                    continue;
                }
                group.state = State::Ready;
                let Some((kind, register)) = tally else { continue };
                let row = &mut storage.registers[register.0 as usize];
                match kind {
                    Tally::Count => each(group.mask).for_each(|lane| row[lane] = votes.into()),
                    _ if votes == voters || kind == Tally::Any && votes > 0 => {
                        row[0] |= u64::from(group.mask)
                    }
                    _ => row[0] &= !u64::from(group.mask),
                }
            }
        }
        races.acquire(complete, &self.clock);
        complete
    }
}
