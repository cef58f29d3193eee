//! A shard's rows that have no key.

use std::ops::Range;

use super::{Context, GARBAGE_SHARE, Growth};
use crate::OutOfMemory;
use crate::arena::Arena;
use crate::sync::MODELLED;

const FIRST_CHUNK_BYTES: u64 = if MODELLED { 1 } else { 512 };
/// The most pages that are swept in vain before a new chunk is tried.
const SWEEPS_BEFORE_GROWING: usize = 4;
/// How many of the table's spare rows a shard takes at once.
const SPARE_AT_ONCE: usize = 64;

#[derive(Default)]
pub(super) struct Supply {
    /// Its rows, in use or not.
    capacity: u64,
    /// The ids of the last chunk that were never used.
    fresh: Range<u32>,
    free: Vec<u32>,
    /// The ids that are not to be used again, and those of them that it has.
    doomed: Range<u32>,
    vacated: Vec<u32>,
}

impl Growth {
    /// How many more keys could get rows with no more memory, at best.
    pub(crate) fn spare_rows(&self) -> usize {
        self.rows.free.len() + self.rows.fresh.len() + self.garbage
    }

    /// Whether it has a row ready for a new key.
    pub(crate) fn has_row(&self) -> bool {
        !self.rows.free.is_empty() || !self.rows.fresh.is_empty()
    }

    #[inline]
    pub(crate) fn free_row(&mut self, row: u32) {
        if self.rows.doomed.contains(&row) {
            self.rows.vacated.push(row);
            self.rows.capacity -= 1;
        } else {
            self.rows.free.push(row);
        }
    }

    pub(crate) fn take_row(&mut self, table: Context<'_>) -> Result<u32, OutOfMemory> {
        loop {
            if let Some(row) = self.rows.free.pop().or_else(|| self.rows.fresh.next()) {
                return Ok(row);
            }
            // Eviction leaves all its garbage in a few pages.
            let next = self.next_littered().map(|index| self.pages[index]);
            let is_littered = next.is_some_and(|page| page.garbage * GARBAGE_SHARE >= page.used)
                || (self.garbage * GARBAGE_SHARE) as u64 >= self.rows.capacity;
            if !(is_littered && self.sweep_queue(table, SWEEPS_BEFORE_GROWING))
                && let Err(error) = self.add_rows(table)
                && !self.sweep_queue(table, usize::MAX)
            {
                return Err(error);
            }
        }
    }

    /// Hands the table up to `most` of the rows that it has no key for. Says whether there were any.
    pub(crate) fn give_rows(&mut self, table: Context<'_>, most: usize) -> bool {
        while self.rows.free.len() + self.rows.fresh.len() < most
            && self.sweep_queue(table, usize::MAX)
        {}
        let Supply {
            free,
            fresh,
            capacity,
            ..
        } = &mut self.rows;
        let rows = std::iter::from_fn(|| free.pop().or_else(|| fresh.next()));
        let chunks = &mut *table.chunks.lock();
        let before = chunks.spare.len();
        chunks.spare.extend(rows.take(most));
        *capacity -= (chunks.spare.len() - before) as u64;
        free.shrink_to(2 * free.len());
        chunks.spare.len() > before
    }

    /// Keeps from using these ids, and gives up those that it has of the last such range.
    pub(crate) fn doom(&mut self, doomed: Range<u32>) -> Vec<u32> {
        let Supply {
            free,
            fresh,
            vacated,
            ..
        } = &mut self.rows;
        let (rows, vacated) = (
            std::mem::take(free)
                .into_iter()
                .chain(std::mem::take(fresh)),
            std::mem::take(vacated),
        );
        self.rows.doomed = doomed;
        rows.for_each(|row| self.free_row(row));
        vacated
    }

    /// Takes some of the table's spare rows. Without any it adds an eighth, or whatever the pool still has.
    fn add_rows(&mut self, table: Context<'_>) -> Result<(), OutOfMemory> {
        let Context {
            arena, geometry, ..
        } = table;
        let mut chunks = table.chunks.lock();
        let kept = chunks.spare.len().saturating_sub(SPARE_AT_ONCE);
        if !chunks.spare.is_empty() {
            self.rows.capacity += (chunks.spare.len() - kept) as u64;
            chunks
                .spare
                .drain(kept..)
                .for_each(|row| self.free_row(row));
            return Ok(());
        }
        let rows = (self.rows.capacity / 8).max(FIRST_CHUNK_BYTES / geometry.row_bytes());
        let mut rows = rows.clamp(1, geometry.chunk_rows());
        let first = loop {
            match chunks.push(arena, geometry, rows, Arena::allocate) {
                Ok(chunk) => break chunk << geometry.chunk_shift,
                Err(error) if rows == 1 => return Err(error),
                Err(_) => rows /= 2,
            }
        };
        self.rows.capacity += rows;
        self.rows.fresh = first as u32..(first + rows) as u32;
        Ok(())
    }
}
