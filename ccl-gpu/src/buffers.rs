//! Buffers that peers and NICs reach where they lie.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use ccl_core::transport::{Memory, Span};

use crate::links::Neighbours;
use crate::sharing::{Export, Import, Importers};
use crate::team::{Meeting, share};
use crate::{Driver, Error, Path, Result, deferred};

/// Zeroed GPU memory from [`Executor::allocate`](crate::Executor::allocate).
pub struct Buffer {
    export: Option<Arc<Export>>,
    _in_use: Arc<()>,
}

impl Buffer {
    /// The address of its first byte.
    pub fn address(&self) -> usize {
        self.export.as_deref().map_or(0, Export::address)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // It is only the last to hold the memory if the communicator has gone.
        if self.export.take().and_then(Arc::into_inner).is_some() {
            deferred::sweep_unless_held();
        }
    }
}

/// One of our buffers, as links see it.
pub struct Lendable {
    generation: u64,
    bytes: usize,
    export: Arc<Export>,
    in_use: Arc<()>,
    /// Its address for each rank that mapped it.
    mapped: HashMap<usize, usize>,
    pub for_nic: Option<Arc<Memory>>,
}

impl Lendable {
    pub fn address_for(&self, peer: usize) -> Option<usize> {
        self.mapped.get(&peer).copied()
    }
}

pub struct Buffers {
    importers: Importers,
    gpu_direct: bool,
    /// Counts the calls of `allocate`, each of which gives every rank a buffer.
    generation: u64,
    ours: BTreeMap<usize, Lendable>,
    /// By rank and generation.
    theirs: HashMap<(usize, u64), Import>,
}

impl Buffers {
    pub fn new(importers: Importers, gpu_direct: bool) -> Self {
        Self { importers, gpu_direct, generation: 0, ours: BTreeMap::new(), theirs: HashMap::new() }
    }

    /// Whether some rank may have a buffer into which a NIC can write.
    pub fn may_land(&self) -> bool {
        self.gpu_direct && self.generation > 0
    }

    /// The buffer that holds all these bytes, and their offset in it.
    pub fn find(&self, address: usize, bytes: usize) -> Option<(&Lendable, usize)> {
        let (start, buffer) = self.ours.range(..=address).next_back()?;
        (address - start + bytes <= buffer.bytes).then_some((buffer, address - start))
    }

    /// These bytes, if a NIC can write them.
    pub fn span_for_nic(&self, address: usize, bytes: usize) -> Option<Span> {
        let (buffer, offset) = self.find(address, bytes)?;
        Span::whole(buffer.for_nic.clone()?).get(offset, bytes)
    }

    /// All ranks call this together, with no launch running. It first frees the buffers that were dropped.
    pub fn allocate(
        &mut self,
        meeting: &mut dyn Meeting,
        driver: &Arc<dyn Driver>,
        (rank, neighbours): (usize, &Neighbours),
        bytes: usize,
    ) -> Result<Buffer> {
        self.free_dropped(meeting)?;
        let export = Export::new(driver, bytes, bytes, self.importers.clone());
        let names =
            share(meeting, export.as_ref().map(|export| export.name()).map_err(Error::clone))?;
        let export = export?;
        self.generation += 1;

        let mut addresses = HashMap::new();
        for (peer, name) in
            names.iter().enumerate().filter(|(peer, _)| neighbours.path(*peer) == Path::PeerMemory)
        {
            match Import::new(driver, name) {
                Ok(import) => {
                    addresses.insert(peer, import.address());
                    self.theirs.insert((peer, self.generation), import);
                }
                Err(error) => tracing::warn!(
                    "rank {peer} must stage a buffer that rank {rank} cannot map: {error}"
                ),
            }
        }
        let addresses = share(meeting, Ok(addresses))?.into_iter().enumerate();
        let mapped = addresses
            .filter_map(|(peer, addresses)| Some((peer, *addresses.get(&rank)?)))
            .collect();
        let (in_use, for_nic) = (Arc::new(()), self.gpu_direct.then(|| export.for_nic()));
        let buffer = Buffer { export: Some(export.clone()), _in_use: in_use.clone() };
        self.ours.insert(
            export.address(),
            Lendable { generation: self.generation, bytes, export, in_use, mapped, for_nic },
        );
        Ok(buffer)
    }

    fn free_dropped(&mut self, meeting: &mut dyn Meeting) -> Result<()> {
        let is_dropped = |buffer: &&Lendable| Arc::strong_count(&buffer.in_use) == 1;
        let ours: Vec<_> =
            self.ours.values().filter(is_dropped).map(|buffer| buffer.generation).collect();
        let dropped = share(meeting, Ok(ours.clone()))?;
        self.theirs.retain(|(peer, generation), _| !dropped[*peer].contains(generation));
        deferred::sweep();
        share(meeting, Ok(()))?;
        self.ours.retain(|_, buffer| {
            let is_freed = ours.contains(&buffer.generation);
            is_freed.then(|| buffer.export.forget_importers()).is_none()
        });
        deferred::sweep();
        Ok(())
    }
}
