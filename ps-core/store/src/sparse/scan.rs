//! Goes through a sparse table's rows in the order of their hashes, which no split or move changes.
//!
//! A cursor is a shard's number, followed by the top bits of a hash. Memory is read before the disk, so a row
//! that moves meanwhile is found in one or the other.

use std::collections::HashSet;

use zerocopy::IntoBytes;

use super::Sparse;
use crate::bucket::Bucket;
use crate::index::{Hint, hash, prefix};
use crate::records::{Record, visit_records};
use crate::sync::Relaxed;
use crate::{Counters, RowMut, RowsError};

/// A record is a row's counters in so many words, and then its weights and its state.
pub(super) const COUNTER_WORDS: usize = 4;

/// Private copies of rows, as records.
#[derive(Default)]
pub(crate) struct Copies {
    pub(crate) keys: Vec<u64>,
    words: Vec<f32>,
}

pub(super) fn counters_of(record: &[f32]) -> Counters {
    let [last_step, pushes, low, high] = std::array::from_fn(|i| record[i].to_bits());
    Counters {
        last_step,
        pushes,
        written_us: u64::from(high) << 32 | u64::from(low),
    }
}

impl Copies {
    pub(crate) fn clear(&mut self) {
        self.keys.clear();
        self.words.clear();
    }

    pub(crate) fn push(&mut self, key: u64, row: &RowMut<'_>) {
        let Counters {
            last_step,
            pushes,
            written_us,
        } = *row.counters;
        let counters = [
            last_step,
            pushes,
            written_us as u32,
            (written_us >> 32) as u32,
        ];
        self.keys.push(key);
        self.words.extend(counters.map(f32::from_bits));
        self.words.extend_from_slice(row.weights);
        self.words.extend_from_slice(row.state);
    }

    pub(super) fn push_bytes(&mut self, key: u64, record: &[u8]) {
        let start = self.words.len();
        self.keys.push(key);
        self.words.resize(start + record.len() / 4, 0.0);
        self.words[start..].as_mut_bytes().copy_from_slice(record);
    }

    pub(super) fn records(&self) -> impl Iterator<Item = (u64, &[f32])> {
        let len = self.words.len().checked_div(self.keys.len()).unwrap_or(1);
        self.keys.iter().copied().zip(self.words.chunks_exact(len))
    }

    /// Each key, its counters, and its weights and state together.
    pub(crate) fn rows(&self) -> impl Iterator<Item = (u64, Counters, &[f32])> {
        (self.records()).map(|(key, record)| (key, counters_of(record), &record[COUNTER_WORDS..]))
    }
}

impl Sparse {
    /// The first cursor of a shard.
    pub(crate) fn start_of(&self, shard: usize) -> u64 {
        (shard as u64).rotate_right(self.geometry.sharding.log2())
    }

    #[inline]
    fn cursor_of(&self, shard: usize, hash: u64) -> u64 {
        self.start_of(shard) | hash >> self.geometry.sharding.log2()
    }

    pub(crate) fn position_of(&self, key: u64) -> u64 {
        self.cursor_of(self.shard_of(key), hash(self.seed, key))
    }

    pub(crate) fn shard_at(&self, cursor: u64) -> usize {
        prefix(cursor, self.geometry.sharding.log2())
    }

    /// Lends out the first `max_rows` rows of one page in memory, from `cursor` on. Returns the next cursor.
    fn walk_page(
        &self,
        cursor: u64,
        max_rows: usize,
        mut lend: impl FnMut(u64, RowMut<'_>),
    ) -> Option<u64> {
        let (_held, shard, mut found) = (self.hold(), self.shard_at(cursor), Vec::new());
        let start = cursor << self.geometry.sharding.log2();
        let last =
            self.shards[shard]
                .growth
                .lock()
                .list(self.context(shard), start, |entry, bucket| {
                    let at = self.cursor_of(shard, hash(self.seed, entry.key));
                    if entry.is_live && at >= cursor {
                        found.push((at, entry.key, Hint::near(bucket, entry.row)));
                    }
                });
        let mut last = self.cursor_of(shard, last);
        if found.len() > max_rows {
            // Keys with equal hashes go together, since no cursor lies between them.
            last = found
                .select_nth_unstable_by_key(max_rows - 1, |it| it.0)
                .1
                .0;
            found.retain(|it| it.0 <= last);
        }
        let (chunks, shape) = (self.chunks(), &self.geometry.shape);
        let locate = |i: usize| {
            let hint = found[i].2;
            Ok((
                self.bucket(hint),
                Record::of(&chunks, hint.row.into(), shape)?,
            ))
        };
        visit_records(
            self.arena.space(),
            shape,
            found.len(),
            Bucket::version,
            locate,
            |i, _, _| {
                let (_, key, hint) = found[i];
                if let Some(mut slot) = self
                    .lock_near(key, hint)
                    .filter(|it| it.counters().is_some())
                {
                    self.edit(&mut slot, |row| lend(key, row));
                }
            },
        );
        last.checked_add(1)
    }

    /// Copies about `max_rows` rows of one page from `cursor` on, and returns the next cursor.
    pub(crate) fn copy_page(
        &self,
        cursor: u64,
        max_rows: usize,
        copies: &mut Copies,
    ) -> Result<Option<u64>, RowsError> {
        // Memory has only its part of the rows in any range.
        let in_memory =
            max_rows as f64 * (1.0 - self.tier_rows() as f64 / self.len().max(1) as f64);
        let mut end = self.walk_page(cursor, (in_memory as usize).max(1), |key, row| {
            copies.push(key, &row)
        });
        if !self.spills()? {
            return Ok(end);
        }
        let (seen, mut last, limit) = (HashSet::<u64>::from_iter(copies.keys.clone()), None, end);
        self.scan_disk(cursor, &mut |(position, key), record| {
            let is_inside = limit.is_none_or(|limit| position < limit);
            if is_inside && copies.keys.len() - seen.len() >= max_rows && last != Some(position) {
                end = Some(position);
                return false;
            } else if is_inside && !seen.contains(&key) {
                copies.push_bytes(key, record);
            }
            last = Some(position);
            is_inside
        })?;
        if let Some(end) = end.filter(|_| end != limit) {
            for (key, record) in std::mem::take(copies).records() {
                if self.position_of(key) < end {
                    copies.push_bytes(key, record.as_bytes());
                }
            }
        }
        Ok(end)
    }

    /// Shows the counters of one page's rows from `cursor` to `last`, and returns the next cursor.
    pub(crate) fn list_page(
        &self,
        cursor: u64,
        last: u64,
        visit: &mut dyn FnMut(u64, Counters),
    ) -> Result<Option<u64>, RowsError> {
        let (shard, mut found) = (self.shard_at(cursor), Vec::new());
        // No row moves meanwhile.
        let growth = self.shards[shard].growth.lock();
        let end = growth.list(
            self.context(shard),
            cursor << self.geometry.sharding.log2(),
            |entry, _| {
                let at = self.cursor_of(shard, hash(self.seed, entry.key));
                if entry.is_live && (cursor..=last).contains(&at) {
                    found.push((entry.key, entry.row, entry.counters()));
                }
            },
        );
        if self.geometry.layout.is_dated {
            let tags = self.tags();
            for (_, row, counters) in &mut found {
                counters.written_us = tags.date(*row).load(Relaxed);
            }
        }
        drop(growth);
        let last = last.min(self.cursor_of(shard, end));
        if !self.spills()? {
            found
                .iter()
                .for_each(|&(key, _, counters)| visit(key, counters));
            return Ok(last.checked_add(1));
        }
        // A page in memory may stand for any number of rows on disk.
        let mut copies = Copies::default();
        let next = self.copy_page(cursor, self.rows_a_step(), &mut copies)?;
        let inside = copies.rows().filter(|row| self.position_of(row.0) <= last);
        inside.for_each(|(key, counters, _)| visit(key, counters));
        Ok(next.map_or(last, |next| last.min(next - 1)).checked_add(1))
    }

    /// The rows of about a megabyte.
    pub(super) fn rows_a_step(&self) -> usize {
        ((1 << 20) / self.geometry.row_bytes() as usize).max(1)
    }

    /// Lends out every row of a shard.
    pub(crate) fn for_each_mut(&self, shard: usize, lend: &mut dyn FnMut(u64, RowMut<'_>)) {
        let (mut moves, mut cursor) = (self.lock_moves(shard), Some(self.start_of(shard)));
        while let Some(at) = cursor.filter(|&at| self.shard_at(at) == shard) {
            cursor = self.walk_page(at, usize::MAX, &mut *lend);
        }
        if let Some(moves) = &mut moves {
            moves.rewrites += 1;
            self.rewrite_disk(shard, lend)
                .unwrap_or_else(|error| self.fail(error));
        }
    }
}
