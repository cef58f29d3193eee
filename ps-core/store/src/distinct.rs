//! Finds the distinct keys of a batch, in a table that is reused from call to call.

use std::collections::TryReserveError;
use std::hash::{BuildHasher, RandomState};
use std::hint::select_unpredictable;

use crate::make_room;

/// Numbers keys in order of first appearance.
pub struct Distinct {
    keys: Vec<u64>,
    /// Open addressing: 0 is empty, and `n + 1` stands for `keys[n]`.
    slots: Vec<u32>,
    shift: u32,
    /// Random, so that no pattern of keys collides in every process.
    seed: u64,
}

impl Default for Distinct {
    fn default() -> Self {
        let seed = RandomState::new().hash_one(0u8);
        Self {
            keys: Vec::new(),
            slots: vec![0; 2],
            shift: 63,
            seed,
        }
    }
}

#[inline]
fn hash(seed: u64, key: u64) -> u64 {
    let wide = u128::from(key ^ seed) * 0x9e37_79b9_7f4a_7c15;
    (wide as u64 ^ (wide >> 64) as u64).wrapping_mul(0xd6e8_feb8_6659_fd93)
}

impl Distinct {
    /// Forgets all keys, and makes room for `most` of them.
    pub fn reset(&mut self, most: usize) {
        let len = Self::slots_for(most);
        self.keys.clear();
        self.keys.reserve(most);
        self.slots.clear();
        self.slots.resize(len, 0);
        self.shift = 64 - len.trailing_zeros();
    }

    /// After this, a [`reset`](Self::reset) for `most` keys allocates nothing.
    pub fn make_room(&mut self, most: usize) -> Result<(), TryReserveError> {
        make_room(&mut self.keys, most)?;
        make_room(&mut self.slots, Self::slots_for(most))
    }

    fn slots_for(most: usize) -> usize {
        // Mispredicted probes cost more than clearing does, while the table stays in cache.
        let spread = if most <= 2048 {
            8
        } else if most <= 1 << 16 {
            4
        } else {
            2
        };
        (most * spread).next_power_of_two().max(2)
    }

    /// The slot that holds `key`, or the empty one where it belongs.
    #[inline]
    fn probe(&self, key: u64) -> usize {
        let mut at = (hash(self.seed, key) >> self.shift) as usize;
        while self.slots[at] != 0 && self.keys[self.slots[at] as usize - 1] != key {
            at = (at + 1) & (self.slots.len() - 1);
        }
        at
    }

    /// The key's number, and whether this is its first appearance.
    #[inline]
    pub fn insert(&mut self, key: u64) -> (usize, bool) {
        let at = self.probe(key);
        let first = self.slots[at] == 0;
        if first {
            self.keys.push(key);
            self.slots[at] = self.keys.len() as u32;
        }
        (self.slots[at] as usize - 1, first)
    }

    /// Starts again with a whole batch. Writes each key's number to `numbers`, and each number's
    /// first position to `first`. Both are as long as the batch.
    pub fn set(&mut self, batch: &[u64], numbers: &mut [u32], first: &mut [u32]) {
        self.reset(batch.len());
        self.keys.extend_from_slice(batch);
        // Slices and a count of its own keep this loop in registers, which `insert` does not.
        let (keys, slots) = (&mut self.keys[..], &mut self.slots[..]);
        let (seed, shift, mut count) = (self.seed, self.shift, 0);
        for ((position, &key), number) in (0..).zip(batch).zip(numbers) {
            let mut at = (hash(seed, key) >> shift) as usize;
            // With the key in the next free place, an empty slot looks like a match. So only a
            // collision branches, and whether the key is new, which is hard to predict, does not.
            (keys[count], first[count]) = (key, position);
            let found = loop {
                let seen = slots[at] as usize;
                let found = select_unpredictable(seen == 0, count, seen.wrapping_sub(1));
                if keys[found] == key {
                    break found;
                }
                at = (at + 1) & (slots.len() - 1);
            };
            (slots[at], *number) = (found as u32 + 1, found as u32);
            count += usize::from(found == count);
        }
        self.keys.truncate(count);
    }

    /// Whether the key has been inserted.
    pub fn contains(&self, key: u64) -> bool {
        self.slots[self.probe(key)] != 0
    }

    /// The distinct keys, by number.
    pub fn keys(&self) -> &[u64] {
        &self.keys
    }

    /// The memory held.
    pub fn capacity_bytes(&self) -> usize {
        self.keys.capacity() * 8 + self.slots.capacity() * 4
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_is_numbered_in_order_of_first_appearance() {
        let (mut rng, mut distinct) = (fastrand::Rng::with_seed(1), Distinct::default());
        for len in (0..40).chain([2048, 3000]) {
            for range in [1, 3, len as u64 + 1, u64::MAX] {
                let batch: Vec<u64> = (0..len).map(|_| rng.u64(..range)).collect();
                let (mut numbers, mut first) = (vec![9; len], vec![9; len]);
                distinct.set(&batch, &mut numbers, &mut first);
                let mut seen = Vec::new();
                for (position, &key) in batch.iter().enumerate() {
                    let number = seen.iter().position(|&other| other == key);
                    assert_eq!(numbers[position] as usize, number.unwrap_or(seen.len()));
                    if number.is_none() {
                        assert_eq!(first[seen.len()] as usize, position);
                        seen.push(key);
                    }
                    assert!(distinct.contains(key));
                }
                assert_eq!(distinct.keys(), seen);
            }
        }
    }
}
