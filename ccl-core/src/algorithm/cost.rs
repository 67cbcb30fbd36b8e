//! The cost model: how a profile is cut into slices and lanes, and how long that should take.
//!
//! It uses only the arithmetic that IEEE 754 fixes, so that all machines agree on its results.

use super::profile::{Flow, Leg, Profile};
use super::tuning::{
    COLD_MESSAGE_NS, CONTEXT_SWITCH_NS, LANES_PER_SLOT, MAX_DEPTH, MAX_LANES, MAX_PACKED,
    MIN_SLICE_BYTES, REVISIT_FACTOR, Reach,
};
use super::{Algorithm, Tuning};

/// What the model predicts of one algorithm, for its busiest rank.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Estimate {
    pub algorithm: Algorithm,
    /// Messages that must follow one another.
    pub hops: usize,
    pub peers: usize,
    /// Bytes within the host, in the busier direction.
    pub near_bytes: usize,
    /// Bytes between hosts, in the busier direction.
    pub far_bytes: usize,
    pub time_ns: f64,
    /// The typical error of a sum of 16- or 8-bit floats, as a multiple of that of rounding once.
    pub error: f64,
}

/// How a call is cut up.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    /// How often the slots of near and of far links are halved.
    pub halvings: [u8; 2],
    pub slice_bytes: usize,
    pub lanes: usize,
    /// Strands per lane.
    pub depth: usize,
}

impl Cut {
    /// `None` if the profile needs too much scratch memory.
    pub fn of(profile: &Profile, tuning: &Tuning) -> Option<Self> {
        let (mut slice_bytes, mut slots, mut halvings) = (usize::MAX, usize::MAX, [0; 2]);
        for reach in [Reach::Near, Reach::Far] {
            let (link, peers) = (tuning.link(reach), profile.peers[reach as usize]);
            halvings[reach as usize] = link.halvings(peers, tuning.receive_budget);
            if peers > 0 {
                let geometry = link.halved(halvings[reach as usize]);
                slice_bytes = slice_bytes.min(geometry.slot_bytes());
                if profile.flow == Flow::Lockstep {
                    slice_bytes = slice_bytes.min(link.cached_slice(peers));
                }
                slots = slots.min(geometry.slots());
            }
        }
        let longest = profile.legs.iter().map(|leg| leg.bytes).max().unwrap_or(0);
        let lanes = longest / (slice_bytes / LANES_PER_SLOT);
        let lanes = lanes.clamp(1, tuning.lanes.clamp(1, MAX_LANES));
        let whole = Self { halvings, slice_bytes, lanes: 1, depth: 1 };
        match profile.flow {
            // Half the slots stay free for the steps that answer.
            Flow::Lockstep => {
                let depth = (longest / lanes).div_ceil(slice_bytes);
                Some(Self { lanes, depth: depth.clamp(1, MAX_DEPTH.min(slots / 2)), ..whole })
            }
            Flow::Pipeline => {
                let best = pipeline_slice(profile, tuning, longest / lanes);
                Some(Self { lanes, slice_bytes: slice_bytes.min(best), ..whole })
            }
            Flow::Whole => Some(whole),
            Flow::Packed(bytes) => (bytes <= MAX_PACKED.0
                && bytes.div_ceil(slice_bytes) <= MAX_PACKED.1)
                .then_some(whole),
        }
    }
}

/// Balances the cost of more messages against the time that the pipeline takes to fill.
fn pipeline_slice(profile: &Profile, tuning: &Tuning, bytes: usize) -> usize {
    if tuning.ranks_per_core > 1 {
        return usize::MAX;
    }
    let links = profile.legs.iter().map(|leg| (leg, tuning.link(leg.reach)));
    let per_message = links.clone().map(|(_, link)| link.per_message_ns).fold(0.0, f64::max);
    let fill: f64 = links.map(|(leg, link)| leg.hops as f64 / link.bytes_per_ns).sum();
    let best = (bytes as f64 * per_message / fill).sqrt() as usize;
    best.clamp(MIN_SLICE_BYTES, 1 << 30).next_power_of_two()
}

pub fn estimate(
    algorithm: Algorithm,
    profile: &Profile,
    cut: Cut,
    tuning: &Tuning,
    roundings: f64,
) -> Estimate {
    let crowd = tuning.ranks_per_core.max(1) as f64;
    let (switch_ns, cold_ns) =
        if crowd > 1.0 { (crowd * CONTEXT_SWITCH_NS, COLD_MESSAGE_NS) } else { (0.0, 0.0) };
    let (mut waiting, mut work, mut bytes) = (0.0, [0.0; 2], [0_usize; 2]);
    for leg in &profile.legs {
        let link = tuning.link(leg.reach);
        let slices = leg.bytes.div_ceil(cut.slice_bytes).max(1);
        let message_ns = slices as f64 * (link.per_message_ns + cold_ns);
        let bytes_ns = leg.bytes as f64 * slowdown(leg, profile, tuning) / link.bytes_per_ns;
        let transfer = message_ns + bytes_ns;
        let busiest =
            if leg.is_one_way { message_ns / 2.0 + bytes_ns * link.one_way } else { transfer };
        let busy = leg.transfers as f64 * busiest.max(transfer * crowd * leg.spread);
        let hops = leg.hops as f64;
        let switches = hops * switch_ns;
        let turns = slices.div_ceil(cut.lanes * cut.depth) as f64;

        waiting += hops * link.latency_ns + switches;
        work[leg.reach as usize] += match profile.flow {
            // Later slices hide their latency behind the other strands, if those have enough to do.
            Flow::Lockstep | Flow::Whole | Flow::Packed(_) => {
                busy.max((turns - 1.0) * hops * link.latency_ns) + (turns - 1.0) * switches
            }
            Flow::Pipeline => busy + (hops - 1.0).max(0.0) * transfer / slices as f64,
        };
        let sum = &mut bytes[leg.reach as usize];
        *sum = sum.saturating_add(leg.transfers.saturating_mul(leg.bytes));
    }
    let [near, far] = work;
    Estimate {
        algorithm,
        hops: profile.legs.iter().map(|leg| leg.hops).sum(),
        peers: profile.peers.iter().sum(),
        near_bytes: bytes[0],
        far_bytes: bytes[1],
        error: (1.0 + roundings).sqrt(),
        time_ns: waiting
            + if profile.overlaps && crowd == 1.0 { near.max(far) } else { near + far },
    }
}

/// How many times as long as one flow's the leg's bytes take.
fn slowdown(leg: &Leg, profile: &Profile, tuning: &Tuning) -> f64 {
    let link = tuning.link(leg.reach);
    let sharers = match leg.reach {
        Reach::Near => 1.0,
        Reach::Far => (leg.flows as f64 / tuning.nics_per_host.max(1) as f64).max(1.0),
    };
    let contention = 1.0 + link.contention * f64::from((leg.at_once / 2).max(1).ilog2());
    sharers
        * contention
        * if profile.revisited_bytes > link.cached_bytes { REVISIT_FACTOR } else { 1.0 }
}
