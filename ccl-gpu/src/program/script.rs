//! A plan, and all else that the kernel must know to walk it.

use std::collections::BTreeMap;
use std::ops::Range;

use ccl_core::algorithm::Planner;
use ccl_core::call::{Call, Collective, Signature};
use ccl_core::element::{DataType, Op};
use ccl_core::plan::{Lane, Phase, Place, Plan, Source, Step, Target};
use smallvec::smallvec;

use super::arithmetic::Arithmetic;

/// The unit of the kernel's loops.
pub const PACK_BYTES: usize = 16;
/// A block is worth starting for this much local work.
const BYTES_PER_BLOCK: usize = 64 << 10;
/// The kernel counts a slice's bytes in 32 bits, with room for wide accumulators.
pub const LONGEST_SLICE: usize = 1 << 26;

pub enum Signatures {
    Same(Signature),
    /// By lane and phase.
    PerPhase(Vec<Vec<Signature>>),
}

pub struct Script {
    pub plan: Plan,
    pub arithmetic: Arithmetic,
    /// Without their sequence number.
    pub signatures: Signatures,
    pub point_to_point: bool,
    /// Whether the plan's offsets are addresses, so that it serves for one launch only.
    pub is_absolute: bool,
    /// The bytes of the output that become NaN if the launch fails.
    pub spoiled: Vec<Range<usize>>,
}

impl Script {
    pub fn collective(planner: &Planner, rank: usize, call: &Call, in_place: bool) -> Self {
        let ranks = planner.topology().ranks();
        let output = 0..call.shares(rank, ranks).1 * call.count * call.data_type.size();
        // The root of a broadcast in place receives nothing, and its weights are worth keeping.
        let only_sends = in_place && call.collective == Collective::Broadcast && rank == call.root;
        Self {
            plan: planner.plan(call, in_place),
            arithmetic: Arithmetic { data_type: call.data_type, op: call.op, ranks },
            signatures: Signatures::Same(Signature::new(0, call).on_device()),
            point_to_point: false,
            is_absolute: false,
            spoiled: (call.data_type.is_float() && !only_sends)
                .then_some(output)
                .into_iter()
                .collect(),
        }
    }

    /// Folds `count` elements at each of the `inputs` into `output`, with no link. `room` is the
    /// scratch memory that all its `blocks` may use.
    pub fn local(
        call: (DataType, Op),
        inputs: &[usize],
        output: usize,
        count: usize,
        blocks: usize,
        room: usize,
    ) -> Self {
        let (data_type, op) = call;
        let bytes = count * data_type.size();
        let is_aligned =
            inputs.iter().chain([&output]).all(|address| address.is_multiple_of(PACK_BYTES));
        let lanes = (bytes / BYTES_PER_BLOCK).clamp(1, blocks);
        let slice =
            if is_aligned { LONGEST_SLICE } else { 1 << (room / lanes / inputs.len() / 2).ilog2() };
        let step = |range: Range<usize>| Step {
            len: range.len(),
            sources: inputs
                .iter()
                .map(|input| Source { place: Place::Input(input + range.start), terms: 1 })
                .collect(),
            targets: smallvec![Target { place: Place::Output(output + range.start), lands: None }],
            lends: false,
        };
        let lane = |index| {
            let range = part(bytes, index, lanes);
            // A partial pack goes alone, so that nothing else is staged for its sake.
            let whole = range.end - range.len() % PACK_BYTES;
            let steps = [range.start..whole, whole..range.end]
                .into_iter()
                .filter(|range| !range.is_empty());
            Lane {
                phases: steps.map(|range| Phase { slice, steps: vec![step(range)] }).collect(),
                ..Lane::default()
            }
        };
        let lanes = (0..lanes).map(lane).filter(|lane| !lane.phases.is_empty()).collect();
        Self {
            plan: Plan { algorithm: "local", lanes, ..Plan::default() },
            arithmetic: Arithmetic { data_type, op, ranks: inputs.len() },
            signatures: Signatures::Same(Signature::default()),
            point_to_point: false,
            is_absolute: true,
            spoiled: data_type.is_float().then_some(output..output + bytes).into_iter().collect(),
        }
    }

    /// The bytes in one unit of the plan's offsets and lengths.
    pub fn unit(&self) -> usize {
        if self.is_absolute { 1 } else { self.arithmetic.data_type.size() }
    }

    /// The bytes that it sends to each peer, and receives from it.
    pub fn traffic(&self) -> BTreeMap<usize, [u64; 2]> {
        let mut traffic = BTreeMap::<_, [u64; 2]>::new();
        for step in
            self.plan.lanes.iter().flat_map(|lane| &lane.phases).flat_map(|phase| &phase.steps)
        {
            let sent = step.targets.iter().filter_map(|target| Some((target.place.link()?, 0)));
            let received = step.sources.iter().filter_map(|source| Some((source.place.link()?, 1)));
            for (route, direction) in sent.chain(received) {
                traffic.entry(self.plan.routes[route].peer).or_default()[direction] +=
                    (step.len * self.unit()) as u64;
            }
        }
        traffic
    }

    /// Whether a step moves bytes without arithmetic. With no link, a lone source is there to be scaled.
    pub fn copies(&self, step: &Step) -> bool {
        step.is_copy() && !(self.is_absolute && self.arithmetic.op == Op::Prod)
    }
}

/// One of `parts` nearly equal parts of `bytes`, each starting on a cache line.
pub fn part(bytes: usize, index: usize, parts: usize) -> Range<usize> {
    let size = bytes.div_ceil(parts).next_multiple_of(128);
    (index * size).min(bytes)..((index + 1) * size).min(bytes)
}
