//! Buffers on an AMD GPU.

use anyhow::Result;
use ccl::Communicator;
use ccl::hip::{HipBuffer, HipStream};
use ccl::raw::Stream;

use super::{Device, DeviceKind, Identity, Memory, Replay, choose_gpu};
use crate::perf::flags::Flags;

pub struct Hip<'a> {
    comm: &'a Communicator,
    stream: HipStream,
    is_registered: bool,
}

impl<'a> Hip<'a> {
    pub fn is_present() -> bool {
        ccl::hip::device_count().is_ok_and(|count| count > 0)
    }

    pub fn new(flags: &Flags, world: &Communicator, comm: &'a Communicator) -> Result<Self> {
        let ordinal = choose_gpu(flags, world, ccl::hip::device_count()?)?;
        let open = if flags.null_stream { HipStream::default_of } else { HipStream::new };
        let stream = open(ordinal)?;
        comm.attach(&stream)?;
        Ok(Self { comm, stream, is_registered: flags.register != 0 })
    }

    fn gpu(&self) -> ccl::hip::Device {
        self.stream.queue().device()
    }
}

impl Device for Hip<'_> {
    fn kind(&self) -> DeviceKind {
        DeviceKind::Hip
    }

    fn identity(&self) -> Identity {
        let (address, name) =
            self.gpu().describe().map(|gpu| (gpu.pci_address, gpu.name)).unwrap_or_default();
        let bus = address.split('.').next().unwrap_or_default().to_owned();
        Identity { index: self.stream.ordinal(), bus, name }
    }

    fn available_bytes(&self) -> usize {
        self.gpu().memory().map_or(0, |(free, _)| free / 10 * 9)
    }

    fn used_bytes(&self) -> usize {
        self.gpu().memory().map_or(0, |(free, total)| total - free)
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(match self.is_registered {
            true => self.comm.alloc_hip::<u8>(&self.stream, bytes)?,
            false => self.stream.zeros(bytes)?,
        }))
    }

    fn stream(&self) -> Option<Stream> {
        Some(self.stream.as_raw())
    }

    fn synchronize(&self, comm: &Communicator) -> Result<()> {
        Ok(comm.synchronize()?)
    }

    fn path_to(&self, comm: &Communicator, peer: usize) -> Result<String> {
        Ok(comm.gpu_path_to(peer)?)
    }

    fn capture(&self, calls: &dyn Fn() -> Result<()>) -> Result<Replay> {
        let (stream, mut called) = (self.stream.clone(), Ok(()));
        let graph = stream.queue().capture(|| called = calls());
        called?;
        let graph = graph?;
        // SAFETY: a benchmark keeps its buffers until it has waited for its replays.
        Ok(Box::new(move || Ok(unsafe { stream.queue().launch(&graph) }?)))
    }
}

impl Memory for HipBuffer<u8> {
    fn address(&mut self) -> *mut u8 {
        self.device_ptr()
    }

    fn upload(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        Ok(self.write(offset, bytes)?)
    }

    fn download(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        Ok(self.read(offset, bytes)?)
    }
}
