//! Starting a job, and serving in one. `docs/jobs.md` describes each launcher.
//!
//! One program can play every role of a job that the `DMLC_*` variables describe:
//!
//! ```no_run
//! use sparsewire::job::Role;
//! use sparsewire::{Client, ClientConfig};
//! use sparsewire_server::{ServerConfig, job};
//!
//! if Role::from_env()? != Role::Worker {
//!     return job::run_server(&ServerConfig::from_env()?);
//! }
//! let client = Client::join(&ClientConfig::from_env()?)?;
//! # Ok::<(), sparsewire::Error>(())
//! ```

pub(crate) mod address;
pub(crate) mod child;
mod cluster;
mod coordinator;
pub(crate) mod cores;
pub(crate) mod guard;
mod launch;
pub(crate) mod node;
mod output;
mod role;
mod supervisor;

use std::ffi::OsString;
use std::fmt;

use sparsewire::{Client, ClientConfig, Error, ErrorKind, Result};

pub use self::launch::Launch;
pub use self::output::{Line, Source};
pub use self::role::run_server;

/// Like [`Client::join`], and it also works under a bare `torchrun`, where each node's local rank 0
/// starts a server that ends after the job's last worker.
///
/// `command` runs the `sparsewire` command, such as `["sparsewire"]`, or any program that hands its
/// further arguments to [`cli::run`](crate::cli::run).
///
/// ```no_run
/// let config = sparsewire::ClientConfig::from_env()?;
/// let client = sparsewire_server::job::connect(&config, &["sparsewire".into()])?;
/// # Ok::<(), sparsewire::Error>(())
/// ```
pub fn connect(config: &ClientConfig, command: &[OsString]) -> Result<Client> {
    sparsewire::job::join::join(
        config,
        Some(&|transport, patience| node::start(command, transport, patience)),
    )
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

fn failed(action: impl fmt::Display, cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Other, format!("{action}: {cause}"))
}

fn spawn_thread<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<std::thread::JoinHandle<T>> {
    let thread = std::thread::Builder::new().name(name.into()).spawn(work);
    thread.map_err(|cause| failed("cannot start a thread", cause))
}
