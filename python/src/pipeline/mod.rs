//! The handles behind `sparsewire.pipeline`, which has the public classes and their defaults.

mod queue;
mod stage;
mod tensors;

use pyo3::prelude::*;
use sparsewire_pipeline::{self as pipeline, CallbackError, ErrorKind};

use crate::error::{Failure, Result};
use crate::{settings, wait};

/// The cause of death that a host is told when its client's process fails.
const PROCESS_FAILED: &str = "it raised an exception or exited with a failing status";

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<PipelineConfig>()?;
    module.add_class::<queue::QueueHandle>()?;
    module.add_class::<stage::StageClientHandle>()?;
    module.add_class::<stage::StageHandle>()
}

/// The transport's settings.
#[pyclass(frozen, module = "sparsewire._native")]
pub struct PipelineConfig(pipeline::Config);

#[pymethods]
impl PipelineConfig {
    #[new]
    fn new(
        transport: Option<&Bound<'_, PyAny>>,
        token: Option<String>,
        timeout: Option<f64>,
        insecure: bool,
    ) -> Result<Self> {
        Ok(Self(
            settings::transport_config(transport, token, timeout)?.insecure(insecure),
        ))
    }

    #[getter]
    fn timeout(&self) -> f64 {
        self.0.get_timeout().as_secs_f64()
    }
}

/// Runs `work` without the GIL, and lets a signal end its waits.
fn waiting<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> pipeline::Result<T> + Send,
) -> Result<T> {
    let result = py.detach(|| pipeline::interruptible(wait::is_interrupted, work));
    match wait::take_interruption() {
        Some(raised) => Err(raised.into()),
        None => Ok(result?),
    }
}

/// Runs Python code on one of the pipeline's threads. An exception becomes its text and traceback.
fn call_back<T>(work: impl FnOnce(Python<'_>) -> Result<T>) -> Result<T, CallbackError> {
    let result = Python::try_attach(|py| {
        work(py).map_err(|failure| {
            let error = PyErr::from(failure);
            let traceback = error
                .traceback(py)
                .and_then(|traceback| traceback.format().ok());
            format!("{error}\n{}", traceback.unwrap_or_default())
                .trim_end()
                .into()
        })
    });
    result.unwrap_or_else(|| Err("Python is shutting down".into()))
}

impl From<pipeline::Error> for Failure {
    #[cold]
    fn from(error: pipeline::Error) -> Self {
        let class = match error.kind() {
            ErrorKind::Invalid => "InvalidArgumentError",
            ErrorKind::TimedOut => "TimedOutError",
            ErrorKind::Closed => "ClosedError",
            ErrorKind::Killed => "KilledError",
            ErrorKind::PeerDied | ErrorKind::Unreachable => "DisconnectedError",
            ErrorKind::Callback => "CallbackError",
            ErrorKind::NotFound => "NotFoundError",
            ErrorKind::OutcomeUnknown => "OutcomeUnknownError",
            ErrorKind::TooLarge => "LimitExceededError",
            ErrorKind::Refused => "RefusedError",
            ErrorKind::Protocol => "ProtocolError",
            ErrorKind::Forked => "ForkedError",
            _ => "Error",
        };
        Self::new(class, error.to_string())
    }
}
