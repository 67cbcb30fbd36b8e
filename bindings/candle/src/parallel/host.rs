//! Buckets in host memory.

use std::slice;

use candle_core::backprop::GradStore;
use candle_core::{Device, Tensor};
use ccl::raw::Operation;
use ccl::{Communicator, Pending, SharedBuffer};

use super::bucket::{Bucket, Courier};
use crate::{Result, memory};

/// Two buffers take turns, whatever the model's size. Peers and NICs reach them without a further copy.
#[derive(Default)]
pub(super) struct Staging {
    idle: Vec<SharedBuffer<u8>>,
}

pub(super) struct Flight {
    /// It must end before the buffer is freed, so it comes first.
    call: Awaited,
    buffer: SharedBuffer<u8>,
}

/// A call that is waited for even when an error drops it.
struct Awaited(Option<Pending<()>>);

impl Awaited {
    fn wait(&mut self) -> ccl::Result<()> {
        self.0.take().map_or(Ok(()), Pending::wait)
    }
}

impl Drop for Awaited {
    fn drop(&mut self) {
        // The communicator remembers a failure.
        _ = self.wait();
    }
}

impl Courier for Staging {
    type Flight = Flight;

    fn start(
        &mut self,
        comm: &Communicator,
        bucket: &Bucket,
        gradients: &GradStore,
    ) -> Result<Flight> {
        let mut buffer = match self.idle.pop() {
            Some(buffer) if buffer.len() >= bucket.bytes() => buffer,
            _ => comm.alloc(bucket.bytes())?,
        };
        for (variable, place) in &bucket.members {
            let place = &mut buffer[place.clone()];
            match gradients.get(variable) {
                Some(gradient) => memory::read(gradient, |source| {
                    // SAFETY: the gradient is in host memory, is as long as its place, and is lent to us.
                    let bytes =
                        unsafe { slice::from_raw_parts(source.address.cast(), place.len()) };
                    place.copy_from_slice(bytes);
                    Ok(())
                })?,
                None => place.fill(0),
            }
        }
        let start = buffer.as_mut_ptr().cast();
        // SAFETY: the buffer holds the bucket. Its bytes never move, and the flight keeps them untouched.
        let call = unsafe { comm.start_raw(Operation::collective(bucket.call()?, start, start)) }?;
        Ok(Flight { call: Awaited(Some(call)), buffer })
    }

    fn finish(
        &mut self,
        mut flight: Flight,
        bucket: &Bucket,
        gradients: &mut GradStore,
    ) -> Result<()> {
        flight.call.wait()?;
        for (variable, place) in &bucket.members {
            let bytes = &flight.buffer[place.clone()];
            let mean =
                Tensor::from_raw_buffer(bytes, bucket.dtype(), variable.dims(), &Device::Cpu);
            gradients.insert(variable, mean?);
        }
        self.idle.push(flight.buffer);
        Ok(())
    }
}
