//! The order in which a group's requests start.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use crate::request::{Flight, Request};
use crate::status::Result;

/// How long one communicator's held requests wait before the others' get a look.
const TURN: Duration = Duration::from_millis(5);

/// Starts all before it waits for any, and returns the first failure once none is in flight on the host.
///
/// A request that scales on the host may read what earlier ones write, so it and its communicator's
/// later ones are held until those have ended. Other communicators go on, since peers may need them first.
pub fn run_all(requests: Vec<Request>) -> Result<()> {
    let mut flights: Vec<(_, Result<Flight>)> = Vec::new();
    let mut waiting = Vec::from_iter(interleave(fuse(requests)));
    while !waiting.is_empty() {
        let mut held = HashSet::new();
        for request in std::mem::take(&mut waiting) {
            let comm = request.comm.handle;
            let mut earlier =
                flights.iter().filter(|(other, _)| *other == comm).flat_map(|(_, flight)| flight);
            if held.contains(&comm)
                || request.scales_on_host() && !earlier.all(|flight| flight.ends_within(TURN))
            {
                held.insert(comm);
                waiting.push(request);
            } else {
                flights.push((comm, request.start()));
            }
        }
    }
    Vec::from_iter(flights.into_iter().map(|(_, flight)| flight?.wait())).into_iter().collect()
}

/// Makes one request of each communicator's sends and receives, so that they progress together. These
/// follow the collectives, since ranks need not agree on where among those they come.
fn fuse(requests: Vec<Request>) -> Vec<Request> {
    let (transfers, mut all): (Vec<_>, Vec<_>) =
        requests.into_iter().partition(Request::is_transfer);
    let collectives = all.len();
    for transfer in transfers {
        match all[collectives..].iter_mut().find(|batch| batch.goes_with(&transfer)) {
            Some(batch) => batch.absorb(transfer),
            None => all.push(transfer),
        }
    }
    all
}

/// Lets the ranks of one communicator take turns, and otherwise keeps the order. A GPU's queue is
/// finite, so enqueuing all of one rank's calls first could wait for calls that are yet to be made.
fn interleave(requests: Vec<Request>) -> impl Iterator<Item = Request> {
    let (mut counts, mut rounds) = (HashMap::new(), HashMap::new());
    let mut placed = Vec::from_iter(requests.into_iter().enumerate().map(|(index, request)| {
        let count = counts.entry(request.comm.handle).or_insert(0_usize);
        *count += 1;
        (*rounds.entry((request.comm.team(), *count)).or_insert(index), request)
    }));
    placed.sort_by_key(|&(place, _)| place);
    placed.into_iter().map(|(_, request)| request)
}
