//! Scripts for calls in which each pair of ranks has its own count.
//!
//! One block cannot fill a link, so a long message is spread over several lanes, as both ends work out
//! from its length. The first lane always has a part, and shows it if they disagree.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use ccl_core::call::{Call, Collective, Signature};
use ccl_core::element::DataType;
use ccl_core::plan::{Lane, Phase, Place, Plan, Route, Source, Step, Target};
use ccl_core::transport::Geometry;
use smallvec::smallvec;

use super::arithmetic::Arithmetic;
use super::script::{LONGEST_SLICE, Script, Signatures, part};
use crate::{Error, Result};

/// A send or a receive.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// False for a receive.
    pub sends: bool,
    /// The rank at the other end, which may be this one.
    pub peer: usize,
    /// Of the first element.
    pub address: usize,
    /// Elements.
    pub count: usize,
    /// The elements' type.
    pub data_type: DataType,
}

impl Transfer {
    fn bytes(&self) -> Range<usize> {
        self.address..self.address + self.count * self.data_type.size()
    }
}

pub struct Pairs<'a> {
    pub rank: usize,
    pub collective: Collective,
    /// The most lanes of one message.
    pub width: usize,
    /// A peer's first channel, and the size of its rings.
    pub link: &'a dyn Fn(usize) -> (u8, Geometry),
}

impl Pairs<'_> {
    /// Refuses sends to this rank that no receive of the same group matches.
    pub fn check_own(rank: usize, transfers: &[Transfer]) -> Result<()> {
        let own = |sends| {
            transfers
                .iter()
                .filter(move |it| it.peer == rank && it.sends == sends)
                .map(|it| (it.count, it.data_type))
        };
        own(true).eq(own(false)).then_some(()).ok_or_else(|| {
            Error::Argument("what a rank sends to itself must be received in the same group, with the same count and type".into())
        })
    }

    pub fn script(&self, transfers: &[Transfer]) -> Script {
        let mut lanes = Lanes::default();
        let mut own_sends: VecDeque<_> =
            transfers.iter().filter(|it| it.peer == self.rank && it.sends).collect();
        // Sends come first, so that blocks get a like share of each kind.
        for transfer in [true, false]
            .into_iter()
            .flat_map(|sends| transfers.iter().filter(move |it| it.sends == sends))
        {
            if transfer.peer != self.rank {
                self.add_message(&mut lanes, transfer);
            } else if let Some(send) = (!transfer.sends).then(|| own_sends.pop_front()).flatten() {
                self.add_copy(&mut lanes, send.address, transfer.bytes());
            }
        }
        let spoiled = transfers.iter().filter(|it| !it.sends && it.data_type.is_float());
        Script {
            plan: lanes.plan,
            arithmetic: Arithmetic::BYTES,
            signatures: Signatures::PerPhase(lanes.signatures),
            point_to_point: self.collective == Collective::SendRecv,
            is_absolute: true,
            spoiled: spoiled.map(Transfer::bytes).collect(),
        }
    }

    fn add_message(&self, lanes: &mut Lanes, transfer: &Transfer) {
        let ((channel, ring), bytes) = ((self.link)(transfer.peer), transfer.bytes().len());
        let signature =
            Signature::new(0, &Call::new(self.collective, transfer.count, transfer.data_type))
                .on_device();
        let parts = (bytes / ring.slot_bytes().max(1 << 10)).clamp(1, self.width);
        for index in 0..parts {
            let (range, route) = (
                part(bytes, index, parts),
                Route { peer: transfer.peer, channel: channel + index as u8 },
            );
            let (link, address) = (Place::Link(lanes.route(route)), transfer.address + range.start);
            let (from, to) = if transfer.sends {
                (Place::Input(address), link)
            } else {
                (link, Place::Output(address))
            };
            // A loan makes the sender wait for the receiver, which a send that fits the ring must not.
            let lends = transfer.sends
                && (self.collective != Collective::SendRecv || range.len() > ring.payload_bytes());
            let step = Step { lends, ..copy(range.len(), from, to) };
            lanes.push(
                (route, transfer.sends),
                signature,
                Phase { slice: ring.slot_bytes(), steps: vec![step] },
            );
        }
    }

    fn add_copy(&self, lanes: &mut Lanes, from: usize, to: Range<usize>) {
        let parts = (to.len() >> 18).clamp(1, self.width);
        for index in (0..parts).filter(|_| !to.is_empty() && from != to.start) {
            let range = part(to.len(), index, parts);
            let step = copy(
                range.len(),
                Place::Input(from + range.start),
                Place::Output(to.start + range.start),
            );
            let route = Route { peer: self.rank, channel: index as u8 };
            lanes.push(
                (route, false),
                Signature::default(),
                Phase { slice: LONGEST_SLICE, steps: vec![step] },
            );
        }
    }
}

fn copy(len: usize, from: Place, to: Place) -> Step {
    let (sources, targets) =
        (smallvec![Source { place: from, terms: 1 }], smallvec![Target { place: to, lands: None }]);
    Step { len, sources, targets, lends: false }
}

/// A lane for each direction of each link, so that no message waits for another pair's.
#[derive(Default)]
struct Lanes {
    plan: Plan,
    signatures: Vec<Vec<Signature>>,
    routes: HashMap<Route, usize>,
    lanes: HashMap<(Route, bool), usize>,
}

impl Lanes {
    fn route(&mut self, route: Route) -> usize {
        *self.routes.entry(route).or_insert_with(|| {
            self.plan.routes.push(route);
            self.plan.routes.len() - 1
        })
    }

    fn push(&mut self, direction: (Route, bool), signature: Signature, phase: Phase) {
        let lane = *self.lanes.entry(direction).or_insert_with(|| {
            self.plan.lanes.push(Lane::default());
            self.signatures.push(Vec::new());
            self.plan.lanes.len() - 1
        });
        self.plan.lanes[lane].phases.push(phase);
        self.signatures[lane].push(signature);
    }
}
