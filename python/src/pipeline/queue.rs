//! The handle behind `sparsewire.Queue`.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use sparsewire_pipeline::Queue;

use super::{PROCESS_FAILED, PipelineConfig, call_back, tensors, waiting};
use crate::error::Result;
use crate::lifetime;
use crate::settings::unsigned;
use crate::wait::seconds;

#[pyclass(frozen, module = "sparsewire._native")]
pub struct QueueHandle(Queue);

#[pymethods]
impl QueueHandle {
    #[staticmethod]
    fn host(
        py: Python<'_>,
        capacity: i128,
        listen: Option<&str>,
        replay: bool,
        multi_consumer: bool,
        config: &PipelineConfig,
    ) -> Result<Self> {
        let mut builder = Queue::builder(unsigned("capacity", capacity)?)
            .replay(replay)
            .multi_consumer(multi_consumer);
        if let Some(address) = listen {
            builder = builder.listen(address, &config.0);
        }
        waiting(py, || builder.build()).map(Self)
    }

    #[staticmethod]
    fn connect(py: Python<'_>, address: &str, config: &PipelineConfig) -> Result<Self> {
        waiting(py, || Queue::connect(address, &config.0)).map(Self)
    }

    #[getter]
    fn address(&self) -> Option<&str> {
        self.0.address()
    }

    #[getter]
    fn transport(&self) -> Option<&str> {
        self.0.transport()
    }

    #[getter]
    fn is_inherited(&self) -> bool {
        self.0.is_inherited()
    }

    fn push(&self, item: &Bound<'_, PyAny>, timeout: f64) -> Result<()> {
        let (tensors, timeout) = (tensors::from_python(item)?, seconds("timeout", timeout)?);
        waiting(item.py(), || self.0.push_copy(&tensors, timeout))
    }

    fn pop<'py>(&self, py: Python<'py>, timeout: f64) -> Result<Option<Bound<'py, PyDict>>> {
        let timeout = seconds("timeout", timeout)?;
        let item = waiting(py, || {
            self.0.pop(timeout)?.map(tensors::unshared).transpose()
        })?;
        item.map(|item| tensors::to_python(py, item)).transpose()
    }

    fn status(&self, py: Python<'_>) -> Result<(usize, usize, u64, bool, bool)> {
        let status = waiting(py, || self.0.status())?;
        Ok((
            status.size,
            status.capacity,
            status.epoch,
            status.is_closed,
            status.is_killed,
        ))
    }

    fn close(&self, py: Python<'_>) -> Result<()> {
        waiting(py, || self.0.close())
    }

    fn reopen(&self, py: Python<'_>) -> Result<()> {
        waiting(py, || self.0.reopen())
    }

    fn kill(&self, py: Python<'_>) -> Result<()> {
        waiting(py, || self.0.kill())
    }

    fn wait_until_drained(&self, py: Python<'_>, timeout: f64) -> Result<()> {
        let timeout = seconds("timeout", timeout)?;
        waiting(py, || self.0.wait_until_drained(timeout))
    }

    fn set_consumers(&self, py: Python<'_>, count: i128) -> Result<()> {
        let count = unsigned("count", count)?;
        waiting(py, || self.0.set_consumers(count))
    }

    fn wait_for_consumers(&self, py: Python<'_>, timeout: f64) -> Result<usize> {
        let timeout = seconds("timeout", timeout)?;
        waiting(py, || self.0.wait_for_consumers(timeout))
    }

    fn consumer(&self, index: i128) -> Result<Self> {
        Ok(Self(self.0.consumer(unsigned("index", index)?)))
    }

    fn on_reset(&self, py: Python<'_>, callback: Py<PyAny>) -> Result<()> {
        let callback = move || call_back(|py| Ok(callback.call0(py).map(drop)?));
        waiting(py, || self.0.on_reset(callback))
    }

    fn reset(&self, py: Python<'_>, timeout: f64) -> Result<()> {
        let timeout = seconds("timeout", timeout)?;
        waiting(py, || self.0.reset(timeout))
    }

    /// Leaves when `owner` is collected or the process exits.
    fn leave_with(this: Py<Self>, owner: &Bound<'_, PyAny>) -> Result<()> {
        if this.get().0.transport().is_some() {
            return lifetime::watch_connection(owner, move |clean| match clean {
                true => this.get().0.disconnect(),
                false => this.get().0.abort(PROCESS_FAILED),
            });
        }
        // A host's end is the same to its clients, whatever the cause.
        lifetime::watch(owner, move |_| {
            this.get().0.disconnect();
            Ok(())
        })
    }

    fn leave(&self, py: Python<'_>, clean: bool) {
        py.detach(|| {
            if clean {
                self.0.disconnect()
            } else {
                self.0.abort("it raised an exception")
            }
        });
    }
}
