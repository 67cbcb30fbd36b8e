//! Copies and fills, and how long each makes its caller wait.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use super::queue::{Comparison, Work};
use super::{Call, Handle};
use crate::error::{Result, ensure, error};
use crate::memory::{self, Allocation, is_device_address};

/// An address, and what the call says that it is.
#[derive(Clone, Copy)]
pub enum Pointer {
    Host(u64),
    Device(u64),
    Unified(u64),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Timing {
    Synchronous,
    Asynchronous,
}

/// Allocations are looked up again when the transfer runs, to catch one that has been freed meanwhile.
enum Place {
    Allocated(u64),
    Pageable(u64),
}

enum Source {
    Place(Place),
    Staged(Vec<u8>),
    /// A value, and its size.
    Repeated(u64, usize),
}

pub struct Transfer {
    to: Place,
    from: Source,
    size: usize,
}

impl Pointer {
    fn place(self, size: usize) -> Result<(Place, Option<Arc<Allocation>>)> {
        let (Self::Host(address) | Self::Device(address) | Self::Unified(address)) = self;
        let on_device = is_device_address(address);
        ensure!(
            !(on_device && matches!(self, Self::Host(_))),
            InvalidValue,
            "{address:#x} is not a host address"
        );
        let address = match memory::find(address) {
            Some(allocation) => allocation.address + allocation.offset_of(address),
            None if on_device || address == 0 || matches!(self, Self::Device(_)) => address,
            None => return Ok((Place::Pageable(address), None)),
        };
        let allocation = memory::holder(address, size as u64)
            .map_err(|cause| error!(InvalidValue, "{}", cause.message))?;
        Ok((Place::Allocated(address), Some(allocation)))
    }
}

impl Place {
    /// The bytes, and what keeps them mapped.
    fn resolve(&self, size: usize) -> Result<(*mut u8, Option<Arc<Allocation>>)> {
        match *self {
            Self::Pageable(address) => Ok((address as *mut u8, None)),
            Self::Allocated(address) => {
                let allocation = memory::holder(address, size as u64).map_err(|mut error| {
                    error.message = format!("a copy or fill: {}", error.message);
                    error
                })?;
                Ok((
                    allocation.host().wrapping_add((address - allocation.address) as usize),
                    Some(allocation),
                ))
            }
        }
    }
}

impl Transfer {
    pub fn run(&self) -> Result {
        let (to, _mapped) = self.to.resolve(self.size)?;
        fence(Release); // Pairs with the acquire of a thread that polls the destination.
        // SAFETY: allocations were checked for the size and are held. The program answers for pageable memory.
        unsafe {
            match self.from {
                Source::Place(ref place) => {
                    let (from, _mapped) = place.resolve(self.size)?;
                    to.copy_from(from, self.size);
                }
                Source::Staged(ref bytes) => to.copy_from(bytes.as_ptr(), self.size),
                Source::Repeated(value, 1) => to.write_bytes(value as u8, self.size),
                Source::Repeated(value, 2) => {
                    (0..self.size / 2).for_each(|i| to.cast::<u16>().add(i).write(value as u16))
                }
                Source::Repeated(value, 4) => {
                    (0..self.size / 4).for_each(|i| to.cast::<u32>().add(i).write(value as u32))
                }
                Source::Repeated(value, _) => {
                    (0..self.size / 8).for_each(|i| to.cast::<u64>().add(i).write(value))
                }
            }
        }
        Ok(())
    }
}

/// Whether an aligned word satisfies a wait, and whether another process can write to it.
pub fn compare(
    address: u64,
    size: u64,
    value: u64,
    comparison: Comparison,
) -> Result<(bool, bool)> {
    let (word, allocation) = Place::Allocated(address).resolve(size as usize)?;
    // SAFETY: the word is held, and `Work::wait_value` checked its alignment.
    let found = unsafe {
        match size {
            8 => AtomicU64::from_ptr(word.cast()).load(Acquire),
            _ => AtomicU32::from_ptr(word.cast()).load(Acquire).into(),
        }
    };
    let unused = 64 - 8 * size;
    let satisfied = match comparison {
        Comparison::AtLeast => (found.wrapping_sub(value) << unused) as i64 >= 0,
        Comparison::Equal => found == value,
        Comparison::AnyBit => found & value != 0,
        Comparison::AnyBitClearInBoth => !(found | value) << unused != 0,
    };
    Ok((satisfied, allocation.is_some_and(|allocation| allocation.is_shared())))
}

impl Work {
    /// Writes `count` copies of the low `width` bytes of `value`.
    pub fn fill(address: u64, value: u64, width: usize, count: usize) -> Result<Self> {
        ensure!(
            address.is_multiple_of(width as u64),
            InvalidValue,
            "{address:#x} is not aligned to {width} bytes"
        );
        let size = width.saturating_mul(count);
        if size == 0 {
            return Ok(Self::Marker);
        }
        let to = Pointer::Device(address).place(size)?.0;
        Ok(Self::Transfer(Arc::new(Transfer { to, from: Source::Repeated(value, width), size })))
    }

    pub fn wait_value(address: u64, size: u64, value: u64, comparison: Comparison) -> Result<Self> {
        ensure!(
            address.is_multiple_of(size),
            InvalidValue,
            "{address:#x} is not aligned to {size} bytes"
        );
        Pointer::Device(address).place(size as usize)?;
        Ok(Self::WaitValue { address, size, value, comparison })
    }

    /// A copy that reads and writes pageable memory only when it runs, as a graph's do.
    ///
    /// # Safety
    /// Pageable memory must be valid for `size` bytes whenever the work runs.
    pub unsafe fn copy(to: Pointer, from: Pointer, size: usize) -> Result<Self> {
        Ok(Self::Transfer(Arc::new(Transfer {
            to: to.place(size)?.0,
            from: Source::Place(from.place(size)?.0),
            size,
        })))
    }
}

impl Call {
    /// Returns as early as CUDA's rules of synchronisation allow.
    ///
    /// # Safety
    /// Pageable memory must be valid for `size` bytes during the call, or during replays if it is captured.
    pub unsafe fn copy(
        &mut self,
        stream: Handle,
        to: Pointer,
        from: Pointer,
        size: usize,
        timing: Timing,
    ) -> Result {
        if size == 0 {
            return Ok(());
        }
        if self.is_captured(stream)? {
            // SAFETY: the caller's promise.
            return self.submit(stream, unsafe { Work::copy(to, from, size)? });
        }
        let ((to, target), (from, origin)) = (to.place(size)?, from.place(size)?);
        let ends = || target.iter().chain(&origin);
        let waits = match timing {
            Timing::Synchronous => {
                target.is_none()
                    || ends().any(|end| end.is_on_host() || end.synchronous.load(Relaxed))
            }
            Timing::Asynchronous => target.is_none(),
        };
        let from = match from {
            Place::Pageable(address) => {
                if timing == Timing::Synchronous {
                    self.synchronise_stream(stream, true)?;
                }
                // SAFETY: the caller's promise.
                Source::Staged(
                    unsafe { std::slice::from_raw_parts(address as *const u8, size) }.to_vec(),
                )
            }
            place => Source::Place(place),
        };
        self.submit(stream, Work::Transfer(Arc::new(Transfer { to, from, size })))?;
        if waits { self.synchronise_stream(stream, true) } else { Ok(()) }
    }

    pub fn fill(
        &mut self,
        stream: Handle,
        address: u64,
        value: u32,
        width: usize,
        count: usize,
        timing: Timing,
    ) -> Result {
        self.submit(stream, Work::fill(address, value.into(), width, count)?)?;
        let waits = memory::find(address)
            .is_some_and(|target| target.is_on_host() || target.synchronous.load(Relaxed));
        if waits && timing == Timing::Synchronous {
            self.synchronise_stream(stream, true)
        } else {
            Ok(())
        }
    }
}
