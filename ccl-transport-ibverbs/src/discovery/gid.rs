//! GID tables: the addresses of a port.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;
use std::str::FromStr;

use if_addrs::IfAddr;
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
        let interfaces = if_addrs::get_if_addrs().ok()?;
        let prefix = match interfaces.into_iter().find(|i| i.ip() == self.ip())?.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        };
        Some(Subnet { address: self.ip(), prefix: prefix.into() })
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
    (0..=u8::MAX).filter_map(|index| read_entry(port, link_layer, index)).collect()
}

pub(super) fn read_entry(port: &Path, link_layer: LinkLayer, index: u8) -> Option<Gid> {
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
