//! Links through a transport, with rings cut from memory that was mapped at `attach`.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};

use ccl_core::algorithm::Planner;
use ccl_core::plan::Route;
use ccl_core::transport::{DeviceRings, Geometry, Link, Memory, Ring, Span};
use parking_lot::{Mutex, MutexGuard};

use super::{Ends, LinkId, Port};
use crate::driver::Usage;
use crate::layout::{HEADER_BYTES, POSITION_BYTES};
use crate::memory::{self, Owned};
use crate::sharing::{Export, Importers};
use crate::{Driver, Result};

/// The most links that one rank can have through transports.
const MAX_LINKS: usize = 1 << 15;

/// Hands out parts of a span, and never takes them back.
struct Arena {
    span: Span,
    used: AtomicUsize,
}

impl Arena {
    fn new(span: Span) -> Self {
        Self { span, used: AtomicUsize::new(0) }
    }

    fn cut(arena: Option<&Self>, bytes: usize) -> io::Result<Span> {
        let start = |arena: &Self| {
            arena.used.fetch_add(bytes.next_multiple_of(HEADER_BYTES), Ordering::Relaxed)
        };
        arena.and_then(|arena| arena.span.get(start(arena), bytes)).ok_or_else(|| {
            let mib = arena.map_or(0, |arena| arena.span.len() >> 20);
            let cure = "raise CCL_GPU_ARENA, or lower CCL_GPU_BLOCKS or CCL_SLOT_SIZE";
            io::Error::new(
                io::ErrorKind::OutOfMemory,
                format!("the {mib} MiB for GPU links are used up: {cure}"),
            )
        })
    }
}

/// Opens one rank's links through transports. It makes no driver call, so any thread may use it.
pub struct Network {
    planner: Arc<Planner>,
    pci_address: String,
    pinned: Option<Arena>,
    device: Option<Arena>,
    positions: Owned,
    /// `None` once the carriers are dropped.
    links: Mutex<Option<Vec<Arc<NetworkLink>>>>,
}

/// A link whose slots the progress thread carries.
pub struct NetworkLink {
    pub(crate) peer: usize,
    ports: [Port; 2],
    link: Mutex<Option<Link>>,
    /// The last launch that uses it, outside graphs.
    pub(crate) ticket: AtomicU64,
    pub(crate) is_in_graph: AtomicBool,
}

impl Network {
    /// `bytes` is the size of the pinned arena, and with `gpu_direct` that of the GPU's too.
    pub(crate) fn new(
        driver: &Arc<dyn Driver>,
        planner: Arc<Planner>,
        bytes: usize,
        gpu_direct: bool,
    ) -> Result<Self> {
        let pinned = (bytes > 0).then(|| memory::pinned(driver, bytes)).transpose()?;
        let device = (bytes > 0 && gpu_direct)
            .then(|| Export::new(driver, bytes, 0, Importers::default()))
            .transpose()?;
        let position_bytes = 2 * POSITION_BYTES * if bytes > 0 { MAX_LINKS } else { 1 };
        Ok(Self {
            planner,
            pci_address: driver.gpu().pci_address.clone(),
            pinned: pinned.map(Arena::new),
            device: device.map(|export| Arena::new(Span::whole(export.for_nic()))),
            positions: Owned::device(driver, position_bytes, Usage::Private, position_bytes)?,
            links: Mutex::new(Some(Vec::new())),
        })
    }

    /// Opens our end of a link. `transport` must take its rings from the [`DeviceRings`] that it is given.
    pub fn open(
        &self,
        id: LinkId,
        transport: impl FnOnce(Geometry, &dyn DeviceRings) -> io::Result<Link>,
    ) -> io::Result<Arc<NetworkLink>> {
        let geometry = match id.point_to_point {
            true => self.planner.point_to_point_geometry(id.peer),
            false => self.planner.geometry(Route { peer: id.peer, channel: id.channel }),
        };
        let link = transport(geometry, self)?;
        let is_ours = |span: &Span| {
            [&self.pinned, &self.device]
                .into_iter()
                .flatten()
                .any(|arena| arena.span.memory().id() == span.memory().id())
        };
        if ![&link.outgoing, &link.incoming]
            .iter()
            .all(|ring| is_ours(ring.control()) && is_ours(ring.payload()))
        {
            return Err(io::Error::new(
                io::ErrorKind::Unsupported,
                "this transport cannot serve a GPU",
            ));
        }

        let mut links = self.links.lock();
        let links = links.as_mut().ok_or_else(|| io::Error::other("the communicator has ended"))?;
        if links.len() == MAX_LINKS {
            return Err(io::Error::other(format!(
                "a GPU can have {MAX_LINKS} network links at most"
            )));
        }
        let port = |ring: &Ring, direction: usize| Port {
            headers: ring.control().address() + HEADER_BYTES,
            payload: ring.payload().address(),
            counter: ring.control().address(),
            saved_position: self.positions.address()
                + (2 * links.len() + direction) * POSITION_BYTES,
            lines: 0,
            geometry,
        };
        let ports = [port(&link.outgoing, 0), port(&link.incoming, 1)];
        let (ticket, is_in_graph) = Default::default();
        let link = Arc::new(NetworkLink {
            peer: id.peer,
            ports,
            link: Mutex::new(Some(link)),
            ticket,
            is_in_graph,
        });
        links.push(link.clone());
        Ok(link)
    }

    /// The links that were opened after the first `known`.
    pub(crate) fn links_after(&self, known: usize) -> Vec<Arc<NetworkLink>> {
        self.links.lock().as_ref().map_or(Vec::new(), |links| links[known..].to_vec())
    }

    /// Drops every carrier, so that no NIC touches our memory any more.
    pub(crate) fn close(&self) {
        let links = self.links.lock().take();
        links.into_iter().flatten().for_each(|link| drop(link.lock().take()));
    }

    fn ring(&self, slots: Option<&Arena>, geometry: Geometry) -> io::Result<Ring> {
        let payload = Arena::cut(slots, geometry.payload_bytes())?;
        let control = Arena::cut(self.pinned.as_ref(), geometry.control_bytes())?;
        // SAFETY: an arena hands each part out once.
        unsafe { memory::clear(&control) };
        Ok(Ring::for_device(control, payload, geometry))
    }
}

impl DeviceRings for Network {
    fn pci_address(&self) -> &str {
        &self.pci_address
    }

    fn pinned_ring(&self, geometry: Geometry) -> io::Result<Ring> {
        self.ring(self.pinned.as_ref(), geometry)
    }

    fn device_ring(&self, geometry: Geometry) -> io::Result<Ring> {
        self.ring(self.device.as_ref(), geometry)
    }
}

impl NetworkLink {
    /// `None` once the network is closed.
    pub(crate) fn lock(&self) -> MutexGuard<'_, Option<Link>> {
        self.link.lock()
    }

    pub(crate) fn ends(self: Arc<Self>) -> Ends {
        Ends { outgoing: self.ports[0], incoming: self.ports[1], carried: Some(self) }
    }

    /// The key by which the transport sends straight from `memory`, if it can.
    pub(crate) fn lend(&self, memory: &Arc<Memory>) -> Option<u64> {
        let key = self.lock().as_mut()?.carrier.lend(memory);
        key.inspect_err(|error| {
            tracing::warn!("a GPU buffer for rank {} must be staged: {error}", self.peer)
        })
        .ok()?
    }
}
