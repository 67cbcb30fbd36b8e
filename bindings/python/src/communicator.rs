//! A communicator that any Python thread may use or close.

use std::sync::Arc;
use std::time::Duration;

use ccl::raw::Stream;
use ccl::{Gpu, Options};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::flight::{Flight, Orphans, Started};
use crate::join::join;
use crate::operation::Operation;
use crate::{SIGNAL_INTERVAL, detached, exception};

#[pyclass(frozen, module = "ccl_rs._native")]
pub struct Communicator(Mutex<Option<Arc<Open>>>);

/// Fields drop in order, so the orphans' buffers outlive the threads that work on them.
struct Open {
    comm: ccl::Communicator,
    orphans: Arc<Orphans>,
}

#[pymethods]
impl Communicator {
    /// Joins a job. With no `timeout`, the environment's holds.
    #[new]
    fn new(
        store: &Bound<'_, PyAny>,
        key: String,
        rank: usize,
        size: usize,
        timeout: Option<Duration>,
    ) -> PyResult<Self> {
        let mut options = Options::from_env().map_err(|error| exception(store.py(), &error))?;
        if let Some(timeout) = timeout {
            options = options.timeout(timeout);
        }
        let comm = join(options, store, key, rank, size)?;
        Ok(Self(Mutex::new(Some(Arc::new(Open { comm, orphans: Arc::default() })))))
    }

    /// Starts a call on host memory that `buffers` owns. If the caller `will_wait`, it runs here for a
    /// while. Gives `None` if it is complete.
    fn start(
        &self,
        py: Python<'_>,
        operation: &Operation,
        buffers: Py<PyAny>,
        will_wait: bool,
    ) -> PyResult<Option<Flight>> {
        let open = self.open(py)?;
        open.orphans.reap(py);
        let patience = if will_wait { SIGNAL_INTERVAL } else { Duration::ZERO };
        let pending = detached(py, || {
            // SAFETY: `buffers` owns the memory, and is kept by this call, then by the flight, then by
            // the orphans, until the call is over or the communicator has been dropped.
            let pending = unsafe { open.comm.start_raw_with(operation.raw(), patience) }?;
            Ok((!pending.wait_for(Duration::ZERO)?).then_some(pending))
        })?;
        Ok(pending.map(|pending| {
            Flight::new(Started { pending, _buffers: buffers }, open.orphans.clone())
        }))
    }

    /// Attaches to the primary context of a GPU, which is the one that torch uses.
    fn attach(&self, py: Python<'_>, device: usize) -> PyResult<()> {
        let open = self.open(py)?;
        // ROCm's PyTorch calls its GPUs "cuda" too.
        let is_hip = !py.import("torch")?.getattr("version")?.getattr("hip")?.is_none();
        let gpu = if is_hip { Gpu::hip(device) } else { Gpu::cuda(device) };
        detached(py, || open.comm.attach(gpu))
    }

    /// Enqueues a call on GPU memory.
    fn enqueue(&self, py: Python<'_>, operation: &Operation, stream: usize) -> PyResult<()> {
        let open = self.open(py)?;
        // SAFETY: the caller keeps torch's allocator from reusing the memory before the stream is past
        // the call.
        detached(py, || unsafe {
            open.comm.call_raw(operation.raw(), Some(Stream::new(stream as _)))
        })
    }

    /// Raises the communicator's failure, if it has had one.
    fn check(&self, py: Python<'_>) -> PyResult<()> {
        self.open(py)?.comm.check().map_err(|error| exception(py, &error))
    }

    fn abort(&self, py: Python<'_>) {
        let open = self.0.lock().clone();
        py.detach(|| open.iter().for_each(|open| open.comm.abort()));
    }

    /// Leaves in good order.
    fn close(&self, py: Python<'_>) {
        let open = self.0.lock().take();
        py.detach(|| drop(open));
    }
}

impl Communicator {
    fn open(&self, py: Python<'_>) -> PyResult<Arc<Open>> {
        let open = self.0.lock().clone();
        let closed = || ccl::Error::Argument("the process group has been destroyed".into());
        open.ok_or_else(|| exception(py, &closed()))
    }
}
