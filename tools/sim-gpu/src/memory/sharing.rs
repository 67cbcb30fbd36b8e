//! Hands device memory to other processes and to NICs.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::process;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::backing::{Backing, page_size};
use super::{Allocation, HostFlags, Kind, Owner, TABLE, holder, lock};
use crate::config::config;
use crate::error::{Result, bail, ensure, error};

const MAGIC: u64 = u64::from_le_bytes(*b"sim-gpu1");

/// Fits the 64 bytes of both vendors' handles.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle {
    magic: u64,
    process: u64,
    descriptor: u64,
    inode: u64,
    size: u64,
    /// The device's number in the machine.
    device: u64,
    unused: [u64; 2],
}

pub struct Import {
    pub address: u64,
    inode: u64,
    owner: Arc<Owner>,
    opens: usize,
}

fn exportable(address: u64) -> Result<Arc<Allocation>> {
    let allocation =
        holder(address, 1).map_err(|cause| error!(InvalidValue, "{}", cause.message))?;
    match allocation.kind {
        Kind::Device => Ok(allocation),
        Kind::Pool => bail!(InvalidValue, "memory from a stream-ordered pool cannot be exported"),
        _ => bail!(InvalidValue, "only device memory that this process allocated can be exported"),
    }
}

fn file_of(allocation: &Allocation) -> &File {
    allocation.backing.descriptor().expect("device memory lies in a memfd")
}

fn reopen(process: &str, descriptor: u64) -> io::Result<File> {
    File::options().read(true).write(true).open(format!("/proc/{process}/fd/{descriptor}"))
}

fn count_user(backing: &Backing) {
    backing.status().expect("device memory lies in a memfd").users.fetch_add(1, Relaxed);
}

pub fn export_ipc(address: u64) -> Result<IpcHandle> {
    let allocation = exportable(address)?;
    ensure!(
        address == allocation.address,
        InvalidValue,
        "an IPC handle is made from the base of an allocation"
    );
    let file = file_of(&allocation);
    Ok(IpcHandle {
        magic: MAGIC,
        process: process::id().into(),
        descriptor: file.as_raw_fd() as u64,
        inode: file.metadata()?.ino(),
        size: allocation.size,
        device: config().devices[allocation.owner.device] as u64,
        unused: [0; 2],
    })
}

pub fn open_ipc(owner: &Arc<Owner>, handle: IpcHandle, enable_peer: bool) -> Result<u64> {
    ensure!(handle.magic == MAGIC, InvalidHandle, "this is not an IPC handle");
    ensure!(
        handle.process != process::id().into(),
        InvalidContext,
        "the process that made an IPC handle cannot open it"
    );
    if handle.device != config().devices[owner.device] as u64 {
        ensure!(
            config().peer_access,
            PeerAccessUnsupported,
            "the memory is on another device, with no peer access"
        );
        ensure!(
            enable_peer,
            InvalidValue,
            "the memory is on another device, and peer access was not asked for"
        );
    }
    let mut table = lock(&TABLE);
    let same =
        |import: &&mut Import| import.inode == handle.inode && import.owner.device == owner.device;
    if let Some(import) = table.imports.iter_mut().find(same) {
        ensure!(
            import.owner.context == owner.context,
            InvalidContext,
            "another context on this device has it open"
        );
        import.opens += 1;
        return Ok(import.address);
    }
    let file = reopen(&handle.process.to_string(), handle.descriptor);
    let file = file.map_err(|cause| {
        error!(MapFailed, "the memory is freed, or its exporter is out of reach: {cause}")
    })?;
    let metadata = file.metadata()?;
    ensure!(
        metadata.ino() == handle.inode && metadata.len() > handle.size,
        MapFailed,
        "the memory is freed"
    );
    let backing = Backing::open(file)?;
    count_user(&backing);
    let address =
        table.insert(owner, Kind::Imported, handle.size, backing, HostFlags::default())?;
    table.imports.push(Import { address, inode: handle.inode, owner: owner.clone(), opens: 1 });
    Ok(address)
}

pub fn close_ipc(address: u64) -> Result {
    let mut table = lock(&TABLE);
    let Some(import) = table.imports.iter_mut().find(|import| import.address == address) else {
        bail!(InvalidValue, "{address:#x} did not come from an IPC handle");
    };
    import.opens -= 1;
    if import.opens == 0 {
        table.remove(address);
    }
    Ok(())
}

/// A stand-in for a dma-buf: the allocation's memfd, with its file position at the start of the range.
pub fn export_dma_buf(address: u64, size: usize) -> Result<OwnedFd> {
    ensure!(config().dma_buf, NotSupported, "the device does not support dma-buf");
    let (allocation, page) = (exportable(address)?, page_size() as u64);
    let (offset, size) = (address - allocation.address, size as u64);
    ensure!(
        size > 0 && (offset | size) % page == 0,
        InvalidValue,
        "a dma-buf must start and end at page boundaries"
    );
    ensure!(
        size <= allocation.size.next_multiple_of(page) - offset,
        InvalidValue,
        "the range exceeds its allocation"
    );
    // Opened anew, since a duplicate would share its position with other handles.
    let mut file = reopen("self", file_of(&allocation).as_raw_fd() as u64)?;
    file.seek(SeekFrom::Start(offset))?;
    count_user(&allocation.backing);
    Ok(file.into())
}
