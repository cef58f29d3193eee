//! The result of a call that is still in flight.

use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyType};
use sparsewire::kvstore::PendingValue;
use sparsewire::{PendingPull, PendingPush, PendingTensor};
use sparsewire_transport::fork::Origin;

use crate::array::Output;
use crate::error::{Failure, Result, check_origin};
use crate::wait;

/// A call in flight, and the shapes of what it will give.
pub enum Pending {
    Rows(PendingPull, Vec<usize>),
    ManyRows(PendingPull, Vec<Vec<usize>>),
    Tensor(PendingTensor, Vec<usize>),
    Value(PendingValue, Vec<usize>),
    Push(PendingPush),
}

impl Pending {
    fn is_ready_within(&self, timeout: Duration) -> sparsewire::Result<bool> {
        match self {
            Self::Rows(pull, _) | Self::ManyRows(pull, _) => pull.is_ready_within(timeout),
            Self::Tensor(pull, _) => pull.is_ready_within(timeout),
            Self::Value(pull, _) => pull.is_ready_within(timeout),
            Self::Push(push) => push.is_ready_within(timeout),
        }
    }

    fn collect(self, py: Python<'_>) -> Result<Py<PyAny>> {
        let one = |shape: &[usize], fill: Box<dyn FnOnce(&mut [f32]) -> _ + Send>| {
            let mut out = Output::allocate(py, shape, None)?;
            let values = out.values();
            let filled: sparsewire::Result<()> = py.detach(|| fill(values));
            filled?;
            Ok(out.into_object().unbind())
        };
        match self {
            Self::Rows(pull, shape) => one(&shape, Box::new(|out| pull.wait(out))),
            Self::Tensor(pull, shape) => one(&shape, Box::new(|out| pull.wait(out))),
            Self::Value(pull, shape) => one(&shape, Box::new(|out| pull.wait(out))),
            Self::ManyRows(pull, shapes) => {
                let outs = shapes.iter().map(|shape| Output::allocate(py, shape, None));
                let mut outs = outs.collect::<Result<Vec<_>>>()?;
                let mut values: Vec<_> = outs.iter_mut().map(Output::values).collect();
                py.detach(|| pull.wait_many(&mut values))?;
                let outs = outs.into_iter().map(Output::into_object);
                Ok(PyList::new(py, outs)?.into_any().unbind())
            }
            Self::Push(push) => {
                py.detach(|| push.wait())?;
                Ok(py.None())
            }
        }
    }
}

/// A pull or a push in flight. It makes progress by itself, and any thread may wait for it.
///
/// A push whose future is dropped is still delivered. If it fails, the next `flush()` or `close()`
/// raises the error.
#[pyclass(frozen, module = "sparsewire")]
pub struct Future {
    /// Taken by the thread that collects the outcome.
    pending: Mutex<Option<Pending>>,
    outcome: OnceLock<PyResult<Py<PyAny>>>,
    origin: Origin,
    /// Keeps the connection open.
    _owner: Py<PyAny>,
}

impl Future {
    pub fn new(owner: &Bound<'_, PyAny>, pending: Pending) -> Self {
        Self {
            pending: Mutex::new(Some(pending)),
            outcome: OnceLock::new(),
            origin: Origin::current(),
            _owner: owner.clone().unbind(),
        }
    }

    /// The outcome, if there is one within `timeout`.
    fn settle(
        &self,
        py: Python<'_>,
        timeout: Option<Duration>,
    ) -> Result<Option<&PyResult<Py<PyAny>>>> {
        if let Some(outcome) = self.outcome.get() {
            return Ok(Some(outcome));
        }
        check_origin(self.origin, "future")?;
        let ready = wait::in_slices(py, timeout, |slice| {
            if self.outcome.get().is_some() {
                return Ok(Some(None));
            }
            let Some(mut pending) = self.pending.try_lock_for(slice) else {
                return Ok(None);
            };
            // Only a wait without an end can be part of a deadlock. Signals still interrupt it.
            let slice = timeout.map_or(Duration::MAX, |_| slice);
            match &*pending {
                Some(call) => Ok(call.is_ready_within(slice)?.then(|| pending.take())),
                None => {
                    // Another thread is copying the rows out.
                    std::thread::yield_now();
                    Ok(None)
                }
            }
        })?;
        if let Some(Some(call)) = ready {
            _ = self.outcome.set(call.collect(py).map_err(PyErr::from));
        }
        Ok(self.outcome.get())
    }
}

#[pymethods]
impl Future {
    /// Waits, and returns the rows of a pull or None for a push. It may be called again.
    ///
    /// After `timeout` seconds it raises `TimedOutError`, and the call goes on. With no `timeout`
    /// the client's own deadlines apply.
    #[pyo3(signature = (timeout=None))]
    fn result(&self, py: Python<'_>, timeout: Option<f64>) -> Result<Py<PyAny>> {
        let limit = timeout.map(|seconds| wait::seconds("timeout", seconds));
        match self.settle(py, limit.transpose()?)? {
            Some(Ok(value)) => Ok(value.clone_ref(py)),
            Some(Err(error)) => Err(error.clone_ref(py).into()),
            None => {
                let seconds = timeout.unwrap_or_default();
                let message = format!("no result after {seconds} s; the call is still in flight");
                Err(Failure::new("TimedOutError", message))
            }
        }
    }

    /// Whether `result()` would return or raise without waiting.
    fn done(&self, py: Python<'_>) -> Result<bool> {
        if self.outcome.get().is_some() {
            return Ok(true);
        }
        check_origin(self.origin, "future")?;
        // It leaves a push's failure uncollected, so that `flush()` reports it if no one else does.
        let look = || match self.pending.try_lock().as_deref() {
            Some(Some(call)) => call.is_ready_within(Duration::ZERO),
            _ => Ok(false),
        };
        Ok(py.detach(look)?)
    }

    #[classmethod]
    #[pyo3(signature = (item, /))]
    fn __class_getitem__<'py>(
        class: &Bound<'py, PyType>,
        item: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        class
            .py()
            .import("types")?
            .call_method1("GenericAlias", (class, item))
    }
}
