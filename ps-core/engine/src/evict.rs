//! Keeps a table within its `max_rows`, and starts the sweeps for its `ttl`.
//!
//! A hand goes round the table in ranges of hashes, and takes the oldest or rarest part of each. A range is a fair
//! sample, so that is close to the table's own. What goes depends only on the writes so far, and not on how rows
//! lie in memory or on disk. So a copy that takes over evicts what its primary would have.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sparsewire_checkpoint::RowSet;
use sparsewire_protocol::{Evict, OperationId, Result};
use sparsewire_store::Rows;

use crate::shrink::Shrink;
use crate::state::State;
use crate::table::Table;
use crate::task::{Progress, Task};

/// What a new table's clock shows. Loaded rows are dated before that.
pub(crate) const CLOCK_START_US: u64 = 1 << 56;
/// About the most rows in a range.
const RANGE_ROWS: u64 = 2048;
/// The most ranges that are read from disk before they are needed.
const RANGES_AHEAD: u64 = 4;
/// A range loses at most a quarter of its rows, and the table a 64th at once, unless more have to go.
const RANGE_SHARE: f64 = 0.25;
const TABLE_SHARE: f64 = 1.0 / 64.0;
/// A table is swept so often within its `ttl`, but no more often than this.
const SWEEPS_A_TTL: u64 = 8;
const SHORTEST_PERIOD: Duration = Duration::from_millis(100);

/// A table's clock. It keeps up with the date, and rises with every write.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Clock {
    /// The date at which it started, and that of the last write.
    origin_ms: u64,
    now_us: u64,
}

impl Clock {
    fn at(self, date_ms: u64) -> u64 {
        let passed_us = date_ms.saturating_sub(self.origin_ms).saturating_mul(1000);
        self.now_us.max(CLOCK_START_US.saturating_add(passed_us))
    }
}

/// What a table that evicts needs for it.
pub(crate) struct Eviction {
    pub clock: Mutex<Clock>,
    /// Where the next range starts, for the rows and for the candidates. Whoever evicts holds it.
    pub hands: Mutex<[u64; 2]>,
    pub evicted: AtomicU64,
    sweep_at: Mutex<Option<Instant>>,
    is_sweeping: Arc<AtomicBool>,
}

impl Eviction {
    pub fn new(date_ms: u64) -> Self {
        let now_us = CLOCK_START_US;
        Self {
            clock: Mutex::new(Clock {
                origin_ms: date_ms,
                now_us,
            }),
            hands: Mutex::default(),
            evicted: 0.into(),
            sweep_at: Mutex::default(),
            is_sweeping: Arc::default(),
        }
    }
}

impl Table {
    /// The date of a write that begins, or 0 if the table does not evict.
    #[inline]
    pub fn tick(&self, state: &State) -> u64 {
        let Some(eviction) = &self.eviction else {
            return 0;
        };
        let (mut clock, date_ms) = (eviction.clock.lock(), state.agreed(state.host.date_ms()));
        clock.now_us = clock.at(date_ms).saturating_add(1);
        clock.now_us
    }

    /// What its clock would show now.
    pub fn now_us(&self, state: &State) -> u64 {
        (self.eviction.as_ref()).map_or(0, |it| it.clock.lock().at(state.host.date_ms()))
    }

    /// Rows that were written before this are past the `ttl`.
    pub fn expired_before_us(&self, state: &State) -> u64 {
        let ttl_ms = self.spec.options.ttl_ms.unwrap_or(u64::MAX);
        self.now_us(state)
            .saturating_sub(ttl_ms.saturating_mul(1000))
    }

    pub fn note_evicted(&self, set: RowSet, rows: usize) {
        if let (Some(eviction), RowSet::Rows) = (&self.eviction, set) {
            eviction.evicted.fetch_add(rows as u64, Relaxed);
        }
    }
}

/// Evicts what a write of this date has left too many, but none of its own rows. The caller has no shard.
#[inline]
pub(crate) fn after_write(state: &State, table: &Table, written_us: u64) {
    if let (Some(eviction), Some(max_rows)) = (&table.eviction, table.spec.options.max_rows) {
        let (servers, server) = (
            table.place.map.servers as u64,
            u64::from(table.place.server.0),
        );
        let share = max_rows / servers + u64::from(server < max_rows % servers);
        // A copy that still lacks rows cannot tell, and asks its leader's tape.
        if state.is_replica() || table.contents.sets().any(|rows| rows.len() > share) {
            keep_within(state, table, eviction, share, written_us);
        }
    }
}

fn keep_within(state: &State, table: &Table, eviction: &Eviction, limit: u64, written_us: u64) {
    let mut hands = eviction.hands.lock();
    for (hand, set) in hands.iter_mut().zip([RowSet::Rows, RowSet::Candidates]) {
        let Some(rows) = table.contents.set(set) else {
            continue;
        };
        let shared = std::cell::Cell::from_mut(hand);
        let choose = || {
            let (mut keys, mut hand, mut fruitless) = (Vec::new(), shared.get(), 0);
            while rows.len() > limit && fruitless < ranges(rows) {
                let before = keys.len();
                if let Err(error) =
                    evict_range(state, table, set, &mut hand, (limit, written_us), &mut keys)
                {
                    tracing::warn!("cannot evict from table {:?}: {error}", table.spec.name);
                    break;
                }
                fruitless = if keys.len() == before {
                    fruitless + 1
                } else {
                    0
                };
            }
            // The next write will most likely need as many ranges, and would wait for them with its shards.
            let most = (u64::MAX / ranges(rows)).saturating_mul(RANGES_AHEAD);
            if let Some(len) = hand.wrapping_sub(shared.get()).min(most).checked_sub(1) {
                rows.read_ahead(hand, hand.saturating_add(len));
            }
            table.note_evicted(set, keys.len());
            keys.extend((shared.replace(hand) != hand || !keys.is_empty()).then_some(hand));
            keys
        };
        state.agreed_list(choose, |list| {
            let (&hand, keys) = list.split_last().unwrap_or((&0, &[]));
            shared.set(hand);
            table.remove(set, keys, &state.shards.lock(0));
            table.note_evicted(set, keys.len());
        });
    }
}

fn ranges(rows: &Rows) -> u64 {
    rows.len().div_ceil(RANGE_ROWS).next_power_of_two()
}

/// Evicts from the range at `hand`, moves that on, and adds the keys to `evicted`.
fn evict_range(
    state: &State,
    table: &Table,
    set: RowSet,
    hand: &mut u64,
    (limit, written_us): (u64, u64),
    evicted: &mut Vec<u64>,
) -> Result<()> {
    let rows = table.contents.set(set).expect("it has too many");
    let (start, last) = (*hand, *hand | u64::MAX >> ranges(rows).ilog2());
    let shards = Vec::from_iter(
        (rows.shard_at(start)..=rows.shard_at(last)).map(|it| state.shards.lock(it)),
    );
    let (is_lfu, mut found) = (
        table.spec.options.evict == Evict::Lfu && set == RowSet::Rows,
        Vec::new(),
    );
    let mut cursor = Some(start);
    while let Some(at) = cursor.filter(|&at| at <= last) {
        cursor = rows.list(at, last, |key, counters| {
            found.push((
                if is_lfu { counters.pushes } else { 0 },
                counters.written_us,
                key,
            ))
        })?;
    }
    let (len, usual) = (
        rows.len(),
        RANGE_SHARE.min(TABLE_SHARE * ranges(rows) as f64),
    );
    let needed = (found.len() as u64 * len.saturating_sub(limit)).div_ceil(len.max(1));
    let count = (needed as usize).max((found.len() as f64 * usual) as usize);
    found.retain(|row| row.1 < written_us);
    if count < found.len() {
        found.select_nth_unstable(count);
        found.truncate(count);
    }
    for writing in &shards {
        let before = evicted.len();
        let keys = found.iter().map(|row| row.2);
        evicted
            .extend(keys.filter(|&key| shards.len() == 1 || rows.shard_of(key) == writing.shard));
        table.remove(set, &evicted[before..], writing);
    }
    *hand = last.wrapping_add(1);
    Ok(())
}

/// Starts a sweep of each table that is due for one, and returns when the next is.
pub(crate) fn start_expiry(state: &Arc<State>, now: Instant) -> Option<Instant> {
    let Some(catalog) = state.catalog.try_read() else {
        return Some(now + SHORTEST_PERIOD);
    };
    let next = |table: &Table| {
        let (eviction, ttl_ms) = (table.eviction.as_ref()?, table.spec.options.ttl_ms?);
        let period = Duration::from_millis(ttl_ms / SWEEPS_A_TTL).max(SHORTEST_PERIOD);
        let mut sweep_at = eviction.sweep_at.lock();
        // A loaded table may have rows that are about to expire, so the first sweep is at once.
        if sweep_at.is_none_or(|at| at <= now) {
            *sweep_at = now.checked_add(period);
            start_sweep(state, table, &eviction.is_sweeping);
        }
        *sweep_at
    };
    catalog.expiring().filter_map(next).min()
}

fn start_sweep(state: &Arc<State>, table: &Table, is_sweeping: &Arc<AtomicBool>) {
    if is_sweeping.swap(true, Relaxed) {
        return;
    }
    let (theirs, flag, progress) = (
        state.clone(),
        is_sweeping.clone(),
        Progress::new(OperationId::default(), state.term()),
    );
    let shrink = Shrink {
        table: table.id,
        idle_steps: None,
        min_pushes: None,
    };
    let task = Task::new(async move {
        for set in [RowSet::Candidates, RowSet::Rows] {
            if let Err(error) = shrink.sweep(&theirs, &progress, set, None).await {
                tracing::debug!("a sweep for expired rows has ended: {error}");
            }
        }
        flag.store(false, Relaxed);
    });
    is_sweeping.fetch_and(state.host.spawn(task).is_ok(), Relaxed);
}
