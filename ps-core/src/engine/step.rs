//! The global step, for readers that take no lock on the roster.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;

#[derive(Default)]
pub(super) struct GlobalStep {
    step: AtomicU64,
    /// All that has been added. A load sets the step, and leaves this.
    total: AtomicU64,
    /// Held to change either, and to read both.
    changing: Mutex<()>,
}

impl GlobalStep {
    pub fn get(&self) -> u64 {
        self.step.load(SeqCst)
    }

    /// It includes every advance that any thread has seen in the step.
    pub fn total(&self) -> u64 {
        self.total.load(SeqCst)
    }

    pub fn read_with_total(&self) -> (u64, u64) {
        let _changing = self.changing.lock();
        (self.get(), self.total())
    }

    pub fn advance(&self, by: u64) {
        let _changing = self.changing.lock();
        self.total.fetch_add(by, SeqCst);
        self.step.fetch_add(by, SeqCst);
    }

    /// Returns what it was.
    pub fn replace(&self, step: u64) -> u64 {
        let _changing = self.changing.lock();
        self.step.swap(step, SeqCst)
    }
}
