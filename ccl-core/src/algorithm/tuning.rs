//! Every number that shapes a plan or a choice.

use super::AlgorithmChoice;
use crate::plan::Route;
use crate::transport::Geometry;

/// The most data-parallel lanes of a plan.
pub const MAX_LANES: usize = 1 << LANE_BITS;
/// A channel's low bits are its lane. The others say how often its slots are halved.
const LANE_BITS: u32 = 5;
const MAX_HALVINGS: u8 = u8::MAX >> LANE_BITS;

/// What it costs a core to turn from one rank to another.
pub(super) const CONTEXT_SWITCH_NS: f64 = 1500.0;
/// What a message costs more after that, with its lines and pages out of the nearest caches.
pub(super) const COLD_MESSAGE_NS: f64 = 160.0;
/// How much longer bytes take that a later phase must fetch from memory again.
pub(super) const REVISIT_FACTOR: f64 = 1.4;
/// The share of its time that an algorithm must save to be preferred to a more exact one.
pub(super) const EXACTNESS_MARGIN: f64 = 0.03;
/// Each peer costs a descriptor and a handshake, so the model avoids having more than this.
pub(super) const MAX_PEERS: usize = 32;
/// A share of at most this size is sent without waiting for the receiver's leave.
pub(super) const EAGER_BYTES: usize = 8 << 10;
/// A lane is worth having for this fraction of a slot in each transfer.
pub(super) const LANES_PER_SLOT: usize = 4;
/// The most slices that a lane sends ahead on a link before it awaits an answer.
pub(super) const MAX_DEPTH: usize = 4;
/// Pipelines gain nothing from slices shorter than this.
pub(super) const MIN_SLICE_BYTES: usize = 16 << 10;
/// The largest buffer, in bytes and in slots, that an algorithm may repack in scratch memory.
pub(super) const MAX_PACKED: (usize, usize) = (2 << 20, 64);
/// How many times larger than the smallest host the largest may be, for rails to be of use.
pub(super) const MAX_IMBALANCE: usize = 16;

/// The speed and the ring size of one kind of link.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinkModel {
    /// From publishing a short message until the peer sees it.
    pub latency_ns: f64,
    /// The processor's time for sending one message and receiving one.
    pub per_message_ns: f64,
    /// In each direction at once. Between hosts, that of one NIC.
    pub bytes_per_ns: f64,
    /// The time of only sending or only receiving a byte, over that of doing both. It is below 1 where the
    /// processor does the copying.
    pub one_way: f64,
    /// The share of time that is added whenever the ranks that exchange all at once double, beyond two.
    pub contention: f64,
    /// How many bytes of incoming slots or partial results a rank can keep in the cache.
    pub cached_bytes: usize,
    /// The size of a slot, unless a rank has too many peers for that.
    pub slot_bytes: usize,
    /// Slots in a ring. Fewer than two count as two.
    pub slots: usize,
}

impl LinkModel {
    /// Processes on one host, as measured by `benches/algorithms`.
    pub const SHARED_MEMORY: Self = Self {
        latency_ns: 200.0,
        per_message_ns: 80.0,
        bytes_per_ns: 14.0,
        one_way: 0.7,
        contention: 0.0,
        cached_bytes: 3 << 19,
        slot_bytes: 128 << 10,
        slots: 4,
    };
    /// The kernel's TCP on a fast network.
    pub const TCP: Self = Self {
        latency_ns: 8000.0,
        per_message_ns: 5000.0,
        bytes_per_ns: 2.5,
        one_way: 1.0,
        contention: 0.4,
        cached_bytes: usize::MAX,
        slot_bytes: 256 << 10,
        slots: 4,
    };
    /// The same within a host, where the sender's processor does the network's work too.
    pub const LOOPBACK: Self = Self {
        latency_ns: 1000.0,
        per_message_ns: 6000.0,
        bytes_per_ns: 3.8,
        one_way: 0.85,
        cached_bytes: Self::SHARED_MEMORY.cached_bytes,
        ..Self::TCP
    };
    /// RoCE or InfiniBand at 200 Gbit/s.
    pub const RDMA: Self = Self {
        latency_ns: 4000.0,
        per_message_ns: 400.0,
        bytes_per_ns: 24.0,
        one_way: 1.0,
        contention: 0.0,
        cached_bytes: usize::MAX,
        slot_bytes: 256 << 10,
        slots: 4,
    };
    /// GPUs that map each other's memory.
    pub const GPU_PEER: Self = Self {
        latency_ns: 2000.0,
        per_message_ns: 500.0,
        bytes_per_ns: 150.0,
        slot_bytes: 128 << 10,
        ..Self::RDMA
    };

    /// The ring behind a route of this kind.
    pub(super) fn geometry(&self, route: Route) -> Geometry {
        self.halved(route.channel >> LANE_BITS)
    }

    pub(super) fn halved(&self, halvings: u8) -> Geometry {
        Geometry::new(self.slots.max(2), (self.slot_bytes >> halvings).max(1))
    }

    /// The longest slice with which the slots from `peers` peers stay in the cache.
    pub(super) fn cached_slice(&self, peers: usize) -> usize {
        let share = self.cached_bytes / (peers * self.halved(0).slots()).max(1);
        1 << share.max(MIN_SLICE_BYTES).ilog2()
    }

    /// How often slots must be halved for the rings from `peers` peers to fit `budget`.
    pub(super) fn halvings(&self, peers: usize, budget: usize) -> u8 {
        let fits = |&halvings: &u8| peers * self.halved(halvings).payload_bytes() <= budget;
        (0..MAX_HALVINGS).find(fits).unwrap_or(MAX_HALVINGS)
    }
}

/// Links with equal slots share a channel, whichever algorithm uses them.
pub(super) fn channel(lane: usize, halvings: u8) -> u8 {
    halvings << LANE_BITS | lane as u8
}

/// What the planner knows of the machine and the user's wishes. It is the same on all ranks.
#[derive(Clone, Debug, PartialEq)]
pub struct Tuning {
    /// Links within a host.
    pub near: LinkModel,
    /// Links between hosts.
    pub far: LinkModel,
    /// How many links of the `far` model's speed a host has.
    pub nics_per_host: usize,
    /// The most data-parallel lanes worth using, up to [`MAX_LANES`].
    pub lanes: usize,
    /// More than 1 where ranks share cores, so that waiting for a peer costs context switches.
    pub ranks_per_core: usize,
    /// The algorithms that may be used.
    pub choice: AlgorithmChoice,
    /// Whether floats are reduced in rank order and rounded once.
    pub reproducible: bool,
    /// How many ranks of other hosts may send large shares to one rank at a time.
    pub senders_per_receiver: usize,
    /// Bytes of incoming slots that one lane of one algorithm may have, near and far each.
    pub receive_budget: usize,
    /// Beyond this many bytes, the model picks no all_reduce that swaps whole buffers.
    /// The model counts no arithmetic, so it cannot see that two ranks halve theirs by taking a share
    /// each, and then need no staging in place either.
    pub one_shot_limit: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            near: LinkModel::SHARED_MEMORY,
            far: LinkModel::TCP,
            nics_per_host: 1,
            lanes: 1,
            ranks_per_core: 1,
            choice: AlgorithmChoice::default(),
            reproducible: false,
            senders_per_receiver: 4,
            receive_budget: 4 << 20,
            one_shot_limit: 128 << 10,
        }
    }
}

/// Whether a link stays within a host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reach {
    Near,
    Far,
}

impl Tuning {
    pub(super) fn link(&self, reach: Reach) -> &LinkModel {
        match reach {
            Reach::Near => &self.near,
            Reach::Far => &self.far,
        }
    }
}
