//! Allocates and maps, once, all that launches will need.

use std::sync::Arc;
use std::time::Duration;

use ccl_core::algorithm::{LinkModel, MAX_LANES, Planner, Topology, Tuning};
use ccl_core::reduce::MAX_OPERANDS;
use ccl_core::transport::Geometry;
use serde::{Deserialize, Serialize};

use crate::budget::Blocks;
use crate::deferred::{self, Hold};
use crate::driver::Usage;
use crate::heap::Heap;
use crate::layout::STATE_BYTES;
use crate::links::{Cells, Neighbours};
use crate::memory::{self, Owned};
use crate::program::Workspace;
use crate::sharing::{Importers, OpenFile, Presence, process_id};
use crate::status::Status;
use crate::team::{Meeting, agree, share};
use crate::{Driver, Error, Network, Result};

/// A send spreads over this many lanes at most. Its receive needs as many blocks again.
const POINT_TO_POINT_LANES: usize = 8;
/// Twice what the planner allows itself, since it counts elements.
const SCRATCH_BYTES: usize = 4 << 20;

/// How an executor is set up.
#[derive(Clone, Debug)]
pub struct Settings {
    /// This rank.
    pub rank: usize,
    /// The same on all ranks.
    pub topology: Arc<Topology>,
    /// The same on all ranks, but for `lanes`, which is the most blocks that a launch may take.
    pub tuning: Tuning,
    /// Whether the ranks of a host reach each other without a transport. The same on all ranks.
    pub local_links: bool,
    /// Whether they may map each other's GPU memory.
    pub peer_access: bool,
    /// Whether the transport can use GPU memory.
    pub gpu_direct: bool,
    /// The most bytes for the rings of network links.
    pub arena_bytes: usize,
    /// How long the host waits for a GPU on which nothing ends.
    pub timeout: Duration,
    /// Whether threads outnumber cores, so that polling should give way.
    pub crowded: bool,
}

impl Settings {
    /// The blocks of a launch, unless the user says otherwise.
    pub const DEFAULT_BLOCKS: usize = 16;
    /// The most blocks that a user can ask for.
    pub const MAX_BLOCKS: usize = MAX_LANES;
    /// The default of [`arena_bytes`](Self::arena_bytes).
    pub const DEFAULT_ARENA_BYTES: usize = 384 << 20;
    /// A block takes some microseconds to fill such a slot, which hides the fence that follows it.
    pub const PEER_LINK: LinkModel = LinkModel { slot_bytes: 256 << 10, ..LinkModel::GPU_PEER };
}

#[derive(Serialize, Deserialize)]
struct Hello {
    process: (u32, u64),
    gpu: [u8; 16],
    presence: OpenFile,
}

/// All that launches use. Fields are dropped, and so released, in this order.
pub struct Resources {
    pub driver: Arc<dyn Driver>,
    pub planner: Arc<Planner>,
    pub point_to_point_lanes: usize,
    pub neighbours: Neighbours,
    pub network: Arc<Network>,
    pub status: Status,
    pub heap: Arc<Heap>,
    /// The kernel's state, its copy of a program, and its workspace.
    memory: Owned,
    pub program_bytes: usize,
    workspace_bytes: usize,
    pub blocks: Blocks,
    pub importers: Importers,
    _presence: Presence,
}

impl Resources {
    /// All ranks call this together. The hold is for as long as they launch.
    pub fn new(
        meeting: &mut dyn Meeting,
        driver: Result<Arc<dyn Driver>>,
        settings: &Settings,
    ) -> Result<(Self, Option<Hold>)> {
        let (rank, ranks) = (settings.rank, settings.topology.ranks());
        let presence = Presence::new()
            .map_err(|error| Error::Device(format!("cannot create a file: {error}")));
        let hello = match (&driver, &presence) {
            (Ok(driver), Ok((_, presence))) => {
                Ok(Hello { process: process_id(), gpu: driver.gpu().uuid, presence: *presence })
            }
            (Err(error), _) | (_, Err(error)) => Err(error.clone()),
        };
        let hellos = share(meeting, hello)?;
        let (driver, presence, ours) = (driver?, presence?.0, &hellos[rank]);
        // Every rank is here, so no kernel waits for one of them to launch.
        deferred::sweep();

        let on_host: Vec<_> =
            (0..ranks).filter(|&peer| settings.topology.same_host(rank, peer)).collect();
        let local_hellos = || on_host.iter().map(|&peer| &hellos[peer]);
        let hold = (hellos.iter().filter(|hello| hello.process == ours.process).count() > 1)
            .then(Hold::new);
        let others = local_hellos().filter(|hello| hello.process != ours.process);
        let importers =
            Importers::new(others.filter(|_| settings.local_links).map(|hello| hello.presence));
        let sharers = local_hellos().filter(|hello| hello.gpu == ours.gpu).count();
        let blocks = Blocks::take(driver.gpu(), settings.tuning.lanes.min(MAX_LANES), sharers);
        let lanes = share(meeting, Ok(blocks.count()))?.into_iter().fold(MAX_LANES, usize::min);
        let point_to_point_lanes = lanes.div_ceil(2).min(POINT_TO_POINT_LANES);

        let mut tuning = Tuning { lanes, ..settings.tuning.clone() };
        if settings.local_links && settings.topology.hosts() == 1 {
            // Every cell has whole slots anyway.
            tuning.receive_budget = usize::MAX;
        }
        let (near, far) = (ring_of(&tuning.near), ring_of(&tuning.far));
        let planner = Arc::new(Planner::new(rank, settings.topology.clone(), tuning));
        let locals = if settings.local_links { &on_host[..] } else { &[rank] };
        let cells = Cells { geometry: near, lanes, point_to_point_lanes, peers: locals.len() - 1 };
        let neighbours = Neighbours::connect(
            meeting,
            &driver,
            (rank, locals),
            cells,
            settings.peer_access,
            &importers,
        )?;

        // A lane's rings come in halving sizes, which together are under twice the largest.
        let largest_ring = near.total_bytes().max(far.total_bytes());
        let per_peer = 2
            * (2 * lanes + point_to_point_lanes)
            * (largest_ring + 4 * near.control_bytes().max(far.control_bytes()));
        let arena_bytes = settings.arena_bytes.min((ranks - 1 - neighbours.count()) * per_peer);
        // A ring has some steps per rank in each lane. Only a step with too many sources accumulates.
        let program_bytes = (1 << 20) + ranks * lanes * 512;
        let slices_per_lane = 3 + if ranks > MAX_OPERANDS { 8 } else { 0 };
        let workspace_bytes =
            SCRATCH_BYTES + lanes * slices_per_lane * near.slot_bytes().max(far.slot_bytes());
        let rest = (|| {
            Ok((
                Arc::new(Network::new(&driver, planner.clone(), arena_bytes, settings.gpu_direct)?),
                Status::new(&driver)?,
                Heap::new(memory::pinned(&driver, 3 * program_bytes)?),
                Owned::device(
                    &driver,
                    STATE_BYTES + program_bytes + workspace_bytes,
                    Usage::Private,
                    STATE_BYTES,
                )?,
            ))
        })();
        let (network, status, heap, memory) = agree(meeting, rest)?;
        let resources = Self {
            driver,
            planner,
            point_to_point_lanes,
            neighbours,
            network,
            status,
            heap,
            memory,
            program_bytes,
            workspace_bytes,
            blocks,
            importers,
            _presence: presence,
        };
        Ok((resources, hold))
    }

    pub fn state(&self) -> usize {
        self.memory.address()
    }

    pub fn mirror(&self) -> usize {
        self.state() + STATE_BYTES
    }

    pub fn workspace(&self) -> Workspace {
        Workspace::new(self.mirror() + self.program_bytes, self.workspace_bytes)
    }
}

fn ring_of(link: &LinkModel) -> Geometry {
    Geometry::new(link.slots.max(2), link.slot_bytes)
}

/// A full arena fails the job, so the default must hold the links of every call on a usual cluster.
#[test]
fn the_default_arena_holds_the_links_of_every_call() {
    use ccl_core::call::{Call, Collective};
    use ccl_core::element::DataType;

    for (hosts, per_host) in [(2, 8), (8, 8), (32, 8), (12, 1), (32, 1), (4, 4)] {
        let (topology, lanes) =
            (Arc::new(Topology::uniform(hosts * per_host, per_host)), Settings::DEFAULT_BLOCKS);
        let tuning = Tuning {
            near: Settings::PEER_LINK,
            far: LinkModel::RDMA,
            nics_per_host: per_host,
            lanes,
            ..Tuning::default()
        };
        let rank = hosts / 2 * per_host;
        let planner = Planner::new(rank, topology.clone(), tuning);
        let mut routes = std::collections::HashSet::new();
        for &collective in Collective::ALL.iter().filter(|collective| !collective.counts_per_pair())
        {
            for count in (0..=28).step_by(2).map(|bits| 1 << bits) {
                routes.extend(
                    planner.plan(&Call::new(collective, count, DataType::F32), false).routes,
                );
            }
        }
        routes.retain(|route| !topology.same_host(rank, route.peer));
        let collectives: usize =
            routes.iter().map(|&route| 2 * planner.geometry(route).total_bytes()).sum();
        let pipeline = 2 * POINT_TO_POINT_LANES * 2 * ring_of(&LinkModel::RDMA).total_bytes();
        let needed = collectives + pipeline;
        assert!(
            needed <= Settings::DEFAULT_ARENA_BYTES,
            "{hosts} hosts of {per_host} need {} MiB",
            needed >> 20
        );
    }
}
