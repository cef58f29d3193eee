//! The atomics, locks and waits of the store, which loom replaces in the models.

#[cfg(all(loom, test))]
pub(crate) use modelled::*;
#[cfg(not(all(loom, test)))]
pub(crate) use real::*;
pub(crate) use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Whether this is a build for loom, whose tables are tiny so that a few keys make them split.
pub(crate) const MODELLED: bool = cfg!(all(loom, test));

/// An acquiring load. Only relaxed loads are defined on read-only memory, hence the fence.
#[inline(always)]
pub(crate) fn acquire(word: &AtomicU64) -> u64 {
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
    pub(crate) use loom::sync::atomic::fence;
    use loom::sync::atomic::{self, Ordering};

    /// Loom tries every store that a load could see. Leaving out relaxed stores that change nothing
    /// saves most of that, and hides no value.
    macro_rules! word {
        ($name:ident, $int:ty) => {
            pub(crate) struct $name(atomic::$name, std::sync::atomic::$name);

            impl $name {
                pub(crate) fn new(value: $int) -> Self {
                    Self(atomic::$name::new(value), value.into())
                }

                pub(crate) fn load(&self, order: Ordering) -> $int {
                    self.0.load(order)
                }

                pub(crate) fn store(&self, value: $int, order: Ordering) {
                    if self.1.swap(value, Ordering::Relaxed) != value || order != Ordering::Relaxed
                    {
                        self.0.store(value, order);
                    }
                }
            }
        };
    }
    word!(AtomicU32, u32);
    word!(AtomicU64, u64);

    impl AtomicU32 {
        pub(crate) fn compare_exchange(
            &self,
            old: u32,
            new: u32,
            success: Ordering,
            failure: Ordering,
        ) -> Result<u32, u32> {
            let result = self.0.compare_exchange(old, new, success, failure);
            result.inspect(|_| self.1.store(new, Ordering::Relaxed))
        }
    }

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
