//! One table's share of a server: the safe face of sparse tables and arrays.

use std::fmt;
use std::sync::Arc;

use super::arena::Arena;
use super::array::Array;
use super::chunks::Geometry;
use super::read::Batch;
use super::space::own;
use super::sparse::Sparse;
use super::{Address, Counters, Layout, OutOfMemory, Plan, Pool, Row, RowMut};

const MAX_DIM: usize = 1 << 16;
const MAX_STATE_LEN: usize = 1 << 28;

/// The rows of one table, for any number of threads at once. See the [module](super) for an example.
///
/// A closure that is lent a [`RowMut`], and that of [`retain`](Self::retain), runs under a lock that
/// covers a few other rows too. It should be quick, and must not call this table.
///
/// Dropping it retires it, and gives its memory back to the pool.
///
/// # Panics
///
/// Every method that takes keys panics if an array's key is out of range.
pub struct Rows {
    kind: Kind,
    layout: Layout,
}

enum Kind {
    Sparse(Box<Sparse>),
    Array(Box<Array>),
}

impl Rows {
    /// Makes a table. `seed` varies the hash of a sparse table's index.
    pub fn new(pool: &Arc<Pool>, layout: Layout, seed: u64) -> Result<Self, OutOfMemory> {
        assert!(
            (1..=MAX_DIM).contains(&layout.dim),
            "a row has 1 to {MAX_DIM} weights"
        );
        pool.assert_own();
        if layout.state_len > MAX_STATE_LEN {
            return Err(pool.out_of_memory((layout.state_len as u64).saturating_mul(4)));
        }
        let (arena, geometry) = (Arena::new(pool)?, Geometry::new(layout));
        let kind = match layout.array_rows {
            None => Kind::Sparse(Box::new(Sparse::new(arena, geometry, seed)?)),
            Some(len) => Kind::Array(Box::new(Array::new(arena, geometry, len)?)),
        };
        Ok(Self { kind, layout })
    }

    /// The table, which a forked child has not got.
    #[inline]
    fn kind(&self) -> &Kind {
        self.arena().pool.assert_own();
        &self.kind
    }

    #[inline]
    fn arena(&self) -> &Arena {
        match &self.kind {
            Kind::Sparse(sparse) => &sparse.arena,
            Kind::Array(array) => &array.arena,
        }
    }

    fn sparse(&self) -> &Sparse {
        match self.kind() {
            Kind::Sparse(sparse) => sparse,
            Kind::Array(_) => panic!("an array's rows cannot be removed"),
        }
    }

    /// The layout that it was made with.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The number of rows. An update's new rows count when it returns.
    pub fn len(&self) -> u64 {
        match &self.kind {
            Kind::Sparse(sparse) => sparse.len(),
            Kind::Array(array) => array.len,
        }
    }

    /// Whether it has no rows.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The shared memory that it holds.
    pub fn bytes(&self) -> u64 {
        self.arena().bytes()
    }

    /// What a mapped reader needs to find it.
    pub fn address(&self) -> Address {
        self.arena().address
    }

    /// Makes mapped reads fail as stale from now on. The server can still use the table.
    pub fn retire(&self) {
        if !self.arena().pool.is_inherited() {
            self.arena().header().retire();
        }
    }

    /// Publishes a word to mapped readers. One that sees it sees all that this thread wrote before,
    /// and one that sees a row that this thread writes later sees the word too.
    pub fn set_mark(&self, mark: u64) {
        self.arena().pool.assert_own();
        self.arena().header().set_mark(mark);
    }

    /// Copies the row of `keys[i]` to row `i` of `out`, or calls `missing` with `i` and that row.
    pub fn read(&self, keys: &[u64], out: &mut [f32], mut missing: impl FnMut(usize, &mut [f32])) {
        self.read_batch(keys, out, &mut missing);
    }

    fn read_batch(
        &self,
        keys: &[u64],
        out: &mut [f32],
        missing: &mut dyn FnMut(usize, &mut [f32]),
    ) {
        let (kind, arena) = (self.kind(), self.arena());
        let insist = &|key, out: &mut [f32]| match kind {
            Kind::Sparse(sparse) => Ok(sparse.read_locked(key, out)),
            Kind::Array(array) => {
                array.read_locked(key, out);
                Ok(true)
            }
        };
        let batch = Batch {
            dim: self.layout.dim,
            keys,
            positions: None,
            out,
            missing,
            insist,
        };
        let result = batch.read(arena.space(), arena.header());
        if let (Err(_), Kind::Array(array)) = (result, kind) {
            keys.iter().for_each(|&key| array.check(key));
        }
        own(result);
    }

    /// Whether `key` has a row.
    pub fn contains(&self, key: u64) -> bool {
        match self.kind() {
            Kind::Sparse(sparse) => sparse.contains(key),
            Kind::Array(array) => key < array.len,
        }
    }

    /// Sets aside all that an [`update`](Self::update) of `keys` could need, whatever other threads
    /// do meanwhile. Keys that exist need nothing. It first cancels what `plan` held.
    pub fn reserve(&self, keys: &[u64], plan: &mut Plan) -> Result<(), OutOfMemory> {
        match self.kind() {
            Kind::Sparse(sparse) => sparse.reserve(keys, plan),
            Kind::Array(array) => {
                plan.cancel();
                keys.iter().for_each(|&key| array.check(key));
                Ok(())
            }
        }
    }

    /// Lends the row of each key to `f` in order, adding the absent ones, and uses `plan` up.
    ///
    /// If `f` panics its row is unlocked, and stays absent if it was new.
    ///
    /// # Panics
    ///
    /// If `plan` was not reserved for these keys of this table.
    #[inline]
    pub fn update(&self, keys: &[u64], plan: &mut Plan, mut f: impl FnMut(usize, RowMut<'_>)) {
        match self.kind() {
            Kind::Sparse(sparse) => sparse.update(keys, plan, f),
            Kind::Array(array) => {
                array.visit(
                    keys.len(),
                    |i| keys[i],
                    &mut (),
                    |(), i, row| f(i, row),
                    |(), _| {},
                );
            }
        }
    }

    /// Removes keys from a sparse table, and returns how many were there.
    pub fn remove(&self, keys: &[u64]) -> u64 {
        self.sparse().remove(keys)
    }

    /// Removes the rows of a sparse table for which `keep` is false, and returns how many.
    pub fn retain(&self, keep: impl FnMut(u64, Counters) -> bool) -> u64 {
        self.sparse().retain(keep)
    }

    /// Lends every row to `f` once. Rows that come or go meanwhile may be left out.
    pub fn for_each_mut(&self, mut f: impl FnMut(u64, RowMut<'_>)) {
        self.walk(
            0,
            usize::MAX,
            &mut (),
            |(), key, row| f(key, row),
            |(), _| {},
        );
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
    ) -> Option<u64> {
        let mut copy = (Vec::new(), Counters::default());
        self.walk(
            cursor,
            max_rows.max(1),
            &mut copy,
            |(floats, counters), _, row| {
                floats.clear();
                floats.extend_from_slice(row.weights);
                floats.extend_from_slice(row.state);
                *counters = *row.counters;
            },
            |(floats, counters), key| {
                let (weights, state) = floats.split_at(self.layout.dim);
                f(
                    key,
                    Row {
                        weights,
                        state,
                        counters: *counters,
                    },
                );
            },
        )
    }

    fn walk<T>(
        &self,
        cursor: u64,
        max_rows: usize,
        context: &mut T,
        mut locked: impl FnMut(&mut T, u64, RowMut<'_>),
        mut unlocked: impl FnMut(&mut T, u64),
    ) -> Option<u64> {
        match self.kind() {
            Kind::Sparse(sparse) => sparse.walk(cursor, max_rows, context, locked, unlocked),
            Kind::Array(array) => {
                let count = array.len.saturating_sub(cursor).min(max_rows as u64);
                let key = |i| cursor + i as u64;
                array.visit(
                    count as usize,
                    key,
                    context,
                    |context, i, row| locked(context, key(i), row),
                    |context, i| unlocked(context, key(i)),
                );
                Some(cursor + count).filter(|&next| next < array.len)
            }
        }
    }
}

impl fmt::Debug for Rows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rows")
            .field("layout", &self.layout)
            .field("len", &self.len())
            .finish()
    }
}
