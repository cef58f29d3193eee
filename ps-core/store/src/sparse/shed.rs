//! Moves a sparse table's coldest rows to disk, a page of its index at a time.
//!
//! A page is a fair sample of the table, so its coldest quarter is close to the table's.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use zerocopy::IntoBytes;

use super::Sparse;
use super::disk::{Chore, Tier};
use super::scan::Copies;
use crate::header::Form;
use crate::index::{Hint, hash};
use crate::{OutOfMemory, RowsError, Shelf};

/// The part of a page that goes when its table needs a row. A smaller one would cost more rebuilds.
const SHARE: f64 = 0.25;
/// A table of less than this is not worth taking memory from.
const LEAST_BYTES: u64 = 64 << 10;

/// What has gone of one page.
struct Shed {
    rows: usize,
    /// That of the last row.
    heat: u64,
    last_hash: u64,
}

/// A row in memory, by its heat and then its pushes.
type Candidate = ((u64, u32), u64, Hint);

impl Sparse {
    /// A page's rows, the coldest first, and its last hash.
    fn by_heat(&self, shard: usize, at: u64) -> (Vec<Candidate>, u64) {
        let (growth, mut rows) = (self.shards[shard].growth.lock(), Vec::new());
        let tags = self.tags();
        let last = growth.list(self.context(shard), at, |entry, bucket| {
            if entry.is_live {
                rows.push((
                    (0, entry.counters().pushes),
                    entry.key,
                    Hint::near(bucket, entry.row),
                ));
            }
        });
        for ((heat, _), _, hint) in &mut rows {
            *heat = tags.heat(hint.row).load(Relaxed);
        }
        drop(growth);
        rows.sort_unstable_by_key(|row| row.0);
        (rows, last)
    }

    /// The heat of the rows that it would send to disk next, if it has memory to give.
    pub(crate) fn cold_heat(&self) -> Option<u64> {
        let hand = self
            .lock_moves(0)
            .filter(|_| self.arena.bytes() >= LEAST_BYTES)?
            .hand;
        let (rows, _) = self.by_heat(0, hand);
        Some(
            rows.get((rows.len() as f64 * SHARE) as usize)
                .map_or(0, |row| row.0.0),
        )
    }

    /// Its shelf, once that can take more.
    fn open_shelf(&self, tier: &Tier) -> io::Result<Arc<dyn Shelf>> {
        let known = tier.shelf.read().clone();
        let shelf = match known {
            Some(shelf) => shelf,
            None => {
                let (made, _alone) = (tier.spill.shelf(self.record_bytes())?, self.freeing.write());
                self.arena.header().change_form(Form::spilling);
                self.arena.pool.tenants.clock.fetch_add(1, Relaxed);
                tier.shelf.write().get_or_insert(made).clone()
            }
        };
        shelf.make_room().map(|()| shelf)
    }

    /// Sends a `share` of the page of `at` to disk, or of the one at the shard's hand.
    fn shed_page(
        &self,
        tier: &Tier,
        shard: usize,
        at: Option<u64>,
        share: f64,
    ) -> io::Result<Shed> {
        self.open_shelf(tier)?;
        let (mut moves, _held) = (tier.pins[shard].lock(), self.hold());
        let start = at.unwrap_or(moves.hand);
        let ((rows, last_hash), shelf) = (self.by_heat(shard, start), tier.shelf.read().clone());
        if at.is_none() {
            moves.hand = last_hash.wrapping_add(1);
        }
        let mut shed = Shed {
            rows: 0,
            heat: 0,
            last_hash,
        };
        // It may just have been cleared.
        let Some(shelf) = shelf else { return Ok(shed) };
        let most = ((rows.len() as f64 * share).ceil() as usize).min(4 * self.rows_a_step());
        let mut copy = Copies::default();
        for ((heat, _), key, hint) in rows
            .into_iter()
            .filter(|row| !moves.is_pinned(row.1))
            .take(most)
        {
            // No writer has the key, or can get it, so the row stays as it is copied.
            let Some(mut slot) = self
                .lock_near(key, hint)
                .filter(|slot| slot.counters().is_some())
            else {
                continue;
            };
            copy.clear();
            self.edit(&mut slot, |row| copy.push(key, &row));
            drop(slot);
            copy.records()
                .for_each(|(_, record)| shelf.write(self.shelf_key(key), Some(record.as_bytes())));
            self.lock_near(key, hint).expect("it is live").hide(0);
            (shed.rows, shed.heat) = (shed.rows + 1, heat);
        }
        if shed.rows > 0 {
            tier.rows.fetch_add(shed.rows as i64, Relaxed);
            tier.writes.fetch_add(shed.rows as u64, Relaxed);
            self.departures.fetch_add(shed.rows as u64, Relaxed);
            self.shards[shard]
                .growth
                .lock()
                .sweep_now(self.context(shard), start);
        }
        Ok(shed)
    }

    /// Makes room for about so many rows while the disk reads them.
    pub(super) fn shed_ahead(self: &Arc<Self>, rows: usize) {
        // Any more would include rows that are in use.
        let rows = (rows as u64).min(self.len().saturating_sub(self.tier_rows()) / 16);
        let is_short = move |table: &Self, shard: usize| {
            let wanted = rows as usize / table.shards.len();
            table.shards[shard].growth.lock().spare_rows() < wanted
                && !table.arena.pool.has_room(rows * table.geometry.row_bytes())
                && table.shelf().is_some()
        };
        if (0..self.shards.len()).any(|shard| is_short(self, shard)) {
            self.offer(Chore::Shed, move |table, tier| {
                for shard in 0..table.shards.len() {
                    // Whoever needs the room is told of a full disk.
                    while is_short(table, shard)
                        && let Ok(shed @ Shed { rows: 1.., .. }) =
                            table.shed_page(tier, shard, None, SHARE)
                    {
                        table.arena.pool.tenants.balance(table, shed.heat);
                    }
                }
            });
        }
    }

    /// Sends a `share` of every page to disk, and returns the number of rows.
    pub(crate) fn shed(&self, share: f64) -> io::Result<usize> {
        let Some(tier) = self.tier.as_ref().filter(|_| self.len() > self.tier_rows()) else {
            return Ok(0);
        };
        let mut rows = 0;
        for shard in 0..self.shards.len() {
            let mut at = Some(0);
            while at.is_some() {
                let shed = self.shed_page(tier, shard, at, share)?;
                (rows, at) = (rows + shed.rows, shed.last_hash.checked_add(1));
            }
        }
        Ok(rows)
    }

    /// Frees something after `error`, or says why nothing can be. With `crowded`, it is that key's page which
    /// is full.
    #[cold]
    pub(super) fn find_room(
        &self,
        error: OutOfMemory,
        shard: usize,
        crowded: Option<u64>,
    ) -> Result<(), RowsError> {
        let (pool, at) = (&self.arena.pool, crowded.map(|key| hash(self.seed, key)));
        let mut refusal = error.into();
        // The hand may start anywhere, and has been all the way round once it has passed the end twice.
        let mut laps = 0;
        while let Some(tier) = self.tier.as_ref().filter(|_| laps < 2) {
            match self.shed_page(tier, shard, at, SHARE) {
                Ok(shed) if shed.rows > 0 => {
                    pool.tenants.balance(self, shed.heat);
                    return Ok(());
                }
                Ok(shed) => laps += u32::from(at.is_some() || shed.last_hash == u64::MAX),
                Err(cause) => (refusal, laps) = (RowsError::DiskFull(error, cause.to_string()), 2),
            }
        }
        pool.reclaim(error.needed_bytes)
            .then_some(())
            .ok_or(refusal)
    }
}
