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

    /// The marks of an engine that has one shard.
    pub fn marks(&self) -> MutexGuard<'_, BTreeMap<ClientId, u64>> {
        self.0[0].marks.lock()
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
    pub positions: Option<&'a [u32]>,
}

impl<'a> ShardKeys<'a> {
    pub fn whole(keys: &'a [u64]) -> Self {
        Self {
            keys,
            positions: None,
        }
    }

    /// Where key `i` is in the batch.
    #[inline]
    pub fn position(&self, i: usize) -> u32 {
        self.positions.map_or(i as u32, |positions| positions[i])
    }

    /// The row of the batch's `values` that goes with key `i`.
    #[inline]
    pub fn row<'v>(&self, i: usize, values: &'v [f32], len: usize) -> &'v [f32] {
        &values[self.position(i) as usize * len..][..len]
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

/// A bit for each of at most 64 shard numbers that is `shard`.
#[inline]
fn matches(block: &[u8], shard: u8) -> u64 {
    const ONES: u64 = u64::MAX / 255;
    let (words, rest) = block.as_chunks::<8>();
    let mut found = rest
        .iter()
        .rev()
        .fold(0, |found, &other| found << 1 | u64::from(other == shard));
    for word in words.iter().rev() {
        // Numbers are below 128, so subtracting leaves a byte's top bit exactly where it was equal.
        let equal =
            (ONES * 128 - (u64::from_le_bytes(*word) ^ (ONES * u64::from(shard)))) >> 7 & ONES;
        found = found << 8 | equal.wrapping_mul(0x0102_0408_1020_4080) >> 56;
    }
    found
}

impl Split {
    /// Keeps each shard's keys in their order. Returns the shards that have keys.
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
        make_room(&mut self.positions, keys.len())?;
        make_room(&mut self.keys, keys.len())?;
        make_room(&mut self.shards, keys.len())?;
        self.positions.resize(keys.len(), 0);
        self.shards.clear();
        self.shards
            .extend(keys.iter().map(|&key| shard_of(key) as u8));
        // A pass for each shard is faster than a counting sort, whose counters make each key wait for the
        // one before it.
        let (positions, mut end, mut used) = (&mut self.positions[..], 0, ShardSet::default());
        for shard in 0..count as u8 {
            let start = end;
            for (first, block) in (0..).step_by(64).zip(self.shards.chunks(64)) {
                let mut found = matches(block, shard);
                while found != 0 {
                    positions[end] = first + found.trailing_zeros();
                    (end, found) = (end + 1, found & (found - 1));
                }
            }
            used.0 |= u64::from(end > start) << shard;
            self.ends.push(end);
        }
        self.keys.clear();
        self.keys.extend(
            positions[..end]
                .iter()
                .map(|&position| keys[position as usize]),
        );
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
    fn a_split_gives_each_shard_its_keys_in_order() {
        for (len, count) in [(0, 2), (5, 64), (64, 2), (71, 8), (1000, 64)] {
            let keys = Vec::from_iter((0..len).map(|n| sparsewire_store::slot_of(n) % 500));
            let (mut split, shard_of) = (Split::default(), |key: u64| key as usize % count);
            let used = split.set(&keys, count, shard_of).unwrap();
            for shard in 0..count {
                let positions = Vec::from_iter(
                    (0..len as u32).filter(|&at| shard_of(keys[at as usize]) == shard),
                );
                let part = split.of(&keys, shard);
                assert!(
                    part.keys
                        .iter()
                        .eq(positions.iter().map(|&at| &keys[at as usize]))
                );
                assert_eq!(
                    (part.positions, used.contains(shard)),
                    (Some(&positions[..]), !positions.is_empty())
                );
            }
        }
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
