//! How a server is set up.

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use sparsewire::optim::Registry;
use sparsewire::{Dtype, Error, Result};
use sparsewire_engine::EngineConfig;
use sparsewire_job::numa::Share;
use sparsewire_transport::Config;

use crate::ClusterConfig;
use crate::cli::serve::options::ServerOptions;
use crate::follow::Source;

/// A server's settings. By default it listens on a free port of the loopback interface.
///
/// ```
/// use sparsewire_server::ServerConfig;
///
/// let config = ServerConfig::default().listen("127.0.0.1:7070").threads(4).workers(8);
/// ```
#[derive(Clone)]
pub struct ServerConfig {
    pub(crate) listen: String,
    pub(crate) metrics: Option<String>,
    pub(crate) metrics_token: Option<String>,
    pub(crate) threads: usize,
    pub(crate) memory_limit_bytes: Option<u64>,
    pub(crate) checkpoint_dir: Option<PathBuf>,
    pub(crate) spill_dir: Option<PathBuf>,
    pub(crate) spill_limit_bytes: Option<u64>,
    pub(crate) transport: Config,
    pub(crate) engine: EngineConfig,
    pub(crate) cluster: Option<ClusterConfig>,
    pub(crate) follow: Option<Source>,
    pub(crate) dtype: Option<Dtype>,
    pub(crate) read_token: Option<String>,
    /// Set when the command is signalled, which ends a start that waits.
    pub(crate) stop: Arc<AtomicBool>,
}

impl Default for ServerConfig {
    fn default() -> Self {
        Self {
            listen: "127.0.0.1:0".into(),
            metrics: None,
            metrics_token: None,
            threads: sparsewire_job::resources::default_threads(),
            memory_limit_bytes: None,
            checkpoint_dir: None,
            spill_dir: None,
            spill_limit_bytes: None,
            transport: Config::default(),
            engine: EngineConfig::default(),
            cluster: None,
            follow: None,
            dtype: None,
            read_token: None,
            stop: Arc::default(),
        }
    }
}

/// An empty variable counts as unset.
pub(crate) fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

/// The text of a variable that holds a secret.
pub(crate) fn secret(name: &str) -> Result<Option<String>> {
    let text = variable(name).map(OsString::into_string).transpose();
    text.map_err(|_| Error::invalid(format!("{name} is not UTF-8")))
}

impl ServerConfig {
    /// The defaults, changed by `SPARSEWIRE_THREADS`, `_MEMORY_LIMIT`, `_CHECKPOINT_DIR`, `_SPILL_DIR`,
    /// `_SPILL_LIMIT`, `_READ_TOKEN` and `_METRICS_TOKEN`, and by the transport's variables.
    pub fn from_env() -> Result<Self> {
        let config = ServerOptions::default()
            .or_variables()?
            .config(Share::WHOLE)?;
        // That address is for the job's server, and not for one that a worker embeds.
        Ok(Self {
            metrics: None,
            ..config
        })
    }

    pub(crate) fn limit_bytes(&self) -> u64 {
        (self.memory_limit_bytes).unwrap_or_else(sparsewire_job::resources::default_limit_bytes)
    }

    /// Where to listen: `host:port` or `unix:PATH`. Port 0 picks a free port.
    pub fn listen(mut self, address: impl Into<String>) -> Self {
        self.listen = address.into();
        self
    }

    /// Makes it one server of a replicated cluster.
    pub fn cluster(mut self, cluster: ClusterConfig) -> Self {
        self.cluster = Some(cluster);
        self
    }

    /// The number of serving threads. By default half the cores, and 8 at most.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = threads;
        self
    }

    /// The number of workers, which rounds and barriers wait for.
    pub fn workers(mut self, workers: u32) -> Self {
        self.engine.workers = Some(workers);
        self
    }

    /// The most memory that tables may take. By default 80% of the cgroup's or the machine's.
    pub fn memory_limit_bytes(mut self, bytes: u64) -> Self {
        self.memory_limit_bytes = Some(bytes);
        self
    }

    /// Where clients' checkpoints go. It is created if it is missing, and all servers of a list
    /// must see the same one. Without it, saving and loading are refused.
    pub fn checkpoint_dir(mut self, directory: impl Into<PathBuf>) -> Self {
        self.checkpoint_dir = Some(directory.into());
        self
    }

    /// Where sparse tables' cold rows go at the memory limit. It is created if it is missing, and servers may
    /// share it. Nothing in it outlasts them.
    pub fn spill_dir(mut self, directory: impl Into<PathBuf>) -> Self {
        self.spill_dir = Some(directory.into());
        self
    }

    /// The space there at which no more rows go to disk. By default they go until the disk is full.
    pub fn spill_limit_bytes(mut self, bytes: u64) -> Self {
        self.spill_limit_bytes = Some(bytes);
        self
    }

    /// The transports, the token and the way of waiting.
    pub fn transport(mut self, transport: Config) -> Self {
        self.transport = transport;
        self
    }

    /// A second token, with which clients and followers can only read. They give it as their token. The server
    /// needs a token of its own, and an empty one is none.
    pub fn read_token(mut self, token: impl Into<String>) -> Self {
        self.read_token = Some(token.into()).filter(|token| !token.is_empty());
        self
    }

    /// How it listens.
    pub(crate) fn listening(&self) -> Result<Config> {
        let largest = EngineConfig::max_request_bytes(self.limit_bytes());
        let largest = largest.min(self.transport.get_max_message_bytes());
        let transport = self.transport.clone().max_message_bytes(largest);
        let Some(read_token) = &self.read_token else {
            return Ok(transport);
        };
        match transport.get_token() {
            Some(token) if token != read_token => Ok(transport.guest_token(read_token)),
            _ => Err(Error::invalid(
                "a server with SPARSEWIRE_READ_TOKEN needs a SPARSEWIRE_TOKEN too, and a different one",
            )),
        }
    }

    /// The job's id. Clients of another job are refused.
    pub fn job(mut self, job: impl Into<String>) -> Self {
        self.engine.job = Some(job.into());
        self
    }

    /// How long a client whose connection broke has to resume, before it counts as dead.
    /// 3 seconds by default.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.engine.grace = grace;
        self
    }

    /// The most clients at once. 16,384 by default.
    pub fn max_clients(mut self, clients: usize) -> Self {
        self.engine.max_clients = clients;
        self
    }

    /// Handles [`KvStore::send_command`](sparsewire::kvstore::KvStore::send_command). It gets the
    /// command's head and body, on a thread of its own, and the sender gets its result.
    pub fn command_handler(
        mut self,
        handler: impl Fn(i32, &str) -> Result<String> + Send + Sync + 'static,
    ) -> Self {
        self.engine.command_handler = Some(Arc::new(handler));
        self
    }

    /// Update rules and schedules of your own, which clients then choose by name.
    pub fn registry(mut self, registry: Registry) -> Self {
        self.engine.registry = registry;
        self
    }
}

impl fmt::Debug for ServerConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerConfig")
            .field("listen", &self.listen)
            .field("threads", &self.threads)
            .field("workers", &self.engine.workers)
            .field("memory_limit_bytes", &self.memory_limit_bytes)
            .field("checkpoint_dir", &self.checkpoint_dir)
            .field("spill_dir", &self.spill_dir)
            .field("cluster", &self.cluster)
            .field("follow", &self.follow)
            .field("transport", &self.transport)
            .finish_non_exhaustive()
    }
}
