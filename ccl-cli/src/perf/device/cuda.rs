//! Buffers on an NVIDIA GPU.

use std::sync::Arc;

use anyhow::{Context, Result};
use ccl::Communicator;
use ccl::cuda::cudarc::driver::sys::CUdevice_attribute::*;
use ccl::cuda::cudarc::driver::sys::CUgraphInstantiate_flags;
use ccl::cuda::cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
use ccl::cuda::cudarc::driver::{CudaContext, CudaStream, DevicePtrMut, result};
use ccl::raw::Stream;

use super::{Device, DeviceKind, Identity, Memory, Replay, choose_gpu};
use crate::perf::flags::Flags;

pub struct Cuda<'a> {
    comm: &'a Communicator,
    stream: Arc<CudaStream>,
    is_registered: bool,
}

impl<'a> Cuda<'a> {
    pub fn is_present() -> bool {
        ccl::cuda::device_count().is_ok_and(|count| count > 0)
    }

    pub fn new(flags: &Flags, world: &Communicator, comm: &'a Communicator) -> Result<Self> {
        let ordinal = choose_gpu(flags, world, ccl::cuda::device_count()?)?;
        let gpu = ccl::cuda::open(ordinal)?;
        let stream = if flags.null_stream { gpu.default_stream() } else { gpu.new_stream()? };
        comm.attach(&gpu)?;
        Ok(Self { comm, stream, is_registered: flags.register != 0 })
    }

    fn gpu(&self) -> &CudaContext {
        self.stream.context()
    }

    fn memory<B: DevicePtrMut<u8> + 'static>(&self, mut buffer: B) -> Box<dyn Memory> {
        let address = buffer.device_ptr_mut(&self.stream).0;
        Box::new(OnGpu { address, buffer, stream: self.stream.clone() })
    }
}

impl Device for Cuda<'_> {
    fn kind(&self) -> DeviceKind {
        DeviceKind::Cuda
    }

    fn identity(&self) -> Identity {
        let parts = [
            CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID,
            CU_DEVICE_ATTRIBUTE_PCI_BUS_ID,
            CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID,
        ];
        let [domain, bus, device] = parts.map(|part| self.gpu().attribute(part).unwrap_or(0));
        let (index, name) = (self.gpu().ordinal(), self.gpu().name().unwrap_or_default());
        Identity { index, bus: format!("{domain:04x}:{bus:02x}:{device:02x}"), name }
    }

    fn available_bytes(&self) -> usize {
        self.gpu().mem_get_info().map_or(0, |(free, _)| free / 10 * 9)
    }

    fn used_bytes(&self) -> usize {
        self.gpu().mem_get_info().map_or(0, |(free, total)| total - free)
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        if self.is_registered {
            return Ok(self.memory(self.comm.alloc_cuda::<u8>(&self.stream, bytes)?));
        }
        let buffer = self.stream.alloc_zeros::<u8>(bytes.max(1));
        Ok(self
            .memory(buffer.with_context(|| format!("cannot allocate {bytes} bytes on the GPU"))?))
    }

    fn stream(&self) -> Option<Stream> {
        Some(Stream::new(self.stream.cu_stream().cast()))
    }

    fn synchronize(&self, comm: &Communicator) -> Result<()> {
        // The driver's wait ends sooner after the kernel than the communicator's, which naps.
        self.stream.synchronize()?;
        Ok(comm.synchronize()?)
    }

    fn path_to(&self, comm: &Communicator, peer: usize) -> Result<String> {
        Ok(comm.gpu_path_to(peer)?)
    }

    fn capture(&self, calls: &dyn Fn() -> Result<()>) -> Result<Replay> {
        self.stream.begin_capture(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let (called, graph) = (calls(), self.stream.end_capture(CUgraphInstantiate_flags(0)));
        let graph =
            called.and(graph.map_err(Into::into))?.context("the stream captured no graph")?;
        Ok(Box::new(move || Ok(graph.launch()?)))
    }
}

struct OnGpu<B> {
    address: u64,
    buffer: B,
    stream: Arc<CudaStream>,
}

impl<B: DevicePtrMut<u8>> OnGpu<B> {
    fn at(&self, offset: usize, len: usize) -> u64 {
        assert!(offset + len <= self.buffer.len());
        self.address + offset as u64
    }
}

impl<B: DevicePtrMut<u8>> Memory for OnGpu<B> {
    fn address(&mut self) -> *mut u8 {
        self.address as _
    }

    fn upload(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the range lies in the buffer, and we wait for the copy.
        unsafe {
            result::memcpy_htod_async(self.at(offset, bytes.len()), bytes, self.stream.cu_stream())
        }?;
        Ok(self.stream.synchronize()?)
    }

    fn download(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let address = self.at(offset, bytes.len());
        // SAFETY: as in `upload`.
        unsafe { result::memcpy_dtoh_async(bytes, address, self.stream.cu_stream()) }?;
        Ok(self.stream.synchronize()?)
    }
}
