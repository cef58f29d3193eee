//! Reads a sparse table's rows from disk, and brings them back to memory.
//!
//! A key that is in memory may have an outdated record on disk too, and otherwise its record is its row. A row
//! goes to disk before it leaves memory, and a removal deletes the record first. So whoever misses in memory and
//! then reads the disk gets the row, with no lock.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};
use std::sync::{Arc, OnceLock};

use parking_lot::{MutexGuard, RwLock};
use zerocopy::IntoBytes;

use super::Sparse;
use super::scan::{COUNTER_WORDS, Copies, counters_of};
use crate::lookup::Lookups;
use crate::pins::{Moves, Pin, Pins};
use crate::prefetch::BLOCK;
use crate::space::own;
use crate::{Reservation, RowMut, RowsError, Shelf, ShelfKey, Spill, TierStats};

/// A table's part of the disk.
pub(super) struct Tier {
    pub(super) spill: Arc<dyn Spill>,
    /// It is made when a row first needs it.
    pub(super) shelf: RwLock<Option<Arc<dyn Shelf>>>,
    /// By shard.
    pub(super) pins: Vec<Arc<Pins>>,
    /// The rows that are only on disk.
    pub(super) rows: AtomicI64,
    pub(super) writes: AtomicU64,
    lookups: AtomicU64,
    reads: AtomicU64,
    /// A write that could not be refused was left half done.
    failure: OnceLock<RowsError>,
    /// By chore.
    is_offered: [AtomicBool; 2],
}

/// What is done ahead of need, and only saves time.
#[derive(Clone, Copy)]
pub(super) enum Chore {
    Read,
    Shed,
}

/// Is given a key and the words of its weights.
pub(crate) type Found<'a> = &'a mut dyn FnMut(u64, &[f32]);

impl Tier {
    pub(super) fn new(spill: Arc<dyn Spill>, shards: usize) -> Self {
        Self {
            spill,
            shelf: RwLock::default(),
            pins: (0..shards).map(|_| Pins::new()).collect(),
            rows: 0.into(),
            writes: 0.into(),
            lookups: 0.into(),
            reads: 0.into(),
            failure: OnceLock::new(),
            is_offered: Default::default(),
        }
    }
}

fn unreadable(cause: io::Error) -> RowsError {
    RowsError::Disk(format!("cannot read rows from disk: {cause}"))
}

impl Sparse {
    #[inline]
    pub(crate) fn has_tier(&self) -> bool {
        self.tier.is_some()
    }

    pub(super) fn shelf(&self) -> Option<Arc<dyn Shelf>> {
        self.tier.as_ref()?.shelf.read().clone()
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<(), RowsError> {
        let failure = self.tier.as_ref().and_then(|tier| tier.failure.get());
        failure.map_or(Ok(()), |failure| Err(failure.clone()))
    }

    /// Whether it has records on disk, unless it has failed.
    pub(crate) fn spills(&self) -> Result<bool, RowsError> {
        self.check().map(|()| self.shelf().is_some())
    }

    pub(crate) fn fail(&self, cause: RowsError) {
        let message = format!("it has failed until it is loaded or cleared: {cause}");
        tracing::error!("a table cannot finish a write, and {message}");
        (self.tier.iter()).for_each(|tier| _ = tier.failure.set(RowsError::Disk(message.clone())));
        self.arena.header().retire();
    }

    pub(super) fn tier_rows(&self) -> u64 {
        self.tier
            .as_ref()
            .map_or(0, |tier| tier.rows.load(Relaxed).max(0) as u64)
    }

    pub(crate) fn tier_stats(&self) -> TierStats {
        self.tier
            .as_ref()
            .map_or_else(TierStats::default, |tier| TierStats {
                rows: self.tier_rows(),
                bytes: self.shelf().map_or(0, |shelf| shelf.bytes()),
                lookups: tier.lookups.load(Relaxed),
                reads: tier.reads.load(Relaxed),
                writes: tier.writes.load(Relaxed),
            })
    }

    pub(super) fn lock_moves(&self, shard: usize) -> Option<MutexGuard<'_, Moves>> {
        Some(self.tier.as_ref()?.pins[shard].lock())
    }

    pub(super) fn shelf_key(&self, key: u64) -> ShelfKey {
        (self.position_of(key), key)
    }

    pub(super) fn record_bytes(&self) -> usize {
        4 * (COUNTER_WORDS + self.geometry.shape.dim + self.geometry.shape.state_len)
    }

    /// The records of those keys that have one.
    pub(crate) fn read_disk(&self, keys: &[u64]) -> Result<Copies, RowsError> {
        let mut copies = Copies::default();
        if let Some(shelf) = self.shelf().filter(|_| !keys.is_empty()) {
            let places = Vec::from_iter(keys.iter().map(|&key| self.shelf_key(key)));
            let found = &mut |(_, key), record: &[u8]| copies.push_bytes(key, record);
            shelf.read(&places, found).map_err(unreadable)?;
        }
        Ok(copies)
    }

    pub(super) fn scan_disk(
        &self,
        cursor: u64,
        visit: &mut dyn FnMut(ShelfKey, &[u8]) -> bool,
    ) -> Result<(), RowsError> {
        let scan = |shelf: Arc<dyn Shelf>| shelf.scan(cursor, visit).map_err(unreadable);
        self.shelf().map_or(Ok(()), scan)
    }

    /// Runs `work` in the background if it has records on disk, unless the last such `chore` has yet to start.
    pub(super) fn offer(
        self: &Arc<Self>,
        chore: Chore,
        work: impl FnOnce(&Self, &Tier) + Send + 'static,
    ) {
        let Some(tier) = self.tier.as_ref().filter(|_| self.shelf().is_some()) else {
            return;
        };
        if tier.is_offered[chore as usize].swap(true, Relaxed) {
            return;
        }
        let table = Arc::downgrade(self);
        tier.spill.in_background(Box::new(move || {
            if let Some(table) = table.upgrade()
                && let Some(tier) = &table.tier
            {
                tier.is_offered[chore as usize].store(false, Relaxed);
                work(&table, tier);
            }
        }));
    }

    pub(crate) fn read_ahead(self: &Arc<Self>, cursor: u64, last: u64) {
        // Whoever needs the rows is told of an error.
        self.offer(Chore::Read, move |table, _| {
            _ = table.scan_disk(cursor, &mut |key, _| key.0 <= last)
        });
    }

    /// Makes the keys' rows hot, and returns the keys that are not in memory, sorted and distinct.
    pub(crate) fn touch(&self, keys: &[u64]) -> Vec<u64> {
        let (mut seen, mut absent, held) = (Lookups::new(), Vec::new(), self.hold());
        let now = self.arena.pool.tenants.clock.fetch_add(1, Relaxed) + 1;
        for block in keys.chunks(BLOCK) {
            own(self.index().look_up(block, &mut seen));
            let tags = self.tags();
            for (&key, lookup) in block.iter().zip(&seen) {
                match lookup.holds() {
                    true => tags.heat(lookup.row()).store(now, Relaxed),
                    false => absent.push(key),
                }
            }
        }
        drop(held);
        absent.retain(|&key| !self.is_in_memory(key));
        absent.sort_unstable();
        absent.dedup();
        absent
    }

    pub(crate) fn count_lookups(&self, keys: usize) {
        (self.tier.iter()).for_each(|tier| _ = tier.lookups.fetch_add(keys as u64, Relaxed));
    }

    /// Brings the rows of a shard's keys to memory, where they stay until the result is dropped.
    #[inline]
    pub(super) fn keep_in_memory(
        &self,
        shard: usize,
        keys: &[u64],
    ) -> Result<Option<Pin>, RowsError> {
        let Some(tier) = &self.tier else {
            return Ok(None);
        };
        let (pin, rewrites) = tier.pins[shard].pin(keys);
        if self.arena.pool.is_spilling() {
            self.check()?;
            self.count_lookups(keys.len());
            for absent in self.touch(keys).chunks(self.rows_a_step()) {
                let copies = self.read_disk(absent)?;
                self.restore(shard, copies, rewrites)?;
            }
        }
        Ok(Some(pin))
    }

    /// Shows `found` the rows on disk of keys that were not in memory, and brings back those that there is room for.
    pub(crate) fn fetch(self: &Arc<Self>, keys: &[u64], found: Found<'_>) -> Result<(), RowsError> {
        let Some(tier) = &self.tier else {
            return Ok(());
        };
        for keys in keys.chunks(self.rows_a_step()) {
            let pin = |(shard, pins): (usize, &Arc<Pins>)| {
                pins.pin(&Vec::from_iter(
                    keys.iter()
                        .copied()
                        .filter(|&key| self.shard_of(key) == shard),
                ))
            };
            let pins = Vec::from_iter(tier.pins.iter().enumerate().map(pin));
            self.shed_ahead(keys.len());
            let copies = self.read_disk(keys)?;
            let mut shards = Vec::from_iter(pins.iter().map(|_| Copies::default()));
            for (key, record) in copies.records() {
                found(key, &record[COUNTER_WORDS..][..self.geometry.shape.dim]);
                shards[self.shard_of(key)].push_bytes(key, record.as_bytes());
            }
            let (pool, bytes) = (
                &self.arena.pool,
                copies.keys.len() as u64 * self.geometry.row_bytes(),
            );
            let others = pool.tenants.restoring_bytes.fetch_add(bytes, Relaxed);
            if others <= pool.limit_bytes() / 8 {
                for (shard, copies) in shards.into_iter().enumerate() {
                    _ = self.restore(shard, copies, pins[shard].1);
                }
            }
            drop(pins);
            pool.tenants.restoring_bytes.fetch_sub(bytes, Relaxed);
        }
        Ok(())
    }

    /// Puts records in memory, unless their keys are there by now. They were read after the keys were pinned,
    /// when the shard had had so many `rewrites`.
    fn restore(&self, shard: usize, mut copies: Copies, rewrites: u64) -> Result<(), RowsError> {
        let Some(tier) = self.tier.as_ref().filter(|_| !copies.keys.is_empty()) else {
            return Ok(());
        };
        tier.reads.fetch_add(copies.keys.len() as u64, Relaxed);
        let (mut reservation, reserved) = (Reservation::default(), copies.keys.len());
        self.reserve_slots(shard, &copies.keys, &mut reservation)?;
        let mut moves = tier.pins[shard].lock();
        if moves.rewrites != rewrites {
            // Other writers need this lock, so it is held for a read only after a second race.
            let rewrites = moves.rewrites;
            copies = MutexGuard::unlocked(&mut moves, || self.read_disk(&copies.keys))?;
            if moves.rewrites != rewrites {
                copies = self.read_disk(&copies.keys)?;
            }
        }
        for (key, record) in copies.records() {
            let mut slot = self.lock(key).expect("it is reserved");
            if slot.counters().is_none() {
                self.edit(&mut slot, |row| fill(row, record));
                tier.rows.fetch_sub(1, Relaxed);
            }
        }
        drop(moves);
        if copies.keys.len() == reserved {
            reservation.complete();
        }
        Ok(())
    }

    /// Deletes the keys' records. Returns the lock under which they are to leave memory, and how many rows were
    /// only on disk.
    pub(super) fn remove_from_disk(
        &self,
        shard: usize,
        keys: &[u64],
    ) -> (Option<MutexGuard<'_, Moves>>, usize) {
        // A deletion takes little room, and frees more.
        self.shelf().inspect(|shelf| _ = shelf.keep_pace());
        let mut moves = self.lock_moves(shard);
        let (Some(tier), Some(state), Some(shelf)) = (&self.tier, &mut moves, self.shelf()) else {
            return (moves, 0);
        };
        let (mut absent, mut present): (Vec<_>, Vec<_>) =
            keys.iter().partition(|&&key| !self.is_in_memory(key));
        absent.sort_unstable();
        absent.dedup();
        let in_memory = present.len();
        for keys in absent.chunks(self.rows_a_step()) {
            match self.read_disk(keys) {
                Ok(copies) => present.extend(copies.keys),
                // The read was only to count the rows, and most keys that are removed have one.
                Err(_) => present.extend_from_slice(keys),
            }
        }
        present
            .iter()
            .for_each(|&key| shelf.write(self.shelf_key(key), None));
        state.rewrites += u64::from(!present.is_empty());
        tier.rows
            .fetch_sub((present.len() - in_memory) as i64, Relaxed);
        (moves, present.len() - in_memory)
    }

    /// Lends out a shard's rows that are only on disk. The caller has its moves.
    pub(super) fn rewrite_disk(
        &self,
        shard: usize,
        lend: &mut dyn FnMut(u64, RowMut<'_>),
    ) -> Result<(), RowsError> {
        let (Some(shelf), dim) = (self.shelf(), self.geometry.shape.dim) else {
            return Ok(());
        };
        let mut next = Some((self.start_of(shard), 0));
        while let Some(start) = next.take() {
            let (mut copies, mut changed) = (Copies::default(), Copies::default());
            self.scan_disk(start.0, &mut |place, record| {
                let is_inside = self.shard_at(place.0) == shard;
                if is_inside && copies.keys.len() == self.rows_a_step() {
                    next = Some(place);
                } else if is_inside && place >= start && !self.is_in_memory(place.1) {
                    copies.push_bytes(place.1, record);
                }
                is_inside && next.is_none()
            })?;
            for (key, record) in copies.records() {
                let (mut counters, mut words) =
                    (counters_of(record), record[COUNTER_WORDS..].to_vec());
                let (weights, state) = words.split_at_mut(dim);
                let counters = &mut counters;
                lend(
                    key,
                    RowMut {
                        weights,
                        state,
                        counters,
                        is_new: false,
                    },
                );
                changed.push(
                    key,
                    &RowMut {
                        weights,
                        state,
                        counters,
                        is_new: false,
                    },
                );
            }
            let unwritable = |cause| RowsError::Disk(format!("cannot write rows to disk: {cause}"));
            shelf.keep_pace().map_err(unwritable)?;
            for (key, record) in changed.records() {
                shelf.write(self.shelf_key(key), Some(record.as_bytes()));
            }
        }
        Ok(())
    }

    /// Refuses a step that would rewrite every row, if the disk is full.
    pub(crate) fn check_disk_room(&self) -> Result<(), RowsError> {
        let full = |cause: io::Error| {
            RowsError::DiskFull(
                self.arena.pool.out_of_memory(self.geometry.row_bytes()),
                cause.to_string(),
            )
        };
        self.shelf()
            .map_or(Ok(()), |shelf| shelf.check_rewrite().map_err(full))
    }

    /// Removes all rows that are only on disk, and all records. Nothing else writes to the table meanwhile.
    pub(crate) fn clear_disk(&self) {
        let Some(tier) = &self.tier else { return };
        let mut moves = Vec::from_iter(tier.pins.iter().map(|pins| pins.lock()));
        moves.iter_mut().for_each(|moves| moves.rewrites += 1);
        *tier.shelf.write() = None;
        tier.rows.store(0, Relaxed);
        for (number, shard) in self.shards.iter().enumerate() {
            let (growth, mut hash, mut live) = (shard.growth.lock(), Some(0), 0);
            while let Some(at) = hash {
                let last = growth.list(self.context(number), at, |entry, _| {
                    live += i64::from(entry.is_live)
                });
                hash = last.checked_add(1);
            }
            shard.len.store(live, Relaxed);
        }
    }
}

fn fill(row: RowMut<'_>, record: &[f32]) {
    let (weights, state) = record[COUNTER_WORDS..].split_at(row.weights.len());
    row.weights.copy_from_slice(weights);
    row.state.copy_from_slice(state);
    *row.counters = counters_of(record);
}
