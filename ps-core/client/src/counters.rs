//! A client's counts of its own work.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// What a client has done since it connected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct ClientStats {
    /// Pulls and lookups, one for each table in a call.
    pub pulls: u64,
    /// The keys in them.
    pub pulled_keys: u64,
    /// Batches of keys read from a server's memory, without a request.
    pub mapped_reads: u64,
    /// Batches that a server had to serve after a mapped read gave up.
    pub mapped_fallbacks: u64,
    /// Pushes, one for each table in a call.
    pub pushes: u64,
    /// The keys in them.
    pub pushed_keys: u64,
    /// Requests sent. One call can make several.
    pub requests: u64,
    /// The bytes of those requests.
    pub request_bytes: u64,
    /// Broken connections that were resumed.
    pub reconnects: u64,
    /// Times that a server was silent past the deadline.
    pub timeouts: u64,
}

#[derive(Default)]
pub(crate) struct Counters {
    /// Whether each link is connected over shared memory, for readers that take no lock.
    pub is_local: Vec<AtomicBool>,
    /// For them too: the streamed pushes in flight, and whether one has failed unreported.
    pub streaming: AtomicU64,
    pub has_late_failure: AtomicBool,
    pub pulls: AtomicU64,
    pub pulled_keys: AtomicU64,
    pub mapped_reads: AtomicU64,
    pub mapped_fallbacks: AtomicU64,
    pub pushes: AtomicU64,
    pub pushed_keys: AtomicU64,
    pub requests: AtomicU64,
    pub request_bytes: AtomicU64,
    pub reconnects: AtomicU64,
    pub timeouts: AtomicU64,
}

impl Counters {
    pub fn new(servers: usize) -> Self {
        Self {
            is_local: (0..=servers).map(|_| false.into()).collect(),
            ..Self::default()
        }
    }

    pub fn snapshot(&self) -> ClientStats {
        ClientStats {
            pulls: self.pulls.load(Relaxed),
            pulled_keys: self.pulled_keys.load(Relaxed),
            mapped_reads: self.mapped_reads.load(Relaxed),
            mapped_fallbacks: self.mapped_fallbacks.load(Relaxed),
            pushes: self.pushes.load(Relaxed),
            pushed_keys: self.pushed_keys.load(Relaxed),
            requests: self.requests.load(Relaxed),
            request_bytes: self.request_bytes.load(Relaxed),
            reconnects: self.reconnects.load(Relaxed),
            timeouts: self.timeouts.load(Relaxed),
        }
    }
}
