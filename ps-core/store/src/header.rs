//! A table's shared header, from which a reader finds everything else.
//!
//! ```text
//! 0            8      16       24      32       40      48     56     64     72     80    128
//! | generation | form | stride | shift | chunks | index | seed | rows | mark | tags | ... |
//! ```
//!
//! `shift` has the sharding above its lowest byte. The mark has a line of its own, since it changes often
//! and most reads do not need it.

use crate::ReadError;
use crate::Sharding;
use crate::chunks::Geometry;
use crate::space::{Space, Span};
use crate::sync::{Acquire, AtomicU64, Relaxed, Release, acquire, fence};
use crate::{Dtype, Layout};

pub(crate) const HEADER_BYTES: u64 = 128;

/// No table has this generation.
const RETIRED: u64 = 0;
/// In place of an array's number of rows.
const SPARSE: u64 = u64::MAX;

#[derive(Clone, Copy)]
enum Field {
    Generation,
    Form,
    StrideBytes,
    ChunkShift,
    Chunks,
    Index,
    Seed,
    ArrayRows,
    Mark,
    Tags,
}

/// How rows are to be read. A read counts only if this was the same before and after it.
///
/// ```text
/// 63                     32        28       24      0
/// | count of compactions | spills? | dtype  | dim   |
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Form(u64);

impl Form {
    const SPILLS: u64 = 1 << 28;

    #[inline]
    pub(crate) fn dim(self) -> usize {
        self.0 as usize & 0xff_ffff
    }

    #[inline]
    pub(crate) fn dtype(self) -> Option<Dtype> {
        Dtype::from_code((self.0 >> 24) as u8 & 0xf)
    }

    /// Whether a key that is not in memory may be on disk.
    #[inline]
    pub(crate) fn spills(self) -> bool {
        self.0 & Self::SPILLS != 0
    }

    pub(crate) fn spilling(self) -> Self {
        Self(self.0 | Self::SPILLS)
    }

    /// What it must be before a page of the index goes back to the pool.
    pub(crate) fn compacted(self) -> Self {
        Self(self.0.wrapping_add(1 << 32))
    }
}

/// A block of `2^log2` items in one word: its offset, with `log2` in the bits that alignment frees.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct BlockRef(pub(crate) u64);

impl BlockRef {
    pub(crate) fn new(offset: u64, log2: u32) -> Self {
        debug_assert!(offset.is_multiple_of(64) && log2 < 32);
        Self(offset | u64::from(log2))
    }

    #[inline(always)]
    pub(crate) fn log2(self) -> u32 {
        self.0 as u32 & 31
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        1 << self.log2()
    }

    #[inline(always)]
    pub(crate) fn span(self, space: &Space, item_bytes: usize) -> Result<Span<'_>, ReadError> {
        space.span(self.0, item_bytes << self.log2())
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Header<'a>(Span<'a>);

impl<'a> Header<'a> {
    #[inline]
    pub(crate) fn at(space: &'a Space, offset: u64) -> Result<Self, ReadError> {
        space.span(offset, HEADER_BYTES as usize).map(Self)
    }

    #[inline(always)]
    fn field(self, field: Field) -> &'a AtomicU64 {
        self.0.u64(field as usize)
    }

    /// Opens the table to readers. Its chunks and index are set already.
    pub(crate) fn open(self, generation: u64, geometry: &Geometry, seed: u64) {
        let Layout {
            dim,
            dtype,
            array_rows: rows,
            ..
        } = geometry.layout;
        self.field(Field::Form)
            .store((dtype as u64) << 24 | dim as u64, Relaxed);
        self.field(Field::StrideBytes)
            .store(geometry.shape.stride_bytes(), Relaxed);
        self.field(Field::ChunkShift).store(
            geometry.sharding.to_bits() << 8 | u64::from(geometry.chunk_shift),
            Relaxed,
        );
        self.field(Field::Seed).store(seed, Relaxed);
        self.field(Field::ArrayRows)
            .store(rows.unwrap_or(SPARSE), Relaxed);
        self.field(Field::Mark).store(0, Relaxed);
        self.field(Field::Generation).store(generation, Release);
    }

    pub(crate) fn retire(self) {
        self.field(Field::Generation).store(RETIRED, Relaxed);
        // Pairs with the fence in `check`: who sees a later write also sees the retirement.
        fence(Release);
    }

    /// Fails unless all that was read before this call belonged to `generation`.
    #[inline]
    pub(crate) fn check(self, generation: u64) -> Result<(), ReadError> {
        fence(Acquire);
        match generation != RETIRED && acquire(self.field(Field::Generation)) == generation {
            true => Ok(()),
            false => Err(ReadError::Stale),
        }
    }

    #[inline]
    pub(crate) fn form(self) -> Form {
        Form(acquire(self.field(Field::Form)))
    }

    /// One thread at a time calls this. Whoever sees a later write sees the new form too.
    pub(crate) fn change_form(self, change: fn(Form) -> Form) {
        self.field(Field::Form)
            .store(change(self.form()).0, Release);
        fence(Release);
    }

    #[inline]
    pub(crate) fn stride_bytes(self) -> u64 {
        self.field(Field::StrideBytes).load(Relaxed)
    }

    #[inline]
    pub(crate) fn chunk_shift(self) -> u32 {
        self.field(Field::ChunkShift).load(Relaxed) as u32 & 31
    }

    #[inline]
    pub(crate) fn sharding(self) -> Sharding {
        Sharding::from_bits(self.field(Field::ChunkShift).load(Relaxed) >> 8)
    }

    #[inline]
    pub(crate) fn seed(self) -> u64 {
        self.field(Field::Seed).load(Relaxed)
    }

    #[inline]
    pub(crate) fn array_rows(self) -> Option<u64> {
        Some(self.field(Field::ArrayRows).load(Relaxed)).filter(|&rows| rows != SPARSE)
    }

    /// The list of chunks.
    #[inline]
    pub(crate) fn chunks(self) -> BlockRef {
        BlockRef(acquire(self.field(Field::Chunks)))
    }

    pub(crate) fn set_chunks(self, chunks: BlockRef) {
        self.field(Field::Chunks).store(chunks.0, Release);
    }

    /// The list of the chunks' tags, which only the server reads.
    #[inline]
    pub(crate) fn tags(self) -> BlockRef {
        BlockRef(acquire(self.field(Field::Tags)))
    }

    pub(crate) fn set_tags(self, tags: BlockRef) {
        self.field(Field::Tags).store(tags.0, Release);
    }

    /// An array's versions, or a sparse table's directory. With several shards it is the list of their
    /// directories.
    #[inline]
    pub(crate) fn index(self) -> BlockRef {
        BlockRef(acquire(self.field(Field::Index)))
    }

    pub(crate) fn set_index(self, index: BlockRef) {
        self.field(Field::Index).store(index.0, Release);
    }

    #[inline]
    pub(crate) fn mark(self) -> u64 {
        acquire(self.field(Field::Mark))
    }

    #[inline]
    pub(crate) fn set_mark(self, mark: u64) {
        self.field(Field::Mark).store(mark, Release);
    }
}
