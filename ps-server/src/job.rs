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

use sparsewire::{Client, ClientConfig, Result};
use sparsewire_job::node;
use sparsewire_job::role::{self, Assignment};
pub use sparsewire_job::{Launch, Line, Source};

use crate::cli::serve::autosave::AutoSave;
use crate::cli::serve::in_job::JobServer;
use crate::cli::serve::options::{ServerOptions, value};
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
/// The job decides the address, the id and the number of workers. `SPARSEWIRE_RESTORE`, `_SAVE_EVERY`,
/// `_SAVE_ON_EXIT`, `_KEEP` and `_METRICS` apply, and the rest comes from `config`. It fails if the job does not start
/// within `SPARSEWIRE_ROUND_TIMEOUT`, or if a worker or a server died.
/// The [module's page](self) has an example.
pub fn run_server(config: &ServerConfig) -> Result<()> {
    let options = ServerOptions::default().or_variables()?;
    let config = ServerConfig {
        metrics: value(&options.metrics),
        ..config.clone()
    };
    role::play(&config.transport, &|assignment| {
        start(assign(&config, assignment), &options)
    })
}

pub(crate) fn assign(config: &ServerConfig, assignment: Assignment) -> ServerConfig {
    let Assignment {
        listen,
        job,
        workers,
        transport,
    } = assignment;
    config
        .clone()
        .listen(listen)
        .job(job)
        .workers(workers)
        .transport(transport)
}

pub(crate) fn start(
    config: ServerConfig,
    options: &ServerOptions,
) -> Result<Box<dyn role::Server>> {
    let autosave = AutoSave::new(options, &config, false)?;
    Ok(Box::new(JobServer::new(
        Server::start(&config)?,
        config,
        autosave,
    )))
}
