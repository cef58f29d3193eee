//! What an engine is given by the program around it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use sparsewire_checkpoint::Directory;
use sparsewire_protocol::limits::MAX_FRAME_BYTES;
use sparsewire_protocol::{Result, ServerStats};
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
        }
    }
}

impl EngineConfig {
    /// The largest request under this memory limit. One that is larger could never be applied.
    pub fn max_request_bytes(memory_limit_bytes: u64) -> usize {
        memory_limit_bytes.clamp(64 << 20, MAX_FRAME_BYTES as u64) as usize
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

    /// Adds what the engine does not know to its statistics.
    fn report(&self, _stats: &mut ServerStats) {}
}
