//! Calls on GPU buffers.

use std::marker::PhantomData;

use crate::buffer::View;
use crate::communicator::{Core, Request};
use crate::raw::Stream;
use crate::{Error, Result};

/// Says that a buffer is a GPU's, and marks it as in use until the call is enqueued.
pub(crate) struct DeviceUse<'a>(PhantomData<&'a ()>);

/// The stream on which a call on these buffers runs, or `None` if they are in host memory.
#[inline]
pub(crate) fn stream_of<'v, 'a: 'v>(
    views: impl IntoIterator<Item = &'v View<'a>>,
) -> Result<Option<Stream>> {
    match views.into_iter().any(|view| view.device.is_some()) {
        true => Err(not_attached()),
        false => Ok(None),
    }
}

/// A communicator's GPU.
pub(crate) struct Device;

impl Device {
    /// Enqueues a request whose arguments have been checked.
    ///
    /// # Safety
    ///
    /// The buffers stay valid until the stream has run it.
    pub unsafe fn submit(
        &self,
        _core: &Core,
        _request: Request<'_>,
        _stream: Stream,
    ) -> Result<()> {
        Err(not_attached())
    }

    /// Ends the calls in flight, and frees everything.
    pub fn close(&self) {}
}

fn not_attached() -> Error {
    Error::Argument("a call on GPU buffers needs a communicator that is attached to a GPU".into())
}
