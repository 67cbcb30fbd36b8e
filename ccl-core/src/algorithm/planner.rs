//! Picks an algorithm for each call, and builds one rank's plan.

use std::ops::Range;
use std::sync::Arc;

use super::cost::{self, Cut, Estimate};
use super::job::{Job, part};
use super::lower::Lowering;
use super::profile::{Profile, roundings};
use super::script::{Script, input, output};
use super::tuning::{EAGER_BYTES, EXACTNESS_MARGIN, MAX_PEERS, Reach, channel};
use super::{Algorithm, Topology, Tuning};
use crate::call::{Call, Collective, MAX_RANKS};
use crate::element::{DataType, Op};
use crate::plan::{Plan, Route};
use crate::transport::Geometry;

/// Makes the plans of one rank.
#[derive(Debug)]
pub struct Planner {
    rank: usize,
    topology: Arc<Topology>,
    flat: Arc<Topology>,
    tuning: Tuning,
}

struct Candidate {
    profile: Profile,
    cut: Cut,
    estimate: Estimate,
}

impl Planner {
    /// All ranks must pass the same topology and tuning.
    pub fn new(rank: usize, topology: Arc<Topology>, tuning: Tuning) -> Self {
        let flat = Arc::new(Topology::uniform(topology.ranks(), 1));
        Self { rank, topology, flat, tuning }
    }

    /// The planner of another rank of the same communicator.
    pub fn for_rank(&self, rank: usize) -> Self {
        let (topology, flat) = (self.topology.clone(), self.flat.clone());
        Self { rank, topology, flat, tuning: self.tuning.clone() }
    }

    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    pub fn tuning(&self) -> &Tuning {
        &self.tuning
    }

    /// This rank's part in any call but an uneven all_to_all, a send or a receive.
    /// A plan with nothing to do has no lane.
    pub fn plan(&self, call: &Call, in_place: bool) -> Plan {
        assert!(!call.collective.counts_per_pair(), "{} has its own planner", call.collective);
        let (ranks, count) = (self.topology.ranks(), elements(call));
        let element_bytes = call.data_type.size();
        let own_share = self.rank * count;
        let alias = in_place.then_some(match call.collective {
            Collective::AllGather | Collective::Gather => (0, own_share),
            Collective::ReduceScatter | Collective::Scatter => (own_share, 0),
            _ => (0, 0),
        });
        if ranks == 1 {
            let mut script = Script::new();
            script.copy(count, input(0), [output(0)]);
            let slice = self.tuning.near.halved(0).slot_bytes() / element_bytes;
            return self.lower_pairs("local", [script], Lowering::new(slice, alias, false), [0; 2]);
        }

        let Candidate { profile, mut cut, estimate } = self.choose(call);
        let senders = self.paces(call).then(|| {
            // Lanes drift apart, so each gets its part of the allowance.
            let senders = self.tuning.senders_per_receiver.max(1);
            cut.lanes = cut.lanes.min(senders);
            senders / cut.lanes
        });
        let mut lowering = Lowering::new(cut.slice_bytes / element_bytes, alias, count == 0);
        let (topology, flat, rank, root) = (&*self.topology, &*self.flat, self.rank, call.root);
        for lane in 0..cut.lanes {
            let strands = (lane * cut.depth..(lane + 1) * cut.depth).map(|strand| {
                let window = part(&(0..count), strand, cut.lanes * cut.depth, element_bytes);
                #[rustfmt::skip]
                let job = Job {
                    rank, ranks, root, count, element_bytes, in_place, window, topology, flat, senders,
                };
                let mut script = Script::new();
                (profile.write)(&job, &mut script);
                script
            });
            lowering.add_lane(strands.collect(), |peer| self.route(peer, lane, cut.halvings));
        }
        // In place, an all_to_all's output still holds what is yet to be sent.
        let may_expose = count > 0 && !(in_place && call.collective == Collective::AllToAll);
        lowering.finish(estimate.algorithm.name(), may_expose)
    }

    /// An all_to_all with a range of the input for each rank, and one of the output from each.
    pub fn uneven(
        &self,
        data_type: DataType,
        sends: &[Range<usize>],
        receives: &[Range<usize>],
    ) -> Plan {
        let (rank, ranks) = (self.rank, self.topology.ranks());
        let halvings = self.all_pairs_halvings();
        let slot = |reach: Reach| self.tuning.link(reach).halved(halvings[reach as usize]);
        let far = if self.topology.hosts() > 1 { Reach::Far } else { Reach::Near };
        let slice = slot(Reach::Near).slot_bytes().min(slot(far).slot_bytes()) / data_type.size();

        let (mut sending, mut receiving) = (Script::new(), Script::new());
        for distance in 1..ranks {
            let (to, from) = ((rank + distance) % ranks, (rank + ranks - distance) % ranks);
            sending.send_even_nothing(to, sends[to].clone(), None);
            receiving.receive_even_nothing(from, receives[from].clone());
        }
        let kept = sends[rank].len().min(receives[rank].len());
        sending.copy(kept, input(sends[rank].start), [output(receives[rank].start)]);
        // Long sends run in a lane of their own, so that they never wait for a receive.
        if sends.iter().chain(receives).all(|range| range.len() <= slice) {
            sending.phases.append(&mut receiving.phases);
        }
        let lowering = Lowering::new(slice, None, false);
        self.lower_pairs("direct", [sending, receiving], lowering, halvings)
    }

    /// Sends the input to `peer`, over a link of [`Self::point_to_point_geometry`].
    pub fn send(&self, peer: usize, count: usize, data_type: DataType) -> Plan {
        self.point_to_point(peer, data_type, |script| {
            script.send_even_nothing(peer, 0..count, Some(0))
        })
    }

    /// Receives the output from `peer`, over a link of [`Self::point_to_point_geometry`].
    pub fn receive(&self, peer: usize, count: usize, data_type: DataType) -> Plan {
        self.point_to_point(peer, data_type, |script| script.receive_even_nothing(peer, 0..count))
    }

    /// The size of the rings behind a route of a collective's plan, the same at both ends.
    pub fn geometry(&self, route: Route) -> Geometry {
        self.tuning.link(self.reach(route.peer)).geometry(route)
    }

    /// The size of the rings for sends and receives, the same at both ends.
    ///
    /// A rank may send to all others, so they share a budget. Only the usual partners of a
    /// pipeline, the next rank and the next host's, always get whole slots.
    pub fn point_to_point_geometry(&self, peer: usize) -> Geometry {
        let (topology, reach) = (&*self.topology, self.reach(peer));
        let adjacent = |a: usize, b: usize, all: usize| [0, 1, all - 1].contains(&a.abs_diff(b));
        let is_neighbour = adjacent(self.rank, peer, topology.ranks())
            || topology.local_index(self.rank) == topology.local_index(peer)
                && adjacent(topology.host_of(self.rank), topology.host_of(peer), topology.hosts());
        let halvings = if is_neighbour { 0 } else { self.all_pairs_halvings()[reach as usize] };
        self.tuning.link(reach).halved(halvings)
    }

    /// The algorithm that [`Self::plan`] uses, if there is more than one rank.
    pub fn algorithm(&self, call: &Call) -> Option<Algorithm> {
        let has_choice = self.topology.ranks() > 1 && !call.collective.counts_per_pair();
        has_choice.then(|| self.choose(call).estimate.algorithm)
    }

    /// The model's view of every algorithm that can carry out `call` correctly.
    pub fn estimates(&self, call: &Call) -> Vec<Estimate> {
        self.candidates(call).iter().map(|candidate| candidate.estimate).collect()
    }

    /// Which algorithm `call` uses, and why.
    pub fn explain(&self, call: &Call) -> String {
        if self.topology.ranks() == 1 {
            return "local: there is one rank".to_owned();
        }
        let Some(chosen) = self.algorithm(call) else {
            return "direct: each pair has its own count".to_owned();
        };
        let (choice, estimates) = (&self.tuning.choice, self.estimates(call));
        let mut text = format!("{chosen}: ");
        if choice.restricts(call.collective) {
            text += &if choice.allows(call.collective, chosen) {
                format!("as \"{choice}\" asks; ")
            } else {
                format!("automatic, since \"{choice}\" names no algorithm that suits this call; ")
            };
        }
        if self.needs_rank_order(call) {
            let why = if call.data_type.is_float() { "reproducible" } else { "an integer avg" };
            text += &format!("in rank order ({why}); ");
        }
        let times = estimates.iter().map(|estimate| {
            let note = self.drawback(call, estimate).map(|why| format!(" ({why})"));
            let micros = estimate.time_ns / 1e3;
            format!("{} {micros:.1} us{}", estimate.algorithm, note.unwrap_or_default())
        });
        text + "predicted " + &times.collect::<Vec<_>>().join(", ")
    }

    fn candidates(&self, call: &Call) -> Vec<Candidate> {
        // A call without data is a barrier, which lets the ranks compare their signatures.
        let bytes =
            elements(call).saturating_mul(call.data_type.size()).min(usize::MAX / MAX_RANKS);
        let collective = if bytes == 0 { Collective::Barrier } else { call.collective };
        let candidate = |&algorithm: &Algorithm| {
            let keeps_order = matches!(algorithm, Algorithm::OneShot | Algorithm::Direct);
            if self.topology.ranks() == 1 || self.needs_rank_order(call) && !keeps_order {
                return None;
            }
            let profile = Profile::of(collective, algorithm, bytes, call.root, &self.topology)?;
            let cut = Cut::of(&profile, &self.tuning)?;
            let roundings =
                if collective.reduces() { roundings(algorithm, &self.topology) } else { 0.0 };
            let estimate = cost::estimate(algorithm, &profile, cut, &self.tuning, roundings);
            Some(Candidate { profile, cut, estimate })
        };
        Algorithm::ALL.iter().filter_map(candidate).collect()
    }

    fn choose(&self, call: &Call) -> Candidate {
        let mut candidates = self.candidates(call);
        let mut prefer = |wanted: &dyn Fn(&Estimate) -> bool| {
            if candidates.iter().any(|candidate| wanted(&candidate.estimate)) {
                candidates.retain(|candidate| wanted(&candidate.estimate));
            }
        };
        prefer(&|estimate| self.tuning.choice.allows(call.collective, estimate.algorithm));
        prefer(&|estimate| !self.sends_too_much(call, estimate));
        prefer(&|estimate| self.drawback(call, estimate).is_none());
        let times = candidates.iter().map(|candidate| candidate.estimate.time_ns);
        let good_enough = times.fold(f64::INFINITY, f64::min) * (1.0 + EXACTNESS_MARGIN);
        candidates.retain(|candidate| candidate.estimate.time_ns <= good_enough);
        let most_exact =
            candidates.into_iter().min_by(|a, b| a.estimate.error.total_cmp(&b.estimate.error));
        most_exact.expect("every collective has an algorithm for any size")
    }

    /// Why the model would rather not pick this algorithm, however fast it seems.
    pub fn drawback(&self, call: &Call, estimate: &Estimate) -> Option<&'static str> {
        if self.sends_too_much(call, estimate) {
            Some("too many bytes")
        } else {
            (estimate.peers > MAX_PEERS).then_some("too many peers")
        }
    }

    /// Reproducible mode promises to send no more than a ring, which a one-shot only does for two.
    fn sends_too_much(&self, call: &Call, estimate: &Estimate) -> bool {
        let is_promised = self.tuning.reproducible && self.needs_rank_order(call);
        call.collective == Collective::AllReduce
            && matches!(estimate.algorithm, Algorithm::OneShot | Algorithm::Doubling)
            && (is_promised && self.topology.ranks() > 2
                || call.count > self.tuning.one_shot_limit / call.data_type.size())
    }

    /// Other reductions give the same bits in any order, or need not.
    fn needs_rank_order(&self, call: &Call) -> bool {
        let rounds = call.data_type.is_float() && !matches!(call.op, Op::Min | Op::Max);
        let has_no_partials = !call.data_type.is_float() && call.op == Op::Avg;
        call.collective.reduces()
            && call.count > 0
            && (has_no_partials || rounds && self.tuning.reproducible)
    }

    /// Whether senders on other hosts wait for the receiver's leave.
    fn paces(&self, call: &Call) -> bool {
        matches!(call.collective, Collective::AllToAll | Collective::Gather)
            && call.count > EAGER_BYTES / call.data_type.size()
            && self.topology.ranks() - self.topology.rails() > self.tuning.senders_per_receiver
    }

    fn reach(&self, peer: usize) -> Reach {
        if self.topology.same_host(self.rank, peer) { Reach::Near } else { Reach::Far }
    }

    fn route(&self, peer: usize, lane: usize, halvings: [u8; 2]) -> Route {
        Route { peer, channel: channel(lane, halvings[self.reach(peer) as usize]) }
    }

    fn all_pairs_halvings(&self) -> [u8; 2] {
        let (topology, Tuning { near, far, receive_budget, .. }) = (&self.topology, &self.tuning);
        [
            near.halvings(topology.largest_host() - 1, *receive_budget),
            far.halvings(topology.ranks() - topology.rails(), *receive_budget),
        ]
    }

    fn point_to_point(
        &self,
        peer: usize,
        data_type: DataType,
        write: impl Fn(&mut Script),
    ) -> Plan {
        let mut script = Script::new();
        write(&mut script);
        let slice = self.point_to_point_geometry(peer).slot_bytes() / data_type.size();
        self.lower_pairs("direct", [script], Lowering::new(slice, None, false), [0; 2])
    }

    /// Makes a lane of each script, all on the first lane's links.
    fn lower_pairs(
        &self,
        name: &'static str,
        scripts: impl IntoIterator<Item = Script>,
        mut lowering: Lowering,
        halvings: [u8; 2],
    ) -> Plan {
        for script in scripts {
            lowering.add_lane(vec![script], |peer| self.route(peer, 0, halvings));
        }
        lowering.finish(name, true)
    }
}

fn elements(call: &Call) -> usize {
    if call.collective == Collective::Barrier { 0 } else { call.count }
}
