//! How ranks find each other at start-up.
//!
//! Each rank applies to a registrar, a thread in rank 0's process or in the one that made the id. The
//! registrar arranges applicants in a tree as they come, and hangs up on all but its own children.
//! When everyone is there, or time is up, the outcome flows down that tree.

mod apply;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod id;
mod launcher;
mod register;
mod registrar;
mod roster;
#[cfg(test)]
mod simulation;
mod slurm;
mod store;
mod venue;

use std::time::Duration;

use ccl_core::call::MAX_RANKS;
use serde::{Deserialize, Serialize};

pub use self::id::UniqueId;
use self::launcher::Launch;
pub(crate) use self::roster::{Member, Roster};
pub use self::store::Store;
use self::venue::Venue;
use crate::communicator::Core;
use crate::{Communicator, Error, Options, Result};

/// What a rank tells the registrar.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Application {
    size: usize,
    member: Member,
    /// The cores that it may run on.
    cores: Vec<u16>,
    settings: Vec<(String, String)>,
    /// How much longer it will wait.
    patience: Duration,
    /// Why it cannot take part, which the others should hear too.
    problem: Option<Error>,
    /// It belongs to a communicator that is growing.
    is_growing: bool,
}

/// The registrar's answer.
#[derive(Debug, Serialize, Deserialize)]
enum Admission {
    Refused(Error),
    /// The applicant is the `position`th. The outcome will come from `parent`, or else on this
    /// connection.
    Accepted {
        position: usize,
        parent: Option<(usize, Member)>,
    },
}

/// How start-up ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Outcome {
    /// How many were accepted, which tells each how many children it has.
    applicants: usize,
    /// The others may still turn back, so a newcomer must wait for their barrier.
    is_growing: bool,
    /// The new communicator's id, and its ranks.
    result: Result<(u64, Vec<Member>)>,
}

impl Options {
    /// Joins the job that this process was launched in. See [`Communicator::from_env`].
    pub fn join_env(&self) -> Result<Communicator> {
        let launch = Launch::detect(&self.environment)?;
        self.join(launch.venue, launch.rank, launch.size)
    }

    /// Joins as `rank` of `size` the job whose rank 0 listens at `address`, a `host:port`.
    pub fn join_address(&self, address: &str, rank: usize, size: usize) -> Result<Communicator> {
        let venue = Venue::at(address, "")
            .map_err(|reason| Error::Argument(format!("address {address:?}: {reason}")))?;
        self.join(venue, rank, size)
    }

    /// Joins as `rank` of `size` the job that `id` stands for.
    pub fn join_id(&self, id: &UniqueId, rank: usize, size: usize) -> Result<Communicator> {
        self.join(Venue::Id(id.clone()), rank, size)
    }

    /// Joins as `rank` of `size` a job that meets through `store`, where rank 0 sets `key`.
    /// Each communicator needs a key of its own.
    pub fn join_store(
        &self,
        store: &dyn Store,
        key: &str,
        rank: usize,
        size: usize,
    ) -> Result<Communicator> {
        check_place(rank, size)?;
        self.validate()?;
        self.join_id(&store::share_id(self, store, key, rank, size)?, rank, size)
    }

    /// Makes all `size` ranks of a job in this process, for a thread each.
    ///
    /// ```
    /// let ranks = ccl::Options::from_env()?.join_threads(3)?;
    /// std::thread::scope(|scope| {
    ///     for comm in ranks {
    ///         scope.spawn(move || {
    ///             let mut values = [comm.rank() as i32];
    ///             comm.all_reduce(&mut values, ccl::Op::Sum).unwrap();
    ///             assert_eq!(values, [3]);
    ///         });
    ///     }
    /// });
    /// # Ok::<(), ccl::Error>(())
    /// ```
    pub fn join_threads(&self, size: usize) -> Result<Vec<Communicator>> {
        check_place(0, size)?;
        let id = &UniqueId::listen(self, id::Reach::ThisHost)?;
        std::thread::scope(|scope| {
            let start = |rank| {
                std::thread::Builder::new()
                    .spawn_scoped(scope, move || self.join_id(id, rank, size))
            };
            let ranks: Vec<_> = (0..size)
                .map(start)
                .collect::<Result<_, _>>()
                .map_err(Error::system("start a thread"))?;
            ranks
                .into_iter()
                .map(|rank| rank.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        })
    }

    /// Like [`UniqueId::new`], with these options' interfaces and token.
    pub fn new_id(&self) -> Result<UniqueId> {
        UniqueId::listen(self, id::Reach::AnyHost)
    }

    fn join(&self, venue: Venue, rank: usize, size: usize) -> Result<Communicator> {
        check_place(rank, size)?;
        self.validate()?;
        let (membership, is_growing) = apply::join(self, &venue, rank, size, None)?;
        let comm = Communicator::assemble(membership)?;
        if is_growing {
            comm.core.collectives.confirm()?;
        }
        Ok(comm)
    }

    /// Joins with the rank that this has in `parent`.
    pub(crate) fn rejoin(&self, id: &UniqueId, size: usize, parent: &Core) -> Result<Communicator> {
        let joined =
            apply::join(self, &Venue::Id(id.clone()), parent.place.rank, size, Some(parent));
        Communicator::assemble(
            joined.map_err(|error| parent.health.check().err().unwrap_or(error))?.0,
        )
    }
}

fn check_place(rank: usize, size: usize) -> Result<()> {
    if !(1..=MAX_RANKS).contains(&size) {
        return Err(Error::Argument(format!(
            "a communicator has 1 to {MAX_RANKS} ranks, not {size}"
        )));
    }
    Error::check_rank("rank", rank, size)
}
