//! What the executor needs of a vendor's driver.

use std::ffi::c_void;

use ccl_core::transport::DeviceMemory;

use crate::{Error, Result};

/// A vendor's stream handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream(pub usize);

/// A vendor's event handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event(pub usize);

/// A function that the driver calls on a thread of its own. It makes no driver call.
pub type Callback = unsafe extern "C" fn(*mut c_void);

/// Describes a GPU.
#[derive(Clone, Debug)]
pub struct Gpu {
    /// Its product name.
    pub name: String,
    /// The same in every process.
    pub uuid: [u8; 16],
    /// As sysfs spells it.
    pub pci_address: String,
    /// Its index in this process.
    pub ordinal: usize,
    /// Names its address space in this process.
    pub context: usize,
    /// How many of the kernel's largest blocks it can run at once.
    pub resident_blocks: usize,
}

/// How memory will be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    /// Only by this GPU.
    Private,
    /// By other GPUs and NICs too, while a kernel runs.
    Shared,
}

/// Where an address lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    /// In ordinary host memory, or nowhere that the driver knows.
    Host,
    /// In pinned host memory that kernels reach at the same address.
    Pinned,
    /// In memory that moves to whoever uses it.
    Managed,
    /// In the memory of the GPU with this ordinal.
    Device(usize),
}

/// A graph that a stream is recording.
#[derive(Clone, Copy, Debug)]
pub struct Capture {
    /// Never reused in this process.
    pub id: u64,
    /// The vendor's handle.
    pub graph: usize,
}

/// One GPU with the kernel loaded.
///
/// Any thread may call any method, which leaves that thread's current GPU as it was, and does not
/// disturb a graph capture on another stream.
///
/// The contract of every `unsafe` method is that its addresses and handles are live, of this GPU, and
/// as the vendor's call of the same purpose requires.
#[allow(clippy::missing_safety_doc, reason = "stated once, above")]
pub trait Driver: Send + Sync {
    /// Describes the GPU.
    fn gpu(&self) -> &Gpu;

    /// GPU memory, aligned to 256 bytes.
    fn allocate(&self, bytes: usize, usage: Usage) -> Result<usize>;
    /// May wait for all of the GPU's work.
    unsafe fn free(&self, address: usize);
    /// Zeroes GPU memory, and waits for that.
    unsafe fn zero(&self, address: usize, bytes: usize) -> Result<()>;
    /// GPU memory for work that follows on `stream`.
    unsafe fn allocate_on(&self, stream: Stream, bytes: usize) -> Result<usize>;
    /// Frees what [`allocate_on`](Self::allocate_on) gave, after the work so far on `stream`.
    unsafe fn free_on(&self, stream: Stream, address: usize) -> Result<()>;

    /// Page-aligned host memory, which kernels reach coherently at the same address.
    fn allocate_pinned(&self, bytes: usize) -> Result<usize>;
    /// May wait for all of the GPU's work.
    unsafe fn free_pinned(&self, address: usize);
    /// Lets kernels reach a host mapping coherently, and returns their address for it.
    unsafe fn pin(&self, address: usize, bytes: usize) -> Result<usize>;
    /// Takes the host's address.
    unsafe fn unpin(&self, address: usize);

    /// A name by which other processes can import a whole allocation.
    unsafe fn export(&self, address: usize) -> Result<Vec<u8>>;
    /// Fails if this GPU cannot reach the exporter's.
    fn import(&self, name: &[u8]) -> Result<usize>;
    /// Unmaps what [`import`](Self::import) mapped.
    unsafe fn close(&self, address: usize);
    /// Lets kernels reach all that another live driver of this process allocates.
    unsafe fn reach(&self, other: &Gpu) -> Result<()>;
    /// Prepares a whole allocation for RDMA.
    unsafe fn offer_to_nic(&self, address: usize, bytes: usize) -> DeviceMemory;

    /// Where any address lies.
    fn locate(&self, address: usize) -> Result<Location>;
    /// Refuses an address that is not this GPU's to use on `stream`, saying whose it is.
    unsafe fn check_address(&self, address: usize, stream: Stream) -> Result<()> {
        let ours = self.gpu().ordinal;
        let place = match self.locate(address)? {
            Location::Device(other) if other != ours => format!("on GPU {other}"),
            // What a graph allocates has an address, but no memory until the graph runs.
            // SAFETY: passed on to the caller.
            Location::Host if matches!(unsafe { self.capture(stream) }, Ok(Some(_))) => {
                return Ok(());
            }
            Location::Host => "not GPU memory".to_owned(),
            _ => return Ok(()),
        };
        Err(Error::Argument(format!(
            "the buffer at {address:#x} is {place}, but the communicator is attached to GPU {ours}"
        )))
    }
    /// Refuses another GPU's stream.
    unsafe fn check_stream(&self, stream: Stream) -> Result<()>;
    /// Enqueues the kernel, whose one argument is copied from `argument`. Outside a capture, its end
    /// records `then`, in a way that depends on neither the stream's life nor its later captures.
    unsafe fn launch(
        &self,
        stream: Stream,
        blocks: u32,
        threads: u32,
        argument: &[u8],
        then: Option<Event>,
    ) -> Result<()>;

    /// An event that keeps no time.
    fn create_event(&self) -> Result<Event>;
    /// Work that waits for it is not affected.
    unsafe fn destroy_event(&self, event: Event);
    /// With `on_replay`, a capturing stream records the event each time its graph runs.
    unsafe fn record(&self, stream: Stream, event: Event, on_replay: bool) -> Result<()>;
    /// With `on_replay`, a capturing stream waits for the event each time its graph runs.
    unsafe fn wait(&self, stream: Stream, event: Event, on_replay: bool) -> Result<()>;
    /// Whether the work before the event's last record has finished.
    unsafe fn is_complete(&self, event: Event) -> Result<bool>;

    /// The graph that `stream` is recording, if any.
    unsafe fn capture(&self, stream: Stream) -> Result<Option<Capture>>;
    /// Calls `callback` when the stream gets here.
    unsafe fn enqueue_callback(
        &self,
        stream: Stream,
        callback: Callback,
        data: *mut c_void,
    ) -> Result<()>;
    /// Calls `callback` once the graph and all its instances have ended and been destroyed.
    unsafe fn when_destroyed(
        &self,
        capture: Capture,
        callback: Callback,
        data: *mut c_void,
    ) -> Result<()>;
}

/// The kernel's name in its module.
pub const KERNEL: &std::ffi::CStr = c"ccl_walk";
/// The size of the kernel's largest block.
pub const MAX_THREADS: u32 = (crate::layout::CONTROL_THREADS + crate::layout::MAX_WORKERS) as u32;
