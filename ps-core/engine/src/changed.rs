//! Which rows of one set have changed since a checkpoint.

use sparsewire_store::Rows;

/// With so many bits for each row, an eighth more rows seem changed than are.
const BITS_A_ROW: u64 = 8;
/// Beyond a quarter of the rows and so many more, a whole save is better than a list of removals.
const LEAST_REMOVALS: u64 = 4096;

/// A set of keys of one shard that may have others too, and that takes a byte or two for each row.
#[derive(Clone)]
pub(crate) struct Changed {
    /// A power of two of them, or none if everything has changed.
    words: Vec<u64>,
    pub removed: Vec<u64>,
    most_removed: usize,
}

impl Changed {
    pub fn new(rows: &Rows) -> Self {
        let share = rows.len() / rows.shards() as u64;
        Self {
            words: vec![0; (share * BITS_A_ROW / 64).max(8).next_power_of_two() as usize],
            removed: Vec::new(),
            most_removed: (share / 4 + LEAST_REMOVALS) as usize,
        }
    }

    pub fn is_all(&self) -> bool {
        self.words.is_empty()
    }

    pub fn note_all(&mut self) {
        self.words = Vec::new();
    }

    #[inline]
    fn place(&self, key: u64) -> (usize, u64) {
        let hash = (key ^ key >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let hash = (hash ^ hash >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        (
            (hash ^ hash >> 32) as usize & (self.words.len() - 1),
            1 << (hash >> 58),
        )
    }

    pub fn note_written(&mut self, keys: &[u64]) {
        if !self.is_all() {
            for &key in keys {
                let (word, bit) = self.place(key);
                self.words[word] |= bit;
            }
        }
    }

    /// A save that `is_saving` needs every removal, however many there are.
    pub fn note_removed(&mut self, keys: &[u64], is_saving: bool) {
        if is_saving || (!self.is_all() && self.removed.len() + keys.len() <= self.most_removed) {
            self.removed.extend_from_slice(keys);
        } else {
            (self.words, self.removed) = Default::default();
        }
    }

    #[inline]
    pub fn may_have(&self, key: u64) -> bool {
        self.is_all() || {
            let (word, bit) = self.place(key);
            self.words[word] & bit != 0
        }
    }

    /// About how many keys were written, as long as they are few.
    pub fn count(&self) -> u64 {
        self.words
            .iter()
            .map(|word| u64::from(word.count_ones()))
            .sum()
    }

    pub fn add(&mut self, other: &Self) {
        let (len, other_len) = (self.words.len(), other.words.len());
        if self.is_all() || other.is_all() {
            return (self.words, self.removed) = Default::default();
        }
        for at in 0..len.max(other_len) {
            self.words[at & (len - 1)] |= other.words[at & (other_len - 1)];
        }
        self.note_removed(&other.removed, false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changed(words: usize, keys: &[u64]) -> Changed {
        let mut changed = Changed {
            words: vec![0; words],
            removed: Vec::new(),
            most_removed: 2,
        };
        changed.note_written(keys);
        changed
    }

    #[test]
    fn a_union_of_two_sizes_has_all_keys_and_few_others() {
        for (own, other) in [(1024, 4096), (4096, 1024)] {
            for stride in [1, 1 << 20, 1 << 44] {
                let keys = Vec::from_iter((0..100_000).map(|it| it * stride));
                let mut union = changed(own, &keys[..500]);
                union.add(&changed(other, &keys[500..1000]));
                assert!(keys[..1000].iter().all(|&key| union.may_have(key)));
                assert!(keys.iter().filter(|&&key| union.may_have(key)).count() < 3000);
            }
        }
    }

    #[test]
    fn too_many_removals_count_as_a_change_of_everything() {
        let mut changed = changed(8, &[]);
        changed.note_removed(&[1, 2, 3], true);
        assert!(!changed.is_all());
        changed.note_removed(&[4], false);
        assert!(changed.is_all() && changed.may_have(5));
    }
}
