//! One table's share of a server: the safe face of sparse tables and arrays.

use std::fmt;
use std::sync::Arc;

use arrayvec::ArrayVec;

use crate::arena::Arena;
use crate::array::Array;
use crate::chunks::{Geometry, Shape};
use crate::prefetch::BLOCK;
use crate::read::Batch;
use crate::records::{Edit, Shaped};
use crate::space::own;
use crate::sparse::Sparse;
use crate::{
    Address, Counters, Gradients, Layout, OutOfMemory, Pool, Reservation, Row, RowMut, RowSteps,
    Sharding,
};

const MAX_DIM: usize = 1 << 16;
const MAX_STATE_LEN: usize = 1 << 28;

/// The rows of one table, for any number of threads at once. See the [crate's page](crate) for an example.
///
/// A write takes keys of one [shard](Self::shard_of), and writes to different shards share no lock. A
/// closure that is lent a [`RowMut`] runs under a lock that covers a few other rows too. It should be
/// quick, and must not call this table.
///
/// Dropping it retires it, and gives its memory back to the pool.
///
/// # Panics
///
/// Every method that takes keys panics if an array's key is out of range.
pub struct Rows {
    kind: Kind,
    layout: Layout,
    sharding: Sharding,
}

enum Kind {
    Sparse(Box<Sparse>),
    Array(Box<Array>),
}

impl Rows {
    /// Makes a table of one shard. `seed` varies the hash of a sparse table's index.
    pub fn new(pool: &Arc<Pool>, layout: Layout, seed: u64) -> Result<Self, OutOfMemory> {
        Self::sharded(pool, layout, seed, Sharding::ONE)
    }

    /// Makes a table of several shards.
    pub fn sharded(
        pool: &Arc<Pool>,
        layout: Layout,
        seed: u64,
        sharding: Sharding,
    ) -> Result<Self, OutOfMemory> {
        assert!(
            (1..=MAX_DIM).contains(&layout.dim),
            "a row has 1 to {MAX_DIM} weights"
        );
        pool.assert_own();
        if layout.state_len > MAX_STATE_LEN {
            return Err(pool.out_of_memory((layout.state_len as u64).saturating_mul(4)));
        }
        let (arena, geometry) = (Arena::new(pool)?, Geometry::new(layout, sharding));
        let kind = match layout.array_rows {
            None => Kind::Sparse(Box::new(Sparse::new(arena, geometry, seed)?)),
            Some(len) => Kind::Array(Box::new(Array::new(arena, geometry, len)?)),
        };
        Ok(Self {
            kind,
            layout,
            sharding,
        })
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

    pub(crate) fn shape(&self) -> Shape {
        Shape::new(
            self.layout.dim,
            self.layout.state_len,
            self.layout.array_rows.is_some(),
        )
    }

    /// The number of shards.
    #[inline]
    pub fn shards(&self) -> usize {
        self.sharding.count()
    }

    /// The shard of `key`. Tables of one kind, dimension and sharding agree on it.
    #[inline]
    pub fn shard_of(&self, key: u64) -> usize {
        match self.layout.array_rows {
            None => self.sharding.of_key(key),
            Some(_) => self.sharding.of_row(key, self.layout.dim),
        }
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
        let fallback = &|key, out: &mut [f32]| match kind {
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
            fallback,
        };
        let result = batch.read(arena.space(), arena.header());
        if let (Err(_), Kind::Array(array)) = (result, kind) {
            keys.iter().for_each(|&key| array.check(key));
        }
        own(result);
    }

    /// Brings what reserving keys of any shards will read into this core's cache.
    pub fn prefetch(&self, keys: &[u64]) {
        if let Kind::Sparse(sparse) = self.kind() {
            sparse.fetch_buckets(keys);
        }
    }

    /// Whether `key` has a row.
    pub fn contains(&self, key: u64) -> bool {
        match self.kind() {
            Kind::Sparse(sparse) => sparse.contains(key),
            Kind::Array(array) => key < array.len,
        }
    }

    /// Lends the row of `key` to `f`, if there is one.
    pub fn get(&self, key: u64, f: impl FnOnce(RowMut<'_>)) {
        match self.kind() {
            Kind::Sparse(sparse) => sparse.get(key, f),
            Kind::Array(_) => {
                let mut f = Some(f);
                self.update(&[key], &mut Reservation::default(), |_, row| {
                    _ = f.take().map(|f| f(row))
                });
            }
        }
    }

    /// Refuses keys of any shards whose rows cannot fit. Without this, reserving for the first shards
    /// would take what is left from other tables.
    pub fn check_room(&self, keys: &[u64]) -> Result<(), OutOfMemory> {
        match self.kind() {
            Kind::Sparse(sparse) => sparse.check_room(keys.iter().copied()),
            Kind::Array(_) => Ok(()),
        }
    }

    /// Sets aside all that an [`update`](Self::update) of `keys` could need, whatever other threads
    /// do meanwhile. Keys that exist need nothing. It first cancels what `reservation` held.
    pub fn reserve(&self, keys: &[u64], reservation: &mut Reservation) -> Result<(), OutOfMemory> {
        match self.kind() {
            Kind::Sparse(sparse) => sparse.reserve(keys, reservation),
            Kind::Array(array) => {
                reservation.cancel();
                keys.iter().for_each(|&key| array.check(key));
                Ok(())
            }
        }
    }

    /// Lends the row of each key to `f` in order, adding the absent ones, and uses `reservation` up.
    ///
    /// If `f` panics its row is unlocked, and stays absent if it was new.
    ///
    /// # Panics
    ///
    /// If `reservation` was not reserved for these keys of this table.
    pub fn update(
        &self,
        keys: &[u64],
        reservation: &mut Reservation,
        f: impl FnMut(usize, RowMut<'_>),
    ) {
        struct Alike<F>(F);

        impl<F: FnMut(usize, RowMut<'_>)> Edit for Alike<F> {
            #[inline(always)]
            fn usual(&mut self, i: usize, row: RowMut<'_>) {
                self.0(i, row)
            }

            fn any(&mut self, i: usize, row: RowMut<'_>) {
                self.0(i, row)
            }
        }

        let shape = &self.shape();
        self.update_shaped((shape, shape), keys, reservation, &mut Alike(f));
    }

    /// An update, given the shape that its rows have if the table is sparse, and if it is an array.
    #[inline(always)]
    pub(crate) fn update_shaped(
        &self,
        shaped: (impl Shaped, impl Shaped),
        keys: &[u64],
        reservation: &mut Reservation,
        edit: &mut impl Edit,
    ) {
        match self.kind() {
            Kind::Sparse(sparse) if shaped.0.shape() == sparse.geometry.shape => {
                sparse.update(shaped.0, keys, reservation, edit)
            }
            Kind::Array(array) if shaped.1.shape() == array.geometry.shape => array.visit(
                shaped.1,
                keys.len(),
                #[inline(always)]
                |i| keys[i],
                edit,
                #[inline(always)]
                |edit, i, row| edit.usual(i, row),
                |_, _| {},
            ),
            _ => panic!("the rule is not the table's"),
        }
    }

    /// An optimizer step of reserved keys, for a [rule](crate::optim::UpdateRule) to take. It counts a push
    /// at `stamp` in each row. `create` is given the place of each absent key, and fills its row first.
    pub fn steps<'a>(
        &'a self,
        keys: &'a [u64],
        reservation: &'a mut Reservation,
        gradients: Gradients<'a>,
        stamp: u32,
        create: &'a mut dyn FnMut(usize, RowMut<'_>),
    ) -> RowSteps<'a> {
        RowSteps {
            rows: self,
            keys,
            reservation,
            gradients,
            stamp,
            create,
        }
    }

    /// Removes keys from a sparse table, and returns how many were there.
    pub fn remove(&self, keys: &[u64]) -> u64 {
        self.sparse().remove(keys)
    }

    /// Removes those of a sparse table's next few thousand rows for which `keep` is false. Cursors
    /// are those of a [`scan`](Self::scan).
    pub fn retain(&self, cursor: u64, keep: impl FnMut(u64, Counters) -> bool) -> Option<u64> {
        self.sparse().retain(cursor, keep)
    }

    /// Lends every row of a shard to `f` once. Rows that come or go meanwhile may be left out.
    pub fn for_each_mut(&self, shard: usize, mut f: impl FnMut(u64, RowMut<'_>)) {
        match self.kind() {
            Kind::Sparse(sparse) => {
                let f = |(): &mut (), key, row: RowMut<'_>| f(key, row);
                sparse.walk(sparse.start_of(shard), usize::MAX, &mut (), f, |(), _| {});
            }
            Kind::Array(array) => {
                let mut ids = self
                    .sharding
                    .rows_of(shard, array.len, self.layout.dim)
                    .peekable();
                while ids.peek().is_some() {
                    let block = ArrayVec::<_, BLOCK>::from_iter(ids.by_ref().take(BLOCK));
                    self.update(&block, &mut Reservation::default(), |i, row| {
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
                    &array.geometry.shape,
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
