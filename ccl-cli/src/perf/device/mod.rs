//! Where a benchmark's buffers lie: all that differs between the host and a GPU.

mod host;

use anyhow::{Result, bail};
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
pub fn open(flags: &Flags, world: &Communicator, _comm: &Communicator) -> Result<Box<dyn Device>> {
    match flags.device.unwrap_or(DeviceKind::Host) {
        DeviceKind::Host => Ok(Box::new(host::Host::new(flags, world)?)),
        gpu => bail!("--device {}: this build has no support for that GPU", gpu.name()),
    }
}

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

    /// The bytes that this rank may allocate.
    fn available_bytes(&self) -> usize;

    /// The bytes in use, buffers included, for `-M`.
    fn used_bytes(&self) -> usize;

    /// Memory that is aligned for every element type.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>>;

    /// The stream on which calls run.
    fn stream(&self) -> Option<Stream>;

    /// Waits until the calls made so far on `comm` have finished.
    fn synchronize(&self, comm: &Communicator) -> Result<()>;
}

/// A buffer on a device. Copies are complete when they return.
pub trait Memory {
    fn address(&mut self) -> *mut u8;

    fn upload(&mut self, offset: usize, bytes: &[u8]) -> Result<()>;

    fn download(&self, offset: usize, bytes: &mut [u8]) -> Result<()>;
}
