//! A bounded blocking queue of messages, for any number of threads and processes.

mod resets;
mod state;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use state::QueueState;

use crate::endpoint::{Owner, unless_closed};
use crate::error::guard;
use crate::wire::{Frame, Kind, Op, WHOLE, brief};
use crate::{CallbackError, Config, Error, ErrorKind, FOREVER, Result, Tensors};

/// Settings of a new [`Queue`].
#[derive(Clone, Debug)]
#[must_use]
pub struct QueueBuilder {
    capacity: usize,
    is_replaying: bool,
    is_dealt: bool,
    listen: Option<String>,
    config: Config,
}

impl QueueBuilder {
    /// Lets other processes [connect](Queue::connect), at `host:port` or `unix:PATH`.
    pub fn listen(self, address: &str, config: &Config) -> Self {
        Self {
            listen: Some(address.into()),
            config: config.clone(),
            ..self
        }
    }

    /// Makes every pop return the first item, for ever, to time a consumer without its loader.
    pub fn replay(self, is_replaying: bool) -> Self {
        Self {
            is_replaying,
            ..self
        }
    }

    /// Gives each of `n` [consumers](Queue::consumer) a queue of `ceil(capacity / n)` items, and deals
    /// to them in strict rotation. Pushes and pops wait until `n` is [set](Queue::set_consumers).
    pub fn multi_consumer(self, is_dealt: bool) -> Self {
        Self { is_dealt, ..self }
    }

    /// Makes the queue, with this process as its host.
    pub fn build(self) -> Result<Queue> {
        if self.capacity == 0 {
            return Err(Error::invalid("a queue's capacity must be at least 1"));
        }
        let state = QueueState::new(self.capacity, self.is_replaying, self.is_dealt);
        let owner = Owner::host(Kind::Queue, state, self.listen.as_deref(), &self.config)?;
        Ok(Queue::new(owner, self.capacity, None))
    }
}

/// A queue at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// How many items it holds.
    pub size: usize,
    /// How many it may hold.
    pub capacity: usize,
    /// How often it has been reopened or reset.
    pub epoch: u64,
    /// The count of consumers that items are dealt to, once it is set.
    pub consumers: Option<usize>,
    /// Whether it refuses pushes.
    pub is_closed: bool,
    /// Whether it was killed, or has lost its host.
    pub is_killed: bool,
}

/// A handle on a bounded first-in, first-out queue of [`Tensors`].
///
/// One process hosts the queue, until the last of its handles is dropped. Any handle can do
/// everything, from any number of threads. An item goes to exactly one consumer.
///
/// ```
/// use sparsewire_pipeline::{FOREVER, Queue, Tensor, Tensors};
///
/// let queue = Queue::builder(4).multi_consumer(true).build()?;
/// queue.set_consumers(2)?;
/// for step in 0..4i64 {
///     queue.push(&Tensors::new([Tensor::from_slice("step", &[], &[step])?])?, FOREVER)?;
/// }
/// queue.close()?;
///
/// let second = queue.consumer(1);
/// let mut steps = Vec::new();
/// while let Some(item) = second.pop(FOREVER)? {
///     steps.push(item[0].values::<i64>()?[0]);
/// }
/// assert_eq!(steps, [1, 3]);
/// # Ok::<(), sparsewire_pipeline::Error>(())
/// ```
pub struct Queue {
    shared: Arc<Shared>,
    consumer: u64,
    /// The last death that this handle has reported.
    known_death: AtomicU64,
}

struct Shared {
    owner: Owner,
    capacity: usize,
    transport: Option<String>,
}

impl Queue {
    /// Begins a queue that holds up to `capacity` items.
    pub fn builder(capacity: usize) -> QueueBuilder {
        QueueBuilder {
            capacity,
            is_replaying: false,
            is_dealt: false,
            listen: None,
            config: Config::default(),
        }
    }

    /// Connects to the queue that another process hosts.
    pub fn connect(address: &str, config: &Config) -> Result<Self> {
        let (owner, greeting) = Owner::connect(Kind::Queue, address, config, config.get_timeout())?;
        Ok(Self::new(
            owner,
            greeting.capacity,
            Some(greeting.transport),
        ))
    }

    fn new(owner: Owner, capacity: usize, transport: Option<String>) -> Self {
        Self {
            shared: Arc::new(Shared {
                owner,
                capacity,
                transport,
            }),
            consumer: WHOLE,
            known_death: AtomicU64::new(0),
        }
    }

    /// Where it listens, if it does.
    pub fn address(&self) -> Option<&str> {
        self.shared.owner.address.as_deref()
    }

    /// The transport to its host, unless that is this process.
    pub fn transport(&self) -> Option<&str> {
        self.shared.transport.as_deref()
    }

    /// Adds an item, waiting while the queue is full. Success means that it is in the queue. After
    /// [`TimedOut`](ErrorKind::TimedOut) or [`Closed`](ErrorKind::Closed) it is not, and never will be.
    ///
    /// Rather than wait for a consumer that has died, it fails with [`PeerDied`](ErrorKind::PeerDied).
    pub fn push(&self, item: &Tensors, timeout: Duration) -> Result<()> {
        self.shared
            .owner
            .call(Frame::new(Op::Push, []).tensors(item.clone()), timeout)
            .map(drop)
    }

    /// Like [`push`](Self::push), but the queue keeps no reference to the item's memory. In the host's
    /// process that takes a copy.
    pub fn push_copy(&self, item: &Tensors, timeout: Duration) -> Result<()> {
        let item = self.shared.owner.detach(item)?;
        self.shared
            .owner
            .call(Frame::new(Op::Push, []).tensors(item), timeout)
            .map(drop)
    }

    /// Takes the next item, waiting while there is none. Returns `None` once the queue is closed
    /// and empty. A pop that fails takes nothing.
    ///
    /// Each handle reports a producer's death once, as [`PeerDied`](ErrorKind::PeerDied), after the
    /// items pushed before it. The queue stays usable.
    pub fn pop(&self, timeout: Duration) -> Result<Option<Tensors>> {
        let owner = &self.shared.owner;
        let request = Frame::new(
            Op::Pop,
            [self.consumer, self.known_death.load(Ordering::Relaxed)],
        );
        unless_closed(owner.exchange(request, timeout).and_then(|reply| {
            if reply.op != Op::Failed {
                return Ok(reply.tensors);
            }
            self.known_death.fetch_max(reply.args[1], Ordering::Relaxed);
            Err(owner.name(reply.into_error(), timeout))
        }))
    }

    /// Its size, capacity and state. For a [consumer](Self::consumer), the first two are its own.
    pub fn status(&self) -> Result<Status> {
        let [size, capacity, epoch, flags] =
            match self.shared.owner.ask(Op::Status, [self.consumer]) {
                Err(error) if error.kind() == ErrorKind::Closed => {
                    [0, self.shared.capacity as u64, 0, 0b01]
                }
                Err(error) if error.kind() == ErrorKind::Killed => {
                    [0, self.shared.capacity as u64, 0, 0b11]
                }
                status => status?,
            };
        Ok(Status {
            size: size as usize,
            capacity: capacity as usize,
            epoch,
            consumers: Some((flags >> 2) as usize).filter(|&count| count > 0),
            is_closed: flags & 1 != 0,
            is_killed: flags & 2 != 0,
        })
    }

    /// Closes it for everyone: pushes are refused, and pops drain what is left.
    pub fn close(&self) -> Result<()> {
        self.end(Op::Close)
    }

    /// Discards the contents, refuses the pushes that are waiting, and opens it for a new epoch.
    pub fn reopen(&self) -> Result<()> {
        self.shared.owner.ask(Op::Reopen, []).map(drop)
    }

    /// Ends it for good: everyone who waits is woken, and pushes and pops fail at once.
    pub fn kill(&self) -> Result<()> {
        self.end(Op::Kill)
    }

    fn end(&self, op: Op) -> Result<()> {
        match self.shared.owner.ask(op, []) {
            Err(error) if matches!(error.kind(), ErrorKind::Closed | ErrorKind::Killed) => Ok(()),
            result => result.map(drop),
        }
    }

    /// Waits until consumers have every item. A host that closes the queue and does this can exit,
    /// and its consumers see the end rather than a kill.
    pub fn wait_until_drained(&self, timeout: Duration) -> Result<()> {
        unless_closed(
            self.shared
                .owner
                .call(Frame::new(Op::AwaitDrained, []), timeout),
        )
        .map(drop)
    }

    /// Sets the count of a [multi-consumer](QueueBuilder::multi_consumer) queue. It cannot change.
    pub fn set_consumers(&self, count: usize) -> Result<()> {
        self.shared
            .owner
            .ask(Op::SetConsumers, [count as u64])
            .map(drop)
    }

    /// Waits until the count of consumers is set, and returns it.
    pub fn wait_for_consumers(&self, timeout: Duration) -> Result<usize> {
        let reply = self
            .shared
            .owner
            .call(Frame::new(Op::AwaitConsumers, []), timeout)?;
        Ok(reply.args[0] as usize)
    }

    /// A handle that pops the items dealt to one consumer, numbered from 0.
    pub fn consumer(&self, index: usize) -> Self {
        Self {
            consumer: (index as u64).min(WHOLE - 1),
            ..self.clone()
        }
    }

    /// Has every [`reset`](Self::reset), from any process, run `callback` in this one, on a thread
    /// of its own. It lasts until this process [disconnects](Self::disconnect) or drops its handles.
    pub fn on_reset(
        &self,
        mut callback: impl FnMut() -> Result<(), CallbackError> + Send + 'static,
    ) -> Result<()> {
        let [watcher, done, ..] = self.shared.owner.ask(Op::Subscribe, [self.consumer])?;
        let endpoint = self.shared.owner.share();
        let name = match self.consumer {
            WHOLE => "a reset callback".into(),
            index => format!("the reset callback of consumer {index}"),
        };
        let watch = move || {
            let mut request = Frame::new(Op::Watch, [watcher, done]);
            while let Ok(reset) = endpoint.call(request, FOREVER) {
                let failure = guard(format_args!("{name}"), &mut callback).err();
                let failure = failure
                    .map(|error| brief(error.to_string()))
                    .unwrap_or_default();
                request = Frame::new(Op::Watch, [watcher, reset.args[0]]).text(failure);
            }
        };
        crate::spawn("sw-reset", watch).map(drop)
    }

    /// Runs every consumer's callback, and then [reopens](Self::reopen) the queue, so that the next
    /// item goes to consumer 0. If a callback fails or is late, the queue stays as it is.
    pub fn reset(&self, timeout: Duration) -> Result<()> {
        self.shared
            .owner
            .call(Frame::new(Op::Reset, []), timeout)
            .map(drop)
    }

    /// Does now what dropping this handle and all its clones would: leaves the host, or in the host's
    /// process ends the queue.
    pub fn disconnect(&self) {
        self.shared.owner.shut_down(None);
    }

    /// Like [`disconnect`](Self::disconnect), but the others hear of a death, with this `reason`.
    pub fn abort(&self, reason: &str) {
        self.shared.owner.shut_down(Some(reason.into()));
    }

    /// Whether this handle came through `fork`, and so fails with [`Forked`](ErrorKind::Forked).
    pub fn is_inherited(&self) -> bool {
        self.shared.owner.is_inherited()
    }
}

impl Clone for Queue {
    fn clone(&self) -> Self {
        Self {
            shared: self.shared.clone(),
            consumer: self.consumer,
            known_death: self.known_death.load(Ordering::Relaxed).into(),
        }
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Queue({})", self.address().unwrap_or("not listening"))
    }
}
