//! Labelled sparse samples in memory.

/// A key of the table, and how strongly a sample has it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Feature {
    /// Which row this feature trains.
    pub key: u64,
    /// 1 for a category.
    pub value: f32,
}

/// Samples in order: each is whether it was clicked, and its features.
///
/// ```
/// use sparsewire_examples::ctr::{Feature, Samples};
///
/// let mut samples = Samples::default();
/// samples.push(true, &[Feature { key: 7, value: 1.0 }]);
/// assert_eq!(samples.get(0).1[0].key, 7);
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Samples {
    labels: Vec<bool>,
    ends: Vec<usize>,
    features: Vec<Feature>,
}

impl Samples {
    /// Adds a sample.
    pub fn push(&mut self, clicked: bool, features: &[Feature]) {
        self.labels.push(clicked);
        self.features.extend_from_slice(features);
        self.ends.push(self.features.len());
    }

    /// The label and features of one sample.
    pub fn get(&self, index: usize) -> (bool, &[Feature]) {
        let start = index
            .checked_sub(1)
            .map_or(0, |previous| self.ends[previous]);
        (self.labels[index], &self.features[start..self.ends[index]])
    }

    /// Every sample's label.
    pub fn labels(&self) -> &[bool] {
        &self.labels
    }

    /// How many samples there are.
    pub fn len(&self) -> usize {
        self.labels.len()
    }

    /// Whether there is no sample.
    pub fn is_empty(&self) -> bool {
        self.labels.is_empty()
    }
}

/// One worker's part of a data set: every `workers`th sample, from number `rank`.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    /// Which worker, from 0.
    pub rank: u64,
    /// How many workers divide the samples.
    pub workers: u64,
}

impl Share {
    /// The whole data set.
    pub const ALL: Self = Self {
        rank: 0,
        workers: 1,
    };

    pub(super) fn has(self, sample: u64) -> bool {
        sample % self.workers == self.rank
    }
}
