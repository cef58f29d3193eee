//! Rows in shared memory, which a server writes and clients on its host read for themselves.
//!
//! A server has one [`Pool`], and one [`Rows`] for each table. A client maps the pool into a
//! [`PoolView`]. [`optim`] has the kernels that update rows. Nothing here knows the protocol.
//! `docs/store.md` gives the memory layout and the reasons why mapped reads are safe.
//!
//! ```
//! use std::os::fd::AsFd;
//! use sparsewire_store::{Layout, Reservation, Pool, PoolView, Rows};
//!
//! let pool = Pool::new(1 << 30)?;
//! let rows = Rows::new(&pool, Layout { dim: 2, state_len: 0, array_rows: None }, 7)?;
//! let mut reservation = Reservation::default();
//! rows.reserve(&[42], &mut reservation)?;
//! rows.update(&[42], &mut reservation, |_, row| row.weights.fill(1.0));
//!
//! let view = PoolView::new();
//! for (index, (segment, fd)) in pool.share(0, usize::MAX).into_iter().enumerate() {
//!     view.add(index, segment, fd.as_fd().try_clone_to_owned()?)?;
//! }
//! let mut out = [0.0; 4];
//! view.read(rows.address(), 2, &[42, 43], &mut out, |_, absent| absent.fill(-1.0))?;
//! assert_eq!(out, [1.0, 1.0, -1.0, -1.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod arena;
mod array;
mod bucket;
mod chunks;
mod distinct;
mod extents;
mod growth;
mod header;
mod index;
mod lifeline;
mod lookup;
mod mapping;
#[cfg(all(loom, test))]
mod models;
pub mod optim;
mod pool;
mod prefetch;
mod read;
mod records;
mod reservation;
mod rows;
mod segments;
mod sharding;
mod simd;
mod space;
mod sparse;
mod steps;
mod sync;
mod version;
mod view;

pub use distinct::Distinct;
pub use pool::{Charge, Pool};
pub use reservation::{Reservation, make_room};
pub use rows::Rows;
pub use segments::{KernelFeatures, SegmentFd};
pub use sharding::{MAX_SHARDS, SLOT_BITS, Sharding, slot_of};
pub use steps::{Gradients, RowSteps};
pub use view::PoolView;

/// One shared file of a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    /// The pool offset of its first byte. Segments are not adjacent.
    pub offset: u64,
    /// Its length in bytes.
    pub len: u64,
}

/// Where mapped readers find a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The pool offset of the table's header.
    pub offset: u64,
    /// Tells this table from the others that have had, or will have, the same offset.
    pub generation: u64,
}

/// The shape of a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// Weights in a row, from 1 to 65,536.
    pub dim: usize,
    /// Floats of optimizer state in a row.
    pub state_len: usize,
    /// `None` for a sparse table of any keys; `Some(n)` for a zero-filled array of keys `0..n`.
    pub array_rows: Option<u64>,
}

/// What a row remembers of its training.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// The step of its last push.
    pub last_step: u32,
    /// How often it was pushed.
    pub pushes: u32,
}

/// A locked row. Readers see all of a change to it, or none.
#[derive(Debug)]
pub struct RowMut<'a> {
    /// What a pull returns.
    pub weights: &'a mut [f32],
    /// The optimizer's state.
    pub state: &'a mut [f32],
    /// Zero in a new row.
    pub counters: &'a mut Counters,
    /// Whether the key was absent. If so, weights and state are unspecified: fill them.
    pub is_new: bool,
}

/// A row as it was at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    /// What a pull returns.
    pub weights: &'a [f32],
    /// The optimizer's state.
    pub state: &'a [f32],
    /// Its counters.
    pub counters: Counters,
}

/// The pool cannot give the memory that was asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("no room for {needed_bytes} more bytes within the memory limit of {limit_bytes} bytes")]
pub struct OutOfMemory {
    /// The size of the request that failed.
    pub needed_bytes: u64,
    /// The pool's limit.
    pub limit_bytes: u64,
    /// The system's error number, if the system refused within that limit.
    pub errno: Option<i32>,
}

/// Why a mapped read gave up. Its output is then unspecified.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReadError {
    /// The read needs segments that the view lacks.
    #[error("the table lies in a segment that is not mapped yet")]
    Unmapped,
    /// The table was retired or dropped.
    #[error("the table is no longer at this address")]
    Stale,
    /// A bounded number of tries found a row being written. Ask the server.
    #[error("a row is being written")]
    Busy,
    /// The server is gone, or the view was inherited through `fork`.
    #[error("the server is gone")]
    Dead,
}
