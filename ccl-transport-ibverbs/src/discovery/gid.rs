//! GID tables: the addresses of a port.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::str::FromStr;
use std::{fmt, ptr};

use serde::{Deserialize, Serialize};

use super::{LinkLayer, read};

/// An entry of a port's GID table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Gid {
    pub index: u8,
    pub address: Ipv6Addr,
    pub kind: GidKind,
    pub netdev: Option<String>,
}

/// Two ends need GIDs of one kind. The better kinds come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum GidKind {
    InfiniBand,
    RoceV2Ipv4,
    RoceV2Ipv6,
    /// Crosses no router.
    RoceV2LinkLocal,
    /// Crosses no router, and has neither DSCP nor ECN.
    RoceV1,
}

impl Gid {
    /// The address as the network interface has it.
    pub fn ip(&self) -> IpAddr {
        self.address.to_canonical()
    }

    /// The subnet of the interface that has this address.
    pub fn subnet(&self) -> Option<Subnet> {
        interface_subnets().into_iter().find(|subnet| subnet.address == self.ip())
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            GidKind::InfiniBand => "InfiniBand",
            GidKind::RoceV1 => "RoCEv1",
            _ => "RoCEv2",
        };
        write!(f, "GID {} ({}, {kind})", self.index, self.ip())
    }
}

/// Verbs name an entry by one byte, so those past 255 are of no use.
pub(super) fn read_table(port: &Path, link_layer: LinkLayer) -> Vec<Gid> {
    let entry = |index: u8| {
        let field = |folder: &str| read(&port.join(folder).join(index.to_string()));
        let address: Ipv6Addr = field("gids")?.parse().ok()?;
        // Unused entries are zero, or a bare prefix on InfiniBand.
        if address.to_bits() == 0 || address.to_bits() == 0xfe80 << 112 {
            return None;
        }
        let kind = if link_layer == LinkLayer::InfiniBand {
            GidKind::InfiniBand
        } else if !field("gid_attrs/types")?.ends_with("v2") {
            GidKind::RoceV1
        } else if address.to_ipv4_mapped().is_some() {
            GidKind::RoceV2Ipv4
        } else if address.is_unicast_link_local() {
            GidKind::RoceV2LinkLocal
        } else {
            GidKind::RoceV2Ipv6
        };
        Some(Gid { index, address, kind, netdev: field("gid_attrs/ndevs") })
    };
    (0..=u8::MAX).filter_map(entry).collect()
}

/// A range of IP addresses, such as `10.0.0.0/8`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subnet {
    address: IpAddr,
    prefix: u32,
}

impl Subnet {
    pub fn contains(&self, other: IpAddr) -> bool {
        let shared_bits = match (self.address, other) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        shared_bits >= self.prefix
    }
}

impl FromStr for Subnet {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (address, prefix) = text.split_once('/').ok_or(())?;
        let address: IpAddr = address.trim().parse().map_err(drop)?;
        let prefix = prefix.trim().parse().map_err(drop)?;
        (prefix <= if address.is_ipv4() { 32 } else { 128 })
            .then_some(Self { address, prefix })
            .ok_or(())
    }
}

fn interface_subnets() -> Vec<Subnet> {
    let (mut list, mut subnets) = (ptr::null_mut(), Vec::new());
    // SAFETY: the list is read only between the call that makes it and the one that frees it.
    unsafe {
        if libc::getifaddrs(&mut list) != 0 {
            return subnets;
        }
        let mut next = list;
        while let Some(entry) = next.as_ref() {
            if let (Some(address), Some(mask)) = (ip_of(entry.ifa_addr), ip_of(entry.ifa_netmask)) {
                let prefix = match mask {
                    IpAddr::V4(mask) => mask.to_bits().count_ones(),
                    IpAddr::V6(mask) => mask.to_bits().count_ones(),
                };
                subnets.push(Subnet { address, prefix });
            }
            next = entry.ifa_next;
        }
        libc::freeifaddrs(list);
    }
    subnets
}

/// # Safety
///
/// `address` is null, or a whole address of the family that it states.
unsafe fn ip_of(address: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: the caller's promise.
    unsafe {
        match i32::from(address.as_ref()?.sa_family) {
            libc::AF_INET => {
                let address = address.cast::<libc::sockaddr_in>().read_unaligned();
                Some(Ipv4Addr::from(address.sin_addr.s_addr.to_ne_bytes()).into())
            }
            libc::AF_INET6 => {
                Some(address.cast::<libc::sockaddr_in6>().read_unaligned().sin6_addr.s6_addr.into())
            }
            _ => None,
        }
    }
}
