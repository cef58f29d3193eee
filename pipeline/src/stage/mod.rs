//! One part of a model that is split among processes: it answers calls, and queues micro-batches.

mod client;
mod state;
mod workers;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use client::StageClient;
use state::StageState;
use workers::Workers;

use crate::endpoint::{Owner, unless_closed};
use crate::tensor::check_name;
use crate::wire::{Frame, Kind, Op};
use crate::{CallbackError, Config, Error, Result, Tensors, lock};

#[derive(Clone, Copy, Debug)]
struct Limits {
    fan_in: usize,
    capacity: usize,
    max_mini_batches: usize,
    max_handlers: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            fan_in: 1,
            capacity: 64,
            max_mini_batches: 256,
            max_handlers: 256,
        }
    }
}

/// Settings of a new [`Stage`].
#[derive(Clone, Debug)]
#[must_use]
pub struct StageBuilder(Limits);

impl StageBuilder {
    /// Sets how many distinct clients must say stop to end the stage; by default 1.
    pub fn fan_in(self, fan_in: usize) -> Self {
        Self(Limits { fan_in, ..self.0 })
    }

    /// Sets how many messages each mini-batch's queue holds; by default 64.
    pub fn capacity(self, capacity: usize) -> Self {
        Self(Limits { capacity, ..self.0 })
    }

    /// Sets how many mini-batches may have messages queued at once; by default 256. A send to
    /// another waits, unless a pop is waiting for it.
    pub fn max_mini_batches(self, max_mini_batches: usize) -> Self {
        Self(Limits {
            max_mini_batches,
            ..self.0
        })
    }

    /// Sets how many handlers may run at once; by default 256.
    pub fn max_handlers(self, max_handlers: usize) -> Self {
        Self(Limits {
            max_handlers,
            ..self.0
        })
    }

    /// Listens at `host:port` or `unix:PATH`. Clients wait until the stage is [ready](Stage::ready).
    pub fn listen(self, address: &str, config: &Config) -> Result<Stage> {
        let Limits {
            fan_in,
            capacity,
            max_mini_batches,
            max_handlers,
        } = self.0;
        let limits = [
            ("fan_in", fan_in),
            ("capacity", capacity),
            ("max_mini_batches", max_mini_batches),
            ("max_handlers", max_handlers),
        ];
        if let Some((name, _)) = limits.iter().find(|limit| limit.1 == 0) {
            return Err(Error::invalid(format!(
                "a stage's {name} must be at least 1"
            )));
        }
        let owner = Owner::host(Kind::Stage, StageState::new(self.0), Some(address), config)?;
        Ok(Stage {
            workers: Workers::start(owner.share(), max_handlers)?,
            owner,
        })
    }
}

/// What a client [sent](StageClient::send).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct MicroBatch {
    /// The message's name.
    pub name: String,
    /// The queue that it was in.
    pub mini_batch: u64,
    /// Its number within the mini-batch.
    pub micro_batch: u64,
    /// Its contents.
    pub tensors: Tensors,
}

/// Serves named messages: runs a handler for each call, and queues one-way sends by mini-batch.
///
/// ```
/// use sparsewire_pipeline::{Config, Stage, StageClient, Tensor, Tensors};
///
/// let (config, timeout) = (Config::default(), std::time::Duration::from_secs(30));
/// let stage = Stage::builder().listen("127.0.0.1:0", &config)?;
/// stage.register("sum", |inputs| {
///     let sum: f32 = inputs.get("x")?.values::<f32>()?.iter().sum();
///     Ok(Tensors::new([Tensor::from_slice("sum", &[], &[sum])?])?)
/// })?;
/// stage.ready()?;
///
/// // Usually in another process:
/// let client = StageClient::connect(stage.address(), &config, timeout)?;
/// let x = Tensors::new([Tensor::from_slice("x", &[2], &[1.0f32, 2.0])?])?;
/// let results = client.send_and_recv("sum", &x, &["sum"], timeout)?;
/// assert_eq!(results[0].values::<f32>()?, [3.0]);
/// client.send("forward", 7, 0, &x, timeout)?;
/// client.stop()?;
///
/// assert_eq!(stage.pop(7, timeout)?.unwrap().tensors, x);
/// stage.wait(timeout)?;
/// # Ok::<(), sparsewire_pipeline::Error>(())
/// ```
pub struct Stage {
    owner: Owner,
    workers: Arc<Workers>,
}

impl Stage {
    /// Begins a stage.
    pub fn builder() -> StageBuilder {
        StageBuilder(Limits::default())
    }

    /// The address to connect to, with the port that was picked.
    pub fn address(&self) -> &str {
        self.owner.address.as_deref().unwrap_or_default()
    }

    /// Sets the handler of calls to `name`, in place of any other. Calls run side by side, each on
    /// a thread. An error or a panic goes to the caller, and the stage goes on.
    pub fn register(
        &self,
        name: &str,
        handler: impl Fn(Tensors) -> Result<Tensors, CallbackError> + Send + Sync + 'static,
    ) -> Result<()> {
        self.owner.check_origin()?;
        check_name("a handler", name)?;
        // Dropped after the lock, since that runs the caller's code.
        let _replaced = lock(&self.workers.handlers).insert(name.into(), Arc::new(handler));
        Ok(())
    }

    /// Lets clients in. The first [`pop`](Self::pop) or [`wait`](Self::wait) does so too.
    pub fn ready(&self) -> Result<()> {
        self.owner.ask(Op::Ready, []).map(drop)
    }

    /// Takes the oldest message of a mini-batch, waiting while it has none. Returns `None` once it
    /// has none and the stage has ended. A client's death fails the pops that are waiting, or else
    /// the next that would, with [`PeerDied`](crate::ErrorKind::PeerDied).
    pub fn pop(&self, mini_batch: u64, timeout: Duration) -> Result<Option<MicroBatch>> {
        let item = unless_closed(
            self.owner
                .call(Frame::new(Op::PopBatch, [mini_batch]), timeout),
        )?;
        Ok(item.map(|item| MicroBatch {
            name: item.text,
            mini_batch,
            micro_batch: item.args[1],
            tensors: item.tensors,
        }))
    }

    /// Waits until the stage has ended and has answered its calls. It fails once, with
    /// [`PeerDied`](crate::ErrorKind::PeerDied), for each client that died without saying stop.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        unless_closed(self.owner.call(Frame::new(Op::AwaitEnd, []), timeout)).map(drop)
    }

    /// Ends the stage: calls and sends are refused, and pops drain what is left.
    pub fn stop(&self) -> Result<()> {
        unless_closed(self.owner.ask(Op::Stop, [])).map(drop)
    }

    /// Ends the stage and stops listening, as dropping does, without waiting for handlers.
    pub fn shut_down(&self) {
        self.owner.shut_down(None);
    }
}

impl fmt::Debug for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stage({})", self.address())
    }
}
