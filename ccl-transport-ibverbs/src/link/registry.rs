//! Registrations of users' buffers. They live in the memory itself, so none can outlive it or be
//! mistaken for that of a later buffer at the same address.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use ccl_core::transport::{Memory, Span};
use parking_lot::Mutex;

use crate::nic::{Access, Nic, Region};

/// By NIC, and for a writable region by link too, so that each peer's key can be revoked alone.
#[derive(Default)]
struct Regions(Mutex<HashMap<(u64, Option<u64>), Region>>);

/// The buffers that one link has used.
pub struct Registry {
    link: u64,
    known: HashMap<u64, Weak<Memory>>,
    /// Those that a NIC would not register.
    refused: HashSet<u64>,
}

impl Registry {
    pub fn new() -> Self {
        static NEXT_LINK: AtomicU64 = AtomicU64::new(0);
        let link = NEXT_LINK.fetch_add(1, Ordering::Relaxed);
        Self { link, known: HashMap::new(), refused: HashSet::new() }
    }

    pub fn remember(&mut self, memory: &Arc<Memory>) {
        if !self.known.contains_key(&memory.id()) {
            self.known.retain(|_, memory| memory.strong_count() > 0);
            self.refused.retain(|id| self.known.contains_key(id));
            self.known.insert(memory.id(), Arc::downgrade(memory));
        }
    }

    /// Gives up on a buffer, whose messages then go through the slots.
    pub fn refuse(&mut self, memory: &Memory, error: &io::Error) {
        if self.refused.insert(memory.id()) {
            tracing::warn!("a registered buffer will be copied on its way to the NIC: {error}");
        }
    }

    pub fn has_refused(&self, memory: &Memory) -> bool {
        self.refused.contains(&memory.id())
    }

    pub fn find(&self, id: u64) -> Option<Arc<Memory>> {
        self.known.get(&id)?.upgrade()
    }

    /// The key by which `nic` reads the memory. It gives a peer no access.
    pub fn source_key(&self, memory: &Arc<Memory>, nic: &dyn Nic) -> io::Result<u32> {
        key(memory, nic, None)
    }

    /// The key by which this link's peer writes the memory, until the registry is dropped.
    pub fn target_key(&mut self, memory: &Arc<Memory>, nic: &dyn Nic) -> io::Result<u32> {
        self.remember(memory);
        key(memory, nic, Some(self.link))
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        for memory in self.known.values().filter_map(Weak::upgrade) {
            regions(&memory).0.lock().retain(|&(_, link), _| link != Some(self.link));
        }
    }
}

fn regions(memory: &Memory) -> Arc<Regions> {
    memory.attachment(0, || Ok(Regions::default())).expect("making the table cannot fail")
}

fn key(memory: &Arc<Memory>, nic: &dyn Nic, link: Option<u64>) -> io::Result<u32> {
    let regions = regions(memory);
    let mut regions = regions.0.lock();
    let region = match regions.entry((nic.id(), link)) {
        Entry::Occupied(entry) => entry.into_mut(),
        Entry::Vacant(entry) => {
            let access = if link.is_some() { Access::Target } else { Access::Source };
            let whole = Span::whole(memory.clone());
            // SAFETY: a memory drops its attachments before it is freed.
            let region = unsafe { nic.register(&whole, access) }?;
            let purpose = if link.is_some() { "for a peer to write" } else { "to send from" };
            tracing::debug!("registered a buffer of {} bytes {purpose}", whole.len());
            entry.insert(region)
        }
    };
    Ok(if link.is_some() { region.remote_key } else { region.local_key })
}
