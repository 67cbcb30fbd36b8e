//! What the planner is told about a communicator's links.

use ccl_core::algorithm::{LinkModel, Tuning};

use crate::links::Transports;
use crate::rendezvous::Roster;
use crate::{Options, TransportKind};

/// Beside the kernel's copies, the arithmetic that taking shares saves counts for less.
const TCP_ONE_SHOT_BYTES: usize = 512 << 10;

/// The same on every rank, since it depends only on what start-up has compared or shared.
pub(crate) fn for_host(options: &Options, transports: &Transports, roster: &Roster) -> Tuning {
    let [near, far] = transports.near_and_far(roster);
    let uses_tcp =
        near == TransportKind::Tcp || far == TransportKind::Tcp && roster.host_count() > 1;
    let [near, far] = [(near, LinkModel::LOOPBACK), (far, LinkModel::TCP)].map(|(kind, tcp)| {
        let model = match kind {
            TransportKind::Shm => LinkModel::SHARED_MEMORY,
            TransportKind::Tcp => tcp,
            TransportKind::Ibverbs => LinkModel::RDMA,
        };
        LinkModel {
            slot_bytes: options.slot_bytes.unwrap_or(model.slot_bytes),
            slots: options.slots.unwrap_or(model.slots),
            ..model
        }
    });
    let defaults = Tuning::default();
    Tuning {
        near,
        far,
        lanes: options.lanes.unwrap_or(defaults.lanes),
        ranks_per_core: roster
            .0
            .iter()
            .map(|member| usize::from(member.ranks_per_core))
            .fold(1, usize::max),
        choice: options.algorithm,
        reproducible: options.reproducible,
        one_shot_limit: if uses_tcp { TCP_ONE_SHOT_BYTES } else { defaults.one_shot_limit },
        ..defaults
    }
}
