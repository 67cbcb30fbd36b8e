//! GPUs of any vendor. A vendor is one module and one entry in [`VENDORS`].

mod cuda;
mod hip;

use serde::Serialize;

use crate::validate::Memory;

pub const VENDORS: &[Vendor] = &[cuda::VENDOR, hip::VENDOR];

pub struct Vendor {
    pub name: &'static str,
    /// As sysfs writes it.
    pub pci_id: &'static str,
    /// A path under `/sys` that exists if NICs can reach this vendor's memory without dma-buf.
    pub peer_memory: &'static str,
    pub driver_cure: &'static str,
    pub direct_cure: &'static str,
    /// The GPUs that this process may use, or why the driver gives none.
    pub survey: fn() -> Result<Vec<Gpu>, String>,
    /// Allocates this many elements on the GPU with this index.
    pub allocate: fn(usize, usize) -> ccl::Result<Box<dyn Memory>>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Gpu {
    pub index: usize,
    pub name: String,
    pub pci_address: String,
    pub driver: String,
    /// Whether the driver can export its memory as a dma-buf.
    pub dma_buf: bool,
}

/// The GPU for a rank, or why there is none.
pub fn choose(local_rank: usize) -> Result<(&'static Vendor, Gpu), String> {
    let mut reasons = Vec::new();
    for vendor in VENDORS {
        match (vendor.survey)() {
            Ok(gpus) if gpus.is_empty() => {
                reasons.push(format!("no {} GPU is visible", vendor.name))
            }
            Ok(mut gpus) => return Ok((vendor, gpus.swap_remove(local_rank % gpus.len()))),
            Err(reason) => reasons.push(reason),
        }
    }
    Err(reasons.join("; "))
}
