//! What outlives a single communicator.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::Options;
use crate::links::Transports;
use crate::net::Gate;
use crate::rendezvous::Roster;

/// How many gates of earlier lineages are kept open for ranks that may come back.
const KEPT_GATES: usize = 4;

/// What a communicator shares with those that are split or shrunk from it.
pub(crate) struct Lineage {
    pub options: Options,
    pub gate: Arc<Gate>,
    pub transports: Transports,
    /// A rank that may be alive was left out. If it found our gate closed, it would take us for dead and
    /// carry on by itself.
    has_outcasts: AtomicBool,
    /// The gates of those it has grown from that have outcasts, the latest first.
    kept_gates: Vec<Arc<Gate>>,
}

impl Lineage {
    pub fn new(
        options: Options,
        gate: Gate,
        transports: Transports,
        parent: Option<&Self>,
    ) -> Self {
        let kept_gates = parent.into_iter().flat_map(|parent| {
            let own = parent.has_outcasts.load(Ordering::Relaxed).then_some(&parent.gate);
            own.into_iter().chain(&parent.kept_gates).take(KEPT_GATES).cloned()
        });
        Self {
            options,
            gate: Arc::new(gate),
            transports,
            has_outcasts: AtomicBool::new(false),
            kept_gates: kept_gates.collect(),
        }
    }

    pub fn note_outcasts(&self) {
        self.has_outcasts.store(true, Ordering::Relaxed);
    }
}

/// A place in a communicator that all its ranks have agreed on.
pub(crate) struct Membership {
    pub lineage: Arc<Lineage>,
    pub id: u64,
    pub rank: usize,
    pub roster: Arc<Roster>,
}
