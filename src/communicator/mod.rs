//! The communicator: making one, asking about it, and ending it.

mod bindings;
mod blocking;
mod canvass;
mod core;
pub(crate) mod exit;
mod group;
mod grow;
mod lineage;
mod process;
mod request;
mod shrink;
mod split;
mod started;
pub(crate) mod tuning;

use std::fmt;
use std::sync::Arc;

pub(crate) use self::core::Core;
pub use self::group::Group;
pub(crate) use self::lineage::{Lineage, Membership};
pub(crate) use self::request::Request;
pub use self::shrink::Survivors;
pub use self::started::Pending;
use crate::stats::{Collector, Exporter};
use crate::{Element, Error, Options, Peer, Result, SharedBuffer, Store, TransportKind, UniqueId};

/// One rank's handle on a group of ranks that make calls together.
///
/// Every rank must make the same collectives in the same order. They run in the order submitted, from
/// whichever threads. Sends and receives are independent of them, and so are other communicators.
///
/// Dropping it leaves in good order, which disturbs no rank that has no more need of this one. Calls
/// still in flight a moment later are aborted.
pub struct Communicator {
    pub(crate) core: Arc<Core>,
    pub(crate) collector: Arc<Collector>,
}

impl Communicator {
    /// Joins the job that this process was launched in: by `ccl run`, torchrun, `mpirun` or `srun`, or
    /// with `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT` set by hand. With no launcher, the
    /// process is the only rank.
    pub fn from_env() -> Result<Self> {
        Options::from_env()?.join_env()
    }

    /// Joins as `rank` of `size` the job that `id` stands for.
    pub fn from_id(id: &UniqueId, rank: usize, size: usize) -> Result<Self> {
        Options::from_env()?.join_id(id, rank, size)
    }

    /// Joins as `rank` of `size` a job that meets through `store`, where rank 0 sets `key`.
    /// Each communicator needs a key of its own.
    pub fn from_store(store: &dyn Store, key: &str, rank: usize, size: usize) -> Result<Self> {
        Options::from_env()?.join_store(store, key, rank, size)
    }

    pub(crate) fn assemble(membership: Membership) -> Result<Self> {
        let comm = Self::unconnected(membership)?;
        comm.connect().map(|()| comm)
    }

    fn unconnected(membership: Membership) -> Result<Self> {
        let core = Arc::new(Core::new(membership).map_err(Error::system("set up a communicator"))?);
        exit::watch(&core);
        let collector = Arc::new(Collector::new(&core));
        core.exporter.get_or_init(|| Exporter::start(&core, &collector));
        Ok(Self { core, collector })
    }

    fn connect(&self) -> Result<()> {
        self.core.connect()?;
        let (_log, roster) = (self.core.health.log.enter(), &self.core.peers.roster);
        let (own, size, hosts) = (roster.peer(self.rank()), roster.size(), roster.host_count());
        tracing::info!("joined as {own} of {size} ranks on {hosts} hosts");
        Ok(())
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.core.place.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.core.place.size
    }

    /// This rank's number among the ranks on its host, by which to choose a GPU.
    pub fn local_rank(&self) -> usize {
        self.core.peers.roster.local_rank(self.rank())
    }

    /// The number of ranks on this host.
    pub fn local_size(&self) -> usize {
        self.core.peers.roster.host_ranks(self.rank()).count()
    }

    /// Where `rank` runs.
    pub fn peer(&self, rank: usize) -> Result<Peer> {
        Error::check_rank("rank", rank, self.size()).map(|()| self.core.peers.roster.peer(rank))
    }

    /// Each rank's host, numbered in order of appearance. Unlike names, these are never shared.
    #[doc(hidden)]
    pub fn hosts(&self) -> Vec<usize> {
        self.core.peers.roster.hosts().into_iter().map(|host| host as usize).collect()
    }

    /// The transport that was chosen for host buffers between this rank and `rank`.
    pub fn transport_to(&self, rank: usize) -> Result<TransportKind> {
        Error::check_rank("rank", rank, self.size())?;
        Ok(self.core.transports.choose(&self.core.peers.roster, self.rank(), rank).0)
    }

    /// `len` zeros that local peers can reduce from and into directly. It needs no other rank.
    pub fn alloc<T: Element>(&self, len: usize) -> Result<SharedBuffer<T>> {
        SharedBuffer::new(len)
    }

    /// The communicator's failure, if it has had one. It does not wait.
    pub fn check(&self) -> Result<()> {
        self.core.health.check()
    }

    /// Fails the communicator on every rank, ends the calls in flight, and frees its threads, sockets and
    /// registrations. Any thread may call it at any time.
    pub fn abort(&self) {
        self.core.abort();
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.core.leave();
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}
