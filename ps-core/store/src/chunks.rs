//! Where rows lie: in chunks that never move, found through a shared list of their offsets.
//!
//! ```text
//!                           chunk's offset
//!                           v
//! | ... | side 1 | side 0 | row 0 | row 1 | ... | tags |      row id = chunk << shift | row in chunk
//! ```
//!
//! Weights that fill whole cache lines lie alone, so that a pull walks fewer pages, and their state
//! is in the side record. Other weights share their lines with their state. An array's counters are
//! in the side record too. Tags are words that only some tables have for each row: its date, and its heat.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::arena::Arena;
use crate::bucket::NO_ROW;
use crate::header::{BlockRef, Header};
use crate::pool::BLOCK_ALIGN;
use crate::space::{Floats, LINE_BYTES, Space, Span, Unknown, own};
use crate::sync::{AtomicU64, MODELLED, Relaxed};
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
    /// The words of its weights.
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
    pub(crate) layout: Layout,
    pub(crate) shape: Shape,
    pub(crate) chunk_shift: u32,
    pub(crate) sharding: Sharding,
    /// A row's tags. Its date is the first, and its heat the last.
    pub(crate) tags: usize,
}

impl Geometry {
    pub(crate) fn new(layout: Layout, sharding: Sharding, has_heat: bool) -> Self {
        let mut geometry = Self {
            layout,
            shape: Shape::new(
                layout.words(),
                layout.state_len,
                layout.array_rows.is_some(),
            ),
            chunk_shift: 0,
            sharding,
            tags: usize::from(layout.is_dated) + usize::from(has_heat),
        };
        let chunk_rows = (MAX_CHUNK_BYTES / geometry.row_bytes()).max(1);
        geometry.chunk_shift = chunk_rows.ilog2().min(MAX_CHUNK_SHIFT);
        geometry
    }

    pub(crate) fn row_bytes(&self) -> u64 {
        self.shape.stride_bytes() + self.shape.side_bytes() + 8 * self.tags as u64
    }

    pub(crate) fn chunk_rows(&self) -> u64 {
        1 << self.chunk_shift
    }
}

#[derive(Clone, Copy)]
struct Chunk {
    /// That of its block.
    offset: u64,
    rows: u32,
}

/// Adds chunks to a table, and frees them.
pub(crate) struct ChunkList {
    chunks: Vec<Chunk>,
    /// The numbers of those that were freed. A writer may still work out where one of their rows would be,
    /// so their entries stay, and no shorter chunk takes their place.
    holes: BTreeSet<usize>,
    /// The rows of all chunks.
    pub(crate) capacity: u64,
    /// Rows that no shard has.
    pub(crate) spare: Vec<u32>,
    /// The ids that rows are being moved out of.
    pub(crate) doomed: Range<u32>,
}

/// Makes `list` hold `value` at `at`, which is at most one past its end.
fn set_entry(
    arena: &Arena,
    mut list: BlockRef,
    at: usize,
    value: u64,
) -> Result<BlockRef, OutOfMemory> {
    let entries = |list: BlockRef| own(list.span(arena.space(), 8));
    if at == list.len() {
        let longer = BlockRef::new(arena.allocate(16 * at as u64)?, list.log2() + 1);
        let (from, to) = (entries(list), entries(longer));
        (0..at).for_each(|i| to.u64(i).store(from.u64(i).load(Relaxed), Relaxed));
        list = longer;
    }
    entries(list).u64(at).store(value, Relaxed);
    Ok(list)
}

impl ChunkList {
    pub(crate) fn new(arena: &Arena, geometry: &Geometry) -> Result<Self, OutOfMemory> {
        let list = || {
            Ok(BlockRef::new(
                arena.allocate(8 << FIRST_LIST_LOG2)?,
                FIRST_LIST_LOG2,
            ))
        };
        arena.header().set_chunks(list()?);
        if geometry.tags > 0 {
            arena.header().set_tags(list()?);
        }
        Ok(Self {
            chunks: Vec::new(),
            holes: BTreeSet::new(),
            capacity: 0,
            spare: Vec::new(),
            doomed: 0..0,
        })
    }

    /// Adds a chunk of `rows` rows, and returns its number. Readers learn of it through a version, or the
    /// generation.
    pub(crate) fn push(
        &mut self,
        arena: &Arena,
        geometry: &Geometry,
        rows: u64,
        allocate: fn(&Arena, u64) -> Result<u64, OutOfMemory>,
    ) -> Result<u64, OutOfMemory> {
        let fits =
            |&hole: &usize| self.doomed.is_empty() && u64::from(self.chunks[hole].rows) <= rows;
        let at = self
            .holes
            .iter()
            .copied()
            .find(fits)
            .unwrap_or(self.chunks.len());
        let end = ((at as u64) << geometry.chunk_shift) + rows;
        if geometry.layout.array_rows.is_none() && end >= u64::from(NO_ROW) {
            return Err(arena.pool.out_of_memory(geometry.row_bytes()));
        }
        let sides_bytes = (rows * geometry.shape.side_bytes()).next_multiple_of(BLOCK_ALIGN);
        let tags_at =
            (sides_bytes + rows * geometry.shape.stride_bytes()).next_multiple_of(BLOCK_ALIGN);
        let (offset, header) = (
            allocate(arena, tags_at + rows * 8 * geometry.tags as u64)?,
            arena.header(),
        );
        let enter = || {
            if geometry.tags > 0 {
                header.set_tags(set_entry(arena, header.tags(), at, offset + tags_at)?);
            }
            let (before, list) = (
                header.chunks(),
                set_entry(arena, header.chunks(), at, offset + sides_bytes)?,
            );
            if list != before {
                header.set_chunks(list);
            }
            Ok(())
        };
        enter().inspect_err(|_| arena.free(offset))?;
        let chunk = Chunk {
            offset,
            rows: rows as u32,
        };
        match self.holes.remove(&at) {
            true => self.chunks[at] = chunk,
            false => self.chunks.push(chunk),
        }
        self.capacity += rows;
        Ok(at as u64)
    }

    /// Dooms as many of the last chunks as the spare rows can replace, and returns the spare ones in them.
    pub(crate) fn doom(&mut self, geometry: &Geometry) -> Vec<u32> {
        let (mut first, mut rows) = (self.chunks.len(), 0);
        for at in (0..first).rev().filter(|at| !self.holes.contains(at)) {
            rows += self.chunks[at].rows as usize;
            if rows > self.spare.len() {
                break;
            }
            first = at;
        }
        let id = |chunk: usize| ((chunk as u64) << geometry.chunk_shift).min(NO_ROW.into()) as u32;
        self.doomed = id(first)..id(self.chunks.len());
        self.spare
            .extract_if(.., |row| self.doomed.contains(row))
            .collect()
    }

    /// Frees the doomed chunks that `vacant` has all the rows of. The rest are spare again.
    pub(crate) fn free(&mut self, arena: &Arena, geometry: &Geometry, mut vacant: Vec<u32>) {
        let chunk_of = |row: u32| (row >> geometry.chunk_shift) as usize;
        vacant.sort_unstable();
        for rows in vacant.chunk_by(|&a, &b| chunk_of(a) == chunk_of(b)) {
            let (at, chunk) = (chunk_of(rows[0]), self.chunks[chunk_of(rows[0])]);
            if rows.len() == chunk.rows as usize {
                arena.free(chunk.offset);
                self.holes.insert(at);
                self.capacity -= rows.len() as u64;
            } else {
                self.spare.extend_from_slice(rows);
            }
        }
        self.spare.shrink_to_fit();
        self.doomed = 0..0;
    }
}

/// Finds rows' tags by id, in the chunks that a table had when this was made.
#[derive(Clone, Copy)]
pub(crate) struct Tags<'a> {
    space: &'a Space,
    list: Span<'a>,
    geometry: &'a Geometry,
}

impl<'a> Tags<'a> {
    /// The table has tags.
    #[inline]
    pub(crate) fn of(arena: &'a Arena, geometry: &'a Geometry) -> Self {
        let space = arena.space();
        Self {
            space,
            list: own(arena.header().tags().span(space, 8)),
            geometry,
        }
    }

    #[inline]
    pub(crate) fn word(&self, row: u32, which: usize) -> &'a AtomicU64 {
        let (shift, tags) = (self.geometry.chunk_shift, self.geometry.tags);
        let at = (row as usize & ((1 << shift) - 1)) * tags + which;
        let start = self.list.u64((row >> shift) as usize).load(Relaxed);
        own(self.space.span(start, 8 * (at + 1))).u64(at)
    }

    #[inline]
    pub(crate) fn date(&self, row: u32) -> &'a AtomicU64 {
        self.word(row, 0)
    }

    #[inline]
    pub(crate) fn heat(&self, row: u32) -> &'a AtomicU64 {
        self.word(row, self.geometry.tags - 1)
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
