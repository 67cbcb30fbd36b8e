//! AMD's GPUs.

use ccl::Communicator;
use ccl::hip::{self, HipBuffer, HipStream};
use ccl::raw::Stream;

use super::{Gpu, Vendor};
use crate::validate::Memory;

pub const VENDOR: Vendor = Vendor {
    name: "AMD",
    pci_id: "0x1002",
    peer_memory: "kernel/mm/memory_peers/amdkfd",
    driver_cure: "install ROCm, join the group that owns /dev/kfd, check HIP_VISIBLE_DEVICES, and give a container /dev/kfd and /dev/dri",
    direct_cure: "use ROCm 6 or later, on Linux built with CONFIG_DMABUF_MOVE_NOTIFY and CONFIG_PCI_P2PDMA",
    survey,
    allocate,
};

fn survey() -> Result<Vec<Gpu>, String> {
    let describe = |index| {
        let gpu = hip::Device::open(index).and_then(hip::Device::describe)?;
        hip::runtime_version().map(|(major, minor)| Gpu {
            index,
            name: gpu.name,
            pci_address: gpu.pci_address,
            driver: format!("HIP {major}.{minor}"),
            dma_buf: hip::exports_dma_buf(),
        })
    };
    let count = hip::device_count().map_err(|error| error.to_string())?;
    (0..count).map(|index| describe(index).map_err(|error| error.to_string())).collect()
}

struct HipMemory {
    elements: HipBuffer<f32>,
    staging: Vec<f32>,
}

fn allocate(index: usize, len: usize) -> ccl::Result<Box<dyn Memory>> {
    Ok(Box::new(HipMemory { elements: HipStream::new(index)?.zeros(len)?, staging: Vec::new() }))
}

impl Memory for HipMemory {
    fn attach(&self, comm: &Communicator) -> ccl::Result<()> {
        comm.attach(self.elements.stream())
    }

    fn len(&self) -> usize {
        self.elements.len()
    }

    fn place(&mut self) -> (*mut f32, Option<Stream>) {
        (self.elements.device_ptr(), Some(self.elements.stream().as_raw()))
    }

    fn write(&mut self, len: usize, fill: &dyn Fn(&mut [f32])) -> ccl::Result<()> {
        self.staging.resize(len, 0.0);
        fill(&mut self.staging);
        self.elements.write(0, &self.staging)
    }

    fn read(&mut self, len: usize) -> ccl::Result<&[f32]> {
        self.staging.resize(len, 0.0);
        self.elements.read(0, &mut self.staging)?;
        Ok(&self.staging)
    }
}
