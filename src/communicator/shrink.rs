//! Carrying on without some ranks.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::{Communicator, Core, Membership, canvass};
use crate::control::shrink::{Attempt, Decision, Fate, Outsiders, Terms};
use crate::rendezvous::Roster;
use crate::{Error, Peer, Result, net};

/// What [`Communicator::shrink`] leaves.
#[derive(Debug)]
#[non_exhaustive]
pub struct Survivors {
    /// The survivors, in their old order. It has no GPU attached.
    pub comm: Communicator,
    /// Those left out, by their ranks in the communicator that was shrunk.
    pub lost: Vec<Peer>,
    /// The last collective that every survivor completed, as
    /// [`last_call`](Communicator::last_call) numbers them. Those of `comm` are numbered on from here.
    pub completed: u64,
}

/// How often a communicator has been shrunk with each list of ranks to exclude, or with none.
pub(super) type History = HashMap<Option<Vec<usize>>, u64>;

impl Communicator {
    /// Ends this communicator, and makes one of the ranks that are left. Every survivor must call it.
    ///
    /// Nobody needs to know who failed. Ranks whose process has ended are left out at once, those that
    /// the failure named as unresponsive or absent after two seconds, and others at the timeout. Since
    /// silence proves no death, the survivors must be a majority of the ranks not proven dead, or half
    /// with the lowest of them. Otherwise the error is [`Error::NoMajority`], and for a rank that the
    /// others have left out it is [`Error::Excluded`].
    ///
    /// Some survivors may have completed a call that failed for others, so each should go back to its
    /// state after call number [`completed`](Survivors::completed).
    ///
    /// ```
    /// let mut comm = ccl::Communicator::from_env()?;
    /// if comm.barrier().is_err() {
    ///     let survivors = comm.shrink()?;
    ///     eprintln!("lost {:?} after call {}", survivors.lost, survivors.completed);
    ///     comm = survivors.comm;
    /// }
    /// # Ok::<(), ccl::Error>(())
    /// ```
    pub fn shrink(&self) -> Result<Survivors> {
        self.revoke();
        self.shrink_without(None)
    }

    /// Like [`shrink`](Self::shrink), with the caller's word that `ranks` are gone, so that they are
    /// neither waited for nor counted against the majority. All the others must call it with the same
    /// ranks.
    ///
    /// A communicator that has not failed stays as it is, and can be shrunk again.
    pub fn shrink_excluding(&self, ranks: &[usize]) -> Result<Survivors> {
        ranks.iter().try_for_each(|&rank| Error::check_rank("excluded rank", rank, self.size()))?;
        if ranks.contains(&self.rank()) {
            return Err(Error::Argument(format!("rank {} cannot exclude itself", self.rank())));
        }
        self.shrink_without(Some(BTreeSet::from_iter(ranks).into_iter().copied().collect()))
    }

    /// Fails the communicator on every rank and ends the calls in flight, like [`abort`](Self::abort),
    /// but leaves it open for [`shrink`](Self::shrink). Any thread may call it at any time.
    pub fn revoke(&self) {
        self.core.revoke();
    }

    /// The number of the latest collective that this rank has submitted, counting from 1. Errors and
    /// [`Survivors::completed`] refer to calls by these numbers. Sends and receives have none.
    pub fn last_call(&self) -> u64 {
        self.core.health.recorder.count()
    }

    fn shrink_without(&self, named: Option<Vec<usize>>) -> Result<Survivors> {
        self.core.check_process()?;
        let mut history = self.core.shrinks.lock();
        let times = history.entry(named.clone()).or_default();
        let attempt = match &named {
            Some(ranks) => {
                let list =
                    Vec::from_iter(ranks.iter().flat_map(|&rank| (rank as u32).to_le_bytes()));
                Attempt::Named(net::short_digest(&[&list, &times.to_le_bytes()]))
            }
            None if *times == 0 => Attempt::Open,
            None => {
                return Err(Error::Argument("this communicator has been shrunk already".into()));
            }
        };
        let mut view = View { unconfirmed: None, ranks: (0..self.size()).collect() };
        let mut outsiders = Outsiders::default();
        let mut decision = view.agree(&self.core, attempt, named.unwrap_or_default(), outsiders)?;
        *times += 1;
        loop {
            let next = view.core(&self.core).successor(&decision)?;
            self.core.adopt(&next.core);
            view.ranks = decision.ranks(Fate::Stays).map(|rank| view.ranks[rank]).collect();
            if next.connect().and_then(|()| next.core.collectives.confirm()).is_ok() {
                let lost = (0..self.size()).filter(|rank| view.ranks.binary_search(rank).is_err());
                let lost = lost.map(|rank| self.core.peers.roster.peer(rank)).collect();
                self.core.disown();
                return Ok(Survivors { comm: next, lost, completed: decision.completed });
            }
            view.unconfirmed = Some(next);
            outsiders = outsiders.after(&decision);
            decision = view.agree(&self.core, Attempt::Open, Vec::new(), outsiders)?;
        }
    }
}

/// The ranks that are still in the running.
struct View {
    /// Their communicator, if they have made one and it failed before it was confirmed.
    unconfirmed: Option<Communicator>,
    /// Their ranks in the caller's communicator.
    ranks: Vec<usize>,
}

impl View {
    fn core<'a>(&'a self, origin: &'a Core) -> &'a Core {
        self.unconfirmed.as_ref().map_or(origin, |comm| &comm.core)
    }

    /// A decision that keeps this rank.
    fn agree(
        &self,
        origin: &Core,
        attempt: Attempt,
        named: Vec<usize>,
        outsiders: Outsiders,
    ) -> Result<Decision> {
        let core = self.core(origin);
        let failure = core.health.check().err();
        if failure.is_some() {
            core.end_calls();
        }
        let suspects = match &failure {
            Some(error @ (Error::Unresponsive { .. } | Error::Absent { .. })) => error.ranks(),
            _ => Vec::new(),
        };
        let terms = Terms {
            completed: core.completed(),
            named,
            suspects: suspects.into_iter().collect(),
            outsiders,
            is_final: failure.is_some(),
            ..core.terms(attempt)
        };
        let peer = |rank: usize| origin.peers.roster.peer(self.ranks[rank]);
        match canvass::run(core, terms, origin)? {
            Ok(decision) if decision.keeps(core.place.rank) => Ok(decision),
            Ok(_) => Err(Error::Excluded { peer: peer(core.place.rank) }),
            Err(silent) => {
                Err(Error::NoMajority { silent: silent.into_iter().map(peer).collect() })
            }
        }
    }
}

impl Core {
    pub(super) fn terms(&self, attempt: Attempt) -> Terms {
        Terms::new(attempt, self.place.rank, self.place.size, self.options.timeout)
    }

    /// The communicator that `decision` makes, not yet connected.
    fn successor(&self, decision: &Decision) -> Result<Communicator> {
        let lineage = self.lineage()?;
        let has_named = decision.is_final && decision.attempt != Attempt::Open;
        if has_named || decision.fates.contains(&Fate::Silent) {
            lineage.note_outcasts();
        }
        let members = decision.ranks(Fate::Stays).map(|rank| self.peers.roster.0[rank].clone());
        let comm = Communicator::unconnected(Membership {
            lineage,
            id: decision.id(self.peers.id),
            rank: decision.new_rank(self.place.rank),
            roster: Arc::new(Roster(members.collect())),
        })?;
        comm.core.health.recorder.resume_from(decision.completed);
        Ok(comm)
    }
}
