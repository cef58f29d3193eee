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

use std::ffi::OsString;
use std::time::Duration;

use sparsewire::{Client, ClientConfig, Result};
use sparsewire_job::node;
use sparsewire_job::role::{self, Assignment};
pub use sparsewire_job::{Launch, Line, Source};

use crate::{Server, ServerConfig};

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
    Client::join_with(
        config,
        Some(&|transport, deadline| node::start(command, transport, deadline)),
    )
}

/// Plays the role in `DMLC_ROLE`, `server` or `scheduler`, and returns when the last worker has
/// left and running saves have finished.
///
/// The job decides the address, the id and the number of workers; the rest comes from `config`. It
/// fails if the job does not start within `SPARSEWIRE_ROUND_TIMEOUT`, or if a worker or a server
/// died. The [module's page](self) has an example.
pub fn run_server(config: &ServerConfig) -> Result<()> {
    role::play(&config.transport, &|assignment| start(config, assignment))
}

pub(crate) fn start(
    config: &ServerConfig,
    assignment: Assignment,
) -> Result<Box<dyn role::Server>> {
    let Assignment {
        listen,
        job,
        workers,
        transport,
    } = assignment;
    let config = config
        .clone()
        .listen(listen)
        .job(job)
        .workers(workers)
        .transport(transport);
    Ok(Box::new(Server::start(&config)?))
}

impl role::Server for Server {
    fn address(&self) -> &str {
        self.address()
    }

    fn wait_for_workers(&self, timeout: Duration) -> Result<bool> {
        self.wait_for_workers(timeout)
    }

    fn grace(&self) -> Duration {
        self.engine_config.grace
    }
}
