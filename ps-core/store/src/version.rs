//! The word that is both a lock for writers and a version for readers.
//!
//! ```text
//! 31                5 4     1   0
//! | count of changes | flags | locked |
//! ```
//!
//! A reader takes a [`Snapshot`], copies, and keeps the copy only if the snapshot still holds.

use crate::sync::{Acquire, AtomicU32, Relaxed, Release, back_off, fence};

const LOCKED: u32 = 1;
const FLAGS_SHIFT: u32 = 1;
const FLAGS_MASK: u32 = 0b1111;
const CHANGE: u32 = 1 << 5;

#[derive(Clone, Copy)]
pub(crate) struct Version<'a>(pub(crate) &'a AtomicU32);

impl<'a> Version<'a> {
    /// Sets up a word that nobody can reach yet.
    pub(crate) fn init(self, flags: u32) {
        self.0.store(flags << FLAGS_SHIFT, Relaxed);
    }

    #[inline(always)]
    pub(crate) fn as_ptr(self) -> *const AtomicU32 {
        self.0
    }

    #[inline(always)]
    pub(crate) fn snapshot(self) -> Snapshot<'a> {
        let value = self.0.load(Relaxed);
        // Pairs with the store that unlocks.
        fence(Acquire);
        Snapshot {
            word: self.0,
            value,
        }
    }

    /// The snapshot whose [`value`](Snapshot::value) was kept.
    #[inline(always)]
    pub(crate) fn as_seen(self, value: u32) -> Snapshot<'a> {
        Snapshot {
            word: self.0,
            value,
        }
    }

    #[inline(always)]
    pub(crate) fn lock(self) -> Guard<'a> {
        let value = self.try_lock().unwrap_or_else(|| self.wait_and_lock());
        // Pairs with the fence in `Snapshot::holds`: who sees a write also sees the lock.
        fence(Release);
        Guard {
            word: self.0,
            next: value.wrapping_add(CHANGE),
        }
    }

    /// Locks it if it still has the unlocked `value`.
    #[inline(always)]
    pub(crate) fn lock_if_at(self, value: u32) -> Option<Guard<'a>> {
        self.0
            .compare_exchange(value, value | LOCKED, Acquire, Relaxed)
            .ok()?;
        fence(Release);
        Some(Guard {
            word: self.0,
            next: value.wrapping_add(CHANGE),
        })
    }

    #[inline(always)]
    fn try_lock(self) -> Option<u32> {
        let value = self.0.load(Relaxed);
        if value & LOCKED != 0 {
            return None;
        }
        self.0
            .compare_exchange(value, value | LOCKED, Acquire, Relaxed)
            .ok()
    }

    #[cold]
    fn wait_and_lock(self) -> u32 {
        let mut attempt = 0;
        loop {
            back_off(attempt);
            attempt = attempt.saturating_add(1);
            if let Some(value) = self.try_lock() {
                return value;
            }
        }
    }
}

/// A version as a reader saw it.
#[derive(Clone, Copy)]
pub(crate) struct Snapshot<'a> {
    word: &'a AtomicU32,
    value: u32,
}

impl Snapshot<'_> {
    #[inline(always)]
    pub(crate) fn value(self) -> u32 {
        self.value
    }

    #[inline(always)]
    pub(crate) fn flags(self) -> u32 {
        self.value >> FLAGS_SHIFT & FLAGS_MASK
    }

    #[inline(always)]
    pub(crate) fn is_locked(self) -> bool {
        self.value & LOCKED != 0
    }

    /// Whether no writer has touched anything that was read since the snapshot.
    #[inline(always)]
    pub(crate) fn holds(self) -> bool {
        fence(Acquire);
        self.word.load(Relaxed) == self.value && !self.is_locked()
    }
}

/// Holds the lock. Dropping it, in a panic too, publishes the flags and a new version.
pub(crate) struct Guard<'a> {
    word: &'a AtomicU32,
    next: u32,
}

impl Guard<'_> {
    #[inline(always)]
    pub(crate) fn flags(&self) -> u32 {
        self.next >> FLAGS_SHIFT & FLAGS_MASK
    }

    #[inline(always)]
    pub(crate) fn set_flags(&mut self, flags: u32) {
        self.next = self.next & !(FLAGS_MASK << FLAGS_SHIFT) | flags << FLAGS_SHIFT;
    }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.word.store(self.next, Release);
    }
}
