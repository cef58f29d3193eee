//! One cache line of the index: three slots, and the version that covers them and their rows.
//!
//! ```text
//! 0         4            16             40                  64
//! | version | 3 row ids  | 3 keys       | 3 counter pairs   |
//! ```
//!
//! The version's flags say which slots are live, and whether a key has overflowed to the next
//! bucket. A slot that has a row but is not live is *hidden*: reserved and not yet written, or
//! removed and not yet swept. In place of counters it holds the newest ticket that may need it.

use crate::Counters;
use crate::space::Line;
use crate::sync::{AtomicU64, Relaxed};
use crate::version::{Guard, Version};

pub(crate) const SLOTS: usize = 3;
const LIVE_MASK: u32 = (1 << SLOTS) - 1;
pub(crate) const OVERFLOWED: u32 = 1 << SLOTS;
/// The row id of an empty slot.
pub(crate) const NO_ROW: u32 = u32::MAX;

/// A private copy of a slot.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub(crate) key: u64,
    pub(crate) row: u32,
    pub(crate) is_live: bool,
    /// Counters if it is live, otherwise a ticket.
    pub(crate) payload: u64,
}

impl Entry {
    pub(crate) const EMPTY: Self = Self {
        key: 0,
        row: NO_ROW,
        is_live: false,
        payload: 0,
    };

    /// Those of a live one.
    pub(crate) fn counters(self) -> Counters {
        counters_in(self.payload)
    }
}

#[inline(always)]
fn counters_in(payload: u64) -> Counters {
    Counters {
        last_step: payload as u32,
        pushes: (payload >> 32) as u32,
        written_us: 0,
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Bucket<'a>(pub(crate) Line<'a>);

impl<'a> Bucket<'a> {
    #[inline(always)]
    pub(crate) fn version(self) -> Version<'a> {
        Version(self.0.words().u32(0))
    }

    #[inline(always)]
    pub(crate) fn row(self, slot: usize) -> u32 {
        self.0.words().u32(1 + slot).load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn key(self, slot: usize) -> u64 {
        self.0.words().u64(2 + slot).load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn payload(self, slot: usize) -> u64 {
        self.0.words().u64(5 + slot).load(Relaxed)
    }

    #[inline(always)]
    fn set_payload(self, slot: usize, payload: u64) {
        self.0.words().u64(5 + slot).store(payload, Relaxed);
    }

    pub(crate) fn entry(self, slot: usize, flags: u32) -> Entry {
        let (key, row, payload) = (self.key(slot), self.row(slot), self.payload(slot));
        Entry {
            key,
            row,
            is_live: flags & 1 << slot != 0,
            payload,
        }
    }

    /// Writes all of a slot but its flag. The bucket is locked, or nobody can reach it yet.
    pub(crate) fn write(self, slot: usize, entry: Entry) {
        self.0.words().u32(1 + slot).store(entry.row, Relaxed);
        self.0.words().u64(2 + slot).store(entry.key, Relaxed);
        self.set_payload(slot, entry.payload);
    }

    /// A bit for each slot that holds `key`, without a branch to mispredict.
    #[inline(always)]
    fn matches(self, key: u64) -> u32 {
        let bit = |slot| u32::from(self.key(slot) == key) << slot;
        bit(0) | bit(1) | bit(2)
    }

    #[inline(always)]
    pub(crate) fn find_live(self, key: u64, flags: u32) -> Option<usize> {
        let found = self.matches(key) & flags & LIVE_MASK;
        (found != 0).then(|| found.trailing_zeros() as usize)
    }

    /// The row of `key` if it is live here, and else [`NO_ROW`], without a branch.
    #[inline(always)]
    pub(crate) fn live_row(self, key: u64, flags: u32) -> u32 {
        use std::hint::select_unpredictable as select;
        // Empty slots come last and a key has one slot, so the first match is the only real one.
        let (mut row, mut live) = (NO_ROW, 0);
        for slot in (0..SLOTS).rev() {
            let is_match = self.key(slot) == key;
            row = select(is_match, self.row(slot), row);
            live = select(is_match, 1 << slot, live);
        }
        select(flags & live != 0, row, NO_ROW)
    }

    /// The slot of `key`, live or hidden.
    #[inline(always)]
    pub(crate) fn find(self, key: u64) -> Option<usize> {
        // Empty slots come last, so a match on an empty slot's key hides no real one.
        let slot = self.matches(key).trailing_zeros() as usize;
        (slot < SLOTS && self.row(slot) != NO_ROW).then_some(slot)
    }

    pub(crate) fn find_empty(self) -> Option<usize> {
        (0..SLOTS).find(|&slot| self.row(slot) == NO_ROW)
    }

    /// Locks the slot of `key`, if it is in this bucket.
    #[inline(always)]
    pub(crate) fn lock(self, key: u64) -> Option<Slot<'a>> {
        let guard = self.version().lock();
        self.find(key).map(|slot| Slot {
            bucket: self,
            slot,
            guard,
        })
    }

    /// The slot that has `row`, if any has.
    #[inline(always)]
    pub(crate) fn slot_of_row(self, row: u32) -> usize {
        std::hint::select_unpredictable(self.row(2) == row, 2, usize::from(self.row(1) == row))
    }

    /// The counters of a live slot.
    #[inline(always)]
    pub(crate) fn counters(self, slot: usize) -> StoredCounters<'a> {
        StoredCounters(self.0.words().u64(5 + slot))
    }
}

/// A live slot's counters, which are changed under its lock.
#[derive(Clone, Copy)]
pub(crate) struct StoredCounters<'a>(&'a AtomicU64);

impl StoredCounters<'_> {
    #[inline(always)]
    pub(crate) fn load(self) -> Counters {
        counters_in(self.0.load(Relaxed))
    }

    #[inline(always)]
    pub(crate) fn store(
        self,
        Counters {
            last_step, pushes, ..
        }: Counters,
    ) {
        self.0
            .store(u64::from(last_step) | u64::from(pushes) << 32, Relaxed);
    }
}

/// A locked slot that has a row.
pub(crate) struct Slot<'a> {
    bucket: Bucket<'a>,
    slot: usize,
    guard: Guard<'a>,
}

impl<'a> Slot<'a> {
    #[inline(always)]
    pub(crate) fn guard(&mut self) -> &mut Guard<'a> {
        &mut self.guard
    }

    #[inline(always)]
    pub(crate) fn row(&self) -> u32 {
        self.bucket.row(self.slot)
    }

    /// Gives it another row, which has been filled.
    pub(crate) fn set_row(&mut self, row: u32) {
        self.bucket.0.words().u32(1 + self.slot).store(row, Relaxed);
    }

    /// `None` if the slot is hidden.
    #[inline(always)]
    pub(crate) fn counters(&self) -> Option<Counters> {
        let counters = self.bucket.counters(self.slot).load();
        (self.guard.flags() & 1 << self.slot != 0).then_some(counters)
    }

    /// Makes the slot live.
    #[inline(always)]
    pub(crate) fn publish(&mut self, counters: Counters) {
        self.bucket.counters(self.slot).store(counters);
        self.guard.set_flags(self.guard.flags() | 1 << self.slot);
    }

    /// Hides the slot, and keeps it for the reservations up to `ticket`.
    pub(crate) fn hide(&mut self, ticket: u64) {
        self.bucket.set_payload(self.slot, ticket);
        self.guard.set_flags(self.guard.flags() & !(1 << self.slot));
    }

    /// Keeps a hidden slot for the reservation with `ticket` too.
    pub(crate) fn keep_for(&mut self, ticket: u64) {
        if self.counters().is_none() {
            self.hide(self.bucket.payload(self.slot).max(ticket));
        }
    }
}
