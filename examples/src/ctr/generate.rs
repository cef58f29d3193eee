//! Made-up click logs: skewed like real ones, with a signal that a model can find.
//!
//! A sample has one category in each field, drawn with a probability near `1 / rank`. Each
//! category has a hidden effect on the odds of a click. The first two fields, think of user and
//! advertisement, also have hidden tastes that interact, which no linear model can learn.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Feature, Samples, Share};

/// The default number of samples to train on.
pub const SAMPLES: u64 = 400_000;

/// How many categories each field has.
const FIELDS: [u32; 16] = [
    2_000, 500, 4, 7, 24, 50, 200, 1_000, 3_000, 10_000, 30_000, 100_000, 300_000, 1_000_000,
    3_000_000, 10_000_000,
];
const BASE_LOG_ODDS: f64 = -1.5;
const EFFECT: f64 = 0.5;
const TASTES: u64 = 3;
const INTERACTION: f64 = 2.5;

/// This share of the numbered samples. A sample depends on its number alone.
///
/// ```
/// use sparsewire_examples::ctr::{Share, generate};
///
/// assert_eq!(generate::samples(0..10, Share { rank: 1, workers: 2 }).len(), 5);
/// ```
pub fn samples(numbers: Range<u64>, share: Share) -> Samples {
    let mut samples = Samples::default();
    let log_sizes = FIELDS.map(|size| f64::from(size + 1).ln());
    for number in numbers.filter(|&number| share.has(number)) {
        let mut rng = fastrand::Rng::with_seed(xxh3_64_with_seed(&number.to_le_bytes(), u64::MAX));
        let features: [Feature; FIELDS.len()] = std::array::from_fn(|field| {
            let category = (rng.f64() * log_sizes[field]).exp() as u64;
            Feature {
                key: (field as u64) << 32 | category,
                value: 1.0,
            }
        });
        samples.push(
            rng.f64() < 1.0 / (1.0 + (-log_odds(&features)).exp()),
            &features,
        );
    }
    samples
}

/// The planted truth.
fn log_odds(features: &[Feature]) -> f64 {
    let effects: f64 = features.iter().map(|feature| hidden(feature.key, 0)).sum();
    let (user, advertisement) = (features[0].key, features[1].key);
    let fit: f64 = (1..=TASTES)
        .map(|taste| hidden(user, taste) * hidden(advertisement, taste))
        .sum();
    BASE_LOG_ODDS + EFFECT * effects + INTERACTION * fit
}

/// One of a category's hidden numbers, between -1 and 1.
fn hidden(key: u64, which: u64) -> f64 {
    xxh3_64_with_seed(&key.to_le_bytes(), which) as i64 as f64 / i64::MAX as f64
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::ctr::metrics::auc;

    #[test]
    fn keys_are_skewed_and_labels_follow_the_planted_odds() {
        let samples = samples(0..20_000, Share::ALL);
        let mut counts = HashMap::<u64, usize>::new();
        let mut odds = Vec::new();
        for index in 0..samples.len() {
            let features = samples.get(index).1;
            features
                .iter()
                .for_each(|feature| *counts.entry(feature.key).or_default() += 1);
            odds.push(log_odds(features) as f32);
        }
        let mut counts: Vec<_> = counts.into_values().collect();
        counts.sort_unstable_by(|a, b| b.cmp(a));
        let hottest: usize = counts[..counts.len() / 100].iter().sum();
        assert!(
            hottest > samples.len() * FIELDS.len() / 2,
            "1% of keys have {hottest} uses"
        );
        assert_eq!(counts[counts.len() / 2], 1, "most keys appear once");
        assert!(auc(&odds, samples.labels()).unwrap() > 0.8);
    }

    #[test]
    fn shares_divide_the_same_samples() {
        let (all, third) = (
            samples(0..9, Share::ALL),
            samples(
                0..9,
                Share {
                    rank: 1,
                    workers: 3,
                },
            ),
        );
        assert_eq!(
            [0, 1, 2].map(|index| third.get(index)),
            [1, 4, 7].map(|index| all.get(index))
        );
    }
}
