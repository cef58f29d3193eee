//! How a backend wakes whoever waits for one of its links.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;

use crate::lock::Mutex;

/// Tells a link's owner, be it a poller or a blocked call, to look at the link again.
#[derive(Clone, Debug, Default)]
pub struct Notifier(Arc<Inner>);

#[derive(Debug, Default)]
struct Inner {
    armed: AtomicBool,
    /// A poller, and a blocked call for each direction.
    wakers: Mutex<[Option<Waker>; 3]>,
}

impl Notifier {
    /// Call this, from any thread, *after* making a record, room or a failure visible to the link.
    /// While the owner is attending to the link anyway, it costs one atomic operation.
    pub fn notify(&self) {
        // Pairs with the swap in `arm`: the later of the two sees what preceded the earlier.
        if self.0.armed.swap(false, Ordering::AcqRel) {
            let wakers = self.0.wakers.lock();
            wakers.iter().flatten().for_each(Waker::wake_by_ref);
        }
    }

    pub(crate) fn arm(&self) {
        self.0.armed.swap(true, Ordering::AcqRel);
    }

    pub(crate) fn set_waker(&self, slot: usize, waker: Option<Waker>) {
        self.0.wakers.lock()[slot] = waker;
    }
}
