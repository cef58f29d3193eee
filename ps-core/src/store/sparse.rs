//! The server's side of a sparse table.
//!
//! Locks are taken in the order growth, bucket, tickets. A batch of keys that exist takes only the
//! lock of each key's bucket, one at a time.

use std::sync::Arc;
use std::sync::atomic::AtomicI64;

use crossbeam::utils::CachePadded;

use super::arena::Arena;
use super::bucket::{Bucket, Slot};
use super::chunks::{Chunks, Geometry, Record, visit_records};
use super::growth::{Growth, Table};
use super::index::{Hint, Index, hash};
use super::lookup::Sightings;
use super::plan::{Plan, Tickets};
use super::prefetch::BLOCK;
use super::space::own;
use super::sync::{Mutex, Relaxed};
use super::{Counters, OutOfMemory, ReadError, RowMut};

/// How many keys get slots before other threads have a turn at the growth lock.
const CLAIMS_A_TURN: usize = 128;
/// How many keys are removed before their pages are told, which bounds the list of them.
const REMOVALS_A_TURN: usize = 4096;

pub(super) struct Sparse {
    pub(super) arena: Arena,
    pub(super) geometry: Geometry,
    seed: u64,
    tickets: Arc<Tickets>,
    growth: CachePadded<Mutex<Growth>>,
    /// A batch adds its new rows when it ends, so a removal can make this negative for a moment.
    len: CachePadded<AtomicI64>,
}

/// Changes a table's length when it is dropped, in a panic too.
struct Tally<'a>(&'a AtomicI64, i64);

impl Drop for Tally<'_> {
    fn drop(&mut self) {
        if self.1 != 0 {
            self.0.fetch_add(self.1, Relaxed);
        }
    }
}

impl Sparse {
    pub(super) fn new(arena: Arena, geometry: Geometry, seed: u64) -> Result<Self, OutOfMemory> {
        // Spread, so that tables with neighbouring seeds do not merely swap neighbouring keys.
        let seed = hash(0x5eed_0f1d_8a11_c0de, seed);
        let tickets = Tickets::new();
        let growth = Growth::new(Table {
            arena: &arena,
            geometry: &geometry,
            tickets: &tickets,
            seed,
        })?;
        arena
            .header()
            .open(arena.address.generation, &geometry, seed, None);
        let growth = CachePadded::new(Mutex::new(growth));
        Ok(Self {
            arena,
            geometry,
            seed,
            tickets,
            growth,
            len: CachePadded::default(),
        })
    }

    fn table(&self) -> Table<'_> {
        Table {
            arena: &self.arena,
            geometry: &self.geometry,
            tickets: &self.tickets,
            seed: self.seed,
        }
    }

    #[inline]
    fn index(&self) -> Index<'_> {
        Index::of(self.arena.space(), self.arena.header())
    }

    #[inline]
    fn chunks(&self) -> Chunks<'_> {
        own(Chunks::of(self.arena.space(), self.arena.header()))
    }

    #[inline(always)]
    fn bucket(&self, hint: Hint) -> Bucket<'_> {
        let space = self.arena.space();
        Bucket(own(space.learning(|| space.known_line(hint.bucket))))
    }

    pub(super) fn len(&self) -> u64 {
        self.len.load(Relaxed).max(0) as u64
    }

    /// Locks the slot of `key`, wherever it is.
    #[cold]
    fn lock(&self, key: u64) -> Option<Slot<'_>> {
        let growth = self.growth.lock();
        growth.locate(self.table(), key)?.bucket().lock(key)
    }

    #[inline(always)]
    fn lock_near(&self, key: u64, hint: Hint) -> Option<Slot<'_>> {
        self.bucket(hint).lock(key).or_else(|| self.lock(key))
    }

    /// Reads a row under its lock, and says whether it is present.
    pub(super) fn read_locked(&self, key: u64, out: &mut [f32]) -> bool {
        let slot = self.lock(key).filter(|slot| slot.counters().is_some());
        slot.map(|slot| own(self.chunks().weights(slot.row().into(), out.len())).copy_to(out))
            .is_some()
    }

    #[inline(never)]
    fn find(&self, key: u64) -> Result<Option<Hint>, ReadError> {
        self.index().find(key, |hit| Ok(hit.hint))
    }

    pub(super) fn contains(&self, key: u64) -> bool {
        match self.find(key) {
            Ok(found) => found.is_some(),
            Err(_) => self.lock(key).is_some_and(|slot| slot.counters().is_some()),
        }
    }

    pub(super) fn reserve(&self, keys: &[u64], plan: &mut Plan) -> Result<(), OutOfMemory> {
        let ticket = plan.open(&self.tickets);
        let mut seen = Sightings::new();
        for block in keys.chunks(BLOCK) {
            own(self.index().look_up(block, &mut seen));
            for (sighting, &key) in seen.iter().zip(block) {
                let hint = match sighting.hint() {
                    Some(_) if !sighting.holds() => self.find(key).ok().flatten(),
                    // A key that was not seen is most likely new. Claiming it settles that.
                    hint => hint,
                };
                if hint.is_none() {
                    plan.absent.push(plan.hints.len());
                }
                plan.hints.push(hint.unwrap_or_default());
            }
        }
        if plan.absent.is_empty() {
            return Ok(());
        }
        self.claim(keys, plan, ticket)
            .inspect_err(|_| plan.cancel())
    }

    fn claim(&self, keys: &[u64], plan: &mut Plan, ticket: u64) -> Result<(), OutOfMemory> {
        self.check_room(keys, &plan.absent)?;
        for turn in plan.absent.chunks(CLAIMS_A_TURN) {
            let mut growth = self.growth.lock();
            growth.prefetch(self.table(), turn.iter().map(|&i| keys[i]));
            for &i in turn {
                plan.hints[i] = growth.claim(self.table(), keys[i], ticket)?;
                plan.claimed.push(keys[i]);
            }
        }
        Ok(())
    }

    /// Refuses a batch that cannot fit before it takes what is left from other tables.
    fn check_room(&self, keys: &[u64], absent: &[usize]) -> Result<(), OutOfMemory> {
        let (table, pool) = (self.table(), &self.arena.pool);
        let fits = |needed_bytes| needed_bytes == 0 || pool.has_room(needed_bytes);
        let mut growth = self.growth.lock();
        growth.note_garbage(table);
        if fits(growth.shortfall_bytes(table, absent.len())) {
            return Ok(());
        }
        drop(growth);
        let mut new = Vec::new();
        if new.try_reserve_exact(absent.len()).is_err() {
            return Err(pool.out_of_memory(8 * absent.len() as u64));
        }
        new.extend(absent.iter().map(|&i| keys[i]));
        new.sort_unstable();
        new.dedup();
        new.retain(|&key| self.growth.lock().locate(table, key).is_none());
        let needed_bytes = self.growth.lock().shortfall_bytes(table, new.len());
        if fits(needed_bytes) {
            Ok(())
        } else {
            Err(pool.out_of_memory(needed_bytes))
        }
    }

    #[inline]
    pub(super) fn update(
        &self,
        keys: &[u64],
        plan: &mut Plan,
        mut f: impl FnMut(usize, RowMut<'_>),
    ) {
        let is_planned = plan.is_open_for(&self.tickets) && plan.hints.len() == keys.len();
        assert!(
            is_planned,
            "an update needs the plan that was reserved for its keys"
        );
        let mut added = Tally(&self.len, 0);
        self.visit(
            keys,
            &plan.hints,
            #[inline(always)]
            |i, found| {
                let (mut slot, record) = found.expect("an update has the keys that were reserved");
                added.1 += i64::from(self.edit(&mut slot, record, |row| f(i, row)));
            },
        );
        plan.complete();
    }

    /// Locks each key in turn, with the next ones on their way from memory.
    #[inline(always)]
    fn visit<'a>(
        &'a self,
        keys: &[u64],
        hints: &[Hint],
        mut f: impl FnMut(usize, Option<(Slot<'a>, Record<'a>)>),
    ) {
        let (chunks, geometry, hints) = (self.chunks(), &self.geometry, &hints[..keys.len()]);
        let space = self.arena.space();
        visit_records(
            space,
            geometry,
            keys.len(),
            Bucket::version,
            #[inline(always)]
            |i| {
                let bucket = Bucket(space.known_line(hints[i].bucket)?);
                Ok((bucket, chunks.known_record(hints[i].row.into(), geometry)?))
            },
            #[inline(always)]
            |i, bucket, record| {
                let near = bucket.lock(keys[i]);
                match near.filter(|slot| slot.row() == hints[i].row) {
                    Some(slot) => f(i, Some((slot, record))),
                    None => self.visit_moved(keys[i], |found| f(i, found)),
                }
            },
        );
    }

    /// Locks a key that has moved, or was removed and added again, since it was looked up.
    #[cold]
    #[inline(never)]
    fn visit_moved<'a>(&'a self, key: u64, f: impl FnOnce(Option<(Slot<'a>, Record<'a>)>)) {
        f(self.lock(key).map(|slot| {
            let record = || {
                self.chunks()
                    .known_record(slot.row().into(), &self.geometry)
            };
            let record = own(self.arena.space().learning(record));
            (slot, record)
        }));
    }

    /// Lends a row to `f` and makes it live. Says whether it was new.
    #[inline(always)]
    fn edit(&self, slot: &mut Slot<'_>, record: Record<'_>, f: impl FnOnce(RowMut<'_>)) -> bool {
        let stored = slot.counters();
        let (mut counters, is_new) = (stored.unwrap_or_default(), stored.is_none());
        record.edit(&self.geometry, slot.guard(), |weights, state, _| {
            f(RowMut {
                weights,
                state,
                counters: &mut counters,
                is_new,
            });
        });
        slot.publish(counters);
        is_new
    }

    pub(super) fn remove(&self, keys: &[u64]) -> u64 {
        let mut removed = Tally(&self.len, 0);
        let mut seen = Sightings::new();
        for turn in keys.chunks(REMOVALS_A_TURN) {
            for block in turn.chunks(BLOCK) {
                own(self.index().look_up(block, &mut seen));
                for (&key, sighting) in block.iter().zip(&seen) {
                    let hint = sighting.hint();
                    let slot =
                        hint.map_or_else(|| self.lock(key), |hint| self.lock_near(key, hint));
                    if let Some(mut slot) = slot.filter(|slot| slot.counters().is_some()) {
                        slot.hide(self.tickets.abandon(key));
                        removed.1 -= 1;
                    }
                }
            }
            self.growth.lock().note_garbage(self.table());
        }
        removed.1.unsigned_abs()
    }

    pub(super) fn retain(&self, mut keep: impl FnMut(u64, Counters) -> bool) -> u64 {
        let mut removed = Tally(&self.len, 0);
        let (mut page, mut cursor) = (Listing::default(), Some(0));
        while let Some(from) = cursor {
            cursor = self.list(from, usize::MAX, &mut page);
            for (&key, &hint) in page.keys.iter().zip(&page.hints) {
                if let Some(mut slot) = self.lock_near(key, hint)
                    && slot.counters().is_some_and(|counters| !keep(key, counters))
                {
                    slot.hide(self.tickets.abandon(key));
                    removed.1 -= 1;
                }
            }
            self.growth.lock().note_garbage(self.table());
        }
        removed.1.unsigned_abs()
    }

    /// Lends out about `max_rows` rows in the order of their hashes, from the hash `cursor` on, and
    /// calls `unlocked` after each. Splits do not change that order, so no row comes twice.
    pub(super) fn walk<T>(
        &self,
        mut cursor: u64,
        mut max_rows: usize,
        context: &mut T,
        mut locked: impl FnMut(&mut T, u64, RowMut<'_>),
        mut unlocked: impl FnMut(&mut T, u64),
    ) -> Option<u64> {
        let mut page = Listing::default();
        while max_rows > 0 {
            let next = self.list(cursor, max_rows, &mut page);
            self.visit(&page.keys, &page.hints, |i, found| {
                if let Some((mut slot, record)) =
                    found.filter(|(slot, _)| slot.counters().is_some())
                {
                    self.edit(&mut slot, record, |row| locked(context, page.keys[i], row));
                    drop(slot);
                    unlocked(context, page.keys[i]);
                }
            });
            // An empty page counts as a row, so that a call ends soon in an emptied table too.
            max_rows = max_rows.saturating_sub(page.keys.len().max(1));
            cursor = next?;
        }
        Some(cursor)
    }

    /// Lists the first `max_rows` keys of one page whose hashes are `cursor` or more. Returns the
    /// next cursor.
    fn list(&self, cursor: u64, max_rows: usize, page: &mut Listing) -> Option<u64> {
        let Listing { found, keys, hints } = page;
        found.clear();
        let mut next = self.growth.lock().list(self.table(), cursor, |key, hint| {
            let hash = hash(self.seed, key);
            if hash >= cursor {
                found.push((hash, key, hint));
            }
        });
        if found.len() > max_rows {
            // Keys with equal hashes go together, since no cursor lies between them.
            let (_, &mut (last, ..), _) = found.select_nth_unstable_by_key(max_rows - 1, |f| f.0);
            found.retain(|&(hash, ..)| hash <= last);
            next = last.checked_add(1);
        }
        keys.clear();
        keys.extend(found.iter().map(|&(_, key, _)| key));
        hints.clear();
        hints.extend(found.iter().map(|&(.., hint)| hint));
        next
    }
}

/// Keys of one page.
#[derive(Default)]
struct Listing {
    found: Vec<(u64, u64, Hint)>,
    keys: Vec<u64>,
    hints: Vec<Hint>,
}
