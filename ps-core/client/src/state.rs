//! What a client knows of a table, shared by all its handles to it.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};

use crossbeam::atomic::AtomicCell;
use sparsewire_transport::lock::Mutex;

use crate::TableSpec;
use crate::limits::MAX_STAGED;
use sparsewire_protocol::{Opened, Placement, Round, ShardMap, TableId, Target};
use sparsewire_store::{Address, Dtype};

/// What a mapped reader needs to know of a table on one server.
#[derive(Clone, Copy)]
pub(crate) struct Location {
    /// The number of the [view](super::mapped::View) that the address belongs to.
    pub view: u64,
    pub address: Address,
    /// The seed of the rows that are not stored.
    pub seed: u64,
    /// The server's count of loads when it gave the address.
    pub loads: u32,
}

pub(crate) struct TableState {
    pub spec: TableSpec,
    pub dim: usize,
    pub placement: Placement,
    id: AtomicU64,
    /// The epoch of the map that its keys are routed by.
    epoch: u32,
    /// The first round that every server awaits this client's pushes for.
    round: AtomicCell<Option<Round>>,
    /// Whether a push has to visit the servers that it has no keys for, if that is known.
    needs_every_push: AtomicCell<Option<bool>>,
    /// A server has restarted, so the id has to be looked up again.
    pub is_unbound: AtomicBool,
    /// Where it is in each server's memory, once that is known.
    pub locations: Vec<AtomicCell<Option<Location>>>,
    /// Unanswered calls that read it, and that write it.
    pub reads: AtomicUsize,
    pub writes: AtomicUsize,
    /// All calls so far that write it.
    pub writes_begun: AtomicU64,
    /// A thread is in the middle of a synchronous push.
    pub pushing: AtomicBool,
    /// Synchronous pushes begun, and how many of them are known to be applied.
    pub pushed: AtomicU64,
    pub applied: AtomicU64,
    /// The server's claim is this client's, not one thread's.
    pub initialising: Mutex<()>,
}

impl TableState {
    pub fn new(spec: TableSpec, map: ShardMap) -> Self {
        Self {
            dim: spec.kind.row_len(),
            placement: Placement::new(&spec, map.servers),
            locations: (0..map.servers).map(|_| AtomicCell::new(None)).collect(),
            reads: 0.into(),
            writes: 0.into(),
            writes_begun: 0.into(),
            pushing: false.into(),
            // An earlier client with this rank may have left pushes staged.
            pushed: (if spec.is_sync() { MAX_STAGED as u64 } else { 0 }).into(),
            applied: 0.into(),
            initialising: Mutex::default(),
            spec,
            id: 0.into(),
            epoch: map.epoch,
            round: AtomicCell::new(None),
            needs_every_push: AtomicCell::new(None),
            is_unbound: true.into(),
        }
    }

    #[inline]
    pub fn id(&self) -> TableId {
        TableId(self.id.load(SeqCst))
    }

    /// What opens a section of a request for its rows.
    #[inline]
    pub fn target(&self) -> Target {
        Target {
            table: self.id(),
            epoch: self.epoch,
            dim: self.dim,
            element: Dtype::Float32,
            round: None,
        }
    }

    /// The same, in a push. A table's only server knows the round itself.
    #[inline]
    pub fn push_target(&self) -> Target {
        let names_a_round = self.spec.is_sync() && self.placement.servers() > 1;
        Target {
            round: if names_a_round {
                self.round.load()
            } else {
                None
            },
            ..self.target()
        }
    }

    /// Makes its handles refer to the table that has these shares.
    pub fn bind(&self, shares: &[Opened]) {
        self.id.store(shares[0].table.0, SeqCst);
        self.round
            .store(shares.iter().filter_map(|share| share.round).max());
        self.note_rule(&shares[0]);
        self.is_unbound.store(false, SeqCst);
    }

    pub fn needs_every_push(&self) -> Option<bool> {
        self.needs_every_push.load()
    }

    pub fn note_rule(&self, described: &Opened) {
        self.needs_every_push
            .store(Some(described.needs_every_push));
    }

    /// Its optimizer may have changed.
    pub fn forget_rule(&self) {
        self.needs_every_push.store(None);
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
