//! Joining the job that a launcher started. `docs/jobs.md` describes each launcher.
//!
//! ```no_run
//! use sparsewire::{Client, ClientConfig};
//!
//! // Started by `sparsewire launch --servers 2 --workers 4 -- ./train`.
//! let client = Client::join(&ClientConfig::from_env()?)?;
//! println!("rank {:?} of {:?}", client.rank(), client.num_workers());
//! client.barrier()?;
//! # Ok::<(), sparsewire::Error>(())
//! ```

// What `sparsewire-server` builds on. These are no part of the public interface, and may change.
#[doc(hidden)]
pub mod env;
#[doc(hidden)]
pub mod join;
#[doc(hidden)]
pub mod meeting;
#[doc(hidden)]
pub mod patience;
#[doc(hidden)]
pub mod roll;

mod lineage;

use std::fmt;

use self::env::Variables;
use crate::{Client, ClientConfig, Error, Result};

/// The part that a process plays in a job whose processes all run one program.
///
/// ```
/// use sparsewire::job::Role;
///
/// if Role::from_env()? == Role::Worker {
///     // Join the job and train. The other roles go to `sparsewire_server::job::run_server`.
/// }
/// # Ok::<(), sparsewire::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// Trains.
    #[default]
    Worker,
    /// Holds a share of the tables.
    Server,
    /// Gives out ranks and addresses.
    Scheduler,
}

impl Role {
    /// The role in `DMLC_ROLE`, or [`Worker`](Self::Worker) if that is not set.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(&Variables::of_process())
    }

    fn from_variables(variables: &Variables) -> Result<Self> {
        match variables.text("DMLC_ROLE") {
            None | Some("worker") => Ok(Self::Worker),
            Some("server") => Ok(Self::Server),
            Some("scheduler") => Ok(Self::Scheduler),
            Some(other) => Err(Error::invalid(format!(
                "DMLC_ROLE must be worker, server or scheduler, not {other:?}"
            ))),
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Worker => "worker",
            Self::Server => "server",
            Self::Scheduler => "scheduler",
        })
    }
}

impl Client {
    /// Joins the job that the environment describes: `sparsewire launch`, alone, under `srun` or
    /// `mpirun`, or around `torchrun`; the `DMLC_*` variables; or just `SPARSEWIRE_SERVERS`.
    ///
    /// Settings in `config` come first. If it lists other servers than the job's, this is
    /// [`connect`](Self::connect). A descendant of a process that has joined, such as a data
    /// loader, gets no rank. Waiting for the job to start takes at most the
    /// [round time-out](ClientConfig::round_timeout), and can be
    /// [interrupted](ClientConfig::interrupt).
    pub fn join(config: &ClientConfig) -> Result<Self> {
        join::join(config, None)
    }
}
