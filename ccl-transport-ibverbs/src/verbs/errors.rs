//! Puts the errors of verbs into words.

use std::ffi::c_int;
use std::io::{self, ErrorKind};
use std::ptr::NonNull;

use crate::discovery::{MEMLOCK_CURE, memlock_limit};
use crate::nic::Failure;

/// For calls that return an object, or null and set `errno`.
pub fn made<T>(object: *mut T, what: &str) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(|| cannot(what, io::Error::last_os_error()))
}

/// For calls that return an error number, which some providers negate.
#[inline]
pub fn check(code: c_int, what: &str) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(cannot(what, io::Error::from_raw_os_error(code.abs()))) }
}

pub fn report_leak(code: c_int, what: &str) {
    if let Err(error) = check(code, what) {
        tracing::warn!("{error}");
    }
}

#[cold]
fn cannot(what: &str, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot {what}: {error}"))
}

/// Explains a failure to lock `bytes` more, if the limit may be to blame.
pub fn with_memlock_advice(error: io::Error, bytes: usize) -> io::Error {
    let suspect = matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::PermissionDenied);
    let Some(limit) = memlock_limit().filter(|_| suspect) else { return error };
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let pinned = status.lines().find_map(|line| {
        line.strip_prefix("VmPin:")?.split_whitespace().next()?.parse::<usize>().ok()
    });
    let (limit, need) = (limit / 1024, pinned.unwrap_or(0) + bytes.div_ceil(1024));
    let advice = format!(
        "{error}. The limit on locked memory is {limit} KiB, and this process needs at least \
         {need} KiB: {MEMLOCK_CURE}"
    );
    io::Error::new(error.kind(), advice)
}

/// Explains an `ibv_wc_status`.
#[cold]
pub fn failure(status: u32, vendor_error: u32) -> Failure {
    let (is_of_the_path, words) = match status {
        1 => (false, "a message was too long for its buffer or the port"),
        2 => (false, "the NIC rejected a work request as malformed"),
        4 => (false, "the NIC may not touch the local buffer (on a GPU, check PCIe ACS and IOMMU)"),
        5 => (true, "the NIC stopped the queue pair, as it does when its link goes down"),
        7 => (true, "the peer's NIC gave an answer that makes no sense"),
        8 => (false, "the peer wrote outside the memory that it was offered"),
        9 => (true, "the peer's NIC found packets malformed or out of their sequence"),
        10 => (false, "the peer's NIC refused access to its memory"),
        11 => (true, "the peer's NIC could not finish a request (on a GPU, check ACS and IOMMU)"),
        12 => (
            true,
            "no acknowledgement came, after every retry (a dead peer or link, a wrong GID, an MTU \
             that a switch refuses, or heavy loss)",
        ),
        13 => (true, "the peer never became ready to receive"),
        16 => (true, "the peer's NIC aborted the request"),
        19 => (true, "the NIC has had a fatal error"),
        20 => (true, "the response timed out"),
        _ => (true, "the NIC reported an error"),
    };
    let words = format!("{words} [completion status {status}, vendor error {vendor_error:#x}]");
    Failure { words, is_of_the_path }
}
