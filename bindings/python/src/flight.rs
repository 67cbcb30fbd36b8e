//! Calls in flight, and the Python objects that own their buffers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use ccl::Pending;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::{SIGNAL_INTERVAL, detached};

pub struct Started {
    pub pending: Pending<()>,
    pub _buffers: Py<PyAny>,
}

/// Calls that Python lost interest in, whose buffers must outlive them all the same.
#[derive(Default)]
pub struct Orphans(Mutex<Vec<Started>>);

impl Orphans {
    /// Lets go of those that are over.
    pub fn reap(&self, py: Python<'_>) {
        let mut orphans = std::mem::take(&mut *self.0.lock());
        if orphans.is_empty() {
            return;
        }
        let is_over = |call: &mut Started| call.pending.wait_for(Duration::ZERO) != Ok(false);
        let _over: Vec<_> = py.detach(|| orphans.extract_if(.., is_over).collect());
        self.0.lock().append(&mut orphans);
    }
}

/// A call on host memory that was not complete when it had been started.
#[pyclass(frozen, module = "ccl_rs._native")]
pub struct Flight {
    /// `None` only while it is dropped.
    call: Option<Started>,
    is_over: AtomicBool,
    orphans: Arc<Orphans>,
}

impl Flight {
    pub fn new(call: Started, orphans: Arc<Orphans>) -> Self {
        Self { call: Some(call), is_over: AtomicBool::new(false), orphans }
    }
}

#[pymethods]
impl Flight {
    /// Works on the call for at most `seconds`, and says whether it is complete.
    fn wait(&self, py: Python<'_>, seconds: f64) -> PyResult<bool> {
        let Some(Started { pending, .. }) = &self.call else { return Ok(true) };
        let limit = Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX);
        let started = Instant::now();
        loop {
            let turn = limit.saturating_sub(started.elapsed()).min(SIGNAL_INTERVAL);
            let outcome = detached(py, || pending.wait_for(turn));
            if !matches!(outcome, Ok(false)) {
                self.is_over.store(true, Ordering::Relaxed);
                return outcome;
            }
            if started.elapsed() >= limit {
                return Ok(false);
            }
            py.check_signals()?;
        }
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        if !*self.is_over.get_mut() {
            self.orphans.0.lock().extend(self.call.take());
        }
    }
}
