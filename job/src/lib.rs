//! Jobs: starting their processes, and finding each one's place. `docs/jobs.md` describes each launcher.
//!
//! It knows neither the client nor the server. A worker gets the settings to connect with from
//! [`join::find`], and a server is anything that [`role::Serve`] starts.

pub mod address;
pub mod child;
mod cluster;
mod coordinator;
pub mod cores;
pub mod deadline;
pub mod env;
mod exit;
pub mod guard;
pub mod join;
mod launch;
mod lineage;
pub mod meeting;
pub mod node;
pub mod numa;
mod output;
pub mod peers;
mod pods;
mod ports;
pub mod replicas;
pub mod resources;
pub mod role;
mod roll;
mod supervisor;

use std::fmt;

use self::env::Variables;
pub use self::launch::Launch;
pub use self::output::{Line, Source};
use sparsewire_protocol::{Error, ErrorKind, Result};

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
