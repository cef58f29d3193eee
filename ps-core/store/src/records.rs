//! Writes rows: a row with its side record, and the loop that brings many of them from memory.
#![allow(unsafe_code)]

use arrayvec::ArrayVec;

use crate::chunks::{Chunks, Shape};
use crate::prefetch::{BLOCK, Lines, prefetch, prefetch_to_write, takes_bursts};
use crate::space::{Floats, Place, Space, Unknown, own};
use crate::sync::MODELLED;
use crate::version::{Guard, Version};
use crate::{Counters, RowMut};

/// In a batch of no more rows than this, the locks are still in cache from the lookup.
const CACHED_LOCKS: usize = 2048;
/// Rows are asked for this many ahead, and this many together, so that their page walks overlap.
const WRITES_AHEAD: usize = if MODELLED { 1 } else { 8 };
const TOGETHER: usize = if MODELLED { 1 } else { 2 };

/// Gives a table's [`Shape`], the same one every time. A type that has it as a constant makes the loop
/// over rows much shorter.
pub(crate) trait Shaped: Copy {
    fn shape(self) -> Shape;
}

impl Shaped for &Shape {
    #[inline(always)]
    fn shape(self) -> Shape {
        *self
    }
}

/// What an update does to its rows.
pub(crate) trait Edit {
    /// For a row that exists. It is inlined in the loop.
    fn usual(&mut self, i: usize, row: RowMut<'_>);

    /// For any row. It is not.
    fn any(&mut self, i: usize, row: RowMut<'_>);
}

/// A row and its side record, in the server's own mapping.
#[derive(Clone, Copy)]
pub(crate) struct Record<'a, S> {
    row: Place<'a>,
    side: Place<'a>,
    shaped: S,
}

impl<'a, S: Shaped> Record<'a, S> {
    #[inline(always)]
    pub(crate) fn of(chunks: &Chunks<'a>, id: u64, shaped: S) -> Result<Self, Unknown> {
        let (side, row) = chunks.known_record(id, shaped.shape())?;
        Ok(Self {
            row: row.place(),
            side: side.place(),
            shaped,
        })
    }

    #[inline(always)]
    fn floats(self) -> (Floats<'a>, Floats<'a>) {
        let shape = self.shaped.shape();
        // SAFETY: these are the lengths that the places had.
        unsafe {
            (
                self.row.floats(shape.row_len),
                self.side.floats(shape.side_len),
            )
        }
    }

    /// Lends out the weights, the state, and an array's counters. `_guard` is the row's lock.
    #[inline(always)]
    pub(crate) fn edit(
        self,
        _guard: &mut Guard<'_>,
        edit: impl FnOnce(&mut [f32], &mut [f32], &mut [f32]),
    ) {
        let (shape, (row, side)) = (self.shaped.shape(), self.floats());
        let edit = {
            #[inline(always)]
            |row: &mut [f32], side: &mut [f32]| {
                let (weights, beside) = row.split_at_mut(shape.dim);
                let (state, counters) = if beside.is_empty() {
                    side.split_at_mut(shape.state_len)
                } else {
                    (beside, side)
                };
                edit(weights, state, counters);
            }
        };
        // SAFETY: only the server makes records. A row has one lock, which is held and borrowed,
        // and the row and its side record do not overlap.
        unsafe {
            row.lend(
                #[inline(always)]
                |row| {
                    side.lend(
                        #[inline(always)]
                        |side| edit(row, side),
                    )
                },
            )
        }
    }
}

/// Calls `visit` with the lock and the record that `locate` gives for each of `count` rows, in order.
///
/// Lines are asked for at the pace at which rows are used, so that memory is never idle. Page walks
/// overlap only within the processor's window, so each instruction of a turn costs time: rows are located
/// in a loop of their own.
#[inline(always)]
pub(crate) fn visit_records<'a, L: Copy, S: Shaped>(
    space: &Space,
    shaped: S,
    count: usize,
    version: impl Fn(L) -> Version<'a>,
    locate: impl Fn(usize) -> Result<(L, Record<'a, S>), Unknown>,
    mut visit: impl FnMut(usize, L, Record<'a, S>),
) {
    let shape = shaped.shape();
    let (row_lines, side_lines) = (Lines::of(4 * shape.row_len), Lines::of(4 * shape.side_len));
    let take_over = {
        #[inline(always)]
        |coming: &[(L, Record<'a, S>)]| {
            for &(lock, record) in coming {
                prefetch_to_write(version(lock).as_ptr());
                row_lines.each(record.row.as_ptr(), prefetch_to_write);
                side_lines.each(record.side.as_ptr(), prefetch_to_write);
            }
        }
    };
    let (mut block, mut start) = (ArrayVec::<_, BLOCK>::new(), 0);
    while start < count {
        own(space.collect(
            &mut block,
            BLOCK.min(count - start),
            #[inline(always)]
            |i| locate(start + i),
        ));
        if takes_bursts() {
            if count > CACHED_LOCKS {
                block
                    .iter()
                    .for_each(|&(lock, _)| prefetch(version(lock).as_ptr()));
            }
            row_lines.each_of(block.iter().map(|(_, it)| it.row.as_ptr()), prefetch);
            side_lines.each_of(block.iter().map(|(_, it)| it.side.as_ptr()), prefetch);
        }
        if start == 0 {
            take_over(&block[..block.len().min(WRITES_AHEAD)]);
        }
        // The last few are there to be asked for, and start the next block.
        let len = block.len()
            - if start + block.len() == count {
                0
            } else {
                WRITES_AHEAD
            };
        let mut coming = block.get(WRITES_AHEAD..).unwrap_or_default();
        for (i, &(lock, record)) in (start..).zip(&block[..len]) {
            if i % TOGETHER == 0
                && let Some((next, later)) = coming.split_first_chunk::<TOGETHER>()
            {
                take_over(next);
                coming = later;
            }
            visit(i, lock, record);
        }
        start += len;
    }
}

/// Reads the counters in an array's side record.
#[inline(always)]
pub(crate) fn load_counters(stored: &[f32]) -> Counters {
    Counters {
        last_step: stored[0].to_bits(),
        pushes: stored[1].to_bits(),
        written_us: 0,
    }
}

#[inline(always)]
pub(crate) fn store_counters(stored: &mut [f32], counters: Counters) {
    stored.copy_from_slice(&[counters.last_step, counters.pushes].map(f32::from_bits));
}
