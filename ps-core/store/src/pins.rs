//! The keys of one shard that must stay in memory, and the lock under which its rows move to or from disk.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use sparsewire_transport::fork::Origin;

pub(crate) struct Pins(Mutex<Moves>, Origin);

/// The right to move a shard's rows. No key is pinned meanwhile.
#[derive(Default)]
pub(crate) struct Moves {
    /// Each pin's number, its keys, and whether they are sorted.
    pins: Vec<(u64, Vec<u64>, bool)>,
    last_pin: u64,
    /// It rises when records on disk change or go, other than by a move.
    pub(crate) rewrites: u64,
    /// A hash of the page whose coldest rows go next.
    pub(crate) hand: u64,
}

/// Keeps some keys' rows from going to disk until it is dropped.
pub(crate) struct Pin(Arc<Pins>, u64);

impl Pins {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::default(), Origin::current()))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Moves> {
        self.0.lock()
    }

    /// Returns [`Moves::rewrites`] too.
    pub(crate) fn pin(self: &Arc<Self>, keys: &[u64]) -> (Pin, u64) {
        let (keys, moves) = (keys.to_vec(), &mut *self.lock());
        moves.last_pin += 1;
        moves.pins.push((moves.last_pin, keys, false));
        (Pin(self.clone(), moves.last_pin), moves.rewrites)
    }
}

impl Moves {
    pub(crate) fn is_pinned(&mut self, key: u64) -> bool {
        self.pins.iter_mut().any(|(_, keys, is_sorted)| {
            if !std::mem::replace(is_sorted, true) {
                keys.sort_unstable();
            }
            keys.binary_search(&key).is_ok()
        })
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if !self.0.1.is_inherited() {
            self.0.lock().pins.retain(|pin| pin.0 != self.1);
        }
    }
}
