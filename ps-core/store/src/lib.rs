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
//! let rows = Rows::new(&pool, Layout::sparse(2, 0), 7)?;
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
mod buffer;
mod chunks;
mod distinct;
mod dtype;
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
mod pins;
mod pool;
mod prefetch;
mod read;
mod reclaim;
mod records;
mod reservation;
mod rows;
mod segments;
mod sharding;
mod simd;
mod space;
mod sparse;
mod spill;
mod steps;
mod sync;
mod version;
mod view;

pub use buffer::Buffer;
pub use distinct::Distinct;
pub use dtype::{Dtype, Rounding};
pub use pool::{Charge, Pool};
pub use reservation::{Reservation, make_room};
pub use rows::Rows;
pub use segments::{KernelFeatures, SegmentFd};
pub use sharding::{MAX_SHARDS, SLOT_BITS, Sharding, slot_of};
pub use spill::{Shelf, ShelfKey, Spill, TierStats};
pub use steps::{Gradients, RowSteps, Stamp};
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
    /// The type that weights are stored in.
    pub dtype: Dtype,
    /// Whether a sparse table's rows keep [`Counters::written_us`].
    pub is_dated: bool,
}

impl Layout {
    /// A sparse table of `f32`.
    pub const fn sparse(dim: usize, state_len: usize) -> Self {
        Self {
            dim,
            state_len,
            array_rows: None,
            dtype: Dtype::Float32,
            is_dated: false,
        }
    }

    /// An array of `f32`.
    pub const fn array(rows: u64, dim: usize, state_len: usize) -> Self {
        Self {
            array_rows: Some(rows),
            ..Self::sparse(dim, state_len)
        }
    }

    /// The 32-bit words of a row's weights.
    #[inline]
    pub const fn words(&self) -> usize {
        self.dtype.words(self.dim)
    }
}

/// What a row remembers of its training.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// The step of its last push.
    pub last_step: u32,
    /// How often it was pushed.
    pub pushes: u32,
    /// When it was last written, on its table's own clock. It is 0 unless the table [is dated](Layout::is_dated).
    pub written_us: u64,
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

/// Why rows could not be read or added.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RowsError {
    /// Memory is full.
    #[error(transparent)]
    OutOfMemory(#[from] OutOfMemory),
    /// So is the disk that rows would move to, or it cannot be written.
    #[error("{0}, and no row can move to disk: {1}")]
    DiskFull(OutOfMemory, String),
    /// Rows on disk cannot be read, or are damaged.
    #[error("{0}")]
    Disk(String),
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
    /// A bounded number of tries found a row being written, or a row may be on disk. Ask the server.
    #[error("a row is being written, or is on disk")]
    Busy,
    /// The server is gone, or the view was inherited through `fork`.
    #[error("the server is gone")]
    Dead,
}
