//! Links between the GPUs of one host, on which kernel talks to kernel.
//!
//! Each rank has an arena with a cell for every link that it may have, so opening one takes no
//! exchange. A cell holds all that its rank polls, so remote memory is only ever written.

use std::collections::HashMap;
use std::sync::Arc;

use ccl_core::transport::{Geometry, Memory};

use super::{Ends, LinkId, Path, Port};
use crate::layout::{HEADER_BYTES, POSITION_BYTES, SMALL_BYTES};
use crate::memory::Owned;
use crate::sharing::{Export, Import, Importers, OpenFile};
use crate::team::{Meeting, share};
use crate::{Driver, Error, Result};

/// The layout of an arena: the control parts of all cells, and then their slots.
#[derive(Clone, Copy)]
pub struct Cells {
    pub geometry: Geometry,
    pub lanes: usize,
    pub point_to_point_lanes: usize,
    pub peers: usize,
}

impl Cells {
    fn per_peer(self) -> usize {
        self.lanes + self.point_to_point_lanes
    }

    fn count(self) -> usize {
        self.peers * self.per_peer()
    }

    /// The count that the peer has consumed, its withdrawal, and its headers and lines.
    fn control_bytes(self) -> usize {
        2 * HEADER_BYTES + self.geometry.slots() * (HEADER_BYTES + 2 * SMALL_BYTES)
    }

    fn bytes(self) -> usize {
        self.count() * (self.control_bytes() + self.geometry.payload_bytes())
    }

    /// The cell in which the host's `owner`th rank hears from its `other`th.
    fn index(self, owner: usize, other: usize, id: LinkId) -> usize {
        let (first, lanes) = if id.point_to_point {
            (self.lanes, self.point_to_point_lanes)
        } else {
            (0, self.lanes)
        };
        assert!(id.lane() < lanes, "plans keep to the lanes that they were given");
        (other - usize::from(other > owner)) * self.per_peer() + first + id.lane()
    }

    /// The direction from the cell `sender` to the cell `receiver`, each given with its arena.
    fn port(self, sender: (usize, usize), receiver: (usize, usize), saved_position: usize) -> Port {
        let control = |(arena, cell)| arena + cell * self.control_bytes();
        let headers = control(receiver) + 2 * HEADER_BYTES;
        Port {
            headers,
            payload: control((receiver.0, self.count()))
                + receiver.1 * self.geometry.payload_bytes(),
            counter: control(sender),
            saved_position,
            lines: headers + self.geometry.slots() * HEADER_BYTES,
            geometry: self.geometry,
        }
    }
}

struct Neighbour {
    /// Its index among the host's ranks.
    index: usize,
    path: Path,
    our_arena: usize,
    its_arena: Import,
}

/// The ranks of this host that our kernels reach without a transport.
pub struct Neighbours {
    cells: Cells,
    index: usize,
    peers: HashMap<usize, Neighbour>,
    positions: Owned,
    _device_arena: Option<Arc<Export>>,
    _host_arena: Option<Owned>,
}

impl Neighbours {
    /// All ranks call this together. `locals` are the ranks of our host, among them `rank`.
    pub(crate) fn connect(
        meeting: &mut dyn Meeting,
        driver: &Arc<dyn Driver>,
        (rank, locals): (usize, &[usize]),
        cells: Cells,
        peer_access: bool,
        importers: &Importers,
    ) -> Result<Self> {
        let others = || locals.iter().copied().filter(|&peer| peer != rank);
        let bytes = (2 * cells.count() + 1) * POSITION_BYTES;
        let positions = Owned::device(driver, bytes, crate::driver::Usage::Private, bytes);
        let zeroed = cells.count() * cells.control_bytes();
        let export = || Export::new(driver, cells.bytes(), zeroed, importers.clone());
        let device_arena = positions.as_ref().map_err(Error::clone);
        let device_arena =
            device_arena.and_then(|_| (peer_access && cells.peers > 0).then(export).transpose());
        let names =
            share(meeting, device_arena.clone().map(|arena| arena.map(|arena| arena.name())))?;
        let (positions, device_arena) = (positions?, device_arena?);
        let import = |peer: usize| match &names[peer] {
            Some(name) if peer_access => Import::new(driver, name),
            _ => Err(Error::Device("peer access is turned off".into())),
        };
        let by_device = map_mutually(meeting, rank, others(), Path::PeerMemory, import)?;

        let rest: Vec<_> = others().filter(|peer| !by_device.contains_key(peer)).collect();
        let host_arena = (!rest.is_empty()).then(|| host_arena(driver, cells.bytes())).transpose();
        let file = host_arena.as_ref().map(|arena| arena.as_ref().map(|arena| arena.1));
        let files = share(meeting, file.map_err(Error::clone))?;
        let host_arena = host_arena?.map(|arena| arena.0);
        let import = |peer: usize| {
            let file = files[peer].ok_or_else(|| Error::Device("it offers none".into()))?;
            let memory = file.map().map_err(|error| Error::Device(error.to_string()))?;
            Owned::pin(driver, memory).map(Import::Mapped)
        };
        let by_host = map_mutually(meeting, rank, rest.into_iter(), Path::HostMemory, import)?;

        let device_arena = device_arena.filter(|_| !by_device.is_empty());
        let index_of =
            |rank| locals.iter().position(|&other| other == rank).expect("a rank of this host");
        let mut peers = HashMap::new();
        for (path, ours, imports) in [
            (Path::PeerMemory, device_arena.as_deref().map(Export::address), by_device),
            (Path::HostMemory, host_arena.as_ref().map(Owned::address), by_host),
        ] {
            for (peer, its_arena) in imports {
                let our_arena = ours.expect("the peer mapped it");
                peers.insert(peer, Neighbour { index: index_of(peer), path, our_arena, its_arena });
            }
        }
        Ok(Self {
            cells,
            index: index_of(rank),
            peers,
            positions,
            _device_arena: device_arena,
            _host_arena: host_arena,
        })
    }

    pub fn count(&self) -> usize {
        self.peers.len()
    }

    pub fn path(&self, peer: usize) -> Path {
        self.peers.get(&peer).map_or(Path::Network, |neighbour| neighbour.path)
    }

    pub(crate) fn link(&self, id: LinkId) -> Option<Ends> {
        let (cells, neighbour) = (self.cells, self.peers.get(&id.peer)?);
        let ours = (neighbour.our_arena, cells.index(self.index, neighbour.index, id));
        let theirs = (neighbour.its_arena.address(), cells.index(neighbour.index, self.index, id));
        let position = self.positions.address() + 2 * ours.1 * POSITION_BYTES;
        let (outgoing, incoming) = (
            cells.port(ours, theirs, position),
            cells.port(theirs, ours, position + POSITION_BYTES),
        );
        Some(Ends { outgoing, incoming, carried: None })
    }
}

fn host_arena(driver: &Arc<dyn Driver>, bytes: usize) -> Result<(Owned, OpenFile)> {
    let refused =
        |error| Error::Device(format!("cannot share {bytes} bytes of host memory: {error}"));
    let memory =
        Memory::shareable(bytes.next_multiple_of(rustix::param::page_size())).map_err(refused)?;
    let file =
        OpenFile::of(memory.file().expect("shareable memory has a file")).map_err(refused)?;
    Ok((Owned::pin(driver, memory)?, file))
}

/// Maps the arenas of `peers`, and keeps those whose ranks could map ours too.
fn map_mutually(
    meeting: &mut dyn Meeting,
    rank: usize,
    peers: impl Iterator<Item = usize>,
    path: Path,
    import: impl Fn(usize) -> Result<Import>,
) -> Result<HashMap<usize, Import>> {
    let explain = |peer, error: &Error| match path {
        Path::PeerMemory => {
            tracing::info!("rank {rank} cannot use {path} with rank {peer}: {error}")
        }
        _ => tracing::warn!(
            "rank {rank} must use the network to reach rank {peer} on its own host: {error}"
        ),
    };
    let try_import =
        |peer| Some((peer, import(peer).inspect_err(|error| explain(peer, error)).ok()?));
    let mut imports: HashMap<_, _> = peers.filter_map(try_import).collect();
    let mapped = share(meeting, Ok(imports.keys().copied().collect::<Vec<_>>()))?;
    imports.retain(|&peer, _| mapped[peer].contains(&rank));
    Ok(imports)
}
