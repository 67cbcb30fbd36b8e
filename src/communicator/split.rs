//! Sub-communicators.

use std::sync::Arc;

use super::{Communicator, Membership};
use crate::rendezvous::Roster;
use crate::{Result, net};

impl Communicator {
    /// Makes a communicator of the ranks that pass the same `color`, numbered by `key` and then by their
    /// rank here. A rank that passes no colour gets none. All ranks must call it, like a collective.
    ///
    /// ```
    /// # let comm = ccl::Communicator::from_env()?;
    /// let same_parity = comm.split(Some(comm.rank() as u64 % 2), 0)?.expect("we gave a colour");
    /// # Ok::<(), ccl::Error>(())
    /// ```
    pub fn split(&self, color: Option<u64>, key: i64) -> Result<Option<Self>> {
        let own = [
            u64::from(color.is_some()),
            color.unwrap_or(0),
            key as u64,
            u64::from_le_bytes(net::random()),
        ];
        let mut all = vec![[0; 4]; self.size()];
        self.all_gather(&own, all.as_flattened_mut())?;
        if color.is_none() {
            return Ok(None);
        }
        let mut members: Vec<_> =
            (0..self.size()).filter(|&rank| all[rank][..2] == own[..2]).collect();
        members.sort_by_key(|&rank| all[rank][2] as i64);
        let roster =
            Roster(members.iter().map(|&rank| self.core.peers.roster.0[rank].clone()).collect());
        let membership = Membership {
            lineage: self.core.lineage()?,
            id: all[members[0]][3] | 1,
            rank: members
                .iter()
                .position(|&rank| rank == self.rank())
                .expect("a rank shares its own colour"),
            roster: Arc::new(roster),
        };
        Self::assemble(membership).map(Some)
    }
}
