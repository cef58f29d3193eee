//! What a server reports about itself.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{CheckpointInfo, ClusterStats};

/// One server's state.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ServerStats {
    /// Its share of every table, in order of creation.
    pub tables: Vec<TableStats>,
    /// Bytes that tables occupy.
    pub used_bytes: u64,
    /// Bytes taken from the system for tables.
    pub allocated_bytes: u64,
    /// How many of those are on huge pages.
    pub huge_page_bytes: u64,
    /// The memory limit.
    pub limit_bytes: u64,
    /// The space that it takes in its spill directory.
    pub disk_bytes: u64,
    /// Clients that are connected, or within their grace period.
    pub clients: usize,
    /// Open connections, by transport.
    pub connections: BTreeMap<String, u64>,
    /// Requests received, by operation: `pull`, `push`, `assign`, `remove` or `control`, and in a
    /// cluster `replicate`. Reads of
    /// mapped memory make no request; `ClientStats` counts those.
    pub requests: BTreeMap<String, RequestStats>,
    /// Bytes of replies.
    pub reply_bytes: u64,
    /// Requests that failed, by [`ErrorKind`](crate::ErrorKind) in snake case.
    pub errors: BTreeMap<String, u64>,
    /// The rings and buffers that the server's process has pinned for RDMA.
    pub rdma_pinned_bytes: u64,
    /// The time since the server started.
    pub uptime_ms: u64,
    /// The number of serving threads.
    pub threads: usize,
    /// The count of writes of each of its shards.
    pub shard_writes: Vec<u64>,
    /// A sentence for each serving thread that is stuck or gone. A healthy server has none.
    pub problems: Vec<String>,
    /// The number of workers in the job, if it is known.
    pub workers: Option<u32>,
    /// The ranks that a barrier is waiting for.
    pub barrier_waiting_for: Vec<u32>,
    /// The global step.
    pub step: u64,
    /// The optimizer of tables that have none of their own.
    pub default_optimizer: Option<sparsewire_store::optim::Optimizer>,
    /// What it knows of its cluster, if it has one. Its tables and clients are then those of the shards that
    /// it leads.
    pub cluster: Option<ClusterStats>,
    /// The checkpoint that was loaded last.
    pub checkpoint: Option<CheckpointInfo>,
    /// How it keeps up, if it is a follower.
    pub follower: Option<FollowerStats>,
}

/// How a follower keeps up.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct FollowerStats {
    /// The servers or the directory that it follows.
    pub source: String,
    /// It has everything that its source had so long ago. It is unset until the first copy is whole.
    pub lag_ms: Option<u64>,
    /// What keeps it from catching up, if anything does.
    pub error: Option<String>,
}

/// A way to reach servers, which is what a `ClientConfig` is.
pub trait StatsSource {
    /// Asks the server at `address`.
    fn stats_of(&self, address: &str) -> crate::Result<ServerStats>;
}

impl ServerStats {
    /// Asks one server, whatever its place in its list.
    pub fn fetch(address: &str, config: &impl StatsSource) -> crate::Result<Self> {
        config.stats_of(address)
    }

    /// Adds what another shard of the same server holds.
    pub fn add_shard(&mut self, shard: Self) {
        let places = BTreeMap::from_iter(self.tables.iter().map(|it| it.name.clone()).zip(0..));
        for table in shard.tables {
            match places.get(&table.name) {
                Some(&place) => TableStats::add_shard(&mut self.tables[place], table),
                None => self.tables.push(table),
            }
        }
        self.shard_writes.extend(shard.shard_writes);
        self.clients = self.clients.max(shard.clients);
        self.workers = self.workers.or(shard.workers);
        self.step = self.step.max(shard.step);
        self.checkpoint = self.checkpoint.take().or(shard.checkpoint);
        self.default_optimizer = self.default_optimizer.take().or(shard.default_optimizer);
        unite(&mut self.barrier_waiting_for, shard.barrier_waiting_for);
    }
}

fn unite(ranks: &mut Vec<u32>, others: Vec<u32>) {
    ranks.extend(others);
    ranks.sort_unstable();
    ranks.dedup();
}

/// One server's share of a table.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TableStats {
    /// The table's name.
    pub name: String,
    /// Stored rows; for a dense tensor, pieces.
    pub rows: u64,
    /// Keys that have been pushed but not yet admitted.
    pub candidates: u64,
    /// Bytes of rows, optimizer state and index in memory.
    pub bytes: u64,
    /// How many of the rows are on disk, and not in memory.
    pub disk_rows: u64,
    /// The space that it takes there.
    pub disk_bytes: u64,
    /// The keys that the server has read or written since its memory first filled.
    pub lookups: u64,
    /// The rows that it has read from disk for those.
    pub disk_reads: u64,
    /// The rows that it has moved to disk.
    pub disk_writes: u64,
    /// The rows that have gone by `max_rows` or `ttl`.
    pub evictions: u64,
    /// Values of optimizer state in a row.
    pub state_len: usize,
    /// Pushes, or rounds, applied: the optimizer's step count.
    pub updates: u64,
    /// How many of those no other server has counted, because the push left some servers out. A client
    /// adds the other servers' to `updates`.
    pub partial_updates: u64,
    /// The ranks that the open round is waiting for.
    pub waiting_for: Vec<u32>,
    /// Why the table has failed, if it has.
    pub failure: Option<String>,
}

impl TableStats {
    /// The share of lookups that needed no read from disk, if there have been any.
    pub fn hit_rate(&self) -> Option<f64> {
        (self.lookups > 0).then(|| 1.0 - (self.disk_reads as f64 / self.lookups as f64).min(1.0))
    }

    fn add_shard(&mut self, shard: Self) {
        let whole = |it: &Self| it.updates.saturating_sub(it.partial_updates);
        let whole = whole(self).max(whole(&shard));
        self.partial_updates = self.partial_updates.saturating_add(shard.partial_updates);
        self.updates = whole.saturating_add(self.partial_updates);
        for (own, other) in [
            (&mut self.rows, shard.rows),
            (&mut self.candidates, shard.candidates),
            (&mut self.bytes, shard.bytes),
            (&mut self.disk_rows, shard.disk_rows),
            (&mut self.disk_bytes, shard.disk_bytes),
            (&mut self.lookups, shard.lookups),
            (&mut self.disk_reads, shard.disk_reads),
            (&mut self.disk_writes, shard.disk_writes),
            (&mut self.evictions, shard.evictions),
        ] {
            *own = own.saturating_add(other);
        }
        self.failure = self.failure.take().or(shard.failure);
        unite(&mut self.waiting_for, shard.waiting_for);
    }
}

/// The requests of one kind that a server has received.
///
/// A sample of them is timed, from when a serving thread takes one up until it has replied or has
/// set it aside to wait for other workers.
///
/// ```
/// let mut pulls = sparsewire::RequestStats::default();
/// pulls.latency_ns = vec![(1024, 98), (2048, 2), (u64::MAX, 0)];
/// assert_eq!(pulls.timed(), 100);
/// assert_eq!(pulls.quantile_ns(0.98), Some(1024));
/// assert_eq!(pulls.quantile_ns(0.99), Some(2048));
/// ```
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct RequestStats {
    /// How many.
    pub count: u64,
    /// Their size in all.
    pub bytes: u64,
    /// The total time of those that were timed.
    pub timed_ns: u64,
    /// Their histogram: rising upper bounds, each with the number that took longer than the bound
    /// before it and no longer than this one. The last bound is `u64::MAX`.
    pub latency_ns: Vec<(u64, u64)>,
}

impl RequestStats {
    /// How many were timed.
    pub fn timed(&self) -> u64 {
        let counts = self.latency_ns.iter().map(|&(_, count)| count);
        counts.fold(0, u64::saturating_add)
    }

    /// The lowest bound that `share` of the timed requests stayed within, if any was timed.
    pub fn quantile_ns(&self, share: f64) -> Option<u64> {
        let mut missing = ((self.timed() as f64 * share.min(1.0)).ceil() as u64).max(1);
        self.latency_ns.iter().find_map(|&(bound_ns, count)| {
            missing = missing.saturating_sub(count);
            (missing == 0).then_some(bound_ns)
        })
    }
}
