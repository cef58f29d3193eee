//! Moves memory from table to table. A pool that is full takes back what removed rows have left, and then,
//! if it has a disk, what cold rows hold.

use std::cmp::Reverse;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use crate::sparse::Sparse;
use crate::{Pool, Spill};

/// The least and the usual part of a table that goes to disk for another's sake.
const LEAST_SHARE: f64 = 1.0 / 16.0;
const BALANCING_SHARE: f64 = 1.0 / 8.0;

/// A pool's sparse tables, and its disk.
#[derive(Default)]
pub(crate) struct Tenants {
    tables: Mutex<Vec<Weak<Sparse>>>,
    pub(crate) spill: OnceLock<Arc<dyn Spill>>,
    /// A row's heat is this when it was last used. It is 0, and stands still, until a row first goes to disk.
    pub(crate) clock: AtomicU64,
    /// How often a table has sent its own rows to disk.
    turn: AtomicU64,
    is_balancing: AtomicBool,
    /// The rows that reads are bringing back to memory, which cannot make way for a write meanwhile.
    pub(crate) restoring_bytes: AtomicU64,
}

impl Tenants {
    pub(crate) fn add(&self, table: &Arc<Sparse>) {
        let mut tables = self.tables.lock();
        if tables.len() == tables.capacity() {
            tables.retain(|table| table.strong_count() > 0);
        }
        tables.push(Arc::downgrade(table));
    }

    /// A table has sent rows of this heat to disk. Now and then another is looked at, and if its rows have been
    /// idle for twice as long, it gives memory up.
    pub(crate) fn balance(&self, table: &Sparse, heat: u64) {
        let turn = self.turn.fetch_add(1, Relaxed) as usize;
        if !turn.is_multiple_of(4) || self.is_balancing.load(SeqCst) {
            return;
        }
        let tables = self.tables.lock();
        let other = tables[turn / 4 % tables.len()].upgrade();
        drop(tables);
        let other = other.filter(|other| !std::ptr::eq(&**other, table));
        let (Some(other), Some(spill)) = (other, self.spill.get()) else {
            return;
        };
        let idleness = |heat| self.clock.load(Relaxed).saturating_sub(heat);
        let is_colder = other
            .cold_heat()
            .is_some_and(|it| idleness(it) > 2 * idleness(heat) + 16);
        if is_colder && !self.is_balancing.swap(true, SeqCst) {
            spill.in_background(Box::new(move || {
                // Whoever needs the room next is told of a full disk.
                _ = other.shed(BALANCING_SHARE);
                other.compact();
                other.arena.pool.tenants.is_balancing.store(false, SeqCst);
            }));
        }
    }
}

impl Pool {
    /// Lets the sparse tables that are made from now on move rows to a disk.
    pub fn spill_to(&self, spill: Arc<dyn Spill>) {
        self.tenants.spill.get_or_init(|| spill);
    }

    /// Its disk, if it has one.
    pub fn spill(&self) -> Option<&dyn Spill> {
        self.tenants.spill.get().map(Arc::as_ref)
    }

    /// Whether any row has gone to disk.
    #[inline]
    pub fn is_spilling(&self) -> bool {
        self.tenants.clock.load(Relaxed) > 0
    }

    /// Has a table give memory back, towards `needed_bytes`. Says whether one has. The caller holds no lock
    /// of any table.
    #[cold]
    pub(crate) fn reclaim(&self, needed_bytes: u64) -> bool {
        let mut tables =
            Vec::from_iter(self.tenants.tables.lock().iter().filter_map(Weak::upgrade));
        tables.sort_by_cached_key(|table| Reverse(table.arena.bytes()));
        let held: u64 = tables.iter().map(|table| table.arena.bytes()).sum();
        let fixed = self.used_bytes().saturating_sub(held);
        if needed_bytes > self.limit_bytes().saturating_sub(fixed) {
            return false;
        }
        let gives_way = |table: &Arc<Sparse>| {
            let share = (needed_bytes as f64 / held as f64).clamp(LEAST_SHARE, 1.0);
            let has_shed = table.shed(share).is_ok_and(|rows| rows > 0);
            if has_shed {
                table.compact();
            }
            has_shed
        };
        tables
            .iter()
            .any(|table| table.is_wasteful() && table.compact())
            || tables.iter().any(gives_way)
    }
}
