//! GPU memory that other ranks of this host map.
//!
//! It must not be freed before they have unmapped it. A thread of this process simply holds a reference.
//! Another process holds a file open until it has unmapped everything, which `/proc` shows to us.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, LazyLock, Weak};
use std::{io, mem, process};

use ccl_core::transport::Memory;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::deferred::defer;
use crate::driver::Usage;
use crate::memory::{GPU_PAGE, Owned};
use crate::{Driver, Error, Result};

/// Tells this process from all others, even in other PID namespaces.
pub fn process_id() -> (u32, u64) {
    static NONCE: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(0));
    (process::id(), *NONCE)
}

/// Names a file that some process of this host has open.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct OpenFile {
    process: u32,
    descriptor: i32,
    identity: (u64, u64),
}

impl OpenFile {
    pub fn of(file: BorrowedFd<'_>) -> io::Result<Self> {
        let status = rustix::fs::fstat(file)?;
        Ok(Self {
            process: process::id(),
            descriptor: file.as_raw_fd(),
            identity: (status.st_dev, status.st_ino),
        })
    }

    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", self.process, self.descriptor)
    }

    pub fn is_open(&self) -> bool {
        fs::metadata(self.path()).is_ok_and(|file| (file.dev(), file.ino()) == self.identity)
    }

    /// Maps a file that [`Memory::shareable`] made.
    pub fn map(&self) -> io::Result<Arc<Memory>> {
        if !self.is_open() {
            return Err(io::Error::other(format!("{} is hidden from this process", self.path())));
        }
        Memory::import(File::options().read(true).write(true).open(self.path())?.as_fd())
    }
}

/// The other processes that may map our memory. `None` is one that we cannot watch.
#[derive(Clone, Default)]
pub struct Importers(Arc<[Option<OpenFile>]>);

impl Importers {
    pub fn new(files: impl Iterator<Item = OpenFile>) -> Self {
        Self(files.map(|file| file.is_open().then_some(file)).collect())
    }

    fn have_left(&self) -> bool {
        self.0.iter().all(|file| file.is_some_and(|file| !file.is_open()))
    }
}

/// How another rank finds an [`Export`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExportName {
    process: (u32, u64),
    address: usize,
    /// For other processes.
    name: Result<Vec<u8>>,
}

/// GPU memory of ours that others may map.
pub struct Export {
    driver: Arc<dyn Driver>,
    address: usize,
    bytes: usize,
    memory: Option<Owned>,
    importers: Mutex<Importers>,
}

static EXPORTS: Mutex<BTreeMap<usize, Weak<Export>>> = Mutex::new(BTreeMap::new());

impl Export {
    pub fn new(
        driver: &Arc<dyn Driver>,
        bytes: usize,
        zeroed: usize,
        importers: Importers,
    ) -> Result<Arc<Self>> {
        let bytes = bytes.max(1).checked_next_multiple_of(GPU_PAGE).unwrap_or(usize::MAX);
        let memory = Owned::device(driver, bytes, Usage::Shared, zeroed)?;
        let (address, importers) = (memory.address(), Mutex::new(importers));
        let export = Arc::new(Self {
            driver: driver.clone(),
            address,
            bytes,
            memory: Some(memory),
            importers,
        });
        EXPORTS.lock().insert(address, Arc::downgrade(&export));
        Ok(export)
    }

    pub fn address(&self) -> usize {
        self.address
    }

    pub fn name(&self) -> ExportName {
        // SAFETY: the address is that of our whole allocation.
        let name = unsafe { self.driver.export(self.address) };
        ExportName { process: process_id(), address: self.address, name }
    }

    /// The same memory, for a transport to register.
    pub fn for_nic(self: &Arc<Self>) -> Arc<Memory> {
        // SAFETY: the range is our whole allocation, which the new memory keeps.
        unsafe {
            let device = self.driver.offer_to_nic(self.address, self.bytes);
            Memory::foreign(self.address, self.bytes, Some(device), self.clone())
        }
    }

    /// Says that every other process has unmapped it.
    pub fn forget_importers(&self) {
        mem::take(&mut *self.importers.lock());
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        EXPORTS.lock().remove(&self.address);
        let (importers, memory) = (mem::take(self.importers.get_mut()), self.memory.take());
        defer(move || importers.have_left(), move || drop(memory));
    }
}

/// Another rank's memory, as our kernels reach it.
pub enum Import {
    SameProcess(Arc<Export>),
    Mapped(Owned),
}

impl Import {
    pub fn new(driver: &Arc<dyn Driver>, export: &ExportName) -> Result<Self> {
        if export.process != process_id() {
            return Owned::import(driver, export.name.as_ref().map_err(Error::clone)?)
                .map(Self::Mapped);
        }
        let found = EXPORTS.lock().get(&export.address).and_then(Weak::upgrade);
        let found = found.ok_or_else(|| Error::Device("its memory has been freed".into()))?;
        // SAFETY: the export keeps its driver alive.
        unsafe { driver.reach(found.driver.gpu())? };
        Ok(Self::SameProcess(found))
    }

    pub fn address(&self) -> usize {
        match self {
            Self::SameProcess(export) => export.address(),
            Self::Mapped(mapping) => mapping.address(),
        }
    }
}

/// The file that this process holds open while it may map others' memory. Drop it after the imports.
pub struct Presence(Option<Arc<Memory>>);

impl Presence {
    pub fn new() -> io::Result<(Self, OpenFile)> {
        let memory = Memory::shareable(1)?;
        let name = OpenFile::of(memory.file().expect("shareable memory has a file"))?;
        Ok((Self(Some(memory)), name))
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        let file = self.0.take();
        defer(|| true, move || drop(file));
    }
}
