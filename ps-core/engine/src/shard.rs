//! Shards: the unit of order. Each has a part of every table's rows, and one writer at a time.
//!
//! A write takes its shards one after another, whichever is free first, so writers of one table pass
//! each other and none waits while it could work.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crossbeam::utils::CachePadded;
use parking_lot::{Mutex, MutexGuard};
use sparsewire_protocol::{ClientId, OperationId, Result};
use sparsewire_store::make_room;

pub(crate) struct Shards(Vec<CachePadded<Shard>>);

#[derive(Default)]
struct Shard {
    writer: Mutex<()>,
    /// It rises when a write ends.
    writes: AtomicU64,
    /// For each client, the number of its latest operation here. A client's come in rising order.
    marks: Mutex<BTreeMap<ClientId, u64>>,
}

/// Some of the shards, as a bit for each.
#[derive(Clone, Copy, Default)]
pub(crate) struct ShardSet(u64);

impl ShardSet {
    pub fn all(count: usize) -> Self {
        Self(u64::MAX >> (64 - count))
    }

    pub fn add(&mut self, other: Self) {
        self.0 |= other.0;
    }

    pub fn contains(self, shard: usize) -> bool {
        self.0 >> shard & 1 == 1
    }

    pub fn iter(mut self) -> impl Iterator<Item = usize> {
        std::iter::from_fn(move || {
            let shard = (self.0 != 0).then(|| self.0.trailing_zeros() as usize);
            self.0 &= self.0.wrapping_sub(1);
            shard
        })
    }
}

/// The right to write to one shard.
pub(crate) struct Writing<'a> {
    pub shard: usize,
    writes: &'a AtomicU64,
    guard: Option<MutexGuard<'a, ()>>,
}

impl Drop for Writing<'_> {
    fn drop(&mut self) {
        self.writes.store(self.writes.load(Relaxed) + 1, Relaxed);
        // A thread that waits is next, so a stream of writes to hot keys cannot keep it from its clients.
        self.guard
            .take()
            .into_iter()
            .for_each(MutexGuard::unlock_fair);
    }
}

impl Shards {
    pub fn new(count: usize) -> Self {
        Self((0..count).map(|_| CachePadded::default()).collect())
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The writes to a shard that have ended.
    pub fn writes(&self, shard: usize) -> u64 {
        self.0[shard].writes.load(Relaxed)
    }

    /// Waits for a shard. Whoever holds several takes them in rising order.
    pub fn lock(&self, shard: usize) -> Writing<'_> {
        self.writing(shard, self.0[shard].writer.lock())
    }

    fn writing<'a>(&'a self, shard: usize, guard: MutexGuard<'a, ()>) -> Writing<'a> {
        Writing {
            shard,
            writes: &self.0[shard].writes,
            guard: Some(guard),
        }
    }

    /// Makes an operation's writes to these shards, and marks it as applied. One that has no shard is
    /// marked on its client's own.
    pub fn write(
        &self,
        operation: OperationId,
        mut pending: ShardSet,
        mut write: impl FnMut(&Writing<'_>),
    ) {
        if pending.0 == 0 {
            self.mark(operation.client.0 as usize % self.count(), operation);
        }
        while let Some(first) = pending.iter().next() {
            let try_lock =
                |shard: usize| Some(self.writing(shard, self.0[shard].writer.try_lock()?));
            let writing = pending
                .iter()
                .find_map(try_lock)
                .unwrap_or_else(|| self.lock(first));
            pending.0 &= !(1 << writing.shard);
            self.mark(writing.shard, operation);
            write(&writing);
        }
    }

    fn mark(&self, shard: usize, operation: OperationId) {
        let mut marks = self.0[shard].marks.lock();
        let mark = marks.entry(operation.client).or_default();
        *mark = operation.number.max(*mark);
    }

    /// Whether an operation that was not refused has been applied.
    pub fn has_applied(&self, operation: OperationId) -> bool {
        let mark = |shard: &Shard| shard.marks.lock().get(&operation.client).copied();
        self.0
            .iter()
            .any(|shard| mark(shard) >= Some(operation.number))
    }

    /// The client will send nothing again.
    pub fn forget(&self, client: ClientId) {
        self.0
            .iter()
            .for_each(|shard| _ = shard.marks.lock().remove(&client));
    }
}

/// One shard's keys of a batch.
#[derive(Clone, Copy)]
pub(crate) struct ShardKeys<'a> {
    pub keys: &'a [u64],
    /// Where each is in the batch, unless they are the whole of it.
    positions: Option<&'a [u32]>,
}

impl<'a> ShardKeys<'a> {
    pub fn whole(keys: &'a [u64]) -> Self {
        Self {
            keys,
            positions: None,
        }
    }

    /// The row of the batch's `values` that goes with key `i`.
    #[inline]
    pub fn row<'v>(&self, i: usize, values: &'v [f32], len: usize) -> &'v [f32] {
        let position = self.positions.map_or(i, |positions| positions[i] as usize);
        &values[position * len..][..len]
    }
}

/// A batch's keys, sorted by shard. With one shard it copies nothing.
#[derive(Default)]
pub(crate) struct Split {
    keys: Vec<u64>,
    positions: Vec<u32>,
    shards: Vec<u8>,
    /// Where each shard's keys end, or nothing if there is one shard.
    ends: Vec<usize>,
}

impl Split {
    /// A stable counting sort. Returns the shards that have keys.
    pub fn set(
        &mut self,
        keys: &[u64],
        count: usize,
        shard_of: impl Fn(u64) -> usize,
    ) -> Result<ShardSet> {
        self.ends.clear();
        if count == 1 {
            return Ok(ShardSet(u64::from(!keys.is_empty())));
        }
        make_room(&mut self.keys, keys.len())?;
        make_room(&mut self.positions, keys.len())?;
        make_room(&mut self.shards, keys.len())?;
        self.keys.resize(keys.len(), 0);
        self.positions.resize(keys.len(), 0);
        self.shards.clear();
        self.shards
            .extend(keys.iter().map(|&key| shard_of(key) as u8));
        self.ends.resize(count, 0);
        self.shards
            .iter()
            .for_each(|&shard| self.ends[usize::from(shard)] += 1);
        // Each entry of `ends` becomes its shard's start, and moves to the end as keys are dealt.
        let (mut start, mut used) = (0, ShardSet::default());
        for (shard, end) in self.ends.iter_mut().enumerate() {
            used.0 |= u64::from(*end > 0) << shard;
            start += std::mem::replace(end, start);
        }
        for ((position, &key), &shard) in (0..).zip(keys).zip(&self.shards) {
            let at = &mut self.ends[usize::from(shard)];
            (self.keys[*at], self.positions[*at]) = (key, position);
            *at += 1;
        }
        Ok(used)
    }

    /// One shard's share of the `keys` that were [set](Self::set).
    #[inline]
    pub fn of<'a>(&'a self, keys: &'a [u64], shard: usize) -> ShardKeys<'a> {
        if self.ends.is_empty() {
            return ShardKeys::whole(keys);
        }
        let range = if shard == 0 { 0 } else { self.ends[shard - 1] }..self.ends[shard];
        ShardKeys {
            keys: &self.keys[range.clone()],
            positions: Some(&self.positions[range]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OPERATION: OperationId = OperationId {
        client: ClientId(5),
        number: 9,
    };

    #[test]
    fn a_write_does_the_free_shards_before_it_waits_for_a_busy_one() {
        let shards = Shards::new(4);
        let (mut busy, mut order) = (Some(shards.lock(0)), Vec::new());
        shards.write(OPERATION, ShardSet::all(4), |writing| {
            order.push(writing.shard);
            if order.len() == 3 {
                busy = None;
            }
        });
        assert_eq!(order, [1, 2, 3, 0]);
        assert_eq!(
            Vec::from_iter((0..4).map(|shard| shards.writes(shard))),
            [2, 1, 1, 1]
        );
    }

    #[test]
    fn marks_say_which_operations_are_applied() {
        for touched in [ShardSet::default(), ShardSet(0b100)] {
            let shards = Shards::new(4);
            shards.write(OPERATION, touched, |_| {});
            assert!(shards.has_applied(OPERATION));
            assert!(!shards.has_applied(OperationId {
                number: 10,
                ..OPERATION
            }));
            assert!(!shards.has_applied(OperationId {
                client: ClientId(6),
                ..OPERATION
            }));
            shards.forget(OPERATION.client);
            assert!(!shards.has_applied(OPERATION));
        }
    }
}
