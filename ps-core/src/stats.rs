//! What a server reports about itself.

use serde::{Deserialize, Serialize};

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
    /// Clients that are connected, or within their grace period.
    pub clients: usize,
    /// The number of workers in the job, if it is known.
    pub workers: Option<u32>,
    /// The ranks that a barrier is waiting for.
    pub barrier_waiting_for: Vec<u32>,
    /// The global step.
    pub step: u64,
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
    /// Bytes of rows, optimizer state and index.
    pub bytes: u64,
    /// Pushes, or rounds, applied.
    pub updates: u64,
    /// The ranks that the open round is waiting for.
    pub waiting_for: Vec<u32>,
    /// Why a synchronous table has failed, if it has.
    pub failure: Option<String>,
}
