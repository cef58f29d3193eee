//! The server's logic: requests in, replies out.
//!
//! The engine touches no socket and reads no clock. Any number of threads drive it, each with a
//! [`Workspace`] of its own and a [`Peer`] for each of its connections.
//!
//! Locks are taken in this order: a session, the catalog, admission, a table's rounds, the roster.
//! The state of the change lock is never held while another is taken.

mod catalog;
mod change;
mod control;
mod direct;
mod lane;
mod loading;
mod lock;
mod peer;
mod read;
mod roster;
mod rounds;
mod rows;
mod session;
mod snapshot;
mod step;
mod successor;
mod sum;
mod table;
mod task;
mod write;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};

pub(crate) use self::direct::Direct;
pub use self::loading::{Offer, Staging};
pub use self::peer::{Flow, Outbox, Peer, Workspace};
pub use self::snapshot::Hold;
pub use self::task::{Progress, Service};
use self::{
    catalog::Catalog, lock::ChangeLock, roster::Roster, session::Sessions, step::GlobalStep,
};
use crate::limits::MAX_FRAME_BYTES;
use crate::optim::Registry;
use crate::store::Pool;
use crate::wire::Place;
use crate::{Error, ErrorKind, Result, ServerStats};

/// How an [`Engine`] is set up.
#[derive(Clone)]
pub struct EngineConfig {
    /// The most memory that tables may take.
    pub memory_limit_bytes: u64,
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
    /// Whether tables' ids start at a random number, and not at 1. Then no id that a client has from
    /// an earlier server process names a table of this one.
    pub random_table_ids: bool,
    /// Update rules and schedules, by name.
    pub registry: Registry,
    /// Long operations, by name.
    pub services: HashMap<String, Arc<dyn Service>>,
    /// Called whenever a parked request may have become ready.
    pub on_change: Arc<dyn Fn() + Send + Sync>,
    /// Adds what the engine does not know to a [report](Engine::report).
    pub on_report: Arc<dyn Fn(&mut ServerStats) + Send + Sync>,
}

impl Default for EngineConfig {
    fn default() -> Self {
        Self {
            memory_limit_bytes: u64::MAX,
            workers: None,
            job: None,
            timeout: Duration::MAX,
            grace: Duration::from_secs(3),
            max_clients: 16_384,
            random_table_ids: true,
            registry: Registry::default(),
            services: HashMap::new(),
            on_change: Arc::new(|| {}),
            on_report: Arc::new(|_| {}),
        }
    }
}

impl EngineConfig {
    /// The largest request. One that is larger than the memory limit could never be applied.
    pub fn max_request_bytes(&self) -> usize {
        self.memory_limit_bytes
            .clamp(64 << 20, MAX_FRAME_BYTES as u64) as usize
    }

    /// The most that all connections together may have parked.
    fn max_parked_bytes(&self) -> usize {
        let share = usize::try_from(self.memory_limit_bytes / 8).unwrap_or(usize::MAX);
        share.max(self.max_request_bytes())
    }
}

/// One server's tables, workers and clients.
pub struct Engine {
    config: EngineConfig,
    incarnation: u64,
    pool: Arc<Pool>,
    place: Mutex<Option<Place>>,
    /// Data requests hold it shared from start to end, so a table never changes under one.
    catalog: RwLock<Catalog>,
    change: ChangeLock,
    /// What a load has staged, for its change to take.
    offered: Mutex<std::sync::Weak<Offer>>,
    /// Held from counting a key's pushes to acting on the count.
    admission: Mutex<()>,
    roster: Mutex<Roster>,
    /// A copy of the roster's total, which changes under its lock.
    step: GlobalStep,
    /// The size of all connections' parked requests.
    parked_bytes: Arc<AtomicUsize>,
    sessions: Sessions,
    changes: AtomicU64,
}

impl Engine {
    /// An engine with no tables.
    pub fn new(config: EngineConfig) -> Result<Arc<Self>> {
        let pool = Pool::new(config.memory_limit_bytes).map_err(|error| {
            Error::new(
                ErrorKind::Other,
                format!("cannot set up table memory: {error}"),
            )
        })?;
        let mut roster = Roster::default();
        config
            .workers
            .map(|workers| roster.expect(workers))
            .transpose()?;
        let incarnation = crate::random_id()?;
        let last_id = if config.random_table_ids {
            incarnation >> 33
        } else {
            0
        };
        Ok(Arc::new(Self {
            incarnation,
            pool,
            place: Mutex::default(),
            catalog: RwLock::new(Catalog::new(config.registry.clone(), last_id as u32)),
            change: ChangeLock::default(),
            offered: Mutex::default(),
            admission: Mutex::default(),
            roster: Mutex::new(roster),
            step: GlobalStep::default(),
            parked_bytes: Arc::default(),
            sessions: Sessions::default(),
            changes: AtomicU64::new(0),
            config,
        }))
    }

    /// The server's place in its list, once a client has fixed it.
    pub fn known_place(&self) -> Option<Place> {
        *self.place.lock()
    }

    fn place(&self) -> Result<Place> {
        self.known_place()
            .ok_or_else(|| Error::protocol("no client has joined yet"))
    }

    /// Counts the events that parked requests wait for. [`retry`](Self::retry) them when it moves.
    pub fn changes(&self) -> u64 {
        self.changes.load(Ordering::SeqCst)
    }

    fn changed(&self) {
        self.changes.fetch_add(1, Ordering::SeqCst);
        (self.config.on_change)();
    }

    /// Once every worker is gone, whether they all left cleanly.
    pub fn job_outcome(&self) -> Option<Result<()>> {
        self.roster.lock().outcome()
    }

    /// The [statistics](Self::stats), with those of the server around the engine.
    pub fn report(&self) -> ServerStats {
        let mut stats = self.stats();
        (self.config.on_report)(&mut stats);
        stats
    }

    /// The global step.
    pub fn step(&self) -> u64 {
        self.step.get()
    }

    /// The server's state, with all tables.
    pub fn stats(&self) -> ServerStats {
        let catalog = self.catalog.read();
        ServerStats {
            default_optimizer: catalog.default_optimizer.clone(),
            ..self.stats_of(catalog.tables())
        }
    }

    fn stats_of<'a>(&self, tables: impl Iterator<Item = &'a table::Table>) -> ServerStats {
        let tables = tables.map(|table| table.stats(&self.roster)).collect();
        let clients = self.sessions.len();
        let roster = self.roster.lock();
        ServerStats {
            tables,
            used_bytes: self.pool.used_bytes(),
            allocated_bytes: self.pool.allocated_bytes(),
            huge_page_bytes: self.pool.huge_page_bytes(),
            limit_bytes: self.pool.limit_bytes(),
            clients,
            workers: roster.size(),
            barrier_waiting_for: roster.barrier_waiting_for(),
            step: self.step(),
            ..ServerStats::default()
        }
    }

    /// Closes and applies every round that no longer waits for anyone.
    fn advance_rounds(&self) {
        let catalog = self.catalog.read();
        for table in catalog.tables() {
            if let Some(rounds) = &table.rounds {
                rounds.lock().advance(table, &catalog, &self.roster);
            }
        }
        drop(catalog);
        self.changed();
    }
}
