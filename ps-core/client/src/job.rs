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

pub use sparsewire_job::Role;
use sparsewire_job::deadline::Deadline;
use sparsewire_job::env::Listed;
use sparsewire_job::join::{Settings, StartServer, find};

use crate::{Client, ClientConfig, Result};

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
        Self::join_with(config, None)
    }

    /// The same. With a way to start a node's server, it also works under a bare `torchrun`.
    pub fn join_with(config: &ClientConfig, start_server: Option<StartServer<'_>>) -> Result<Self> {
        let ClientConfig {
            servers,
            job: id,
            rank,
            workers,
            transport,
            ..
        } = config.clone();
        let given = Settings {
            listed: Listed {
                servers,
                id,
                rank,
                workers,
            },
            transport,
        };
        let deadline = Deadline::new(config.round_timeout, config.interrupt.clone());
        let Settings { listed, transport } = find(given, &deadline, start_server)?;
        let Listed {
            servers,
            id: job,
            rank,
            workers,
        } = listed;
        Self::connect(&ClientConfig {
            servers,
            job,
            rank,
            workers,
            transport,
            ..config.clone()
        })
    }
}
