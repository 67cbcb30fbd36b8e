//! Keeps cudarc's record of which stream uses which buffer right across a call.

use std::sync::{Arc, OnceLock};

use ccl_cuda::cudarc::driver::{CudaStream, SyncOnDrop};

use crate::buffer::View;
use crate::raw::Stream;
use crate::{DataType, Error, Result};

/// Says that a buffer is a GPU's, and marks it as in use until the call is enqueued.
///
/// cudarc sees a use on the buffer's own stream. If the call runs on another, that stream waits for
/// this one beforehand, and this one for that afterwards.
pub(crate) struct DeviceUse<'a>(Box<Owner<'a>>);

enum Owner<'a> {
    Cudarc(Use<'a>),
    /// A buffer that is used on this stream alone.
    Stream(Stream),
}

struct Use<'a> {
    /// It borrows the stream, so it comes first.
    _guard: SyncOnDrop<'a>,
    stream: Arc<CudaStream>,
    joined: OnceLock<Arc<CudaStream>>,
}

impl<'a> DeviceUse<'a> {
    pub fn on_stream(stream: Stream) -> Self {
        Self(Box::new(Owner::Stream(stream)))
    }

    pub fn view(
        len: usize,
        data_type: DataType,
        stream: Arc<CudaStream>,
        take: impl FnOnce(&'a CudaStream) -> (u64, SyncOnDrop<'a>),
    ) -> View<'a> {
        // SAFETY: only the guard keeps the reference, and it is dropped before the stream.
        let (address, _guard) = take(unsafe { &*Arc::as_ptr(&stream) });
        let usage = Use { _guard, stream, joined: OnceLock::new() };
        let device = Some(Self(Box::new(Owner::Cudarc(usage))));
        View { address: address as usize, len, data_type, device }
    }
}

impl Drop for Use<'_> {
    fn drop(&mut self) {
        if let Some(call_stream) = self.joined.get() {
            self.stream.context().record_err(self.stream.join(call_stream));
        }
    }
}

/// The stream on which a call on these buffers runs, which is the first one's, or `None` if they are in
/// host memory.
#[inline]
pub(crate) fn stream_of<'v, 'a: 'v>(
    views: impl IntoIterator<Item = &'v View<'a>, IntoIter: Clone>,
) -> Result<Option<Stream>> {
    let views = views.into_iter();
    match views.clone().find_map(|view| view.device.as_ref()) {
        Some(first) => match &*first.0 {
            Owner::Cudarc(first) => join(&first.stream, views).map(Some),
            Owner::Stream(stream) => all_on(*stream, views).map(Some),
        },
        None => Ok(None),
    }
}

fn owner<'v, 'a>(view: &'v View<'a>) -> Result<&'v Owner<'a>> {
    let owner = view.device.as_ref().map(|device| &*device.0);
    owner.ok_or_else(|| Error::Argument("one call cannot take both host and GPU buffers".into()))
}

fn all_on<'v, 'a: 'v>(stream: Stream, views: impl Iterator<Item = &'v View<'a>>) -> Result<Stream> {
    for view in views.filter(|view| view.len > 0) {
        if !matches!(owner(view)?, Owner::Stream(other) if *other == stream) {
            return Err(Error::Argument("the HIP buffers of a call must be on one stream".into()));
        }
    }
    Ok(stream)
}

fn join<'v, 'a: 'v>(
    stream: &Arc<CudaStream>,
    views: impl Iterator<Item = &'v View<'a>>,
) -> Result<Stream> {
    for view in views.filter(|view| view.len > 0) {
        let Owner::Cudarc(other) = owner(view)? else {
            return Err(Error::Argument("one call cannot take both CUDA and HIP buffers".into()));
        };
        if other.stream.context() != stream.context() {
            let [one, other] = [stream, &other.stream].map(|stream| stream.context().ordinal());
            return Err(Error::Argument(format!(
                "one call cannot take buffers of two contexts, on GPU {one} and GPU {other}"
            )));
        }
        if other.stream.cu_stream() != stream.cu_stream() {
            stream.join(&other.stream).map_err(|error| {
                Error::Argument(format!("the buffers' streams cannot be joined: {error}"))
            })?;
            other.joined.get_or_init(|| stream.clone());
        }
    }
    // A default stream's handle is the same in every context, so the buffers' addresses are checked too.
    Ok(Stream::new(stream.cu_stream().cast()))
}
