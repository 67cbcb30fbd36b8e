//! Where a benchmark's buffers lie: all that differs between the host and a GPU.

mod cuda;
mod hip;
mod host;

use anyhow::{Context, Result, bail};
use ccl::Communicator;
use ccl::raw::Stream;

use super::flags::Flags;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum DeviceKind {
    #[value(alias = "cpu")]
    Host,
    Cuda,
    #[value(alias = "rocm")]
    Hip,
}

impl DeviceKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Cuda => "cuda",
            Self::Hip => "hip",
        }
    }
}

/// Opens the device that the flags ask for, ready for calls on `comm`. All ranks call it together.
/// `world` holds every rank of the run, so its local rank is the one that picks a GPU.
pub fn open<'a>(
    flags: &Flags,
    world: &Communicator,
    comm: &'a Communicator,
) -> Result<Box<dyn Device + 'a>> {
    match flags.device.map_or_else(|| default_kind(world), Ok)? {
        DeviceKind::Host => Ok(Box::new(host::Host::new(flags)?)),
        DeviceKind::Cuda => {
            Ok(Box::new(cuda::Cuda::new(flags, world, comm).context("--device cuda")?))
        }
        DeviceKind::Hip => Ok(Box::new(hip::Hip::new(flags, world, comm).context("--device hip")?)),
    }
}

/// A GPU if any rank has one, so that a host whose driver is broken fails instead of hiding.
fn default_kind(world: &Communicator) -> Result<DeviceKind> {
    let has_cuda = cuda::Cuda::is_present();
    let mut present = [has_cuda, !has_cuda && hip::Hip::is_present()].map(u8::from);
    world.all_reduce(&mut present, ccl::Op::Max)?;
    Ok(match present {
        [0, 0] => DeviceKind::Host,
        [0, _] => DeviceKind::Hip,
        _ => DeviceKind::Cuda,
    })
}

/// The index of this rank's GPU, among the `count` that its process sees.
fn choose_gpu(flags: &Flags, world: &Communicator, count: usize) -> Result<usize> {
    let (count, threads) = (count.max(1), flags.ranks_per_process());
    anyhow::ensure!(
        !flags.null_stream || flags.graph_launches == 0 && threads <= count,
        "-y (--stream_null): the default stream can be neither captured nor shared by ranks"
    );
    let first = crate::perf::flags::variable("NCCL_TESTS_DEVICE", ccl::parse::number)?;
    Ok(first
        .map_or(world.local_rank() % count, |first| first.saturating_add(world.rank() % threads)))
}

/// Launches a graph.
pub type Replay = Box<dyn Fn() -> Result<()>>;

/// How the header names a device.
pub struct Identity {
    pub index: usize,
    /// A PCI address, or `host`.
    pub bus: String,
    pub name: String,
}

/// One rank's device.
pub trait Device {
    fn kind(&self) -> DeviceKind;

    fn identity(&self) -> Identity;

    /// The bytes that the ranks on this device may allocate together.
    fn available_bytes(&self) -> usize;

    /// The bytes in use, buffers included, for `-M`.
    fn used_bytes(&self) -> usize;

    /// Memory that is aligned for every element type.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>>;

    /// The stream on which calls run.
    fn stream(&self) -> Option<Stream>;

    /// Waits until the calls made so far on `comm` have finished.
    fn synchronize(&self, comm: &Communicator) -> Result<()>;

    /// What carries this device's buffers to `peer`.
    fn path_to(&self, comm: &Communicator, peer: usize) -> Result<String> {
        Ok(comm.transport_to(peer)?.to_string())
    }

    /// Records `calls` in a graph instead of running them.
    fn capture(&self, _calls: &dyn Fn() -> Result<()>) -> Result<Replay> {
        bail!("-G (--cudagraph) needs a GPU")
    }
}

/// A buffer on a device. Copies are complete when they return.
pub trait Memory {
    fn address(&mut self) -> *mut u8;

    fn upload(&mut self, offset: usize, bytes: &[u8]) -> Result<()>;

    fn download(&self, offset: usize, bytes: &mut [u8]) -> Result<()>;
}
