//! What an engine is given by the program around it.

use std::io;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use sparsewire_checkpoint::Directory;
use sparsewire_protocol::limits::MAX_FRAME_BYTES;
use sparsewire_protocol::{Error, ErrorKind, Frame, Result, ServerStats, VERSION, Welcome};
use sparsewire_store::optim::Registry;

use crate::Task;

/// Takes a command's head and body, and gives its result. It may block.
pub type CommandHandler = Arc<dyn Fn(i32, &str) -> Result<String> + Send + Sync>;

/// How an [`Engine`](crate::Engine) is set up.
#[derive(Clone)]
pub struct EngineConfig {
    /// The number of shards: a power of two, up to [`MAX_SHARDS`](sparsewire_store::MAX_SHARDS).
    pub shards: usize,
    /// The number of workers. If it is unset, the first worker that knows it tells.
    pub workers: Option<u32>,
    /// Clients of another job are refused.
    pub job: Option<String>,
    /// The transport's time-out, which clients are told.
    pub timeout: Duration,
    /// How long a client whose connection broke has to resume, before it counts as dead.
    pub grace: Duration,
    /// The most clients at once.
    pub max_clients: usize,
    /// Update rules and schedules, by name.
    pub registry: Registry,
    /// Where checkpoints go.
    pub checkpoints: Option<Directory>,
    /// What a key-value store's commands go to.
    pub command_handler: Option<CommandHandler>,
    /// Whether only a [`Mirror`](crate::Mirror) changes its tables.
    pub is_follower: bool,
}

impl Default for EngineConfig {
    fn default() -> Self {
        Self {
            shards: 1,
            workers: None,
            job: None,
            timeout: Duration::MAX,
            grace: Duration::from_secs(3),
            max_clients: 16_384,
            registry: Registry::default(),
            checkpoints: None,
            command_handler: None,
            is_follower: false,
        }
    }
}

impl EngineConfig {
    /// The largest request under this memory limit. One that is larger could never be applied.
    pub fn max_request_bytes(memory_limit_bytes: u64) -> usize {
        memory_limit_bytes.clamp(64 << 20, MAX_FRAME_BYTES as u64) as usize
    }

    /// Refuses a client of another protocol or job.
    pub fn admit(&self, version: u32, job: Option<&str>) -> Result<()> {
        let message = match (&self.job, job) {
            _ if version != VERSION => {
                format!("it speaks protocol version {VERSION}, not {version}")
            }
            (Some(ours), Some(theirs)) if ours != theirs => {
                format!("it belongs to job {ours:?}, not {theirs:?}")
            }
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Refused, message))
    }

    /// The reply to a hello, from a server with this memory limit that has no place.
    pub fn welcome(&self, incarnation: u64, memory_limit_bytes: u64) -> Welcome {
        Welcome {
            incarnation,
            place: None,
            max_request_bytes: Self::max_request_bytes(memory_limit_bytes),
            timeout_ms: self.timeout.as_millis().try_into().unwrap_or(u64::MAX),
            is_member: false,
        }
    }
}

/// What an engine asks of its driver. It may hold locks meanwhile, so no method calls it back or blocks.
pub trait Host: Send + Sync {
    /// Has the task [stepped](Task::step) to its end, where that holds up no request.
    fn spawn(&self, task: Task) -> io::Result<()>;

    /// Has the other serving threads call [`Engine::help`](crate::Engine::help) soon, if they can.
    fn ask_for_help(&self) {}

    /// The date of a checkpoint that is committed now, in milliseconds since 1970.
    fn date_ms(&self) -> u64;

    /// Takes the next entry of a [replica](crate::Engine::replica) that leads. It is for all copies to
    /// [replay](crate::Replayer), or only for the new one of a [`Pass`](crate::Pass).
    fn record(&self, _entry: Frame, _learner: Option<u64>) {}

    /// The number of the last entry so far.
    fn last_entry(&self) -> u64 {
        0
    }

    /// Whether all copies have replayed that entry. If not, gives a count that rises while they
    /// [work](crate::Engine::work_done), and has `waker` woken when either may have changed.
    fn poll_replayed(&self, _entry: u64, _waker: &Waker) -> Result<(), u64> {
        Ok(())
    }

    /// Adds what the engine does not know to its statistics.
    fn report(&self, _stats: &mut ServerStats) {}
}
