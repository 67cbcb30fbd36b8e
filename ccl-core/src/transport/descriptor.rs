//! File descriptors that a forked child does not inherit.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};

/// One bit per descriptor, up to Linux's default `fs.nr_open`.
static TRACKED: [AtomicU64; (1 << 20) / 64] = [const { AtomicU64::new(0) }; (1 << 20) / 64];

/// A descriptor that is closed in a forked child, even one that never calls `exec`.
///
/// Peers learn of a rank's death when its sockets close, which a data loader's worker would
/// otherwise prevent.
#[derive(Debug)]
pub struct Descriptor(OwnedFd);

impl Descriptor {
    /// Takes over a socket or file.
    pub fn new(descriptor: impl Into<OwnedFd>) -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| {
            // SAFETY: the handler makes only async-signal-safe calls.
            unsafe { libc::pthread_atfork(None, None, Some(close_in_child)) };
        });
        let descriptor = Self(descriptor.into());
        if let Some((word, bit)) = descriptor.flag() {
            word.fetch_or(bit, Ordering::SeqCst);
        }
        descriptor
    }

    fn flag(&self) -> Option<(&'static AtomicU64, u64)> {
        let number = self.0.as_raw_fd() as usize;
        Some((TRACKED.get(number / 64)?, 1 << (number % 64)))
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if let Some((word, bit)) = self.flag() {
            word.fetch_and(!bit, Ordering::SeqCst);
        }
    }
}

/// Puts a harmless file in each descriptor's place, so that its number stays owned.
extern "C" fn close_in_child() {
    // SAFETY: the child has a single thread, and every tracked number belongs to a `Descriptor`.
    unsafe {
        let stand_in = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
        for (index, word) in TRACKED.iter().enumerate() {
            let mut bits = word.load(Ordering::Relaxed);
            while bits != 0 {
                let number = index * 64 + bits.trailing_zeros() as usize;
                libc::dup3(stand_in, number as i32, libc::O_CLOEXEC);
                bits &= bits - 1;
            }
        }
        libc::close(stand_in);
    }
}
