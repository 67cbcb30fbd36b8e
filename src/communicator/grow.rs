//! Admitting more ranks.

use super::{Communicator, canvass};
use crate::control::shrink::{Attempt, Decision, Fate, Standing, Terms};
use crate::{Error, MAX_RANKS, Op, Result, UniqueId, net};

/// A nonce, and an id that it and the job's secret conceal.
const OFFER_BYTES: usize = 16 + UniqueId::BYTES;

impl Communicator {
    /// Makes a communicator of `size` ranks: these with the ranks that they have, and after them
    /// newcomers, who join with [`from_id`](Self::from_id). All ranks must call it, like a collective.
    ///
    /// One rank makes a [`UniqueId`], gets it to the newcomers by any means, and passes it here. The others
    /// may pass none: the lowest rank's counts. An id serves one attempt, even one that fails. This
    /// communicator stays as it is, even if a newcomer never starts. The new one numbers its calls from 1,
    /// and has no GPU attached.
    ///
    /// ```
    /// let comm = ccl::Communicator::from_env()?;
    /// let (id, size) = (ccl::UniqueId::new()?, comm.size() + 1);
    /// std::thread::scope(|scope| {
    ///     scope.spawn(|| ccl::Communicator::from_id(&id, size - 1, size)?.barrier());
    ///     comm.grow(Some(&id), size)?.barrier()
    /// })?;
    /// # Ok::<(), ccl::Error>(())
    /// ```
    pub fn grow(&self, id: Option<&UniqueId>, size: usize) -> Result<Self> {
        if !(self.size()..=MAX_RANKS).contains(&size) {
            return Err(Error::Argument(format!(
                "a communicator of {0} ranks can grow to between {0} and {MAX_RANKS}, not to {size}",
                self.size()
            )));
        }
        let grown = self.try_to_grow(id, size);
        id.inspect(|id| id.retire());
        grown
    }

    fn try_to_grow(&self, id: Option<&UniqueId>, size: usize) -> Result<Self> {
        let (id, attempt) = self.share_id(id)?;
        let grown = self.core.options.rejoin(&id, size, &self.core);
        let verdict = self.all_have_joined(attempt, grown.is_ok());
        let grown = grown?;
        verdict?;
        // This tells the newcomers. If it fails, so has the new communicator, which can be shrunk.
        let _ = grown.core.collectives.confirm();
        Ok(grown)
    }

    /// Agrees on whether to move to the new communicator. If only some did, each side would take the
    /// other for gone. It is a shrink's agreement, in which a rank that has joined has completed one call.
    fn all_have_joined(&self, attempt: Attempt, has_joined: bool) -> Result<()> {
        let (core, size) = (&*self.core, self.size());
        if !has_joined {
            let fates = vec![Fate::Stays; size];
            let refusal = Decision { attempt, fates, completed: 0, is_final: false };
            core.health.stand(attempt, Standing::Decided(refusal));
            return Ok(());
        }
        let terms = Terms { completed: 1, ..core.terms(attempt) };
        let silent = match canvass::run(core, terms, core)? {
            Ok(decision) if decision.completed == 0 => {
                self.check()?;
                let reason = "another rank could not".into();
                return Err(Error::Unreachable { address: "its new size".into(), reason });
            }
            Ok(decision) => decision.ranks(Fate::Silent).collect(),
            Err(silent) => silent,
        };
        let peers = Vec::from_iter(silent.into_iter().map(|rank| core.peers.roster.peer(rank)));
        let waited = core.options.timeout;
        peers.is_empty().then_some(()).ok_or(Error::Unresponsive {
            peers,
            call: "grow".into(),
            waited,
        })
    }

    /// The id of the lowest rank that has one, and a name for this attempt.
    fn share_id(&self, id: Option<&UniqueId>) -> Result<(UniqueId, Attempt)> {
        let mut root = [id.map_or(u64::MAX, |_| self.rank() as u64)];
        self.all_reduce(&mut root, Op::Min)?;
        if root == [u64::MAX] {
            return Err(Error::Argument("no rank passed an id to grow with".into()));
        }
        let lineage = self.core.lineage()?;
        let toggle = |offer: &mut [u8; OFFER_BYTES]| {
            let (nonce, id) = offer.split_at_mut(OFFER_BYTES - UniqueId::BYTES);
            lineage.gate.secret().conceal(nonce, id);
        };
        let mut offer = net::random();
        if let Some(id) = id {
            offer[OFFER_BYTES - UniqueId::BYTES..].copy_from_slice(&id.to_bytes());
            toggle(&mut offer);
        }
        self.broadcast(&mut offer, root[0] as usize)?;
        toggle(&mut offer);
        let (nonce, id) = offer.split_at(OFFER_BYTES - UniqueId::BYTES);
        Ok((UniqueId::from_bytes(id)?, Attempt::Named(net::short_digest(&[nonce]))))
    }
}
