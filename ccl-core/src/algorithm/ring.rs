//! Rings and chains. They visit the ranks host by host, so they enter and leave each host once.

use std::ops::Range;

use super::job::{Job, outputs};
use super::script::{Script, Spot, input, output, peer};

pub fn all_reduce(job: &Job, script: &mut Script) {
    let ring = Ring(job);
    let chunk = |rank| job.chunk(rank, job.ranks);
    ring.reduce(script, chunk, outputs(chunk(job.rank).start, [ring.next()]));
    ring.pass_on(script, chunk);
}

pub fn reduce_scatter(job: &Job, script: &mut Script) {
    Ring(job).reduce(script, |rank| job.share(rank), [output(job.window.start)]);
}

pub fn all_gather(job: &Job, script: &mut Script) {
    let ring = Ring(job);
    let mine = job.share(job.rank);
    script.lend(mine.len(), input(job.window.start), outputs(mine.start, [ring.next()]));
    ring.pass_on(script, |rank| job.share(rank));
}

/// A chain that starts at the root.
pub fn broadcast(job: &Job, script: &mut Script) {
    let (ring, at, len) = (Ring(job), job.window.start, job.window.len());
    let source = if job.rank == job.root { input(at) } else { peer(ring.behind(1)) };
    let next = Some(ring.next()).filter(|&next| next != job.root);
    script.lend(len, source, outputs(at, next));
}

/// A chain that ends at the root.
pub fn reduce(job: &Job, script: &mut Script) {
    let (ring, at, len) = (Ring(job), job.window.start, job.window.len());
    let position = |rank| job.topology.position_of(rank);
    let before = (position(job.rank) + job.ranks - position(job.root) - 1) % job.ranks;
    let target = if job.rank == job.root { output(at) } else { peer(ring.next()) };
    if before == 0 {
        script.lend(len, input(at), [target]);
    } else {
        script.reduce(len, [peer(ring.behind(1)).holding(before), input(at)], [target]);
    }
}

struct Ring<'a>(&'a Job<'a>);

impl Ring<'_> {
    fn behind(&self, hops: usize) -> usize {
        let Job { rank, ranks, topology, .. } = *self.0;
        topology.rank_at((topology.position_of(rank) + ranks - hops) % ranks)
    }

    fn next(&self) -> usize {
        self.behind(self.0.ranks - 1)
    }

    /// Each rank's chunk starts just after that rank, and comes round to it fully reduced.
    fn reduce(
        &self,
        script: &mut Script,
        chunk: impl Fn(usize) -> Range<usize>,
        result: impl IntoIterator<Item = Spot>,
    ) {
        let (from, to, ranks) = (peer(self.behind(1)), peer(self.next()), self.0.ranks);
        let first = chunk(self.behind(1));
        script.lend(first.len(), input(first.start), [to]);
        for hop in 2..ranks {
            let chunk = chunk(self.behind(hop));
            script.reduce(chunk.len(), [from.holding(hop - 1), input(chunk.start)], [to]);
        }
        let mine = chunk(self.0.rank);
        script.reduce(mine.len(), [from.holding(ranks - 1), input(mine.start)], result);
    }

    /// Stores the other ranks' chunks, and passes each on unless it came from the next rank.
    fn pass_on(&self, script: &mut Script, chunk: impl Fn(usize) -> Range<usize>) {
        for hop in 1..self.0.ranks {
            let chunk = chunk(self.behind(hop));
            let next = (hop + 1 < self.0.ranks).then(|| self.next());
            script.copy(chunk.len(), peer(self.behind(1)), outputs(chunk.start, next));
        }
    }
}
