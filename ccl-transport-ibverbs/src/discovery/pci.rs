//! How far apart two PCI devices are.

use std::path::Path;
use std::{fmt, fs};

use serde::{Deserialize, Serialize};

use super::{Sysfs, read};

/// What lies between two PCI devices, nearest first. Displayed by NCCL's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Distance {
    /// LOC: nothing, since they are one device.
    Same,
    /// PIX: one PCIe switch.
    Switch,
    /// PXB: several PCIe switches.
    Switches,
    /// PHB: a CPU.
    Cpu,
    /// SYS: the link between two NUMA nodes.
    System,
}

impl fmt::Display for Distance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["LOC", "PIX", "PXB", "PHB", "SYS"][*self as usize])
    }
}

impl Sysfs {
    /// The distance between two addresses such as `0000:3b:00.0`, if both are in the tree.
    pub fn distance(&self, a: &str, b: &str) -> Option<Distance> {
        let locate = |address: &str| {
            fs::canonicalize(self.0.join("bus/pci/devices").join(address.to_lowercase())).ok()
        };
        let (a, b) = (locate(a)?, locate(b)?);
        let (chain_a, chain_b) = (chain(&a), chain(&b));
        let shared = chain_a.iter().zip(&chain_b).take_while(|(a, b)| a == b).count();
        // A switch adds one downstream port above each of its devices.
        Some(match chain_a.len().max(chain_b.len()) - shared {
            0 => Distance::Same,
            1..=2 if shared > 0 => Distance::Switch,
            _ if shared > 0 => Distance::Switches,
            _ if read(&a.join("numa_node")) == read(&b.join("numa_node")) => Distance::Cpu,
            _ => Distance::System,
        })
    }
}

/// The PCI function that a device belongs to.
pub(super) fn address_of(device: &Path) -> Option<String> {
    chain(&fs::canonicalize(device).ok()?).last().map(|&address| address.to_owned())
}

/// The addresses on the way from a root port down to a device.
fn chain(path: &Path) -> Vec<&str> {
    let is_address = |name: &&str| {
        name.matches(':').count() == 2
            && name.chars().all(|c| c.is_ascii_hexdigit() || c == ':' || c == '.')
    };
    path.iter().filter_map(|name| name.to_str()).filter(is_address).collect()
}
