//! The handles behind `sparsewire.Stage` and `sparsewire.StageClient`.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use sparsewire_pipeline::{Stage, StageClient};

use super::{PROCESS_FAILED, PipelineConfig, call_back, tensors, waiting};
use crate::error::Result;
use crate::lifetime;
use crate::settings::unsigned;
use crate::wait::seconds;

#[pyclass(frozen, module = "sparsewire._native")]
pub struct StageHandle(Stage);

#[pymethods]
impl StageHandle {
    #[new]
    fn new(
        py: Python<'_>,
        listen: &str,
        fan_in: i128,
        capacity: i128,
        max_mini_batches: i128,
        max_handlers: i128,
        config: &PipelineConfig,
    ) -> Result<Self> {
        let builder = Stage::builder()
            .fan_in(unsigned("fan_in", fan_in)?)
            .capacity(unsigned("capacity", capacity)?)
            .max_mini_batches(unsigned("max_mini_batches", max_mini_batches)?)
            .max_handlers(unsigned("max_handlers", max_handlers)?);
        waiting(py, || builder.listen(listen, &config.0)).map(Self)
    }

    #[getter]
    fn address(&self) -> &str {
        self.0.address()
    }

    fn register(&self, name: &str, handler: Py<PyAny>) -> Result<()> {
        Ok(self.0.register(name, move |inputs| {
            call_back(|py| {
                let results = handler.bind(py).call1((tensors::to_python(py, inputs)?,))?;
                // The handler may change its arrays while the reply is on its way.
                Ok(tensors::unshared(tensors::from_python(&results)?)?)
            })
        })?)
    }

    fn ready(&self, py: Python<'_>) -> Result<()> {
        waiting(py, || self.0.ready())
    }

    fn pop<'py>(
        &self,
        py: Python<'py>,
        mini_batch: i128,
        timeout: f64,
    ) -> Result<Option<(String, u64, Bound<'py, PyDict>)>> {
        let (mini_batch, timeout) = (
            unsigned("mini_batch", mini_batch)?,
            seconds("timeout", timeout)?,
        );
        let batch = waiting(py, || self.0.pop(mini_batch, timeout))?;
        batch
            .map(|batch| {
                Ok((
                    batch.name,
                    batch.micro_batch,
                    tensors::to_python(py, batch.tensors)?,
                ))
            })
            .transpose()
    }

    fn wait(&self, py: Python<'_>, timeout: f64) -> Result<()> {
        let timeout = seconds("timeout", timeout)?;
        waiting(py, || self.0.wait(timeout))
    }

    fn stop(&self, py: Python<'_>) -> Result<()> {
        waiting(py, || self.0.stop())
    }

    fn shut_down(&self, py: Python<'_>) {
        py.detach(|| self.0.shut_down());
    }
}

#[pyclass(frozen, module = "sparsewire._native")]
pub struct StageClientHandle(StageClient);

#[pymethods]
impl StageClientHandle {
    #[new]
    fn new(py: Python<'_>, address: &str, config: &PipelineConfig, timeout: f64) -> Result<Self> {
        let timeout = seconds("connect_timeout", timeout)?;
        waiting(py, || StageClient::connect(address, &config.0, timeout)).map(Self)
    }

    #[getter]
    fn transport(&self) -> &str {
        self.0.transport()
    }

    fn send_and_recv<'py>(
        &self,
        name: &str,
        tensors: &Bound<'py, PyAny>,
        wanted: Option<Vec<String>>,
        timeout: f64,
    ) -> Result<Bound<'py, PyDict>> {
        let (inputs, timeout) = (tensors::from_python(tensors)?, seconds("timeout", timeout)?);
        let wanted: Option<Vec<_>> = wanted
            .as_ref()
            .map(|names| names.iter().map(String::as_str).collect());
        let results = waiting(tensors.py(), || match wanted {
            Some(wanted) => self.0.send_and_recv(name, &inputs, &wanted, timeout),
            None => self.0.call(name, &inputs, timeout),
        })?;
        tensors::to_python(tensors.py(), results)
    }

    fn send(
        &self,
        name: &str,
        tensors: &Bound<'_, PyAny>,
        mini_batch: i128,
        micro_batch: i128,
        timeout: f64,
    ) -> Result<()> {
        let (inputs, timeout) = (tensors::from_python(tensors)?, seconds("timeout", timeout)?);
        let (mini_batch, micro_batch) = (
            unsigned("mini_batch", mini_batch)?,
            unsigned("micro_batch", micro_batch)?,
        );
        waiting(tensors.py(), || {
            self.0.send(name, mini_batch, micro_batch, &inputs, timeout)
        })
    }

    fn stop(&self, py: Python<'_>) -> Result<()> {
        waiting(py, || self.0.stop())
    }

    /// Leaves when `owner` is collected or the process exits.
    fn leave_with(this: Py<Self>, owner: &Bound<'_, PyAny>) -> Result<()> {
        lifetime::watch_connection(owner, move |clean| match clean {
            true => this.get().0.disconnect(),
            false => this.get().0.abort(PROCESS_FAILED),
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
