//! Streams and graphs that we own.

use std::ffi::{c_uint, c_void};
use std::ptr;

use ccl_gpu::{Result, Stream};

use crate::Device;
use crate::api::call;
use crate::sys::*;

/// A stream, with the GPU that it is on.
pub struct Queue {
    device: Device,
    /// 0 is the default stream.
    handle: usize,
}

impl Queue {
    /// A stream that does not wait for the default one.
    pub fn new(device: Device) -> Result<Self> {
        let (_current, mut handle) = (device.enter_relaxed()?, ptr::null_mut());
        // SAFETY: the runtime writes one handle.
        unsafe { call!(device.api, hipStreamCreateWithFlags(&mut handle, hipStreamNonBlocking))? };
        Ok(Self { device, handle: handle as usize })
    }

    /// The GPU's default stream.
    pub fn default_of(device: Device) -> Self {
        Self { device, handle: 0 }
    }

    /// Its GPU.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Its handle.
    pub fn stream(&self) -> Stream {
        Stream(self.handle)
    }

    /// Waits for its work so far.
    pub fn synchronize(&self) -> Result<()> {
        let _current = self.device.enter_relaxed()?;
        // SAFETY: the stream is ours.
        unsafe { call!(self.device.api, hipStreamSynchronize(self.handle as _)) }
    }

    /// Zeroes memory, and waits for that.
    ///
    /// # Safety
    ///
    /// The range is this GPU's memory, and ours to write.
    pub unsafe fn zero(&self, address: usize, bytes: usize) -> Result<()> {
        let _current = self.device.enter_relaxed()?;
        // SAFETY: passed on to the caller.
        unsafe {
            call!(self.device.api, hipMemsetAsync(address as _, 0, bytes, self.handle as _))?
        };
        self.synchronize()
    }

    /// Copies to the GPU, and waits for that.
    ///
    /// # Safety
    ///
    /// As for [`zero`](Self::zero).
    pub unsafe fn upload(&self, address: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe {
            self.copy(address as _, bytes.as_ptr().cast(), bytes.len(), hipMemcpyHostToDevice)
        }
    }

    /// Copies from the GPU, and waits for that.
    ///
    /// # Safety
    ///
    /// The range is this GPU's memory.
    pub unsafe fn download(&self, address: usize, bytes: &mut [u8]) -> Result<()> {
        let (to, len) = (bytes.as_mut_ptr().cast(), bytes.len());
        // SAFETY: passed on to the caller.
        unsafe { self.copy(to, address as _, len, hipMemcpyDeviceToHost) }
    }

    unsafe fn copy(
        &self,
        to: *mut c_void,
        from: *const c_void,
        bytes: usize,
        direction: c_uint,
    ) -> Result<()> {
        // A copy of pageable memory may hold the runtime's staging buffer while it waits its turn.
        self.synchronize()?;
        if bytes == 0 {
            return Ok(());
        }
        let (_current, api) = (self.device.enter_relaxed()?, self.device.api);
        // SAFETY: both ranges are valid, and we wait for the copy.
        unsafe { call!(api, hipMemcpyAsync(to, from, bytes, direction, self.handle as _))? };
        self.synchronize()
    }

    /// Records what `enqueue` puts on the stream, instead of running it.
    pub fn capture(&self, enqueue: impl FnOnce()) -> Result<Graph> {
        let (_current, api, stream) = (self.device.enter()?, self.device.api, self.handle as _);
        let (graph, instance) = (ptr::null_mut(), ptr::null_mut());
        let mut new = Graph { device: self.device, graph, instance };
        // SAFETY: the stream is ours, and the runtime writes the two handles.
        unsafe {
            call!(api, hipStreamBeginCapture(stream, hipStreamCaptureModeThreadLocal))?;
            enqueue();
            call!(api, hipStreamEndCapture(stream, &mut new.graph))?;
            call!(api, hipGraphInstantiateWithFlags(&mut new.instance, new.graph, 0))?;
        }
        Ok(new)
    }

    /// Enqueues a graph.
    ///
    /// # Safety
    ///
    /// The memory that it uses is still there.
    pub unsafe fn launch(&self, graph: &Graph) -> Result<()> {
        let _current = self.device.enter()?;
        // SAFETY: passed on to the caller.
        unsafe { call!(self.device.api, hipGraphLaunch(graph.instance, self.handle as _)) }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if self.handle != 0 {
            let api = self.device.api;
            // SAFETY: the stream is ours.
            self.device.release(|| unsafe { call!(api, hipStreamDestroy(self.handle as _)) });
        }
    }
}

/// Recorded work.
pub struct Graph {
    device: Device,
    graph: hipGraph_t,
    instance: hipGraphExec_t,
}

impl Drop for Graph {
    fn drop(&mut self) {
        let api = self.device.api;
        if !self.instance.is_null() {
            // SAFETY: it is ours.
            self.device.release(|| unsafe { call!(api, hipGraphExecDestroy(self.instance)) });
        }
        if !self.graph.is_null() {
            // SAFETY: it is ours.
            self.device.release(|| unsafe { call!(api, hipGraphDestroy(self.graph)) });
        }
    }
}
