//! The embedded server, and the `sparsewire` command.

use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use pyo3::prelude::*;
use sparsewire_server::ServerConfig;
use sparsewire_transport::fork::Origin;

use crate::error::{Failure, Result, check_origin};
use crate::settings::{self, to_python, unsigned};
use crate::{lifetime, wait};

/// A server that runs on threads of this process, until it is closed or collected.
///
/// `listen` is `host:port` or `unix:PATH`; port 0 picks a free one, which `address` then shows.
/// Beyond loopback it needs a `token`, or `insecure=True`. Synchronous tables and barriers wait for
/// `workers` workers. `memory_limit` is in bytes. `grace` is the seconds that a client whose
/// connection broke has to resume. It is a context manager.
#[pyclass(frozen, weakref, module = "sparsewire")]
pub struct Server {
    inner: Arc<RwLock<Option<sparsewire_server::Server>>>,
    /// The address that clients connect to.
    #[pyo3(get)]
    address: String,
    origin: Origin,
}

impl Server {
    /// Call it without the GIL.
    fn with<T>(&self, work: impl FnOnce(&sparsewire_server::Server) -> T) -> Result<T> {
        check_origin(self.origin, "server")?;
        self.inner
            .read()
            .as_ref()
            .map(work)
            .ok_or_else(|| Failure::closed("server"))
    }
}

#[pymethods]
impl Server {
    #[new]
    #[pyo3(signature = (
        listen="127.0.0.1:0", *, workers=None, threads=None, memory_limit=None, transport=None,
        token=None, insecure=false, timeout=None, grace=None,
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are keyword arguments")]
    fn new<'py>(
        py: Python<'py>,
        listen: &str,
        workers: Option<i128>,
        threads: Option<i128>,
        memory_limit: Option<i128>,
        transport: Option<&Bound<'py, PyAny>>,
        token: Option<String>,
        insecure: bool,
        timeout: Option<f64>,
        grace: Option<f64>,
    ) -> Result<Bound<'py, Self>> {
        let transport = settings::transport_config(transport, token, timeout)?.insecure(insecure);
        let mut config = ServerConfig::from_env()?
            .listen(listen)
            .transport(transport);
        if let Some(workers) = workers {
            config = config.workers(unsigned("workers", workers)?);
        }
        if let Some(threads) = threads {
            config = config.threads(unsigned("threads", threads)?);
        }
        if let Some(bytes) = memory_limit {
            config = config.memory_limit_bytes(unsigned("memory_limit", bytes)?);
        }
        if let Some(seconds) = grace {
            config = config.grace(settings::deadline("grace", seconds)?);
        }
        let server = py.detach(|| sparsewire_server::Server::start(&config))?;
        let address = server.address().to_owned();
        let inner = Arc::new(RwLock::new(Some(server)));
        let (theirs, origin) = (inner.clone(), Origin::current());
        let server = Bound::new(
            py,
            Self {
                inner,
                address,
                origin,
            },
        )?;
        lifetime::watch(&server, move |_| {
            drop(theirs.write().take());
            Ok(())
        })?;
        Ok(server)
    }

    /// The server's state.
    fn stats<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        to_python(py, &py.detach(|| self.with(|server| server.stats()))?)
    }

    /// Waits up to `timeout` seconds, or for ever, and returns whether every worker has left.
    /// Once all are gone and some of them died, it raises `WorkerDiedError`.
    #[pyo3(signature = (timeout=None))]
    fn wait_for_workers(&self, py: Python<'_>, timeout: Option<f64>) -> Result<bool> {
        let timeout = timeout.map(|seconds| wait::seconds("timeout", seconds));
        let attempt = |slice: Duration| {
            Ok(self
                .with(|server| server.wait_for_workers(slice))??
                .then_some(()))
        };
        Ok(wait::in_slices(py, timeout.transpose()?, attempt)?.is_some())
    }

    /// Stops the server and frees its tables. Closing again, or in a forked child, does nothing.
    fn close(&self, py: Python<'_>) {
        if !self.origin.is_inherited() {
            py.detach(|| drop(self.inner.write().take()));
        }
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyAny>) {
        self.close(py);
    }

    fn __repr__(&self) -> String {
        format!("Server({:?})", self.address)
    }
}

/// Runs the `sparsewire` command, and returns its exit status.
#[pyfunction]
pub fn run_command(py: Python<'_>, args: Vec<OsString>) -> u8 {
    py.detach(|| sparsewire_server::cli::run(args))
}
