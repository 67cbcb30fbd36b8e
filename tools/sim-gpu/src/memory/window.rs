//! The range from which device addresses come. The CPU may not touch it, and is told so if it does.

use std::ops::Range;
use std::sync::OnceLock;
use std::{io, mem, ptr};

use crate::error::{Result, ensure};

const SIZE: usize = 1 << 38;

struct Window {
    addresses: Range<u64>,
    previous_handler: libc::sigaction,
}

static WINDOW: OnceLock<Window> = OnceLock::new();

pub fn is_device_address(address: u64) -> bool {
    WINDOW.get().is_some_and(|window| window.addresses.contains(&address))
}

/// Callers hold the allocation table's lock.
pub fn reserve() -> Result<Range<u64>> {
    if let Some(window) = WINDOW.get() {
        return Ok(window.addresses.clone());
    }
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: the kernel picks an unused address.
    let start = unsafe { libc::mmap(ptr::null_mut(), SIZE, libc::PROT_NONE, flags, -1, 0) };
    ensure!(
        start != libc::MAP_FAILED,
        OutOfMemory,
        "cannot reserve device addresses: {}",
        io::Error::last_os_error()
    );
    // SAFETY: zeros are a valid `sigaction`, and the handler makes only calls that are safe in one.
    let previous_handler = unsafe {
        let (mut handler, mut previous): (libc::sigaction, libc::sigaction) = mem::zeroed();
        handler.sa_sigaction = on_segfault as *const () as usize;
        handler.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGSEGV, &handler, &mut previous);
        previous
    };
    let addresses = start as u64..start as u64 + SIZE as u64;
    Ok(WINDOW.get_or_init(|| Window { addresses, previous_handler }).addresses.clone())
}

/// Explains the fault, then steps aside: the access is tried again and meets the previous handler.
extern "C" fn on_segfault(signal: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    const MESSAGE: &str = "simulated GPU: the CPU touched a device pointer\n";
    // SAFETY: the kernel passes a valid `info`; `write`, `sigaction` and `signal` are async-signal-safe.
    unsafe {
        if is_device_address((*info).si_addr() as u64) {
            libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len());
        }
        match WINDOW.get() {
            Some(window) => _ = libc::sigaction(signal, &window.previous_handler, ptr::null_mut()),
            None => _ = libc::signal(signal, libc::SIG_DFL),
        }
    }
}
