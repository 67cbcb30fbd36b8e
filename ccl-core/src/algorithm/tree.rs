//! A wide tree: each host's ranks form one, and the hosts' first ranks form another above them.
//!
//! Its edges are the same for every root, so calls with many roots open no more links than one.

use std::iter::once;
use std::ops::Range;

use super::Topology;
use super::job::{Job, outputs};
use super::script::{Script, Spot, input, output, peer, scratch};

/// A node and its children of one level fill one step.
pub const RADIX: usize = crate::reduce::MAX_OPERANDS;

pub fn all_reduce(job: &Job, script: &mut Script) {
    let node = Node::new(job.topology, job.rank, job.topology.rank_at(0));
    let (at, len) = (job.window.start, job.window.len());
    let everyone_below = outputs(at, node.children.iter().rev().map(|child| child.rank));
    match &node.parent {
        None => script.reduce(len, node.terms(at), everyone_below),
        Some(parent) => {
            node.send_up(script, at, len, peer(parent.rank));
            script.copy(len, peer(parent.rank), everyone_below);
        }
    }
}

pub fn reduce(job: &Job, script: &mut Script) {
    let node = Node::new(job.topology, job.rank, job.root);
    let at = job.window.start;
    let target = node.parent.as_ref().map_or(output(at), |parent| peer(parent.rank));
    node.send_up(script, at, job.window.len(), target);
}

pub fn broadcast(job: &Job, script: &mut Script) {
    let node = Node::new(job.topology, job.rank, job.root);
    let at = job.window.start;
    let source = node.parent.map_or(input(at), |parent| peer(parent.rank));
    let children = node.children.iter().rev().map(|child| child.rank);
    script.lend(job.window.len(), source, outputs(at, children));
}

/// Neighbouring shares travel as one message, so this tree follows the rank numbers.
pub fn gather(job: &Job, script: &mut Script) {
    let node = Node::new(job.flat, job.rank, job.root);
    let store = node.store(job, output);
    script.copy(job.count, input(0), [store(job.rank)]);
    for child in &node.children {
        for ranks in child.beyond() {
            script.copy(ranks.len() * job.count, peer(child.rank), [store(ranks.start)]);
        }
    }
    script.next_phase();
    if let Some(parent) = &node.parent {
        for ranks in parent.behind() {
            script.copy(ranks.len() * job.count, store(ranks.start), [peer(parent.rank)]);
        }
    }
}

pub fn scatter(job: &Job, script: &mut Script) {
    let node = Node::new(job.flat, job.rank, job.root);
    let store = node.store(job, input);
    if let Some(parent) = &node.parent {
        for ranks in parent.behind() {
            script.copy(ranks.len() * job.count, peer(parent.rank), [store(ranks.start)]);
        }
    }
    script.next_phase();
    for child in node.children.iter().rev() {
        for ranks in child.beyond() {
            script.lend(ranks.len() * job.count, store(ranks.start), [peer(child.rank)]);
        }
    }
    script.copy(job.count, store(job.rank), [output(0)]);
}

/// An edge cuts the positions in two: a range, and all the rest.
struct Edge {
    rank: usize,
    range: Range<usize>,
    /// Whether `rank` is in the range, or we are.
    leads_inside: bool,
    ranks: usize,
}

impl Edge {
    /// The positions at the other end.
    fn beyond(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        self.side(self.leads_inside)
    }

    /// The positions at our end.
    fn behind(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        self.side(!self.leads_inside)
    }

    fn side(&self, inside: bool) -> impl Iterator<Item = Range<usize>> + use<> {
        let Range { start, end } = self.range;
        let ranges = if inside { [start..end, 0..0] } else { [0..start, end..self.ranks] };
        ranges.into_iter().filter(|range| !range.is_empty())
    }
}

struct Node {
    parent: Option<Edge>,
    /// The nearest first.
    children: Vec<Edge>,
}

impl Node {
    fn new(topology: &Topology, rank: usize, root: usize) -> Self {
        let (host, local) = (topology.host_of(rank), topology.local_index(rank));
        let positions = topology.positions(host..host + 1);
        let mut edges = Vec::new();
        let mut add = |position, range, leads_inside| {
            let (rank, ranks) = (topology.rank_at(position), topology.ranks());
            edges.push(Edge { rank, range, leads_inside, ranks });
        };
        for (other, range) in neighbours(local, positions.len()) {
            let range = positions.start + range.start..positions.start + range.end;
            add(positions.start + other, range, other > local);
        }
        if local == 0 {
            for (other, hosts) in neighbours(host, topology.hosts()) {
                let leader = topology.positions(other..other + 1).start;
                add(leader, topology.positions(hosts), other > host);
            }
        }
        let root = topology.position_of(root);
        let towards_root = |edge: &Edge| edge.beyond().any(|range| range.contains(&root));
        let parent = edges.iter().position(towards_root).map(|index| edges.remove(index));
        Self { parent, children: edges }
    }

    fn terms(&self, offset: usize) -> impl Iterator<Item = Spot> {
        let partial =
            |child: &Edge| peer(child.rank).holding(child.beyond().map(|r| r.len()).sum());
        once(input(offset)).chain(self.children.iter().map(partial))
    }

    fn send_up(&self, script: &mut Script, offset: usize, len: usize, target: Spot) {
        if self.children.is_empty() {
            script.lend(len, input(offset), [target]);
        } else {
            script.reduce(len, self.terms(offset), [target]);
        }
    }

    /// Where this rank keeps a rank's share: the root in its `buffer`, others in scratch memory.
    fn store(&self, job: &Job, buffer: fn(usize) -> Spot) -> impl Fn(usize) -> Spot + use<> {
        let first = self.parent.as_ref().and_then(|parent| parent.behind().next());
        let count = job.count;
        move |rank| match &first {
            None => buffer(rank * count),
            Some(first) => scratch((rank - first.start) * count),
        }
    }
}

/// The neighbours of `node` in a tree over `0..nodes`, each with the subtree below their edge.
/// Clearing the lowest nonzero digit of a node gives the node above it.
fn neighbours(node: usize, nodes: usize) -> Vec<(usize, Range<usize>)> {
    let mut found = Vec::new();
    let mut span = 1;
    while span < nodes {
        let subtree = |top: usize| top..nodes.min(top + span);
        if !node.is_multiple_of(span * RADIX) {
            found.push((node - node % (span * RADIX), subtree(node)));
            break;
        }
        let below = (1..RADIX).map(|digit| node + digit * span).filter(|&child| child < nodes);
        found.extend(below.map(|child| (child, subtree(child))));
        span *= RADIX;
    }
    found
}
