//! The server's side of a sparse table.
//!
//! Each shard has its own buckets, growth and tickets, whose locks are taken in the order growth,
//! bucket, tickets. So writers of different shards never wait for each other.

use std::sync::Arc;
use std::sync::atomic::AtomicI64;

use crossbeam::utils::CachePadded;

use crate::arena::Arena;
use crate::bucket::{Bucket, Slot};
use crate::chunks::{ChunkList, Chunks, Geometry};
use crate::growth::{Context, Growth};
use crate::header::BlockRef;
use crate::index::{Hint, Index, hash, prefix};
use crate::lookup::Lookups;
use crate::prefetch::BLOCK;
use crate::records::{Edit, Record, Shaped, visit_records};
use crate::reservation::{Reservation, Tickets};
use crate::space::own;
use crate::sync::{Mutex, Relaxed};
use crate::{Counters, OutOfMemory, RowMut};

/// How many keys get slots before other threads have a turn at the growth lock.
const CLAIMS_A_TURN: usize = 128;
/// How many keys are removed before their pages are told, which bounds the list of them.
const REMOVALS_A_TURN: usize = 4096;

pub(crate) struct Sparse {
    pub(crate) arena: Arena,
    pub(crate) geometry: Geometry,
    seed: u64,
    chunks: parking_lot::Mutex<ChunkList>,
    shards: Vec<CachePadded<Shard>>,
}

struct Shard {
    tickets: Arc<Tickets>,
    growth: Mutex<Growth>,
    /// A batch adds its new rows when it ends, so a removal can make this negative for a moment.
    len: AtomicI64,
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
    pub(crate) fn new(arena: Arena, geometry: Geometry, seed: u64) -> Result<Self, OutOfMemory> {
        // Spread, so that tables with neighbouring seeds do not merely swap neighbouring keys.
        let seed = hash(0x5eed_0f1d_8a11_c0de, seed);
        let (chunks, sharding) = (ChunkList::new(&arena)?.into(), geometry.sharding);
        if sharding.count() > 1 {
            let list = arena.allocate(8 * sharding.count() as u64)?;
            arena
                .header()
                .set_index(BlockRef::new(list, sharding.log2()));
        }
        let mut shards = Vec::with_capacity(sharding.count());
        for shard in 0..sharding.count() {
            let tickets = Tickets::new();
            let growth = Mutex::new(Growth::new(Context {
                arena: &arena,
                geometry: &geometry,
                tickets: &tickets,
                seed,
                shard,
                chunks: &chunks,
            })?);
            shards.push(CachePadded::new(Shard {
                tickets,
                growth,
                len: 0.into(),
            }));
        }
        arena
            .header()
            .open(arena.address.generation, &geometry, seed, None);
        Ok(Self {
            arena,
            geometry,
            seed,
            chunks,
            shards,
        })
    }

    fn context(&self, shard: usize) -> Context<'_> {
        Context {
            arena: &self.arena,
            geometry: &self.geometry,
            tickets: &self.shards[shard].tickets,
            seed: self.seed,
            shard,
            chunks: &self.chunks,
        }
    }

    #[inline]
    fn shard_of(&self, key: u64) -> usize {
        self.geometry.sharding.of_key(key)
    }

    /// The shard of a batch whose keys all have one.
    #[inline]
    fn shard_of_all(&self, keys: &[u64]) -> usize {
        keys.first().map_or(0, |&key| self.shard_of(key))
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

    pub(crate) fn len(&self) -> u64 {
        self.shards
            .iter()
            .map(|shard| shard.len.load(Relaxed).max(0) as u64)
            .sum()
    }

    /// Locks the slot of `key`, wherever it is.
    #[cold]
    fn lock(&self, key: u64) -> Option<Slot<'_>> {
        let shard = self.shard_of(key);
        let growth = self.shards[shard].growth.lock();
        growth.locate(self.context(shard), key)?.bucket().lock(key)
    }

    #[inline(always)]
    fn lock_near(&self, key: u64, hint: Hint) -> Option<Slot<'_>> {
        self.bucket(hint).lock(key).or_else(|| self.lock(key))
    }

    /// Reads a row under its lock, and says whether it is present.
    pub(crate) fn read_locked(&self, key: u64, out: &mut [f32]) -> bool {
        let slot = self.lock(key).filter(|slot| slot.counters().is_some());
        slot.map(|slot| own(self.chunks().weights(slot.row().into(), out.len())).copy_to(out))
            .is_some()
    }

    /// Lends out a row if it is present.
    pub(crate) fn get(&self, key: u64, f: impl FnOnce(RowMut<'_>)) {
        if let Some(slot) = self.lock(key).filter(|slot| slot.counters().is_some()) {
            self.edit(slot, f);
        }
    }

    pub(crate) fn contains(&self, key: u64) -> bool {
        match self.index().find(key, |_| Ok(())) {
            Ok(found) => found.is_some(),
            Err(_) => self.lock(key).is_some_and(|slot| slot.counters().is_some()),
        }
    }

    pub(crate) fn fetch_buckets(&self, keys: &[u64]) {
        let mut seen = Lookups::new();
        for block in keys.chunks(BLOCK) {
            own(self.index().look_up(block, &mut seen));
        }
    }

    pub(crate) fn reserve(
        &self,
        keys: &[u64],
        reservation: &mut Reservation,
    ) -> Result<(), OutOfMemory> {
        let shard = self.shard_of_all(keys);
        let ticket = reservation.open(&self.shards[shard].tickets);
        let mut seen = Lookups::new();
        for block in keys.chunks(BLOCK) {
            own(self.index().look_up_in(shard, block, &mut seen));
            for lookup in &seen {
                // A key that was not seen is most likely new. Claiming it settles that.
                let hint = lookup.hint();
                if hint.is_none() {
                    reservation.absent.push(reservation.hints.len());
                }
                reservation.hints.push(hint.unwrap_or_default());
            }
        }
        if reservation.absent.is_empty() {
            return Ok(());
        }
        self.claim(shard, keys, reservation, ticket)
            .inspect_err(|_| reservation.cancel())
    }

    fn claim(
        &self,
        shard: usize,
        keys: &[u64],
        reservation: &mut Reservation,
        ticket: u64,
    ) -> Result<(), OutOfMemory> {
        let context = self.context(shard);
        self.shards[shard].growth.lock().note_garbage(context);
        self.check_room(reservation.absent.iter().map(|&i| keys[i]))?;
        let mut absent = &reservation.absent[..];
        while !absent.is_empty() {
            let (turn, mut growth) = (
                &absent[..absent.len().min(CLAIMS_A_TURN)],
                self.shards[shard].growth.lock(),
            );
            growth.prefetch(context, turn.iter().map(|&i| keys[i]));
            let claimed = turn.iter().try_for_each(|&i| {
                assert_eq!(
                    self.shard_of(keys[i]),
                    shard,
                    "a batch's keys have one shard"
                );
                reservation.hints[i] = growth.claim(context, keys[i], ticket)?;
                reservation.claimed.push(keys[i]);
                absent = &absent[1..];
                Ok(())
            });
            let lacks_rows = !growth.has_row();
            drop(growth);
            if let Err(error) = claimed
                && !(lacks_rows && self.borrow_rows(shard, absent.len()))
            {
                return Err(error);
            }
        }
        Ok(())
    }

    /// At the memory limit, moves up to `count` spare rows of other shards to this one. Says whether
    /// there were any.
    #[cold]
    fn borrow_rows(&self, shard: usize, count: usize) -> bool {
        let mut rows = Vec::new();
        for other in (0..self.shards.len()).filter(|&other| other != shard) {
            let (context, mut growth) = (self.context(other), self.shards[other].growth.lock());
            growth.note_garbage(context);
            let lacking = count - rows.len();
            rows.extend(std::iter::from_fn(|| growth.take_spare_row(context)).take(lacking));
        }
        self.shards[shard].growth.lock().adopt(&rows);
        !rows.is_empty()
    }

    /// Refuses keys that cannot fit, before they take what is left from other tables.
    pub(crate) fn check_room(
        &self,
        keys: impl ExactSizeIterator<Item = u64>,
    ) -> Result<(), OutOfMemory> {
        let (pool, row_bytes) = (&self.arena.pool, self.geometry.row_bytes());
        if pool.has_room((keys.len() as u64).saturating_mul(row_bytes)) {
            return Ok(());
        }
        let spare_rows = |shard: usize| {
            let mut growth = self.shards[shard].growth.lock();
            growth.note_garbage(self.context(shard));
            growth.spare_rows()
        };
        let check = |rows: usize| {
            let lacking = rows.saturating_sub((0..self.shards.len()).map(spare_rows).sum());
            match (lacking as u64).saturating_mul(row_bytes) {
                bytes if bytes == 0 || pool.has_room(bytes) => Ok(()),
                bytes => Err(pool.out_of_memory(bytes)),
            }
        };
        if check(keys.len()).is_ok() {
            return Ok(());
        }
        let mut new = Vec::new();
        if new.try_reserve_exact(keys.len()).is_err() {
            return Err(pool.out_of_memory(8 * keys.len() as u64));
        }
        new.extend(keys.filter(|&key| !self.contains(key) && self.lock(key).is_none()));
        new.sort_unstable();
        new.dedup();
        check(new.len())
    }

    #[inline(always)]
    pub(crate) fn update(
        &self,
        shaped: impl Shaped,
        keys: &[u64],
        reservation: &mut Reservation,
        edit: &mut impl Edit,
    ) {
        let mut added = self.begin_update(keys, reservation);
        let (space, chunks, hints) = (
            self.arena.space(),
            self.chunks(),
            &reservation.hints[..keys.len()],
        );
        visit_records(
            space,
            shaped,
            keys.len(),
            |(version, _, _)| version,
            #[inline(always)]
            |i| {
                let (hint, bucket) = (hints[i], Bucket(space.known_line(hints[i].bucket)?));
                let lock = (bucket.version(), hint.version, bucket.counters(hint.slot()));
                Ok((lock, Record::of(&chunks, hint.row.into(), shaped)?))
            },
            #[inline(always)]
            |i, (version, seen, stored), record| {
                // A live slot's flag is in the version, which therefore is not 0.
                let Some(mut guard) = (if seen == 0 {
                    None
                } else {
                    version.lock_if_at(seen)
                }) else {
                    return self
                        .update_anew(keys[i], hints[i], &mut added, &mut |row| edit.any(i, row));
                };
                let mut counters = stored.load();
                record.edit(
                    &mut guard,
                    #[inline(always)]
                    |weights, state, _| {
                        edit.usual(
                            i,
                            RowMut {
                                weights,
                                state,
                                counters: &mut counters,
                                is_new: false,
                            },
                        )
                    },
                );
                stored.store(counters);
            },
        );
        reservation.complete();
    }

    fn begin_update(&self, keys: &[u64], reservation: &Reservation) -> Tally<'_> {
        let shard = &self.shards[self.shard_of_all(keys)];
        let is_reserved =
            reservation.is_open_for(&shard.tickets) && reservation.hints.len() == keys.len();
        assert!(
            is_reserved,
            "an update needs the reservation that was reserved for its keys"
        );
        Tally(&shard.len, 0)
    }

    /// Updates a row that is new, or whose bucket has changed since it was looked up.
    #[cold]
    #[inline(never)]
    fn update_anew(
        &self,
        key: u64,
        hint: Hint,
        added: &mut Tally<'_>,
        f: &mut dyn FnMut(RowMut<'_>),
    ) {
        let slot = self
            .lock_near(key, hint)
            .expect("an update has the keys that were reserved");
        added.1 += i64::from(self.edit(slot, f));
    }

    /// Lends a row to `f` and makes it live. Says whether it was new.
    #[inline(always)]
    fn edit(&self, mut slot: Slot<'_>, f: impl FnOnce(RowMut<'_>)) -> bool {
        let record = || Record::of(&self.chunks(), slot.row().into(), &self.geometry.shape);
        let (record, stored) = (own(self.arena.space().learning(record)), slot.counters());
        let (mut counters, is_new) = (stored.unwrap_or_default(), stored.is_none());
        record.edit(slot.guard(), |weights, state, _| {
            f(RowMut {
                weights,
                state,
                counters: &mut counters,
                is_new,
            })
        });
        slot.publish(counters);
        is_new
    }

    pub(crate) fn remove(&self, keys: &[u64]) -> u64 {
        let number = self.shard_of_all(keys);
        let shard = &self.shards[number];
        let mut removed = Tally(&shard.len, 0);
        let mut seen = Lookups::new();
        for turn in keys.chunks(REMOVALS_A_TURN) {
            for block in turn.chunks(BLOCK) {
                own(self.index().look_up_in(number, block, &mut seen));
                for (&key, lookup) in block.iter().zip(&seen) {
                    assert_eq!(self.shard_of(key), number, "a batch's keys have one shard");
                    let hint = lookup.hint();
                    let slot =
                        hint.map_or_else(|| self.lock(key), |hint| self.lock_near(key, hint));
                    if let Some(mut slot) = slot.filter(|slot| slot.counters().is_some()) {
                        slot.hide(shard.tickets.abandon(key));
                        removed.1 -= 1;
                    }
                }
            }
            shard.growth.lock().note_garbage(self.context(number));
        }
        removed.1.unsigned_abs()
    }

    pub(crate) fn retain(
        &self,
        cursor: u64,
        mut keep: impl FnMut(u64, Counters) -> bool,
    ) -> Option<u64> {
        let (mut page, number) = (Listing::default(), self.shard_at(cursor));
        let shard = &self.shards[number];
        let mut removed = Tally(&shard.len, 0);
        let next = self.list(cursor, usize::MAX, &mut page);
        for (&key, &hint) in page.keys.iter().zip(&page.hints) {
            if let Some(mut slot) = self.lock_near(key, hint)
                && slot.counters().is_some_and(|counters| !keep(key, counters))
            {
                slot.hide(shard.tickets.abandon(key));
                removed.1 -= 1;
            }
        }
        shard.growth.lock().note_garbage(self.context(number));
        next
    }

    /// The first cursor of a shard. A cursor is a shard's number, followed by the top bits of a hash.
    pub(crate) fn start_of(&self, shard: usize) -> u64 {
        (shard as u64).rotate_right(self.geometry.sharding.log2())
    }

    pub(crate) fn position_of(&self, key: u64) -> u64 {
        self.start_of(self.shard_of(key)) | hash(self.seed, key) >> self.geometry.sharding.log2()
    }

    pub(crate) fn shard_at(&self, cursor: u64) -> usize {
        prefix(cursor, self.geometry.sharding.log2())
    }

    /// Lends out about `max_rows` rows of one shard in the order of their hashes, from `cursor` on,
    /// and calls `unlocked` after each. Splits do not change that order, so no row comes twice.
    pub(crate) fn walk<T>(
        &self,
        mut cursor: u64,
        mut max_rows: usize,
        context: &mut T,
        mut locked: impl FnMut(&mut T, u64, RowMut<'_>),
        mut unlocked: impl FnMut(&mut T, u64),
    ) -> Option<u64> {
        let (mut page, shard, shape) = (
            Listing::default(),
            self.shard_at(cursor),
            &self.geometry.shape,
        );
        while max_rows > 0 && self.shard_at(cursor) == shard {
            let next = self.list(cursor, max_rows, &mut page);
            let (Listing { keys, hints, .. }, chunks) = (&page, self.chunks());
            let locate = |i: usize| {
                Ok((
                    self.bucket(hints[i]),
                    Record::of(&chunks, hints[i].row.into(), shape)?,
                ))
            };
            visit_records(
                self.arena.space(),
                shape,
                keys.len(),
                Bucket::version,
                locate,
                |i, _, _| {
                    if let Some(slot) = self
                        .lock_near(keys[i], hints[i])
                        .filter(|slot| slot.counters().is_some())
                    {
                        self.edit(slot, |row| locked(context, keys[i], row));
                        unlocked(context, keys[i]);
                    }
                },
            );
            // An empty page counts as a row, so that a call ends soon in an emptied table too.
            max_rows = max_rows.saturating_sub(page.keys.len().max(1));
            cursor = next?;
        }
        Some(cursor)
    }

    /// Lists the first `max_rows` keys of one page from `cursor` on. Returns the
    /// next cursor.
    fn list(&self, cursor: u64, max_rows: usize, page: &mut Listing) -> Option<u64> {
        let Listing { found, keys, hints } = page;
        found.clear();
        let (shard, bits) = (self.shard_at(cursor), self.geometry.sharding.log2());
        let cursor_of = |hash: u64| self.start_of(shard) | hash >> bits;
        let growth = self.shards[shard].growth.lock();
        let last = growth.list(self.context(shard), cursor << bits, |key, hint| {
            let at = cursor_of(hash(self.seed, key));
            if at >= cursor {
                found.push((at, key, hint));
            }
        });
        drop(growth);
        let mut next = cursor_of(last).checked_add(1);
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
