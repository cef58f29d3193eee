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
#![allow(unsafe_code)]

use arrayvec::ArrayVec;

use crate::arena::Arena;
use crate::header::{BlockRef, Header};
use crate::pool::BLOCK_ALIGN;
use crate::prefetch::{BLOCK, Lines, prefetch, prefetch_to_write, takes_bursts};
use crate::simd::tuned;
use crate::space::{Floats, LINE_BYTES, Space, Span, Unknown, own};
use crate::sync::{MODELLED, Relaxed};
use crate::version::{Guard, Version};
use crate::{Counters, Layout, OutOfMemory, ReadError, Sharding};

/// Small enough to fit the gaps that other tables leave, large enough to keep the list in cache.
const MAX_CHUNK_BYTES: u64 = 1 << 20;
/// A sparse table's first chunks are partly absent, which wastes at most this many bits of row id.
const MAX_CHUNK_SHIFT: u32 = 16;
const FIRST_LIST_LOG2: u32 = if MODELLED { 0 } else { 4 };
/// An array's counters take the place of two floats.
const COUNTERS_LEN: usize = 2;
/// In a batch of no more rows than this, the locks are still in cache from the lookup.
const CACHED_LOCKS: usize = 2048;
const WRITES_AHEAD: usize = 8;

#[derive(Clone, Copy)]
pub(crate) struct Geometry {
    pub(crate) dim: usize,
    pub(crate) state_len: usize,
    pub(crate) stride_bytes: u64,
    pub(crate) chunk_shift: u32,
    pub(crate) sharding: Sharding,
    side_bytes: u64,
    is_state_aside: bool,
}

impl Geometry {
    pub(crate) fn new(layout: Layout, sharding: Sharding) -> Self {
        let Layout {
            dim,
            state_len,
            array_rows,
        } = layout;
        let is_state_aside = (dim * 4).is_multiple_of(LINE_BYTES);
        let aside_len = if is_state_aside { state_len } else { 0 };
        let stride_bytes = 4 * (dim + state_len - aside_len) as u64;
        let side_bytes = 4 * (aside_len + array_rows.map_or(0, |_| COUNTERS_LEN)) as u64;
        let chunk_rows = (MAX_CHUNK_BYTES / (stride_bytes + side_bytes)).max(1);
        let chunk_shift = chunk_rows.ilog2().min(MAX_CHUNK_SHIFT);
        Self {
            dim,
            state_len,
            stride_bytes,
            chunk_shift,
            sharding,
            side_bytes,
            is_state_aside,
        }
    }

    pub(crate) fn row_bytes(&self) -> u64 {
        self.stride_bytes + self.side_bytes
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
        let sides_bytes = (rows * geometry.side_bytes).next_multiple_of(BLOCK_ALIGN);
        let start = allocate(arena, sides_bytes + rows * geometry.stride_bytes)?;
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

    /// Starts fetching the first few of the rows that are about to be written.
    #[inline]
    pub(crate) fn prefetch_first(&self, geometry: &Geometry, ids: impl Iterator<Item = u64>) {
        for record in ids
            .take(WRITES_AHEAD)
            .flat_map(|id| self.known_record(id, geometry))
        {
            let (row, side) = record.ends(geometry);
            Lines::of(geometry.stride_bytes as usize).each(row.as_ptr(), prefetch_to_write);
            Lines::of(geometry.side_bytes as usize).each(side.as_ptr(), prefetch_to_write);
        }
    }

    /// All of a row, for the server.
    #[inline(always)]
    pub(crate) fn known_record(&self, id: u64, geometry: &Geometry) -> Result<Record<'a>, Unknown> {
        let (chunk, place) = self.locate(id)?;
        let Geometry {
            stride_bytes,
            side_bytes,
            ..
        } = *geometry;
        let len = (place + 1) * ((side_bytes + stride_bytes) / 4);
        let start = chunk - (place + 1) * side_bytes;
        self.space.known_floats(start, len as u32).map(Record)
    }
}

/// All that lies from a side record to the end of its row, in the server's own mapping.
#[derive(Clone, Copy)]
pub(crate) struct Record<'a>(Floats<'a>);

impl<'a> Record<'a> {
    /// The row and its side record.
    #[inline(always)]
    fn ends(self, geometry: &Geometry) -> (Floats<'a>, Floats<'a>) {
        let (side_len, row_len) = (geometry.side_bytes / 4, geometry.stride_bytes / 4);
        let (side, row) = self.0.ends(side_len as usize, row_len as usize);
        (row, side)
    }

    /// Lends out the weights, the state, and an array's counters. `_guard` is the row's lock.
    #[inline(always)]
    pub(crate) fn edit(
        self,
        geometry: &Geometry,
        _guard: &mut Guard<'_>,
        edit: impl FnOnce(&mut [f32], &mut [f32], &mut [f32]),
    ) {
        let (row, side) = self.ends(geometry);
        // SAFETY: only the server makes records. A row has one lock, which is held and borrowed,
        // and the row and its side record do not overlap.
        unsafe {
            row.lend(
                #[inline(always)]
                |row| {
                    side.lend(
                        #[inline(always)]
                        |side| {
                            let (weights, beside) = row.split_at_mut(geometry.dim);
                            let (state, counters) = if geometry.is_state_aside {
                                side.split_at_mut(geometry.state_len)
                            } else {
                                (beside, side)
                            };
                            edit(weights, state, counters);
                        },
                    )
                },
            );
        }
    }
}

/// Calls `visit` with the lock and the record that `locate` gives for each of `count` rows, in order.
/// Readers share the lines of locks and weights, and locking waits for all earlier stores, so lines
/// are taken over a few rows ahead. Locking waits for page walks too, so those of two rows are started
/// together. Where it pays, lean loops first fetch a whole block.
#[inline(always)]
pub(crate) fn visit_records<'a, L: Copy>(
    space: &Space,
    geometry: &Geometry,
    count: usize,
    version: impl Fn(L) -> Version<'a>,
    locate: impl Fn(usize) -> Result<(L, Record<'a>), Unknown>,
    mut visit: impl FnMut(usize, L, Record<'a>),
) {
    // A copy stays in registers, whatever `visit` writes.
    let geometry = *geometry;
    let [row_lines, side_lines] =
        [geometry.stride_bytes, geometry.side_bytes].map(|bytes| Lines::of(bytes as usize));
    let take_over = |&(lock, record): &(L, Record<'a>)| {
        prefetch_to_write(version(lock).as_ptr());
        let (row, side) = record.ends(&geometry);
        row_lines.each(row.as_ptr(), prefetch_to_write);
        side_lines.each(side.as_ptr(), prefetch_to_write);
    };
    let mut block = ArrayVec::<_, BLOCK>::new();
    for start in (0..count).step_by(BLOCK) {
        let len = BLOCK.min(count - start);
        own(tuned(
            #[inline(always)]
            || {
                space.collect(
                    &mut block,
                    len,
                    #[inline(always)]
                    |i| locate(start + i),
                )
            },
        ));
        if takes_bursts() {
            if count > CACHED_LOCKS {
                block
                    .iter()
                    .for_each(|&(lock, _)| prefetch(version(lock).as_ptr()));
            }
            let ends = block.iter().map(|(_, record)| record.ends(&geometry));
            row_lines.each_of(ends.clone().map(|(row, _)| row.as_ptr()), prefetch);
            side_lines.each_of(ends.map(|(_, side)| side.as_ptr()), prefetch);
        }
        block.iter().take(WRITES_AHEAD).for_each(take_over);
        for (i, &(lock, record)) in block.iter().enumerate() {
            if i % 2 == 0 {
                block
                    .iter()
                    .skip(i + WRITES_AHEAD)
                    .take(2)
                    .for_each(take_over);
            }
            visit(start + i, lock, record);
        }
    }
}

/// Reads the counters in an array's side record.
#[inline(always)]
pub(crate) fn load_counters(stored: &[f32]) -> Counters {
    Counters {
        last_step: stored[0].to_bits(),
        pushes: stored[1].to_bits(),
    }
}

#[inline(always)]
pub(crate) fn store_counters(stored: &mut [f32], counters: Counters) {
    stored.copy_from_slice(&[counters.last_step, counters.pushes].map(f32::from_bits));
}
