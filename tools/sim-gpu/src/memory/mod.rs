//! Every allocation that a device can reach, by device address.

mod backing;
mod sharing;
mod window;

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use backing::Backing;
pub use sharing::{IpcHandle, close_ipc, export_dma_buf, export_ipc, open_ipc};
pub use window::is_device_address;

use crate::config::config;
use crate::error::{Code, Error, Result, bail, ensure, error};

/// New memory holds this byte, since hardware promises no zeros.
pub const POISON: u8 = 0xa5;

/// The part of a context that running work needs.
pub struct Owner {
    pub context: usize,
    pub device: usize,
    /// The contexts whose memory this one may touch.
    pub peers: Mutex<Vec<usize>>,
    /// The fault after which the context is unusable.
    pub fault: OnceLock<Error>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Device,
    /// Stream-ordered: it belongs to a device rather than a context, and cannot be shared.
    Pool,
    Imported,
    Pinned,
    Registered,
}

pub struct Allocation {
    pub address: u64,
    pub size: u64,
    pub kind: Kind,
    pub owner: Arc<Owner>,
    /// Unlike the address, this is never used again.
    pub id: u64,
    pub host_flags: HostFlags,
    /// Whether copies that are nominally synchronous really wait.
    pub synchronous: AtomicBool,
    backing: Backing,
}

#[derive(Clone, Copy, Default)]
pub struct HostFlags {
    pub portable: bool,
    pub mapped: bool,
}

impl Allocation {
    pub fn contains(&self, address: u64, size: u64) -> bool {
        address
            .checked_sub(self.address)
            .is_some_and(|offset| offset < self.size && size <= self.size - offset)
    }

    /// Where the simulator finds the bytes.
    pub fn host(&self) -> *mut u8 {
        self.backing.start()
    }

    /// The distance of `address`, which may be the host address of registered memory, from the start.
    pub fn offset_of(&self, address: u64) -> u64 {
        address - if self.contains(address, 1) { self.address } else { self.host() as u64 }
    }

    pub fn is_on_host(&self) -> bool {
        matches!(self.kind, Kind::Pinned | Kind::Registered)
    }

    /// Whether another process or a NIC may write to it.
    pub fn is_shared(&self) -> bool {
        self.kind == Kind::Registered
            || self.backing.status().is_some_and(|status| status.users.load(Relaxed) > 0)
    }

    pub fn is_reachable_from(&self, user: &Owner) -> bool {
        let own = self.owner.context == user.context;
        match self.kind {
            Kind::Device => own || lock(&user.peers).contains(&self.owner.context),
            Kind::Pool => self.owner.device == user.device,
            Kind::Imported => own,
            Kind::Pinned => true,
            Kind::Registered => own || self.host_flags.portable,
        }
    }

    fn check_exporter(&self) -> Result {
        let freed = self.backing.status().is_some_and(|status| status.freed.load(Relaxed));
        ensure!(
            !freed,
            IllegalAddress,
            "use after free: {:#x} was freed by the process that exported it",
            self.address
        );
        Ok(())
    }
}

/// A panic aborts the process at the C boundary, so poisoning needs no handling.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Table {
    live: BTreeMap<u64, Arc<Allocation>>,
    /// The latest ranges to be freed, to explain faults.
    freed: VecDeque<(u64, u64)>,
    /// Where the search for free addresses starts.
    cursor: u64,
    /// How often each imported allocation has been opened, by the identity of its file.
    imports: Vec<sharing::Import>,
}

static TABLE: Mutex<Table> = Mutex::new(Table {
    live: BTreeMap::new(),
    freed: VecDeque::new(),
    cursor: 0,
    imports: Vec::new(),
});

impl Table {
    /// Unused device addresses, between gaps that catch overruns.
    fn vacancy(&mut self, size: u64) -> Result<u64> {
        const GAP: u64 = 1 << 16;
        let window = window::reserve()?;
        for from in [if config().reuse_addresses { 0 } else { self.cursor }, 0] {
            let mut start = from.max(window.start.next_multiple_of(GAP) + GAP);
            for taken in self.live.range(window.clone()).map(|entry| entry.1) {
                if taken.address < start + size + 2 * GAP {
                    start = start.max((taken.address + taken.size + GAP).next_multiple_of(GAP));
                }
            }
            if start + size + 2 * GAP <= window.end {
                self.cursor = (start + size + GAP).next_multiple_of(GAP);
                return Ok(start);
            }
        }
        bail!(OutOfMemory, "no device addresses are left")
    }

    fn insert(
        &mut self,
        owner: &Arc<Owner>,
        kind: Kind,
        size: u64,
        backing: Backing,
        host_flags: HostFlags,
    ) -> Result<u64> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let address = match kind {
            Kind::Pinned => backing.start() as u64,
            Kind::Registered => self.vacancy(size)? + backing.start() as u64 % 4096,
            // No better aligned than CUDA promises.
            Kind::Pool => self.vacancy(size)? + 256,
            Kind::Device | Kind::Imported => self.vacancy(size)?,
        };
        let (owner, id, synchronous) = (owner.clone(), NEXT_ID.fetch_add(1, Relaxed), false.into());
        self.live.insert(
            address,
            Arc::new(Allocation {
                address,
                size,
                kind,
                owner,
                id,
                host_flags,
                synchronous,
                backing,
            }),
        );
        Ok(address)
    }

    fn remove(&mut self, address: u64) {
        let Some(allocation) = self.live.remove(&address) else { return };
        self.imports.retain(|import| import.address != address);
        if let Some(status) = allocation.backing.status() {
            match allocation.kind {
                Kind::Imported => drop(status.users.fetch_sub(1, Relaxed)),
                _ => status.freed.store(true, Relaxed),
            }
        }
        self.freed.truncate(1023);
        self.freed.push_front((address, allocation.size));
    }

    fn used(&self, device: usize) -> u64 {
        let own = |entry: &&Arc<Allocation>| {
            matches!(entry.kind, Kind::Device | Kind::Pool) && entry.owner.device == device
        };
        self.live.values().filter(own).map(|allocation| allocation.size).sum()
    }

    fn registered(&self, start: u64, size: u64) -> Option<&Arc<Allocation>> {
        let overlaps =
            |host: u64, length: u64| host < start.saturating_add(size) && start < host + length;
        self.live
            .values()
            .find(|entry| entry.is_on_host() && overlaps(entry.host() as u64, entry.size))
    }

    /// The allocation that holds the whole range, or what is wrong with it.
    fn holder(&self, address: u64, size: u64) -> Result<Arc<Allocation>> {
        let below = self.live.range(..=address).next_back().map(|entry| entry.1);
        if let Some(allocation) = below.filter(|allocation| allocation.contains(address, size)) {
            return allocation.check_exporter().map(|()| allocation.clone());
        }
        let freed =
            self.freed.iter().find(|(start, length)| address.wrapping_sub(*start) < *length);
        Err(match (below, freed) {
            (Some(near), _)
                if address - near.address < near.size + 4096 && is_device_address(address)
                    || near.contains(address, 1) =>
            {
                let (offset, length) = (address - near.address, near.size);
                error!(
                    IllegalAddress,
                    "overrun: {size} bytes at offset {offset} of an allocation of {length}"
                )
            }
            (_, Some((start, length))) => {
                error!(
                    IllegalAddress,
                    "use after free: {address:#x} is in the {length} bytes freed at {start:#x}"
                )
            }
            _ => {
                error!(IllegalAddress, "{address:#x} is in no allocation that the device can reach")
            }
        })
    }
}

pub fn allocate(owner: &Arc<Owner>, kind: Kind, size: usize, flags: HostFlags) -> Result<u64> {
    ensure!(size > 0, InvalidValue, "an allocation cannot be empty");
    let available = if kind == Kind::Pinned { 1 << 40 } else { free_bytes(owner.device) };
    if size as u64 > available {
        return Err(Code::OutOfMemory.into());
    }
    let backing =
        if kind == Kind::Device { Backing::file(size)? } else { Backing::anonymous(size)? };
    backing.poison(size);
    lock(&TABLE).insert(owner, kind, size as u64, backing, flags)
}

/// # Safety
/// The range must stay valid until it is released.
pub unsafe fn register(
    owner: &Arc<Owner>,
    start: *mut u8,
    size: usize,
    flags: HostFlags,
) -> Result {
    ensure!(
        size > 0 && !is_device_address(start as u64),
        InvalidValue,
        "the range is empty or not host memory"
    );
    let mut table = lock(&TABLE);
    if table.registered(start as u64, size as u64).is_some() {
        return Err(Code::HostMemoryAlreadyRegistered.into());
    }
    // SAFETY: the caller's promise.
    table
        .insert(
            owner,
            Kind::Registered,
            size as u64,
            unsafe { Backing::borrowed(start, size)? },
            flags,
        )
        .map(drop)
}

/// Work that is using the allocation at this moment keeps its bytes, and faults at its next turn.
pub fn release(address: u64) {
    lock(&TABLE).remove(address);
}

pub fn release_context(context: usize) {
    let mut table = lock(&TABLE);
    let own = table
        .live
        .values()
        .filter(|entry| entry.owner.context == context && entry.kind != Kind::Pool);
    for address in own.map(|allocation| allocation.address).collect::<Vec<_>>() {
        table.remove(address);
    }
}

pub fn free_bytes(device: usize) -> u64 {
    config().memory_bytes.saturating_sub(lock(&TABLE).used(device))
}

/// The allocation around a device address, or around the host address of registered memory.
pub fn find(address: u64) -> Option<Arc<Allocation>> {
    let table = lock(&TABLE);
    let below = table.live.range(..=address).next_back().map(|entry| entry.1);
    below
        .filter(|allocation| allocation.contains(address, 1))
        .or_else(|| table.registered(address, 1))
        .cloned()
}

/// The allocation that holds a range of device addresses. Copy engines reach any.
pub fn holder(address: u64, size: u64) -> Result<Arc<Allocation>> {
    lock(&TABLE).holder(address, size)
}

pub fn for_kernel(user: &Owner, address: u64, size: u64) -> Result<Arc<Allocation>> {
    let allocation = holder(address, size)?;
    let (home, here) = (allocation.owner.device, user.device);
    if !allocation.is_reachable_from(user) {
        bail!(
            IllegalAddress,
            "no peer access: {address:#x} belongs to another context, on device {home}, and this is device {here}"
        );
    }
    Ok(allocation)
}
