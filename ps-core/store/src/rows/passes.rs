//! Passes over all of a table's rows, in steps.

use arrayvec::ArrayVec;

use super::{Kind, Rows, lend};
use crate::prefetch::BLOCK;
use crate::sparse::Copies;
use crate::{Counters, Dtype, Layout, Reservation, Rounding, Row, RowMut, RowsError};

/// A scan copies about so many words before it shows them.
const SCAN_WORDS: usize = 1 << 18;
/// An array's keys that are listed at once.
const LISTED_IDS: u64 = 4096;

impl Rows {
    /// Shows the next few thousand keys from `cursor` on, and returns the next cursor, as a [`scan`](Self::scan) does.
    pub fn list_keys(&self, cursor: u64, mut f: impl FnMut(u64)) -> Result<Option<u64>, RowsError> {
        let Some(len) = self.layout.array_rows else {
            return self.list(cursor, u64::MAX, |key, _| f(key));
        };
        let end = len.min(cursor.saturating_add(LISTED_IDS));
        (cursor..end).for_each(f);
        Ok((end < len).then_some(end))
    }

    /// Shows the counters of a sparse table's next few thousand rows, whose [positions](Self::position_of) are
    /// from `cursor` to `last`. Returns the next cursor, as a [`scan`](Self::scan) does.
    pub fn list(
        &self,
        cursor: u64,
        last: u64,
        mut f: impl FnMut(u64, Counters),
    ) -> Result<Option<u64>, RowsError> {
        self.sparse().list_page(cursor, last, &mut f)
    }

    /// Starts to read from disk what a [`list`](Self::list) of these positions will need.
    pub fn read_ahead(&self, cursor: u64, last: u64) {
        if let Kind::Sparse(sparse) = self.kind() {
            sparse.read_ahead(cursor, last);
        }
    }

    /// Removes those of a sparse table's next few thousand rows for which `keep` is false, as they were a moment
    /// before. Cursors are those of a [`scan`](Self::scan).
    pub fn retain(
        &self,
        cursor: u64,
        mut keep: impl FnMut(u64, Counters) -> bool,
    ) -> Result<Option<u64>, RowsError> {
        let mut doomed = Vec::new();
        let next = self.list(cursor, u64::MAX, |key, counters| {
            doomed.extend((!keep(key, counters)).then_some(key))
        })?;
        self.remove(&doomed);
        self.check().map(|()| next)
    }

    /// Takes a brief step towards giving the pool the memory of rows that were removed. Says whether there are
    /// more. A pool that is full does this by itself.
    pub fn compact(&self) -> bool {
        matches!(self.kind(), Kind::Sparse(sparse) if sparse.is_wasteful() && sparse.compact_step())
    }

    /// Lends every row of a shard to `f` once, which says how its weights are stored. Rows that come or go
    /// meanwhile may be left out.
    pub fn for_each_mut(&self, shard: usize, mut f: impl FnMut(u64, RowMut<'_>) -> Rounding) {
        let mut values = Vec::new();
        let mut f = |key, row: RowMut<'_>| lend(self.layout, &mut values, row, |row| f(key, row));
        match self.kind() {
            Kind::Sparse(sparse) => sparse.for_each_mut(shard, &mut f),
            Kind::Array(array) => {
                let mut ids = self
                    .sharding
                    .rows_of(shard, array.len, self.layout.dim)
                    .peekable();
                while ids.peek().is_some() {
                    let block = ArrayVec::<_, BLOCK>::from_iter(ids.by_ref().take(BLOCK));
                    self.update_words(&block, &mut Reservation::default(), &mut |i, row| {
                        f(block[i], row)
                    });
                }
            }
        }
    }

    /// The shard of a sparse table whose rows a [`scan`](Self::scan) from `cursor` shows.
    pub fn shard_at(&self, cursor: u64) -> usize {
        self.sparse().shard_at(cursor)
    }

    /// The last cursor from which a [`scan`](Self::scan) shows `key`. Tables of one kind, seed and sharding
    /// agree on it.
    pub fn position_of(&self, key: u64) -> u64 {
        match self.kind() {
            Kind::Sparse(sparse) => sparse.position_of(key),
            Kind::Array(_) => key,
        }
    }

    /// Shows `f` copies of about `max_rows` rows from `cursor` on, and returns the next cursor, or
    /// `None` at the end. Start at 0. No lock is held while `f` runs.
    ///
    /// A row that is there throughout a scan comes exactly once, and no row comes twice.
    pub fn scan(
        &self,
        cursor: u64,
        max_rows: usize,
        mut f: impl FnMut(u64, Row<'_>),
    ) -> Result<Option<u64>, RowsError> {
        let (Layout { dtype, dim, .. }, mut values) = (self.layout, Vec::new());
        self.scan_words(cursor, max_rows, |key, row| {
            if dtype == Dtype::Float32 {
                return f(key, row);
            }
            values.resize(dim, 0.0);
            dtype.decode(dim, row.weights, None, &mut values);
            f(
                key,
                Row {
                    weights: &values,
                    ..row
                },
            )
        })
    }

    /// The same, with weights as they are stored.
    pub fn scan_words(
        &self,
        mut cursor: u64,
        max_rows: usize,
        mut f: impl FnMut(u64, Row<'_>),
    ) -> Result<Option<u64>, RowsError> {
        let (start, mut left, mut copies) = (cursor, max_rows.max(1), Copies::default());
        let at_once = SCAN_WORDS.div_ceil(4 + self.layout.words() + self.layout.state_len);
        loop {
            copies.clear();
            let next = match self.kind() {
                Kind::Sparse(sparse) if sparse.shard_at(cursor) != sparse.shard_at(start) => {
                    return Ok(Some(cursor));
                }
                Kind::Sparse(sparse) => sparse.copy_page(cursor, left.min(at_once), &mut copies)?,
                Kind::Array(array) => {
                    let count = array
                        .len
                        .saturating_sub(cursor)
                        .min(left.min(at_once) as u64);
                    let key = |i| cursor + i as u64;
                    array.visit(&array.geometry.shape, count as usize, key, |i, row| {
                        copies.push(key(i), &row)
                    });
                    Some(cursor + count).filter(|&next| next < array.len)
                }
            };
            for (key, counters, words) in copies.rows() {
                let (weights, state) = words.split_at(self.layout.words());
                f(
                    key,
                    Row {
                        weights,
                        state,
                        counters,
                    },
                );
            }
            // An empty page counts as a row, so that a call ends soon in an emptied table too.
            left = left.saturating_sub(copies.keys.len().max(1));
            match next {
                Some(next) if left > 0 => cursor = next,
                next => return Ok(next),
            }
        }
    }
}
