//! The embedded server, and the `sparsewire` command.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use pyo3::prelude::*;
use sparsewire::{Error, ErrorKind};
use sparsewire_server::ServerConfig;
use sparsewire_transport::fork::Origin;
use sparsewire_transport::goodbye::{self, Goodbye};

use crate::error::{Failure, Result, check_origin};
use crate::lifetime::End;
use crate::settings::{self, to_python, unsigned};
use crate::{lifetime, wait};

/// A server that runs on threads of this process, until it is closed or collected.
///
/// `listen` is `host:port` or `unix:PATH`; port 0 picks a free one, which `address` then shows.
/// Other users and hosts need a `token`, or `insecure=True`. Synchronous tables and barriers wait for
/// `workers` workers. `Client.save` writes under `checkpoint_dir`. `memory_limit` is in bytes, or
/// text such as "1GiB". Beyond it, sparse tables' cold rows go to `spill_dir`, up to `spill_limit`.
/// `grace` is the seconds that a client whose connection broke has to resume.
/// `command_handler(head, body)` answers `KVStore.send_command`. It is a context manager.
///
/// With `follow` it holds only weights, and refuses writes. It keeps up with a list of servers, or
/// serves the newest checkpoint of a directory that is given as a `pathlib.Path`. `dtype`
/// ("float16", "bfloat16" or "int8") is how it stores their rows.
///
/// Clients and followers that give `read_token` as their token can only read.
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
        listen="127.0.0.1:0", *, workers=None, checkpoint_dir=None, threads=None, memory_limit=None,
        transport=None, token=None, insecure=false, timeout=None, grace=None, command_handler=None,
        spill_dir=None, spill_limit=None, follow=None, dtype=None, read_token=None,
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are keyword arguments")]
    fn new<'py>(
        py: Python<'py>,
        listen: &str,
        workers: Option<i128>,
        checkpoint_dir: Option<PathBuf>,
        threads: Option<i128>,
        memory_limit: Option<&Bound<'py, PyAny>>,
        transport: Option<&Bound<'py, PyAny>>,
        token: Option<String>,
        insecure: bool,
        timeout: Option<f64>,
        grace: Option<f64>,
        command_handler: Option<Bound<'py, PyAny>>,
        spill_dir: Option<PathBuf>,
        spill_limit: Option<&Bound<'py, PyAny>>,
        follow: Option<&Bound<'py, PyAny>>,
        dtype: Option<&Bound<'py, PyAny>>,
        read_token: Option<String>,
    ) -> Result<Bound<'py, Self>> {
        let transport = settings::transport_config(transport, token, timeout)?.insecure(insecure);
        let handler = Handler::new(command_handler)?;
        let mut config = configure(checkpoint_dir, threads, memory_limit, handler.clone())?
            .listen(listen)
            .transport(transport);
        if let Some(workers) = workers {
            config = config.workers(unsigned("workers", workers)?);
        }
        if let Some(directory) = spill_dir {
            config = config.spill_dir(directory);
        }
        if let Some(limit) = spill_limit {
            config = config.spill_limit_bytes(size_bytes("spill_limit", limit)?);
        }
        if let Some(seconds) = grace {
            config = config.grace(settings::deadline("grace", seconds)?);
        }
        if let Some(source) = follow {
            config = following(config, source)?;
        }
        if dtype.is_some() {
            config = config.dtype(settings::dtype(dtype)?);
        }
        if let Some(token) = read_token {
            config = config.read_token(token);
        }
        let has_port = !listen.ends_with(":0");
        let start = move || {
            // A collected server may still have the address.
            if has_port {
                goodbye::hasten_all();
            }
            sparsewire_server::Server::start(&config)
        };
        // A follower first copies its tables, which Ctrl-C need not wait for.
        let server = match follow {
            Some(_) => wait::on_thread(py, start, drop)??,
            None => py.detach(start)?,
        };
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
        let stop = Goodbye::new(&[], move |_| {
            drop(theirs.write().take());
            Ok(())
        });
        let address = server.get().address.clone();
        lifetime::watch(&server, move |end| {
            if let Some(handler) = &handler {
                handler.retire();
            }
            // It outlives the goodbyes of this process's own workers.
            match end {
                _ if !goodbye::is_owed_to(&address) => stop.say(true),
                End::Collected => stop.postpone(2 * goodbye::DELAY),
                End::Exiting | End::Failed => stop.postpone_to_exit(),
            }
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
pub fn run_command(py: Python<'_>, args: Vec<OsString>) -> Result<u8> {
    let command = own_command(py)?;
    Ok(py.detach(|| sparsewire_server::cli::run_as(&command, args)))
}

/// How to run the `sparsewire` command in another process.
pub fn own_command(py: Python<'_>) -> Result<Vec<OsString>> {
    let python = py.import("sys")?.getattr("executable")?.extract()?;
    Ok(vec![python, "-m".into(), "sparsewire".into()])
}

/// This process's role in a job that the `DMLC_*` variables describe: "worker", which is the
/// default, "server" or "scheduler". The last two call `run_server`.
#[pyfunction]
pub fn role() -> Result<String> {
    Ok(sparsewire::job::Role::from_env()?.to_string())
}

/// Plays the role "server" or "scheduler", and returns when the job's last worker has left.
///
/// The arguments are those of `Server`; the job decides the rest.
#[pyfunction]
#[pyo3(signature = (*, checkpoint_dir=None, threads=None, memory_limit=None, command_handler=None))]
pub fn run_server(
    py: Python<'_>,
    checkpoint_dir: Option<PathBuf>,
    threads: Option<i128>,
    memory_limit: Option<&Bound<'_, PyAny>>,
    command_handler: Option<Bound<'_, PyAny>>,
) -> Result<()> {
    let handler = Handler::new(command_handler)?;
    let config = configure(checkpoint_dir, threads, memory_limit, handler)?;
    let config = config.transport(settings::transport_config(None, None, None)?);
    Ok(wait::on_thread(
        py,
        move || sparsewire_server::job::run_server(&config),
        drop,
    )??)
}

/// The settings that an embedded server shares with a job's.
fn configure(
    checkpoint_dir: Option<PathBuf>,
    threads: Option<i128>,
    memory_limit: Option<&Bound<'_, PyAny>>,
    handler: Option<Arc<Handler>>,
) -> Result<ServerConfig> {
    let mut config = ServerConfig::from_env()?;
    if let Some(directory) = checkpoint_dir {
        config = config.checkpoint_dir(directory);
    }
    if let Some(threads) = threads {
        config = config.threads(unsigned("threads", threads)?);
    }
    if let Some(limit) = memory_limit {
        config = config.memory_limit_bytes(size_bytes("memory_limit", limit)?);
    }
    if let Some(handler) = handler {
        config = config.command_handler(move |head, body| {
            handler.call(head, body).map_err(|cause| {
                let message = format!("the command handler failed: {cause}");
                Error::new(ErrorKind::Other, message)
            })
        });
    }
    Ok(config)
}

/// Has a server follow a directory, which is a path object, or else servers.
fn following(config: ServerConfig, source: &Bound<'_, PyAny>) -> Result<ServerConfig> {
    if source.hasattr("__fspath__")? {
        return Ok(config.follow_directory(source.extract::<PathBuf>()?));
    }
    let wrong = |_| Failure::wrong_type("follow", "a list of addresses or a pathlib.Path", source);
    let addresses = settings::names(source, "follow").map_err(wrong)?;
    if let Some(odd) = addresses.iter().find(|it| !it.contains(':')) {
        return Err(Failure::invalid(format!(
            "follow has {odd:?}, which is no address. Give a directory as a pathlib.Path"
        )));
    }
    Ok(config.follow(addresses))
}

/// A size: a number of bytes, or text in the form that the command's flags take.
fn size_bytes(name: &str, size: &Bound<'_, PyAny>) -> Result<u64> {
    if let Ok(text) = size.extract::<String>() {
        return sparsewire_server::cli::parse_bytes(&text)
            .map_err(|cause| Failure::invalid(format!("{name}: {cause}")));
    }
    let wrong = |_| Failure::wrong_type(name, "an integer or a string such as \"1GiB\"", size);
    unsigned(name, size.extract().map_err(wrong)?)
}

/// A command handler in Python.
struct Handler {
    function: Py<PyAny>,
    /// Read for as long as a call lasts.
    is_retired: RwLock<bool>,
}

impl Handler {
    fn new(function: Option<Bound<'_, PyAny>>) -> Result<Option<Arc<Self>>> {
        let Some(function) = function else {
            return Ok(None);
        };
        if !function.is_callable() {
            return Err(Failure::wrong_type(
                "command_handler",
                "callable",
                &function,
            ));
        }
        Ok(Some(Arc::new(Self {
            function: function.unbind(),
            is_retired: RwLock::new(false),
        })))
    }

    fn call(&self, head: i32, body: &str) -> Result<String, String> {
        let is_retired = self.is_retired.read();
        if *is_retired {
            return Err("the server is stopping".into());
        }
        let call = |py: Python<'_>| {
            let reply = self.function.call1(py, (head, body));
            let reply = reply.and_then(|reply| reply.extract::<Option<String>>(py));
            reply
                .map(Option::unwrap_or_default)
                .map_err(|error| error.to_string())
        };
        Python::try_attach(call).unwrap_or_else(|| Err("Python is exiting".into()))
    }

    /// Waits for the calls under way, and refuses later ones. A call that the interpreter's end
    /// overtook would never return, and its server could then not stop.
    fn retire(&self) {
        *self.is_retired.write() = true;
    }
}
