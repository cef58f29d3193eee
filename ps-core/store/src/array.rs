//! The server's side of an array: a key is its row's id, and all rows exist from the start.

use crate::arena::Arena;
use crate::chunks::{ChunkList, Chunks, Geometry};
use crate::header::BlockRef;
use crate::read::stripe;
use crate::records::{Record, Shaped, load_counters, store_counters, visit_records};
use crate::space::{Span, own};
use crate::{OutOfMemory, RowMut};

/// Rows share at most this many versions: 16 KiB stay in cache, and writers seldom meet.
const MAX_VERSIONS: u64 = 4096;

pub(crate) struct Array {
    pub(crate) arena: Arena,
    pub(crate) geometry: Geometry,
    pub(crate) len: u64,
}

impl Array {
    pub(crate) fn new(arena: Arena, geometry: Geometry, len: u64) -> Result<Self, OutOfMemory> {
        let refusal = arena
            .pool
            .out_of_memory(len.saturating_mul(geometry.row_bytes()));
        if !arena.pool.has_room(refusal.needed_bytes) {
            return Err(refusal);
        }
        let as_a_whole = |part: OutOfMemory| OutOfMemory {
            errno: part.errno,
            ..refusal
        };
        let versions = len.min(MAX_VERSIONS).next_power_of_two();
        let offset = arena.allocate_zeroed(4 * versions).map_err(as_a_whole)?;
        arena
            .header()
            .set_index(BlockRef::new(offset, versions.ilog2()));
        let mut chunks = ChunkList::new(&arena, &geometry).map_err(as_a_whole)?;
        for first in (0..len).step_by(geometry.chunk_rows() as usize) {
            let rows = geometry.chunk_rows().min(len - first);
            chunks
                .push(&arena, &geometry, rows, Arena::allocate_zeroed)
                .map_err(as_a_whole)?;
        }
        arena.header().open(arena.address.generation, &geometry, 0);
        Ok(Self {
            arena,
            geometry,
            len,
        })
    }

    #[inline]
    fn parts(&self) -> (Chunks<'_>, Span<'_>) {
        let (space, header) = (self.arena.space(), self.arena.header());
        (
            own(Chunks::of(space, header)),
            own(header.index().span(space, 4)),
        )
    }

    #[inline(always)]
    pub(crate) fn check(&self, key: u64) {
        assert!(
            key < self.len,
            "key {key} is out of range for an array of {} rows",
            self.len
        );
    }

    pub(crate) fn read_locked(&self, key: u64, out: &mut [f32]) {
        let (chunks, versions) = self.parts();
        let _guard = stripe(versions, key).lock();
        own(chunks.weights(key, out.len())).copy_to(out);
    }

    /// Lends out the rows `key(0)` to `key(count - 1)` in turn.
    #[inline(always)]
    pub(crate) fn visit(
        &self,
        shaped: impl Shaped,
        count: usize,
        key: impl Fn(usize) -> u64,
        mut locked: impl FnMut(usize, RowMut<'_>),
    ) {
        let (chunks, versions) = self.parts();
        visit_records(
            self.arena.space(),
            shaped,
            count,
            |version| version,
            #[inline(always)]
            |i| {
                self.check(key(i));
                Ok((
                    stripe(versions, key(i)),
                    Record::of(&chunks, key(i), shaped)?,
                ))
            },
            #[inline(always)]
            |i, version, record| {
                let mut guard = version.lock();
                record.edit(
                    &mut guard,
                    #[inline(always)]
                    |weights, state, stored| {
                        let mut counters = load_counters(stored);
                        locked(
                            i,
                            RowMut {
                                weights,
                                state,
                                counters: &mut counters,
                                is_new: false,
                            },
                        );
                        store_counters(stored, counters);
                    },
                );
            },
        );
    }
}
