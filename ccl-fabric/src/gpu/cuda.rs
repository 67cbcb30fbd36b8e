//! NVIDIA's GPUs.

use std::sync::Arc;

use ccl::cuda::cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use ccl::cuda::cudarc::driver::{CudaSlice, CudaStream, DevicePtrMut, DriverError, result};
use ccl::raw::Stream;
use ccl::{Communicator, cuda};

use super::{Gpu, Vendor};
use crate::validate::Memory;

pub const VENDOR: Vendor = Vendor {
    name: "NVIDIA",
    pci_id: "0x10de",
    peer_memory: "module/nvidia_peermem",
    driver_cure: "install or reload NVIDIA's driver, check CUDA_VISIBLE_DEVICES, and give a container its GPUs",
    direct_cure: "use NVIDIA's open kernel modules on Linux 5.12 or later, or run `modprobe nvidia-peermem`",
    survey,
    allocate,
};

fn survey() -> Result<Vec<Gpu>, String> {
    // Unlike cudarc, this does not panic where there is no driver.
    let count = cuda::device_count().map_err(|error| error.to_string())?;
    let (major, minor) = cuda::driver_version().map_err(|error| error.to_string())?;
    let all = (0..count).map(|index| describe(index, format!("CUDA {major}.{minor}")));
    all.collect::<Result<_, _>>().map_err(|error| failure(error).to_string())
}

fn describe(index: usize, driver: String) -> Result<Gpu, DriverError> {
    let device = result::device::get(index as i32)?;
    let mut address = [0_u8; 32];
    // SAFETY: the device is the driver's own, and the address has the room that is stated.
    let dma_buf = unsafe {
        sys::cuDeviceGetPCIBusId(address.as_mut_ptr().cast(), address.len() as i32, device)
            .result()?;
        result::device::get_attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)
    };
    Ok(Gpu {
        index,
        name: result::device::get_name(device)?,
        pci_address: String::from_utf8_lossy(&address).trim_end_matches('\0').to_lowercase(),
        driver,
        dma_buf: dma_buf == Ok(1),
    })
}

struct CudaMemory {
    stream: Arc<CudaStream>,
    elements: CudaSlice<f32>,
    staging: Vec<f32>,
}

fn allocate(index: usize, len: usize) -> ccl::Result<Box<dyn Memory>> {
    let stream = cuda::open(index)?.new_stream().map_err(failure)?;
    let elements = stream.alloc_zeros(len).map_err(failure)?;
    stream.synchronize().map_err(failure)?;
    Ok(Box::new(CudaMemory { stream, elements, staging: Vec::new() }))
}

impl Memory for CudaMemory {
    fn attach(&self, comm: &Communicator) -> ccl::Result<()> {
        comm.attach(self.stream.context())
    }

    fn len(&self) -> usize {
        self.elements.len()
    }

    fn place(&mut self) -> (*mut f32, Option<Stream>) {
        let (address, _) = self.elements.device_ptr_mut(&self.stream);
        (address as _, Some(Stream::new(self.stream.cu_stream().cast())))
    }

    fn write(&mut self, len: usize, fill: &dyn Fn(&mut [f32])) -> ccl::Result<()> {
        self.staging.resize(len, 0.0);
        fill(&mut self.staging);
        let copied = self.stream.memcpy_htod(&self.staging, &mut self.elements.slice_mut(..len));
        copied.and_then(|()| self.stream.synchronize()).map_err(failure)
    }

    fn read(&mut self, len: usize) -> ccl::Result<&[f32]> {
        self.staging.resize(len, 0.0);
        let copied = self.stream.memcpy_dtoh(&self.elements.slice(..len), &mut self.staging);
        copied.and_then(|()| self.stream.synchronize()).map_err(failure)?;
        Ok(&self.staging)
    }
}

fn failure(error: DriverError) -> ccl::Error {
    ccl::Error::Device(format!("CUDA fails with {:?}", error.0))
}
