//! The host memory behind an allocation.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::atomic::{AtomicBool, AtomicU32};

use super::POISON;
use crate::error::{Result, ensure};

/// Follows the data in a memfd, where every process that maps it can see it.
#[repr(C)]
pub struct Status {
    /// Importers and dma-buf handles.
    pub users: AtomicU32,
    pub freed: AtomicBool,
}

pub struct Backing {
    start: usize,
    /// How much to unmap: zero for borrowed memory.
    mapped: usize,
    file: Option<File>,
}

pub fn page_size() -> usize {
    // SAFETY: the call has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

impl Backing {
    pub fn anonymous(size: usize) -> Result<Self> {
        Self::map(size, None)
    }

    pub fn file(size: usize) -> Result<Self> {
        // SAFETY: the name is a C string.
        let descriptor =
            unsafe { libc::memfd_create(c"simulated-gpu".as_ptr(), libc::MFD_CLOEXEC) };
        ensure!(
            descriptor >= 0,
            OutOfMemory,
            "cannot create a memfd: {}",
            io::Error::last_os_error()
        );
        // SAFETY: the descriptor is new, and nothing else owns it.
        let file = unsafe { File::from_raw_fd(descriptor) };
        file.set_len((size.next_multiple_of(page_size()) + page_size()) as u64)?;
        Self::open(file)
    }

    /// Maps a file made by [`Self::file`].
    pub fn open(file: File) -> Result<Self> {
        Self::map(file.metadata()?.len() as usize, Some(file))
    }

    /// # Safety
    /// The range must outlive the result.
    pub unsafe fn borrowed(start: *mut u8, size: usize) -> Result<Self> {
        let slack = start as usize % page_size();
        // SAFETY: an asynchronous msync changes nothing; it fails if part of the range is unmapped.
        let status = unsafe {
            libc::msync(
                start.wrapping_sub(slack).cast(),
                size.saturating_add(slack),
                libc::MS_ASYNC,
            )
        };
        ensure!(status == 0, InvalidValue, "the {size} bytes at {start:p} are not all mapped");
        Ok(Self { start: start as usize, mapped: 0, file: None })
    }

    fn map(size: usize, file: Option<File>) -> Result<Self> {
        let (flags, descriptor) = match &file {
            Some(file) => (libc::MAP_SHARED, file.as_raw_fd()),
            None => (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE, -1),
        };
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel picks an unused address.
        let start =
            unsafe { libc::mmap(std::ptr::null_mut(), size, protection, flags, descriptor, 0) };
        ensure!(
            start != libc::MAP_FAILED,
            OutOfMemory,
            "cannot map {size} bytes: {}",
            io::Error::last_os_error()
        );
        Ok(Self { start: start as usize, mapped: size, file })
    }

    /// Fills both ends of a new mapping. The middle of a large one is left alone, so that it costs no memory.
    pub fn poison(&self, size: usize) {
        assert!(size <= self.mapped);
        let end = size.min(128 << 10);
        for offset in [0, size - end] {
            // SAFETY: the range lies in our mapping, which nobody else knows yet.
            unsafe { self.start().add(offset).write_bytes(POISON, end) };
        }
    }

    pub fn start(&self) -> *mut u8 {
        self.start as *mut u8
    }

    pub fn descriptor(&self) -> Option<&File> {
        self.file.as_ref()
    }

    pub fn status(&self) -> Option<&Status> {
        // SAFETY: a file's last page is ours alone, starts as zeros, and is only ever accessed as atomics.
        self.file
            .as_ref()
            .map(|_| unsafe { &*self.start().add(self.mapped - size_of::<Status>()).cast() })
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        if self.mapped > 0 {
            // SAFETY: the mapping is ours, and its users hold the allocation that owns it.
            unsafe { libc::munmap(self.start().cast(), self.mapped) };
        }
    }
}
