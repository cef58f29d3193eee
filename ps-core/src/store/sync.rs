//! The atomics, locks and waits of the store, which loom replaces in the models.

#[cfg(all(loom, test))]
pub(super) use modelled::*;
#[cfg(not(all(loom, test)))]
pub(super) use real::*;
pub(super) use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Whether this is a build for loom, whose tables are tiny so that a few keys make them split.
pub(super) const MODELLED: bool = cfg!(all(loom, test));

/// An acquiring load. Only relaxed loads are defined on read-only memory, hence the fence.
#[inline(always)]
pub(super) fn acquire(word: &AtomicU64) -> u64 {
    let value = word.load(Relaxed);
    fence(Acquire);
    value
}

#[cfg(not(all(loom, test)))]
mod real {
    pub(crate) use parking_lot::Mutex;
    pub(crate) use std::hint::spin_loop;
    pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, fence};

    /// Waits a moment for a lock whose holder may have lost its core.
    pub(crate) fn back_off(attempt: u32) {
        match attempt {
            0..128 => spin_loop(),
            128..256 => std::thread::yield_now(),
            _ => std::thread::sleep(std::time::Duration::from_micros(50)),
        }
    }
}

#[cfg(all(loom, test))]
mod modelled {
    pub(crate) use loom::hint::spin_loop;
    pub(crate) use loom::sync::atomic::{AtomicU32, AtomicU64, fence};

    pub(crate) fn back_off(_attempt: u32) {
        loom::thread::yield_now();
    }

    pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub(crate) fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }
}
