//! One table's share of a server: the safe face of sparse tables and arrays.

mod passes;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use crate::arena::Arena;
use crate::array::Array;
use crate::chunks::{Geometry, Shape};
use crate::read::Batch;
use crate::records::{Edit, Shaped};
use crate::space::own;
use crate::sparse::Sparse;
use crate::{
    Address, Dtype, Layout, OutOfMemory, Pool, Reservation, Rounding, Row, RowMut, RowsError,
    Sharding, TierStats,
};

const MAX_DIM: usize = 1 << 16;
const MAX_STATE_LEN: usize = 1 << 28;

/// The rows of one table, for any number of threads at once. See the [crate's page](crate) for an example.
///
/// A write takes keys of one [shard](Self::shard_of), and writes to different shards share no lock. A
/// closure that is lent a [`RowMut`] runs under a lock that covers a few other rows too. It should be
/// quick, and must not call this table.
///
/// Weights are lent as `f32`, whatever they are stored as. In a pool with a disk, a sparse table's rows move there
/// and back by themselves. A write that cannot be refused and meets a disk's error [fails](Self::check) the table.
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
    Sparse(Arc<Sparse>),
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
        let has_heat = layout.array_rows.is_none() && pool.spill().is_some();
        let geometry = Geometry::new(layout, sharding, has_heat);
        let make = || match layout.array_rows {
            None => {
                Sparse::new(Arena::new(pool)?, geometry, seed).map(|it| Kind::Sparse(it.into()))
            }
            Some(len) => {
                Array::new(Arena::new(pool)?, geometry, len).map(|it| Kind::Array(it.into()))
            }
        };
        let kind = loop {
            match make() {
                Err(error) if pool.reclaim(error.needed_bytes) => {}
                made => break made?,
            }
        };
        if let Kind::Sparse(sparse) = &kind {
            pool.tenants.add(sparse);
        }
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
            self.layout.words(),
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

    /// What it has on disk.
    pub fn tier_stats(&self) -> TierStats {
        self.tiered()
            .map_or_else(TierStats::default, |it| it.tier_stats())
    }

    /// The table, if its rows may go to disk.
    #[inline]
    fn tiered(&self) -> Option<&Arc<Sparse>> {
        match &self.kind {
            Kind::Sparse(sparse) if sparse.has_tier() => Some(sparse),
            _ => None,
        }
    }

    /// Fails if a disk's error has left a write half done.
    #[inline]
    pub fn check(&self) -> Result<(), RowsError> {
        self.tiered().map_or(Ok(()), |it| it.check())
    }

    /// Makes [`check`](Self::check) and all reads fail from now on.
    pub fn fail(&self, cause: RowsError) {
        self.tiered().inspect(|sparse| sparse.fail(cause));
    }

    /// Refuses a [`for_each_mut`](Self::for_each_mut) that the disk has no room for.
    pub fn check_disk_room(&self) -> Result<(), RowsError> {
        self.tiered().map_or(Ok(()), |it| it.check_disk_room())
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

    /// Copies the row of `keys[i]` to row `i` of `out`, or calls `missing` with `i` and that row, and then rounds
    /// it to the table's type.
    pub fn read(
        &self,
        keys: &[u64],
        out: &mut [f32],
        mut missing: impl FnMut(usize, &mut [f32]),
    ) -> Result<(), RowsError> {
        self.read_as(
            (self.layout.dtype, self.layout.dim),
            keys,
            out,
            &mut missing,
        )
    }

    /// The same for rows as they are stored, of [`Layout::words`] each.
    pub fn read_words(
        &self,
        keys: &[u64],
        out: &mut [f32],
        mut missing: impl FnMut(usize, &mut [f32]),
    ) -> Result<(), RowsError> {
        self.read_as(
            (Dtype::Float32, self.layout.words()),
            keys,
            out,
            &mut missing,
        )
    }

    #[inline]
    fn read_as(
        &self,
        (dtype, dim): (Dtype, usize),
        keys: &[u64],
        out: &mut [f32],
        missing: &mut dyn FnMut(usize, &mut [f32]),
    ) -> Result<(), RowsError> {
        let Some(sparse) = self.tiered() else {
            self.read_memory((dtype, dim), keys, out, missing);
            return Ok(());
        };
        let (mut absent, mut found) = (Vec::new(), HashMap::new());
        self.read_memory((dtype, dim), keys, out, &mut |i, _| absent.push(i));
        if sparse.arena.pool.is_spilling() {
            sparse.count_lookups(keys.len());
            sparse.touch(keys);
        }
        if sparse.spills()? {
            let mut cold = Vec::from_iter(absent.iter().map(|&i| keys[i]));
            cold.sort_unstable();
            cold.dedup();
            sparse.fetch(&cold, &mut |key, words| {
                _ = found.insert(key, words.to_vec())
            })?;
        }
        for i in absent {
            let row = &mut out[i * dim..][..dim];
            if let Some(words) = found.get(&keys[i]) {
                dtype.decode(dim, words, None, row);
            } else {
                missing(i, row);
                dtype.round(row);
            }
        }
        Ok(())
    }

    /// Copies one row if there is one, and leaves it where it is. A closure that is lent another table's row may
    /// call this.
    pub fn peek(&self, key: u64, out: &mut [f32]) -> Result<(), RowsError> {
        let (Layout { dtype, dim, .. }, mut is_absent) = (self.layout, false);
        let mut row = vec![0.0; dim];
        self.read_memory((dtype, dim), &[key], &mut row, &mut |_, _| is_absent = true);
        match self.tiered() {
            _ if !is_absent => out.copy_from_slice(&row),
            Some(sparse) => (sparse.read_disk(&[key])?.rows())
                .for_each(|row| dtype.decode(dim, &row.2[..dtype.words(dim)], None, out)),
            None => {}
        }
        Ok(())
    }

    /// Shows `f` one row as it is stored, if there is one, and leaves it where it is. `f` may run under its lock.
    pub fn peek_words(&self, key: u64, f: &mut dyn FnMut(Row<'_>)) -> Result<(), RowsError> {
        let mut is_found = false;
        let mut show = |row: RowMut<'_>| {
            is_found = true;
            f(Row {
                weights: row.weights,
                state: row.state,
                counters: *row.counters,
            })
        };
        match self.kind() {
            Kind::Sparse(sparse) => sparse.get(key, show),
            Kind::Array(array) => {
                array.visit(&array.geometry.shape, 1, |_| key, |_, row| show(row))
            }
        }
        if let Some(sparse) = self.tiered().filter(|_| !is_found) {
            for (_, counters, words) in sparse.read_disk(&[key])?.rows() {
                let (weights, state) = words.split_at(self.layout.words());
                f(Row {
                    weights,
                    state,
                    counters,
                });
            }
        }
        Ok(())
    }

    /// Those of the keys whose rows may be on disk, which keeps the others from going there soon.
    pub fn cold_keys(&self, keys: &[u64]) -> Vec<u64> {
        let spilled = self.tiered().filter(|sparse| sparse.spills() == Ok(true));
        spilled.map_or_else(Vec::new, |sparse| sparse.touch(keys))
    }

    /// Brings the rows of [cold keys](Self::cold_keys) to memory, as far as there is room.
    pub fn warm(&self, keys: &[u64]) -> Result<(), RowsError> {
        self.tiered()
            .map_or(Ok(()), |sparse| sparse.fetch(keys, &mut |_, _| {}))
    }

    fn read_memory(
        &self,
        (dtype, dim): (Dtype, usize),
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
            dim,
            keys,
            positions: None,
            out,
            missing,
            fallback,
        };
        let _held = match kind {
            Kind::Sparse(sparse) => Some(sparse.hold()),
            Kind::Array(_) => None,
        };
        let result = batch.read(arena.space(), arena.header(), dtype);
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
    pub fn contains(&self, key: u64) -> Result<bool, RowsError> {
        Ok(match self.kind() {
            Kind::Sparse(sparse) => {
                sparse.is_in_memory(key) || !sparse.read_disk(&[key])?.keys.is_empty()
            }
            Kind::Array(array) => key < array.len,
        })
    }

    /// Lends the row of `key` to `f`, if there is one in memory.
    pub fn get(&self, key: u64, f: impl FnOnce(RowMut<'_>)) {
        let mut f = Some(f);
        let mut f = |row: RowMut<'_>| _ = f.take().map(|f| f(row));
        match self.kind() {
            Kind::Sparse(sparse) => sparse.get(key, |row| {
                lend(self.layout, &mut Vec::new(), row, |row| {
                    f(row);
                    Rounding::NEAREST
                })
            }),
            Kind::Array(_) => self.update(&[key], &mut Reservation::default(), |_, row| f(row)),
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
    /// do meanwhile. Keys that are in memory need nothing. It first cancels what `reservation` held.
    pub fn reserve(&self, keys: &[u64], reservation: &mut Reservation) -> Result<(), RowsError> {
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
        mut f: impl FnMut(usize, RowMut<'_>),
    ) {
        let mut values = Vec::new();
        self.update_words(keys, reservation, &mut |i, row| {
            lend(self.layout, &mut values, row, |row| {
                f(i, row);
                Rounding::NEAREST
            })
        });
    }

    /// The same, with weights as they are stored.
    pub fn update_words(
        &self,
        keys: &[u64],
        reservation: &mut Reservation,
        f: &mut dyn FnMut(usize, RowMut<'_>),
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
                #[inline(always)]
                |i, row| edit.usual(i, row),
            ),
            _ => panic!("the rule is not the table's"),
        }
    }

    /// Removes keys from a sparse table, and returns how many were there.
    pub fn remove(&self, keys: &[u64]) -> u64 {
        self.sparse().remove(keys)
    }

    /// Removes all of a sparse table's rows that are on disk. Nothing else may write to it meanwhile.
    pub fn clear_disk(&self) {
        self.sparse().clear_disk();
    }
}

/// Lends a stored row to `f` with its weights as `f32`, in `values` if need be.
#[inline]
pub(crate) fn lend(
    layout: Layout,
    values: &mut Vec<f32>,
    row: RowMut<'_>,
    f: impl FnOnce(RowMut<'_>) -> Rounding,
) {
    if layout.dtype == Dtype::Float32 {
        f(row);
        return;
    }
    values.resize(layout.dim, 0.0);
    layout.dtype.decode(layout.dim, row.weights, None, values);
    let words = row.weights;
    let rounding = f(RowMut {
        weights: values,
        ..row
    });
    layout.dtype.encode(values, words, rounding);
}

impl fmt::Debug for Rows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rows")
            .field("layout", &self.layout)
            .field("len", &self.len())
            .finish()
    }
}
