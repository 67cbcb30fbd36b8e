//! Admitting more ranks.

use super::Communicator;
use crate::{Error, MAX_RANKS, Op, Result, UniqueId, net};

/// A nonce, and an id that it and the job's secret conceal.
const OFFER_BYTES: usize = 16 + UniqueId::BYTES;

impl Communicator {
    /// Makes a communicator of `size` ranks: these with the ranks that they have, and after them
    /// newcomers, who join with [`from_id`](Self::from_id). All ranks must call it, like a collective.
    ///
    /// One rank makes a [`UniqueId`], gets it to the newcomers by any means, and passes it here. The others
    /// may pass none: the lowest rank's counts. This communicator stays as it is, even if a newcomer never starts. The new
    /// one numbers its calls from 1, and has no GPU attached.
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
        let id = self.share_id(id)?;
        let grown = self.core.options.rejoin(&id, size, &self.core);
        // A failure here ends the wait above, so no rank may be free to cause one until all are past it.
        let _ = self.core.collectives.confirm();
        grown
    }

    /// The id of the lowest rank that has one.
    fn share_id(&self, id: Option<&UniqueId>) -> Result<UniqueId> {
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
        UniqueId::from_bytes(&offer[OFFER_BYTES - UniqueId::BYTES..])
    }
}
