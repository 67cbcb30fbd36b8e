//! Bruck's exchanges: in level `k` every rank sends to the one 2^k away, for any number of ranks.

use std::ops::Range;

use super::job::Job;
use super::script::{Script, input, output, peer, scratch};

/// A rank that holds the `held` shares from its own on gets as many again from `held` ranks ahead.
pub fn all_gather(job: &Job, script: &mut Script) {
    let Job { rank, ranks, count, .. } = *job;
    // Shares wrap round the end of the output, so they make two ranges.
    let ranges = |first: usize, shares: usize| {
        let end = first + shares;
        [first * count..end.min(ranks) * count, 0..end.saturating_sub(ranks) * count]
    };
    script.copy(count, input(0), [output(rank * count)]);
    for held in distances(ranks) {
        let (to, from) = ((rank + ranks - held) % ranks, (rank + held) % ranks);
        let shares = held.min(ranks - held);
        for range in ranges(rank, shares) {
            script.lend(range.len(), output(range.start), [peer(to).landing(range.start)]);
        }
        ranges(from, shares).into_iter().for_each(|range| script.receive(from, range));
        script.next_phase();
    }
}

/// A share that has `d` ranks to go lies at index `d` of the scratch memory, wherever it is, and
/// travels in the levels of `d`'s bits.
pub fn all_to_all(job: &Job, script: &mut Script) {
    let Job { rank, ranks, count, .. } = *job;
    let parcel = ranks * count;
    script.copy((ranks - rank) * count, input(rank * count), [scratch(0)]);
    script.copy(rank * count, input(0), [scratch((ranks - rank) * count)]);
    script.next_phase();

    for bit in distances(ranks) {
        // The runs of shares that travel, and where each lies in the parcel.
        let runs = (bit..ranks).step_by(2 * bit).enumerate().map(|(index, first)| {
            let run: Range<usize> = first * count..ranks.min(first + bit) * count;
            (run, parcel + index * bit * count)
        });
        let len = runs.clone().map(|(run, _)| run.len()).sum();
        for (run, packed) in runs.clone() {
            script.copy(run.len(), scratch(run.start), [scratch(packed)]);
        }
        script.next_phase();
        script.copy(len, scratch(parcel), [peer((rank + bit) % ranks)]);
        script.copy(len, peer((rank + ranks - bit) % ranks), [scratch(parcel)]);
        script.next_phase();
        for (run, packed) in runs {
            script.copy(run.len(), scratch(packed), [scratch(run.start)]);
        }
        script.next_phase();
    }

    for distance in 0..ranks {
        let sender = (rank + ranks - distance) % ranks;
        script.copy(count, scratch(distance * count), [output(sender * count)]);
    }
}

fn distances(ranks: usize) -> impl Iterator<Item = usize> {
    (0..ranks.next_power_of_two().ilog2()).map(|level| 1 << level)
}
