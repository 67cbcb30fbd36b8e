//! What the GPU executor needs of a communicator: its links, its health and a way to meet.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, OnceLock, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use ccl_core::call::Signature;
use ccl_core::executor::Fault;
use ccl_core::plan::Route;
use ccl_core::transport::{LinkRequest, Wire};
use ccl_gpu::{LinkId, Meeting, Network, NetworkLink, Team, Wait};
use parking_lot::Mutex;

use crate::control::Vigil;
use crate::links::{LinkTable, Opener, Peers, Traffic, Transports};
use crate::{Communicator, TransportKind};

/// A kernel's wait that the watchdog knows of.
struct Watched {
    wait: Wait,
    vigil: Vigil,
    counted_until: Instant,
}

pub(super) struct Crew {
    peers: Arc<Peers>,
    transports: Transports,
    /// For collectives, and for sends and receives.
    tables: OnceLock<[Arc<LinkTable<DeviceOpener>>; 2]>,
    links: Mutex<HashMap<LinkId, Arc<NetworkLink>>>,
    /// The call that is being enqueued, or else the last one.
    pub call: Mutex<Signature>,
    vigil: Mutex<Option<Watched>>,
    /// By peer, the waits that were long enough for the watchdog to see.
    pub waited: Mutex<HashMap<usize, Duration>>,
}

impl Crew {
    pub fn new(peers: &Arc<Peers>, transports: &Transports) -> Self {
        let (tables, links, call, vigil, waited) = Default::default();
        Self {
            peers: peers.clone(),
            transports: transports.clone(),
            tables,
            links,
            call,
            vigil,
            waited,
        }
    }
}

impl Team for Crew {
    fn link(&self, id: LinkId) -> ccl_gpu::Result<Arc<NetworkLink>> {
        let mut links = self.links.lock();
        if let Some(link) = links.get(&id) {
            return Ok(link.clone());
        }
        let table =
            &self.tables.get().expect("calls follow attach")[usize::from(id.point_to_point)];
        let (route, call) = (Route { peer: id.peer, channel: id.channel }, *self.call.lock());
        let link = table
            .open(route, call)
            .ok()
            .and_then(|()| table.take(route))
            .ok_or(ccl_gpu::Error::Failed)?;
        links.insert(id, link.clone());
        Ok(link)
    }

    fn spawn(&self, name: &str, work: Box<dyn FnOnce() + Send>) -> io::Result<JoinHandle<()>> {
        self.peers.health.log.spawn(name, work)
    }

    fn fail(&self, fault: Fault) {
        let awaited = self.vigil.lock().as_ref().map(|watched| watched.wait.signature);
        let call = awaited.unwrap_or_else(|| *self.call.lock());
        self.peers.health.fault(call, fault);
    }

    fn has_failed(&self) -> bool {
        self.peers.health.check().is_err()
    }

    fn watch(&self, wait: Option<Wait>) {
        let (health, mut vigil) = (&self.peers.health, self.vigil.lock());
        let Some(wait) = wait else { return *vigil = None };
        // A block that waits for several peers names any of them.
        vigil.take_if(|known| {
            (known.wait.signature, known.wait.since) != (wait.signature, wait.since)
        });
        let Watched { vigil, counted_until, .. } = vigil.get_or_insert_with(|| {
            let since = health.now().saturating_sub(wait.since.elapsed());
            Watched {
                wait,
                vigil: Vigil::new(wait.signature, wait.peer, since),
                counted_until: wait.since,
            }
        });
        vigil.peer = wait.peer;
        let now = Instant::now();
        *self.waited.lock().entry(wait.peer).or_default() +=
            now - std::mem::replace(counted_until, now);
        // A failure reaches the executor through its hook.
        let _ = health.waiting(vigil);
    }
}

/// The communicator during `attach` or an allocation.
pub(super) struct Together<'a> {
    pub comm: &'a Communicator,
    pub crew: &'a Crew,
}

impl Meeting for Together<'_> {
    fn all_gather(&mut self, ours: &[u8]) -> ccl_gpu::Result<Vec<Vec<u8>>> {
        let gather = || -> crate::Result<_> {
            let mut lengths = vec![0_u32; self.comm.size()];
            self.comm.all_gather(&[ours.len() as u32], &mut lengths)?;
            let longest = lengths.iter().copied().fold(1, u32::max) as usize;
            let (mut padded, mut all) = (ours.to_vec(), vec![0_u8; longest * lengths.len()]);
            padded.resize(longest, 0);
            self.comm.all_gather(&padded, &mut all)?;
            Ok(all
                .chunks(longest)
                .zip(lengths)
                .map(|(bytes, len)| bytes[..len as usize].to_vec())
                .collect())
        };
        gather().map_err(|error| {
            if error.is_usage() {
                ccl_gpu::Error::Argument(error.to_string())
            } else {
                ccl_gpu::Error::Failed
            }
        })
    }

    fn accept_links(&mut self, network: &Arc<Network>) {
        let Crew { peers, transports, tables, .. } = self.crew;
        let table = |traffic| {
            let opener = DeviceOpener {
                peers: peers.clone(),
                transports: transports.clone(),
                network: Arc::downgrade(network),
                traffic,
            };
            LinkTable::new(peers.clone(), traffic, opener)
        };
        tables.get_or_init(|| [Traffic::DeviceCollective, Traffic::DevicePointToPoint].map(table));
    }
}

/// The transport for a peer that our kernels cannot reach themselves, and the reason for it.
pub(super) fn transport_to(
    peers: &Peers,
    transports: &Transports,
    peer: usize,
) -> (TransportKind, String) {
    match transports.choose(&peers.roster, peers.rank, peer) {
        (TransportKind::Shm, _) => {
            (TransportKind::Tcp, "its GPU shares no memory with ours".into())
        }
        choice => choice,
    }
}

struct DeviceOpener {
    peers: Arc<Peers>,
    transports: Transports,
    network: Weak<Network>,
    traffic: Traffic,
}

impl Opener for DeviceOpener {
    type Link = Arc<NetworkLink>;

    fn needs_tcp(&self, _peer: usize) -> bool {
        true
    }

    fn open(
        &self,
        Route { peer, channel }: Route,
        leads: bool,
        wire: Wire,
    ) -> io::Result<Self::Link> {
        let Peers { rank, ref roster, .. } = *self.peers;
        let (name, (kind, why)) =
            (roster.peer(peer).to_string(), transport_to(&self.peers, &self.transports, peer));
        tracing::info!("{:?} link {channel} to {name} uses {kind}, since {why}", self.traffic);
        let id =
            LinkId { peer, channel, point_to_point: self.traffic == Traffic::DevicePointToPoint };
        let network =
            self.network.upgrade().ok_or_else(|| io::Error::other("the communicator has ended"))?;
        network.open(id, |geometry, rings| {
            let mut request = LinkRequest::new(&name, leads, geometry);
            request.local_rank = roster.local_rank(rank);
            (request.channel, request.device) = (channel, Some(rings));
            self.transports.get(kind)?.open(&request, wire)
        })
    }
}
