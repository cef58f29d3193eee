//! The parts of an engine, which all its threads share. Each part keeps its own rules.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::RwLock;
use sparsewire_protocol::{Error, Place, Result, ServerStats, TableSpec, hash_key};
use sparsewire_store::Pool;

use crate::apply::Helpers;
use crate::catalog::Catalog;
use crate::journal::Journal;
use crate::lock::ChangeLock;
use crate::roster::Roster;
use crate::save::Checkpoints;
use crate::sessions::Sessions;
use crate::shard::Shards;
use crate::table::Table;
use crate::{EngineConfig, Host};

pub(crate) struct State {
    /// For the tasks that it starts.
    pub this: Weak<Self>,
    pub config: EngineConfig,
    pub host: Arc<dyn Host>,
    pub pool: Arc<Pool>,
    /// Tells this engine from any other.
    pub incarnation: u64,
    pub place: OnceLock<Place>,
    /// A replica's.
    pub journal: Option<Arc<Journal>>,
    /// Requests hold it shared from start to end, so a table never changes under one.
    pub catalog: RwLock<Catalog>,
    pub shards: Shards,
    pub roster: RwLock<Roster>,
    /// The global step. It changes under the roster's lock.
    pub step: AtomicU64,
    pub sessions: Sessions,
    pub changes: ChangeLock,
    pub checkpoints: Checkpoints,
    pub helpers: Helpers,
    /// The size of all connections' parked requests.
    pub parked_bytes: Arc<AtomicUsize>,
    seeds: AtomicU64,
}

impl State {
    /// With a place, it is a replica.
    pub fn new(
        config: EngineConfig,
        pool: Arc<Pool>,
        host: Arc<dyn Host>,
        seed: u64,
        place: Option<Place>,
    ) -> Result<Arc<Self>> {
        let mut roster = Roster::default();
        if let Some(workers) = config.workers {
            roster.expect(workers)?;
        }
        Ok(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            host,
            pool,
            incarnation: hash_key("incarnation", seed),
            place: place.map_or_else(OnceLock::new, OnceLock::from),
            journal: place.map(|_| Arc::default()),
            catalog: RwLock::new(Catalog::new(config.registry.clone())),
            shards: Shards::new(config.shards),
            roster: RwLock::new(roster),
            step: AtomicU64::new(0),
            sessions: Sessions::default(),
            changes: ChangeLock::default(),
            checkpoints: Checkpoints::default(),
            helpers: Helpers::default(),
            parked_bytes: Arc::default(),
            seeds: AtomicU64::new(seed),
            config,
        }))
    }

    pub fn place(&self) -> Result<Place> {
        self.place
            .get()
            .copied()
            .ok_or_else(|| Error::protocol("no client has joined yet"))
    }

    pub fn step(&self) -> u64 {
        self.step.load(SeqCst)
    }

    /// A seed for an index's hash. A replica has only one, so that scans have one order on all copies.
    /// A table that evicts by number has its own, so that a job evicts the same rows each time that it runs.
    pub fn next_seed(&self, spec: &TableSpec) -> u64 {
        if spec.options.max_rows.is_some() {
            return hash_key(&spec.name, 1);
        }
        let step = u64::from(!self.is_replica());
        hash_key("index", self.seeds.fetch_add(step, SeqCst))
    }

    pub fn max_request_bytes(&self) -> usize {
        EngineConfig::max_request_bytes(self.pool.limit_bytes())
    }

    pub fn report(&self) -> ServerStats {
        let mut stats = self.own_stats();
        self.host.report(&mut stats);
        stats
    }

    pub fn own_stats(&self) -> ServerStats {
        let catalog = self.catalog.read();
        let mut stats = self.stats_of(catalog.tables());
        stats.default_optimizer = catalog.default_optimizer.clone();
        stats.checkpoint = catalog.checkpoint.clone();
        stats
    }

    pub fn stats_of<'a>(&self, tables: impl Iterator<Item = &'a Table>) -> ServerStats {
        let mut stats = ServerStats::default();
        stats.tables = tables.map(|table| table.stats(&self.roster)).collect();
        stats.used_bytes = self.pool.used_bytes();
        stats.allocated_bytes = self.pool.allocated_bytes();
        stats.huge_page_bytes = self.pool.huge_page_bytes();
        stats.limit_bytes = self.pool.limit_bytes();
        stats.disk_bytes = self.pool.spill().map_or(0, |spill| spill.bytes());
        stats.clients = self.sessions.len();
        stats.shard_writes = (0..self.shards.count())
            .map(|shard| self.shards.writes(shard))
            .collect();
        stats.step = self.step();
        let roster = self.roster.read();
        stats.workers = roster.size();
        stats.barrier_waiting_for = roster.barrier_lacks().map(|rank| rank.0).collect();
        stats
    }
}
