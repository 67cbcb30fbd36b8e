//! A network driver's statistics, as `ethtool -S` shows them. Reading them needs no privilege.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsRawFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

// From linux/ethtool.h.
const GET_STRINGS: u32 = 0x1b;
const GET_STATISTICS: u32 = 0x1d;
const GET_SET_INFO: u32 = 0x37;
const STATISTICS_SET: u32 = 1;
const NAME_BYTES: usize = 32;

/// Values by name.
pub type Statistics = BTreeMap<String, u64>;

/// The statistics of a network interface.
pub fn statistics(interface: &str) -> io::Result<Statistics> {
    let mut info = request(&[GET_SET_INFO, 0], 2 * size_of::<u64>());
    info[8..16].copy_from_slice(&(1_u64 << STATISTICS_SET).to_ne_bytes());
    // SAFETY: there is room for the size of the one set that is asked about.
    unsafe { ask(interface, &mut info) }?;
    let count = word(&info, 4);
    if count == 0 {
        return Ok(Statistics::new());
    }

    // Older kernels ignore the stated count, which grows if someone adds queues meanwhile.
    let room = (count as usize * 8).max(1 << 15);
    let mut names = request(&[GET_STRINGS, STATISTICS_SET, count], room * NAME_BYTES);
    let mut values = request(&[GET_STATISTICS, count], room * size_of::<u64>());
    // SAFETY: each has room for far more entries than the driver has, or than any NIC has.
    unsafe { ask(interface, &mut names).and_then(|()| ask(interface, &mut values)) }?;
    if word(&names, 2) != count || word(&values, 1) != count {
        return Err(io::Error::other("the set of statistics changed while it was read"));
    }
    let name = |bytes: &[u8]| {
        String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or(bytes)).into_owned()
    };
    let values = values[8..].as_chunks().0.iter().map(|&bytes| u64::from_ne_bytes(bytes));
    Ok(names[12..].chunks(NAME_BYTES).map(name).zip(values).take(count as usize).collect())
}

fn request(header: &[u32], room: usize) -> Vec<u8> {
    let mut bytes = vec![0; size_of_val(header) + room];
    bytes[..size_of_val(header)].copy_from_slice(bytemuck::cast_slice(header));
    bytes
}

fn word(bytes: &[u8], index: usize) -> u32 {
    u32::from_ne_bytes(bytes.as_chunks().0[index])
}

/// # Safety
///
/// `request` has room for the answer.
unsafe fn ask(interface: &str, request: &mut [u8]) -> io::Result<()> {
    if interface.len() >= libc::IFNAMSIZ {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    // SAFETY: zeros are a valid `ifreq`.
    let mut call: libc::ifreq = unsafe { std::mem::zeroed() };
    call.ifr_name.iter_mut().zip(interface.bytes()).for_each(|(to, byte)| *to = byte as _);
    call.ifr_ifru.ifru_data = request.as_mut_ptr().cast();
    // SAFETY: the name ends in a zero, and the caller vouches for the room.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut call) } {
        0.. => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_understands_the_request() {
        assert_eq!(statistics("lo").unwrap(), Statistics::new());
        assert_eq!(statistics("no-such-nic").unwrap_err().raw_os_error(), Some(libc::ENODEV));
    }
}
