//! Where rows lie: in chunks that never move, found through a shared list of their offsets.
//!
//! ```text
//!                           chunk's offset
//!                           v
//! | ... | side 1 | side 0 | row 0 | row 1 | ... |      row id = chunk << shift | row in chunk
//! ```
//!
//! Weights that fill whole cache lines lie alone, so that a pull walks fewer pages, and their state
//! is in the side record. Other weights share their lines with their state. An array's counters are
//! in the side record too.

use crate::arena::Arena;
use crate::header::{BlockRef, Header};
use crate::pool::BLOCK_ALIGN;
use crate::space::{Floats, LINE_BYTES, Space, Span, Unknown, own};
use crate::sync::{MODELLED, Relaxed};
use crate::{Layout, OutOfMemory, ReadError, Sharding};

/// Small enough to fit the gaps that other tables leave, large enough to keep the list in cache.
const MAX_CHUNK_BYTES: u64 = 1 << 20;
/// A sparse table's first chunks are partly absent, which wastes at most this many bits of row id.
const MAX_CHUNK_SHIFT: u32 = 16;
const FIRST_LIST_LOG2: u32 = if MODELLED { 0 } else { 4 };
/// An array's counters take the place of two floats.
const COUNTERS_LEN: usize = 2;

/// How the floats of a row are divided between the row itself and its side record.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Shape {
    pub(crate) dim: usize,
    pub(crate) state_len: usize,
    pub(crate) row_len: usize,
    pub(crate) side_len: usize,
}

impl Shape {
    #[inline(always)]
    pub(crate) fn new(dim: usize, state_len: usize, is_array: bool) -> Self {
        let aside_len = if (dim * 4).is_multiple_of(LINE_BYTES) {
            state_len
        } else {
            0
        };
        Self {
            dim,
            state_len,
            row_len: dim + state_len - aside_len,
            side_len: aside_len + if is_array { COUNTERS_LEN } else { 0 },
        }
    }

    #[inline(always)]
    pub(crate) fn stride_bytes(self) -> u64 {
        4 * self.row_len as u64
    }

    #[inline(always)]
    fn side_bytes(self) -> u64 {
        4 * self.side_len as u64
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Geometry {
    pub(crate) shape: Shape,
    pub(crate) chunk_shift: u32,
    pub(crate) sharding: Sharding,
}

impl Geometry {
    pub(crate) fn new(layout: Layout, sharding: Sharding) -> Self {
        let shape = Shape::new(layout.dim, layout.state_len, layout.array_rows.is_some());
        let chunk_rows = (MAX_CHUNK_BYTES / (shape.stride_bytes() + shape.side_bytes())).max(1);
        Self {
            shape,
            chunk_shift: chunk_rows.ilog2().min(MAX_CHUNK_SHIFT),
            sharding,
        }
    }

    pub(crate) fn row_bytes(&self) -> u64 {
        self.shape.stride_bytes() + self.shape.side_bytes()
    }

    pub(crate) fn chunk_rows(&self) -> u64 {
        1 << self.chunk_shift
    }
}

/// Adds chunks to a table.
pub(crate) struct ChunkList {
    list: BlockRef,
    len: usize,
}

impl ChunkList {
    pub(crate) fn new(arena: &Arena) -> Result<Self, OutOfMemory> {
        let list = BlockRef::new(arena.allocate(8 << FIRST_LIST_LOG2)?, FIRST_LIST_LOG2);
        arena.header().set_chunks(list);
        Ok(Self { list, len: 0 })
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Adds a chunk of `rows` rows. Readers learn of it through a version, or the generation.
    pub(crate) fn push(
        &mut self,
        arena: &Arena,
        geometry: &Geometry,
        rows: u64,
        allocate: fn(&Arena, u64) -> Result<u64, OutOfMemory>,
    ) -> Result<(), OutOfMemory> {
        let entries = |list: BlockRef| own(list.span(arena.space(), 8));
        if self.len == self.list.len() {
            let longer = BlockRef::new(arena.allocate(16 * self.len as u64)?, self.list.log2() + 1);
            let (from, to) = (entries(self.list), entries(longer));
            (0..self.len).for_each(|i| to.u64(i).store(from.u64(i).load(Relaxed), Relaxed));
            arena.header().set_chunks(longer);
            self.list = longer;
        }
        let sides_bytes = (rows * geometry.shape.side_bytes()).next_multiple_of(BLOCK_ALIGN);
        let start = allocate(arena, sides_bytes + rows * geometry.shape.stride_bytes())?;
        entries(self.list)
            .u64(self.len)
            .store(start + sides_bytes, Relaxed);
        self.len += 1;
        Ok(())
    }
}

/// Finds rows by id, in the chunks that a table had when this was made.
#[derive(Clone, Copy)]
pub(crate) struct Chunks<'a> {
    space: &'a Space,
    list: Span<'a>,
    stride_bytes: u64,
    shift: u32,
}

impl<'a> Chunks<'a> {
    #[inline]
    pub(crate) fn of(space: &'a Space, header: Header<'a>) -> Result<Self, ReadError> {
        let list = header.chunks().span(space, 8)?;
        Ok(Self {
            space,
            list,
            stride_bytes: header.stride_bytes(),
            shift: header.chunk_shift(),
        })
    }

    /// The offset of a row's chunk, and its place in it.
    #[inline(always)]
    fn locate(&self, id: u64) -> Result<(u64, u64), Unknown> {
        let chunk = (id >> self.shift) as usize;
        if chunk >= self.list.len_bytes() / 8 {
            return Err(Unknown::NOWHERE);
        }
        Ok((
            self.list.u64(chunk).load(Relaxed),
            id & ((1 << self.shift) - 1),
        ))
    }

    #[inline(always)]
    pub(crate) fn weights(&self, id: u64, dim: usize) -> Result<Floats<'a>, ReadError> {
        self.space.learning(|| self.known_weights(id, dim))
    }

    #[inline(always)]
    pub(crate) fn known_weights(&self, id: u64, dim: usize) -> Result<Floats<'a>, Unknown> {
        let (chunk, place) = self.locate(id)?;
        self.space.known_floats(
            chunk.wrapping_add(place.wrapping_mul(self.stride_bytes)),
            dim as u32,
        )
    }

    /// A row's side record, and the row.
    #[inline(always)]
    pub(crate) fn known_record(
        &self,
        id: u64,
        shape: Shape,
    ) -> Result<(Floats<'a>, Floats<'a>), Unknown> {
        let (chunk, place) = self.locate(id)?;
        let len = (place + 1) * (shape.row_len + shape.side_len) as u64;
        let start = chunk - (place + 1) * shape.side_bytes();
        Ok(self
            .space
            .known_floats(start, len as u32)?
            .ends(shape.side_len, shape.row_len))
    }
}
