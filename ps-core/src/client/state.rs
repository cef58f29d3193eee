//! What a client knows of a table, shared by all its handles to it.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::SeqCst};

use crossbeam::atomic::AtomicCell;
use sparsewire_transport::lock::Mutex;

use crate::TableSpec;
use crate::limits::MAX_STAGED;
use crate::placement::Placement;
use crate::store::Address;

/// What a mapped reader needs to know of a table on one server.
#[derive(Clone, Copy)]
pub(super) struct Location {
    /// The number of the [view](super::mapped::View) that the address belongs to.
    pub view: u64,
    pub address: Address,
    /// The seed of the rows that are not stored.
    pub seed: u64,
}

pub(super) struct TableState {
    pub spec: TableSpec,
    pub dim: usize,
    pub placement: Placement,
    /// Its id on each server.
    ids: Vec<AtomicU32>,
    /// A server has restarted, so the ids have to be looked up again.
    pub is_unbound: AtomicBool,
    /// Where it is in each server's memory, once that is known.
    pub locations: Vec<AtomicCell<Option<Location>>>,
    /// Unanswered calls that read it, and that write it.
    pub reads: AtomicUsize,
    pub writes: AtomicUsize,
    /// A thread is in the middle of a synchronous push.
    pub pushing: AtomicBool,
    /// Synchronous pushes begun, and how many of them are known to be applied.
    pub pushed: AtomicU64,
    pub applied: AtomicU64,
    /// The server's claim is this client's, not one thread's.
    pub initialising: Mutex<()>,
}

impl TableState {
    pub fn new(spec: TableSpec, ids: &[u32]) -> Self {
        Self {
            dim: spec.kind.row_len(),
            placement: Placement::new(&spec, ids.len()),
            locations: ids.iter().map(|_| AtomicCell::new(None)).collect(),
            reads: 0.into(),
            writes: 0.into(),
            pushing: false.into(),
            // An earlier client with this rank may have left pushes staged.
            pushed: (if spec.is_sync() { MAX_STAGED as u64 } else { 0 }).into(),
            applied: 0.into(),
            initialising: Mutex::default(),
            spec,
            ids: ids.iter().map(|&id| id.into()).collect(),
            is_unbound: false.into(),
        }
    }

    #[inline]
    pub fn id(&self, server: usize) -> u32 {
        self.ids[server].load(SeqCst)
    }

    pub fn has_ids(&self, ids: &[u32]) -> bool {
        self.ids
            .iter()
            .map(|id| id.load(SeqCst))
            .eq(ids.iter().copied())
    }

    /// Makes its handles refer to the table that has these ids.
    pub fn bind(&self, ids: &[u32]) {
        for (server, &id) in ids.iter().enumerate() {
            self.ids[server].store(id, SeqCst);
        }
        self.is_unbound.store(false, SeqCst);
    }

    /// At most this many of the client's synchronous pushes are not yet applied.
    pub fn unapplied(&self) -> u64 {
        let applied = self.applied.load(SeqCst);
        self.pushed.load(SeqCst) - applied
    }

    /// Whether the servers' memory shows all that this client has written.
    pub fn is_settled(&self) -> bool {
        self.writes.load(SeqCst) == 0 && self.unapplied() == 0
    }
}
