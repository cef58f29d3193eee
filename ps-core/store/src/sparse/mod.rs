//! The server's side of a sparse table.
//!
//! Each shard has its own buckets, growth and tickets. Locks are taken in the order compaction, moves,
//! `freeing`, growth, chunks, bucket, tickets. So writers of different shards never wait for each other.

mod compact;
mod disk;
mod scan;
mod shed;

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64};

use crossbeam::utils::CachePadded;
use parking_lot::{RwLock, RwLockReadGuard};

use self::compact::Compaction;
use self::disk::Tier;
pub(crate) use self::scan::Copies;
use crate::arena::Arena;
use crate::bucket::{Bucket, Slot};
use crate::chunks::{ChunkList, Chunks, Geometry, Shape, Tags};
use crate::growth::{Context, Growth};
use crate::header::BlockRef;
use crate::index::{Hint, Index, hash};
use crate::lookup::Lookups;
use crate::prefetch::{BLOCK, prefetch};
use crate::records::{Edit, Record, Shaped, visit_records};
use crate::reservation::{Reservation, Tickets};
use crate::space::own;
use crate::sync::{Mutex, Relaxed};
use crate::{OutOfMemory, RowMut, RowsError};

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
    /// Held alone while memory goes back to the pool. Whoever looks at the index without a ticket, or at tags
    /// without their bucket's lock, shares it.
    freeing: CachePadded<RwLock<()>>,
    compaction: parking_lot::Mutex<Option<Compaction>>,
    /// The rows that have left memory since the last compaction.
    departures: AtomicU64,
    tier: Option<Tier>,
}

struct Shard {
    tickets: Arc<Tickets>,
    growth: Mutex<Growth>,
    /// Its rows, in memory or on disk. A batch adds its new ones when it ends, so a removal can make this negative for a moment.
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
        let (chunks, sharding) = (ChunkList::new(&arena, &geometry)?.into(), geometry.sharding);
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
            .open(arena.address.generation, &geometry, seed);
        let spill = arena.pool.tenants.spill.get().cloned();
        Ok(Self {
            tier: spill.map(|spill| Tier::new(spill, shards.len())),
            freeing: CachePadded::default(),
            compaction: None.into(),
            departures: 0.into(),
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

    #[inline]
    fn tags(&self) -> Tags<'_> {
        Tags::of(&self.arena, &self.geometry)
    }

    /// Keeps all its memory from going back to the pool.
    #[inline]
    pub(crate) fn hold(&self) -> RwLockReadGuard<'_, ()> {
        self.freeing.read()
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
        if let Some(mut slot) = self.lock(key).filter(|slot| slot.counters().is_some()) {
            self.edit(&mut slot, f);
        }
    }

    pub(crate) fn is_in_memory(&self, key: u64) -> bool {
        let _held = self.hold();
        match self.index().find(key, |_| Ok(())) {
            Ok(found) => found.is_some(),
            Err(_) => self.lock(key).is_some_and(|slot| slot.counters().is_some()),
        }
    }

    pub(crate) fn fetch_buckets(&self, keys: &[u64]) {
        let (_held, mut seen) = (self.hold(), Lookups::new());
        for block in keys.chunks(BLOCK) {
            own(self.index().look_up(block, &mut seen));
        }
    }

    pub(crate) fn reserve(
        &self,
        keys: &[u64],
        reservation: &mut Reservation,
    ) -> Result<(), RowsError> {
        let shard = self.shard_of_all(keys);
        reservation.cancel();
        let pin = self.keep_in_memory(shard, keys)?;
        self.reserve_slots(shard, keys, reservation)?;
        reservation.pin = pin;
        Ok(())
    }

    fn reserve_slots(
        &self,
        shard: usize,
        keys: &[u64],
        reservation: &mut Reservation,
    ) -> Result<(), RowsError> {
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
        self.free_retired(shard);
        self.claim(shard, keys, reservation, ticket)
            .inspect_err(|_| reservation.cancel())
    }

    fn claim(
        &self,
        shard: usize,
        keys: &[u64],
        reservation: &mut Reservation,
        ticket: u64,
    ) -> Result<(), RowsError> {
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
                && let Err(refusal) = self.find_room(error, shard, (!lacks_rows).then(|| keys[absent[0]]))
                // Another thread may have sent the last cold rows to disk.
                && !(lacks_rows && self.shards[shard].growth.lock().has_row())
            {
                return Err(refusal);
            }
        }
        Ok(())
    }

    /// At the memory limit, has other shards give up to `count` spare rows. Says whether there were any.
    #[cold]
    fn borrow_rows(&self, shard: usize, count: usize) -> bool {
        let mut others = (0..self.shards.len()).filter(|&other| other != shard);
        others.any(|other| {
            let (context, mut growth) = (self.context(other), self.shards[other].growth.lock());
            growth.note_garbage(context);
            growth.give_rows(context, count)
        })
    }

    /// Refuses keys that cannot fit, before they take what is left from other tables.
    pub(crate) fn check_room(
        &self,
        keys: impl ExactSizeIterator<Item = u64>,
    ) -> Result<(), OutOfMemory> {
        let (pool, row_bytes) = (&self.arena.pool, self.geometry.row_bytes());
        let bytes = (keys.len() as u64).saturating_mul(row_bytes);
        if (self.tier.is_some() && bytes <= pool.limit_bytes()) || pool.has_room(bytes) {
            return Ok(());
        }
        let spare_rows = |shard: usize| {
            let mut growth = self.shards[shard].growth.lock();
            growth.note_garbage(self.context(shard));
            growth.spare_rows()
        };
        let check = |rows: usize| {
            let spare = (0..self.shards.len()).map(spare_rows).sum::<usize>();
            let lacking = rows.saturating_sub(spare + self.chunks.lock().spare.len());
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
        new.extend(keys.filter(|&key| !self.is_in_memory(key) && self.lock(key).is_none()));
        new.sort_unstable();
        new.dedup();
        loop {
            match check(new.len()) {
                Err(error) if pool.reclaim(error.needed_bytes) => {}
                result => return result,
            }
        }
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

    fn begin_update(&self, keys: &[u64], reservation: &mut Reservation) -> Tally<'_> {
        let shard = &self.shards[self.shard_of_all(keys)];
        let is_reserved =
            reservation.is_open_for(&shard.tickets) && reservation.hints.len() == keys.len();
        assert!(
            is_reserved,
            "an update needs the reservation that was reserved for its keys"
        );
        if self.geometry.layout.is_dated {
            // The loop for usual rows knows nothing of dates.
            let tags = self.tags();
            for hint in &mut reservation.hints {
                hint.version = 0;
                prefetch(tags.date(hint.row));
            }
        }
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
        let mut slot = self
            .lock_near(key, hint)
            .expect("an update has the keys that were reserved");
        added.1 += i64::from(self.edit(&mut slot, f));
    }

    #[inline(always)]
    fn record(&self, row: u32) -> Record<'_, &Shape> {
        let record = || Record::of(&self.chunks(), row.into(), &self.geometry.shape);
        own(self.arena.space().learning(record))
    }

    /// Lends a row to `f` and makes it live. Says whether it was new.
    #[inline(always)]
    fn edit(&self, slot: &mut Slot<'_>, f: impl FnOnce(RowMut<'_>)) -> bool {
        let (row, stored) = (slot.row(), slot.counters());
        let (mut counters, is_new) = (stored.unwrap_or_default(), stored.is_none());
        let date = self.geometry.layout.is_dated.then(|| self.tags().date(row));
        if let Some(date) = date.filter(|_| !is_new) {
            counters.written_us = date.load(Relaxed);
        }
        self.record(row).edit(slot.guard(), |weights, state, _| {
            f(RowMut {
                weights,
                state,
                counters: &mut counters,
                is_new,
            })
        });
        date.inspect(|date| date.store(counters.written_us, Relaxed));
        if is_new && self.tier.is_some() {
            let now = self.arena.pool.tenants.clock.load(Relaxed);
            self.tags().heat(row).store(now, Relaxed);
        }
        slot.publish(counters);
        is_new
    }

    pub(crate) fn remove(&self, keys: &[u64]) -> u64 {
        let number = self.shard_of_all(keys);
        let shard = &self.shards[number];
        let mut removed = Tally(&shard.len, 0);
        let mut seen = Lookups::new();
        for turn in keys.chunks(REMOVALS_A_TURN) {
            let (_moves, on_disk) = self.remove_from_disk(number, turn);
            let (_held, before) = (self.hold(), removed.1);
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
            self.departures
                .fetch_add(before.abs_diff(removed.1), Relaxed);
            removed.1 -= on_disk as i64;
            shard.growth.lock().note_garbage(self.context(number));
        }
        removed.1.unsigned_abs()
    }
}
