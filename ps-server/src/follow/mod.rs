//! The thread that keeps a follower's tables up to date.

mod directory;
mod servers;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sparsewire::{Dtype, Error, ErrorKind, FollowerStats, Result};
use sparsewire_engine::{Engine, Mirror};

use self::directory::FromDirectory;
use self::servers::FromServers;
use crate::ServerConfig;

/// How soon it tries again after a failure.
const RETRY: Duration = Duration::from_secs(1);

/// What a follower follows.
#[derive(Clone, Debug)]
pub(crate) enum Source {
    Servers(Vec<String>),
    Directory(PathBuf),
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Servers(addresses) => f.write_str(&addresses.join(",")),
            Self::Directory(path) => write!(f, "{}", path.display()),
        }
    }
}

impl ServerConfig {
    /// Makes it a follower of a list of servers, or of a cluster: it copies their weights, keeps up with their
    /// changes, and refuses writes. It starts serving once its copy is whole, or once it has failed to reach them.
    ///
    /// ```
    /// use sparsewire::Dtype;
    /// use sparsewire_server::{Server, ServerConfig};
    ///
    /// let training = Server::start(&ServerConfig::default())?;
    /// let config = ServerConfig::default().follow([training.address()]).dtype(Dtype::Int8);
    /// let follower = Server::start(&config)?;
    /// # Ok::<(), sparsewire::Error>(())
    /// ```
    pub fn follow(mut self, addresses: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let addresses = addresses.into_iter().map(Into::into).collect();
        self.follow = Some(Source::Servers(addresses));
        self
    }

    /// Makes it a follower that serves the newest checkpoint in a directory, and switches to each new one whole.
    pub fn follow_directory(mut self, directory: impl Into<PathBuf>) -> Self {
        self.follow = Some(Source::Directory(directory.into()));
        self
    }

    /// The type in which a follower stores rows. By default each table keeps its own.
    pub fn dtype(mut self, dtype: Dtype) -> Self {
        self.dtype = Some(dtype);
        self
    }

    pub(crate) fn check_follower(&self) -> Result<()> {
        let problem = match &self.follow {
            None if self.dtype.is_some() => {
                "a server's dtype is for a follower; a table that trains has its own"
            }
            None => return Ok(()),
            Some(Source::Servers(list)) if list.is_empty() || list.iter().any(String::is_empty) => {
                "a follower needs the addresses of the servers to follow"
            }
            Some(_) if self.cluster.is_some() => "a follower cannot be a member of a cluster",
            Some(_) if self.spill_dir.is_some() => {
                "a follower keeps its rows in memory, and takes no spill directory"
            }
            Some(_) if self.engine.workers.is_some() => "a follower has no workers",
            Some(_) => return Ok(()),
        };
        Err(Error::invalid(problem))
    }
}

/// A source, and what has been taken from it.
trait Feed: Send {
    /// Takes what is new. Returns how long to wait before the next step, and what it had to leave.
    fn step(&mut self) -> Result<(Duration, Option<Error>)>;

    /// Clients see all that the source had at this moment.
    fn as_of(&self) -> Option<Instant>;
}

/// How far a follower has got.
pub(crate) struct Progress {
    source: String,
    as_of: Mutex<Option<Instant>>,
    error: Mutex<Option<String>>,
}

impl Progress {
    pub fn new(source: &Source) -> Self {
        Self {
            source: source.to_string(),
            as_of: Mutex::default(),
            error: Mutex::default(),
        }
    }

    pub fn is_whole(&self) -> bool {
        self.as_of.lock().is_some()
    }

    pub fn stats(&self) -> FollowerStats {
        let mut stats = FollowerStats::default();
        stats.source = self.source.clone();
        stats.lag_ms = self.as_of.lock().map(|it| it.elapsed().as_millis() as u64);
        stats.error = self.error.lock().clone();
        stats
    }

    /// A failure that lasts is logged once.
    fn note(&self, as_of: Option<Instant>, error: Option<String>) {
        *self.as_of.lock() = as_of;
        let before = std::mem::replace(&mut *self.error.lock(), error.clone());
        match error {
            _ if error == before => {}
            Some(error) => tracing::warn!("cannot follow {}: {error}", self.source),
            None => tracing::info!("following {} again", self.source),
        }
    }
}

/// Follows until it is dropped.
pub(crate) struct Following {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Following {
    /// Returns once the copy is whole, a step has failed or has found nothing to copy, or the command is signalled.
    pub fn start(
        config: &ServerConfig,
        source: &Source,
        engine: &Engine,
        progress: Arc<Progress>,
    ) -> Result<Self> {
        let (mirror, stop) = (Mirror::new(engine, config.dtype), Arc::default());
        let mut feed: Box<dyn Feed> = match source {
            Source::Servers(list) => {
                Box::new(FromServers::new(list, &config.transport, mirror, &stop))
            }
            Source::Directory(path) => Box::new(FromDirectory::new(path, mirror, &stop)?),
        };
        let has_settled = Arc::new(AtomicBool::new(false));
        let (is_stopped, settled) = (stop.clone(), has_settled.clone());
        let run = move || {
            while !is_stopped.load(SeqCst) {
                let (pause, failure) = feed.step().unwrap_or_else(|error| (RETRY, Some(error)));
                if is_stopped.load(SeqCst) {
                    return;
                }
                progress.note(feed.as_of(), failure.as_ref().map(Error::to_string));
                settled.fetch_or(
                    !pause.is_zero() || failure.is_some() || progress.is_whole(),
                    SeqCst,
                );
                thread::park_timeout(pause);
            }
        };
        let thread = thread::Builder::new().name("sw-follow".into()).spawn(run);
        let thread = thread.map_err(|cause| {
            Error::new(ErrorKind::Other, format!("cannot start a thread: {cause}"))
        })?;
        while !has_settled.load(SeqCst) && !thread.is_finished() && !config.stop.load(SeqCst) {
            thread::sleep(crate::server::POLL);
        }
        Ok(Self {
            stop,
            thread: Some(thread),
        })
    }
}

impl Drop for Following {
    fn drop(&mut self) {
        self.stop.store(true, SeqCst);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            // A panic has been reported where it happened.
            _ = thread.join();
        }
    }
}
