//! A key-value store in the manner of MXNet's, as a thin layer over the [`Client`].
//!
//! ```
//! use sparsewire::Optimizer;
//! use sparsewire::kvstore::{KvStore, Value};
//!
//! let store = KvStore::create("local")?;
//! store.init("weight", Value::dense(&[2], &[1.0, 2.0]))?;
//! store.set_optimizer(&Optimizer::from_mxnet("opt_type=sgd\nlr=0.5f")?)?;
//!
//! let mut weight = [0.0; 2];
//! store.push_pull("weight", &[2.0, 2.0], &mut weight)?;
//! assert_eq!(weight, [0.0, 1.0]);
//! # Ok::<(), sparsewire::Error>(())
//! ```

mod entry;
mod key;
mod local;

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::RwLock;
use sparsewire_protocol::Control;

use self::entry::{Arrival, Entry, Storage};
pub use self::key::{Key, Value};
use self::local::Local;
use crate::job::Role;
use crate::{Client, ClientConfig, Error, ErrorKind, Mode, Optimizer, Result};
use sparsewire_store::optim::vector;

/// Where a store's values are, and when pushes take effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StoreType {
    /// `local`: in this process.
    Local,
    /// `dist_sync`: on the servers, which sum one push from each worker and then take a step.
    DistSync,
    /// `dist_async`: on the servers, which apply each push on arrival.
    DistAsync,
}

impl StoreType {
    /// The name that [`KvStore::create`] takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Local => "local",
            Self::DistSync => "dist_sync",
            Self::DistAsync => "dist_async",
        }
    }
}

impl FromStr for StoreType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = [Self::Local, Self::DistSync, Self::DistAsync]
            .into_iter()
            .find(|known| known.name() == name);
        known.ok_or_else(|| {
            Error::invalid(format!(
                "unknown store type {name:?}: the types are local, dist_sync and dist_async"
            ))
        })
    }
}

enum Backend {
    Local(Arc<Local>),
    Remote(Client),
}

struct Shared {
    store_type: StoreType,
    backend: Backend,
    entries: RwLock<HashMap<Key, Arc<Entry>>>,
    /// The servers are known to have an optimizer.
    has_optimizer: AtomicBool,
}

/// Tensors by key. Clones share the store, and any thread may use it.
///
/// A push to the servers returns once its gradient is copied. If it fails later, the next pull,
/// barrier or flush says so. With no optimizer, `local` and `dist_sync` replace the value by the
/// sum of what was pushed, and a push to `dist_async` is an error.
#[derive(Clone)]
pub struct KvStore {
    shared: Arc<Shared>,
    priority: i32,
}

impl KvStore {
    /// A store of type `local`, `dist_sync` or `dist_async`. The last two [join](Client::join) the
    /// job that the environment describes.
    pub fn create(store_type: &str) -> Result<Self> {
        match store_type.parse()? {
            StoreType::Local => Ok(Self::new(StoreType::Local, Backend::Local(Local::new()?))),
            store_type => Self::with_client(store_type, Client::join(&ClientConfig::from_env()?)?),
        }
    }

    /// A `dist_sync` or `dist_async` store on this client's servers.
    pub fn with_client(store_type: StoreType, client: Client) -> Result<Self> {
        match store_type {
            StoreType::Local => Err(Error::invalid("a local store has no client")),
            StoreType::DistSync if client.rank().is_none() => Err(Error::invalid(
                "a dist_sync store needs a client with a rank",
            )),
            _ => Ok(Self::new(store_type, Backend::Remote(client))),
        }
    }

    fn new(store_type: StoreType, backend: Backend) -> Self {
        let shared = Shared {
            store_type,
            backend,
            entries: RwLock::default(),
            has_optimizer: false.into(),
        };
        Self {
            shared: Arc::new(shared),
            priority: 0,
        }
    }

    /// This process's role in its job. A server or scheduler does not create a store, but calls
    /// `sparsewire_server::job::run_server`.
    pub fn role() -> Result<Role> {
        Role::from_env()
    }

    /// The store's type.
    pub fn store_type(&self) -> StoreType {
        self.shared.store_type
    }

    /// The client, unless the store is local.
    pub fn client(&self) -> Option<&Client> {
        match &self.shared.backend {
            Backend::Local(_) => None,
            Backend::Remote(client) => Some(client),
        }
    }

    /// This worker's rank; 0 outside a job.
    pub fn rank(&self) -> u32 {
        self.client().and_then(Client::rank).unwrap_or(0)
    }

    /// The number of workers; 1 outside a job.
    pub fn num_workers(&self) -> u32 {
        self.client().and_then(Client::num_workers).unwrap_or(1)
    }

    /// A handle whose pushes and pulls overtake the queued pieces of other keys' transfers of lower
    /// priority. One key's order is always kept. The default is 0.
    pub fn with_priority(&self, priority: i32) -> Self {
        Self {
            shared: self.shared.clone(),
            priority,
        }
    }

    /// Creates a key. Every worker calls this; rank 0's value is taken, and a barrier follows.
    pub fn init(&self, key: impl Into<Key>, value: Value<'_>) -> Result<()> {
        self.init_many(&[(key.into(), value)])
    }

    /// Creates several keys, with one barrier.
    pub fn init_many(&self, values: &[(Key, Value<'_>)]) -> Result<()> {
        for (key, value) in values {
            let entry = self
                .create_entry(key, value)
                .map_err(|error| error.context(key))?;
            self.shared
                .entries
                .write()
                .insert(key.clone(), Arc::new(entry));
        }
        self.barrier()
    }

    fn create_entry(&self, key: &Key, value: &Value<'_>) -> Result<Entry> {
        if self.shared.entries.read().contains_key(key) {
            return Err(Error::new(ErrorKind::Conflict, "it is already initialised"));
        }
        let layout = value.layout()?;
        let mode = if self.store_type() == StoreType::DistSync {
            Mode::Sync
        } else {
            Mode::Async
        };
        let storage = match &self.shared.backend {
            Backend::Local(local) => Storage::Local(local.init(key, &layout, value.values)?),
            Backend::Remote(client) => Storage::remote(client, mode, key, &layout, value.values)?,
        };
        Ok(Entry {
            key: key.clone(),
            layout,
            storage,
        })
    }

    /// Runs `operation` on a key's entry, and names the key in its error.
    fn with_entry<T>(
        &self,
        key: &Key,
        operation: impl FnOnce(&Arc<Entry>) -> Result<T>,
    ) -> Result<T> {
        let entry = self.shared.entries.read().get(key).cloned();
        let entry =
            entry.ok_or_else(|| Error::new(ErrorKind::NotFound, "it has not been initialised"));
        entry
            .and_then(|entry| operation(&entry))
            .map_err(|error| error.context(key))
    }

    /// The shape that a key was initialised with.
    pub fn shape(&self, key: impl Into<Key>) -> Result<Vec<usize>> {
        self.with_entry(&key.into(), |entry| Ok(entry.layout.shape.clone()))
    }

    /// Pushes a gradient of the key's shape.
    pub fn push(&self, key: impl Into<Key>, grad: &[f32]) -> Result<()> {
        self.push_many(&[(key.into(), grad)])
    }

    /// Pushes to several keys. A key's gradients, such as one for each device, are summed and
    /// count as one push.
    pub fn push_many(&self, grads: &[(Key, &[f32])]) -> Result<()> {
        self.require_optimizer()?;
        let (mut sums, mut places) = (Vec::<(&Key, Cow<'_, [f32]>)>::new(), HashMap::new());
        for (key, grad) in grads {
            self.with_entry(key, |entry| entry.layout.check_len(grad.len()))?;
            match *places.entry(key).or_insert(sums.len()) {
                place if place == sums.len() => sums.push((key, Cow::from(*grad))),
                place => vector::add(sums[place].1.to_mut(), grad),
            }
        }
        for (key, sum) in &sums {
            self.with_entry(key, |entry| entry.check_gradient(sum))?;
        }
        sums.iter()
            .try_for_each(|(key, sum)| self.with_entry(key, |entry| entry.push(sum, self.priority)))
    }

    /// Pushes gradients for some rows. For a [row-sparse](Value::row_sparse) key only they are
    /// sent, and with no optimizer only they are replaced.
    pub fn push_rows(&self, key: impl Into<Key>, rows: &[u64], grads: &[f32]) -> Result<()> {
        self.require_optimizer()?;
        self.with_entry(&key.into(), |entry| {
            entry.push_rows(rows, grads, self.priority)
        })
    }

    /// A push does not wait for the servers' refusal, so the likely one is foreseen here.
    fn require_optimizer(&self) -> Result<()> {
        let unsure =
            self.store_type() == StoreType::DistAsync && !self.shared.has_optimizer.load(Relaxed);
        if let Some(client) = self.client().filter(|_| unsure) {
            if client
                .server_stats()?
                .iter()
                .any(|server| server.default_optimizer.is_none())
            {
                return Err(Error::invalid(
                    "a dist_async store needs an optimizer: call set_optimizer before pushing",
                ));
            }
            self.shared.has_optimizer.store(true, Relaxed);
        }
        Ok(())
    }

    /// Reads a key's value. It includes this worker's earlier pushes.
    pub fn pull(&self, key: impl Into<Key>, out: &mut [f32]) -> Result<()> {
        self.with_entry(&key.into(), |entry| entry.pull(out, self.priority))?;
        self.check_pushes()
    }

    /// Starts a [`pull`](Self::pull).
    pub fn pull_async(&self, key: impl Into<Key>) -> Result<PendingValue> {
        let start = |entry: &Arc<Entry>| {
            Ok(PendingValue {
                arrival: entry.pull_async(self.priority)?,
                entry: entry.clone(),
                store: self.clone(),
            })
        };
        self.with_entry(&key.into(), start)
    }

    /// Reads several keys, whose transfers overlap.
    pub fn pull_many(&self, outs: &mut [(Key, &mut [f32])]) -> Result<()> {
        let pending = outs
            .iter()
            .map(|(key, _)| self.pull_async(key.clone()))
            .collect::<Result<Vec<_>>>()?;
        pending
            .into_iter()
            .zip(outs)
            .try_for_each(|(pending, (_, out))| pending.wait(out))
    }

    /// Pushes and then pulls, in one round trip.
    pub fn push_pull(&self, key: impl Into<Key>, grad: &[f32], out: &mut [f32]) -> Result<()> {
        let key = key.into();
        self.with_entry(&key, |entry| entry.layout.check_len(out.len()))?;
        self.push(key.clone(), grad)?;
        self.pull(key, out)
    }

    /// Reads some rows, one after another into `out`. A row is one index of the first axis. For a
    /// key that is not [row-sparse](Value::row_sparse), the whole value is transferred.
    pub fn row_sparse_pull(
        &self,
        key: impl Into<Key>,
        rows: &[u64],
        out: &mut [f32],
    ) -> Result<()> {
        self.with_entry(&key.into(), |entry| {
            entry.pull_rows(rows, out, self.priority)
        })?;
        self.check_pushes()
    }

    /// Sets the optimizer for all keys, present and future, and returns once every server has it.
    /// [`Optimizer::from_mxnet`] reads one from `name=value` lines.
    pub fn set_optimizer(&self, optimizer: &Optimizer) -> Result<()> {
        match &self.shared.backend {
            Backend::Local(local) => local.set_optimizer(optimizer),
            Backend::Remote(client) => client.set_default_optimizer(optimizer),
        }
    }

    /// Has a `local` store call `updater(key, gradient, value)` for each push, in place of an
    /// optimizer. If it fails, the value stays as it was and the push returns its error.
    pub fn set_updater(
        &self,
        updater: impl Fn(&Key, &[f32], &mut [f32]) -> Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        let Backend::Local(local) = &self.shared.backend else {
            return Err(Error::invalid(
                "only a local store takes an updater: use set_optimizer",
            ));
        };
        local.set_updater(Arc::new(updater));
        Ok(())
    }

    /// Waits for every worker.
    pub fn barrier(&self) -> Result<()> {
        self.client()
            .filter(|client| client.rank().is_some())
            .map_or(Ok(()), Client::barrier)?;
        self.check_pushes()
    }

    /// Waits until this worker's pushes are applied.
    pub fn flush(&self) -> Result<()> {
        let entries: Vec<_> = self.shared.entries.read().values().cloned().collect();
        entries.iter().try_for_each(|entry| entry.flush())
    }

    /// Runs every server's command handler, and returns what each gave. A local store has none.
    pub fn send_command(&self, head: i32, body: &str) -> Result<Vec<String>> {
        let Some(client) = self.client() else {
            return Ok(Vec::new());
        };
        let body = body.to_owned();
        client.session.ask_all(&Control::Command { head, body })
    }

    fn check_pushes(&self) -> Result<()> {
        self.client().map_or(Ok(()), Client::check_dropped_pushes)
    }
}

impl fmt::Debug for KvStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "KvStore({}, rank {} of {})",
            self.store_type().name(),
            self.rank(),
            self.num_workers()
        )
    }
}

/// A pull of one key in flight. Dropping it discards the value.
#[must_use = "the value arrives only through `wait`"]
pub struct PendingValue {
    arrival: Arrival,
    entry: Arc<Entry>,
    store: KvStore,
}

impl PendingValue {
    /// Waits, and writes the value to `out`.
    pub fn wait(self, out: &mut [f32]) -> Result<()> {
        let waited = self
            .entry
            .layout
            .check_len(out.len())
            .and_then(|()| match self.arrival {
                Arrival::Here(value) => {
                    out.copy_from_slice(&value);
                    Ok(())
                }
                Arrival::Dense(pending) => pending.wait(out),
                Arrival::Rows(pending) => pending.wait(out),
            });
        waited.map_err(|error| error.context(&self.entry.key))?;
        self.store.check_pushes()
    }

    /// Waits up to `timeout`, which may be zero, and returns whether the value is there.
    pub fn is_ready_within(&self, timeout: Duration) -> Result<bool> {
        match &self.arrival {
            Arrival::Here(_) => Ok(true),
            Arrival::Dense(pending) => pending.is_ready_within(timeout),
            Arrival::Rows(pending) => pending.is_ready_within(timeout),
        }
    }
}

impl fmt::Debug for PendingValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PendingValue({})", self.entry.key)
    }
}
