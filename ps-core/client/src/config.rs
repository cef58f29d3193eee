//! How a client connects.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use sparsewire_transport::Config;

use sparsewire_job::deadline;
use sparsewire_job::env::Variables;

use crate::Result;

/// A client's settings.
///
/// ```
/// use sparsewire::{ClientConfig, transport};
///
/// let config = ClientConfig::default()
///     .servers(["127.0.0.1:7070", "127.0.0.1:7071"])
///     .transport(transport::Config::default().transports("shm,tcp")?)
///     .rank(0);
/// # Ok::<(), sparsewire::Error>(())
/// ```
#[derive(Clone)]
pub struct ClientConfig {
    pub(crate) servers: Vec<String>,
    pub(crate) transport: Config,
    pub(crate) rank: Option<u32>,
    pub(crate) workers: Option<u32>,
    pub(crate) job: Option<String>,
    pub(crate) round_timeout: Duration,
    pub(crate) mapped_reads: bool,
    pub(crate) follows: bool,
    pub(crate) interrupt: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
}

impl Default for ClientConfig {
    fn default() -> Self {
        Self {
            servers: Vec::new(),
            transport: Config::default(),
            rank: None,
            workers: None,
            job: None,
            round_timeout: deadline::DEFAULT_TIMEOUT,
            mapped_reads: true,
            follows: false,
            interrupt: None,
        }
    }
}

impl ClientConfig {
    /// The defaults, changed by `SPARSEWIRE_SERVERS`, `SPARSEWIRE_ROUND_TIMEOUT` and the
    /// transport's variables.
    pub fn from_env() -> Result<Self> {
        let mut config = Self::default().transport(Config::from_env()?);
        config.servers = Variables::of_process().servers();
        config.round_timeout = deadline::timeout_from_env()?;
        Ok(config)
    }

    /// The servers, as `host:port` or `unix:PATH`. Every client must list them in the same order. Of a
    /// cluster, any will do, in any order.
    pub fn servers(mut self, addresses: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.servers = addresses.into_iter().map(Into::into).collect();
        self
    }

    /// The transports, the token, and the time-out for requests.
    pub fn transport(mut self, transport: Config) -> Self {
        self.transport = transport;
        self
    }

    /// Makes the client a worker, which counts in rounds and barriers.
    pub fn rank(mut self, rank: u32) -> Self {
        self.rank = Some(rank);
        self
    }

    /// The number of workers. Servers that were not told it learn it; others check it.
    pub fn workers(mut self, workers: u32) -> Self {
        self.workers = Some(workers);
        self
    }

    /// The job's id. A server of another job refuses the client.
    pub fn job(mut self, job: impl Into<String>) -> Self {
        self.job = Some(job.into());
        self
    }

    /// How long to wait for other workers, in a round or at a barrier. 30 minutes by default.
    pub fn round_timeout(mut self, timeout: Duration) -> Self {
        self.round_timeout = timeout;
        self
    }

    /// Whether to read the rows of a server on this host from its memory. On by default.
    pub fn mapped_reads(mut self, mapped_reads: bool) -> Self {
        self.mapped_reads = mapped_reads;
        self
    }

    /// A check that waiting callers make about every 50 ms, holding no lock. If it returns true,
    /// the call fails with [`Interrupted`](crate::ErrorKind::Interrupted). A push that was already
    /// under way is still delivered.
    pub fn interrupt(mut self, check: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        self.interrupt = Some(Arc::new(check));
        self
    }
}

impl fmt::Debug for ClientConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientConfig")
            .field("servers", &self.servers)
            .field("transport", &self.transport)
            .field("rank", &self.rank)
            .field("workers", &self.workers)
            .field("job", &self.job)
            .finish_non_exhaustive()
    }
}
