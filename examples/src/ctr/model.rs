//! A factorization machine, in a sparse half that needs the table's rows and a dense half.
//!
//! A key's row is a weight `w` and then factors `v`. With feature values `x`, a sample's logit is
//! `Σ x w + Σ over pairs of x x' <v, v'>`. The sparse half, [`Batch::pool`], reduces a sample to
//! [`DIM`] numbers: `Σ x w - Σ |x v|² / 2`, and then `Σ x v`. The dense half, [`logits`], adds half
//! the squared length of the latter to the former. Gradients go back the same way.
//!
//! ```
//! use sparsewire_examples::ctr::{Share, generate, model};
//!
//! let mut batch = model::Batch::default();
//! batch.fill(&generate::samples(0..4, Share::ALL), 0..4);
//! let rows = vec![0.0; batch.keys().len() * model::DIM]; // pull `batch.keys()`
//! let (mut pooled, mut grads) = (Vec::new(), Vec::new());
//! batch.pool(&rows, &mut pooled);
//! assert!(model::logits(&pooled).all(|logit| logit == 0.0));
//! model::backward(&mut pooled, batch.labels());
//! batch.unpool(&rows, &pooled, &mut grads); // push `grads`
//! assert_eq!(grads.len(), rows.len());
//! ```

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

use sparsewire::optim::{Init, Optimizer};

use super::{Feature, Samples};

/// The floats in a row: one weight, and the factors.
pub const DIM: usize = 8;
/// The key of a feature that every sample has. Its weight is the model's bias.
pub const BIAS_KEY: u64 = u64::MAX;
/// The default number of samples in a step.
pub const BATCH_SIZE: u32 = 128;
/// The default number of passes over the samples.
pub const EPOCHS: u32 = 2;
/// The default learning rate.
pub const LEARNING_RATE: f64 = 0.05;
/// The L2 penalty on a row's factors, for each use of the row.
const FACTOR_PENALTY: f32 = 0.01;

/// The table's optimizer. The accumulator starts above zero so that a key seen once moves little.
pub fn optimizer(learning_rate: f64) -> Optimizer {
    Optimizer::adagrad(learning_rate).initial_accumulator(10.0)
}

/// The table's initialiser. Factors that all start at zero would stay there.
pub fn init() -> Init {
    Init::normal(0.0, 0.001, 1)
}

/// Some samples, with their distinct keys. Refilling it reuses its memory.
#[derive(Debug, Default)]
pub struct Batch {
    keys: Vec<u64>,
    places: HashMap<u64, usize, BuildHasherDefault<KeyHasher>>,
    /// For each feature of each sample, its key's place in `keys` and its value.
    uses: Vec<(usize, f32)>,
    /// Where each sample's uses start, and where the last end.
    bounds: Vec<usize>,
    labels: Vec<bool>,
}

impl Batch {
    /// Becomes the chosen ones of `samples`.
    pub fn fill(&mut self, samples: &Samples, chosen: impl IntoIterator<Item = usize>) {
        self.keys.clear();
        self.places.clear();
        self.uses.clear();
        self.bounds.clear();
        self.labels.clear();
        self.bounds.push(0);
        for index in chosen {
            let (clicked, features) = samples.get(index);
            for feature in features.iter().chain([&Feature {
                key: BIAS_KEY,
                value: 1.0,
            }]) {
                let place = *self.places.entry(feature.key).or_insert_with(|| {
                    self.keys.push(feature.key);
                    self.keys.len() - 1
                });
                self.uses.push((place, compress(feature.value)));
            }
            self.bounds.push(self.uses.len());
            self.labels.push(clicked);
        }
    }

    /// The keys to pull and push.
    pub fn keys(&self) -> &[u64] {
        &self.keys
    }

    /// Each sample's label.
    pub fn labels(&self) -> &[bool] {
        &self.labels
    }

    /// The sparse half: from the rows of [`keys`](Self::keys) to [`DIM`] floats a sample.
    pub fn pool(&self, rows: &[f32], pooled: &mut Vec<f32>) {
        let rows = rows.as_chunks::<DIM>().0;
        pooled.clear();
        for uses in self.samples() {
            let (mut sums, mut squares) = ([0.0; DIM], [0.0; DIM]);
            for &(place, x) in uses {
                for column in 0..DIM {
                    let term = x * rows[place][column];
                    sums[column] += term;
                    squares[column] += term * term;
                }
            }
            sums[0] -= squares[1..].iter().sum::<f32>() / 2.0;
            pooled.extend(sums);
        }
    }

    /// The sparse half's way back: from the result of [`backward`] to a gradient for each key,
    /// with the penalty on factors included.
    pub fn unpool(&self, rows: &[f32], pooled_grads: &[f32], grads: &mut Vec<f32>) {
        grads.clear();
        grads.resize(rows.len(), 0.0);
        let (rows, grads) = (rows.as_chunks::<DIM>().0, grads.as_chunks_mut::<DIM>().0);
        for (uses, pooled_grad) in self.samples().zip(pooled_grads.as_chunks::<DIM>().0) {
            for &(place, x) in uses {
                let mut own = [FACTOR_PENALTY - x * x * pooled_grad[0]; DIM];
                own[0] = 0.0;
                for column in 0..DIM {
                    grads[place][column] +=
                        x * pooled_grad[column] + own[column] * rows[place][column];
                }
            }
        }
    }

    fn samples(&self) -> impl Iterator<Item = &[(usize, f32)]> {
        self.bounds
            .windows(2)
            .map(|bounds| &self.uses[bounds[0]..bounds[1]])
    }
}

/// The dense half: each pooled sample's log of the odds of a click.
pub fn logits(pooled: &[f32]) -> impl Iterator<Item = f32> {
    pooled.as_chunks().0.iter().map(logit)
}

/// The dense half's way back: replaces `pooled` by the gradient of the summed log loss.
pub fn backward(pooled: &mut [f32], labels: &[bool]) {
    assert_eq!(pooled.len(), labels.len() * DIM);
    for (sample, &clicked) in pooled.as_chunks_mut().0.iter_mut().zip(labels) {
        let error = 1.0 / (1.0 + (-logit(sample)).exp()) - f32::from(clicked);
        sample[0] = 1.0;
        sample.iter_mut().for_each(|value| *value *= error);
    }
}

fn logit(pooled: &[f32; DIM]) -> f32 {
    pooled[0] + pooled[1..].iter().map(|sum| sum * sum).sum::<f32>() / 2.0
}

/// Leaves values up to 1 alone and takes the log of the rest, so that unscaled data trains too.
fn compress(value: f32) -> f32 {
    if value.abs() <= 1.0 {
        value
    } else {
        (1.0 + value.abs().ln()).copysign(value)
    }
}

/// One multiplication a key: the standard hasher would cost more than the pull.
#[derive(Default)]
struct KeyHasher(u64);

impl Hasher for KeyHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(byte.into()));
    }

    fn write_u64(&mut self, key: u64) {
        let product = u128::from(self.0 ^ key) * 0x9e37_79b9_7f4a_7c15;
        self.0 = product as u64 ^ (product >> 64) as u64;
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ctr::metrics::log_loss;

    fn batch_and_rows() -> (Batch, Vec<f32>) {
        let mut samples = Samples::default();
        let feature = |key, value| Feature { key, value };
        samples.push(true, &[feature(1, 1.0), feature(2, -0.5), feature(9, 30.0)]);
        samples.push(false, &[feature(2, 1.0), feature(5, 0.25)]);
        samples.push(false, &[]);
        let mut batch = Batch::default();
        batch.fill(&samples, [1]);
        batch.fill(&samples, 0..3);
        assert_eq!(batch.keys(), [1, 2, 9, BIAS_KEY, 5]);
        let mut rows = vec![0.0; 5 * DIM];
        Init::normal(0.0, 0.3, 5).fill(0, &mut rows);
        (batch, rows)
    }

    fn predict(batch: &Batch, rows: &[f32]) -> Vec<f32> {
        let mut pooled = Vec::new();
        batch.pool(rows, &mut pooled);
        logits(&pooled).collect()
    }

    #[test]
    fn the_two_halves_equal_the_sum_over_pairs() {
        let (batch, rows) = batch_and_rows();
        for (uses, got) in batch.samples().zip(predict(&batch, &rows)) {
            let mut want = 0.0;
            for (index, &(a, x)) in uses.iter().enumerate() {
                want += x * rows[a * DIM];
                for &(b, y) in &uses[..index] {
                    want += x
                        * y
                        * (1..DIM)
                            .map(|f| rows[a * DIM + f] * rows[b * DIM + f])
                            .sum::<f32>();
                }
            }
            assert!((got - want).abs() < 1e-5, "{got}, not {want}");
        }
    }

    #[test]
    fn gradients_equal_finite_differences() {
        let (batch, rows) = batch_and_rows();
        let (mut pooled, mut grads) = (Vec::new(), Vec::new());
        batch.pool(&rows, &mut pooled);
        backward(&mut pooled, batch.labels());
        batch.unpool(&rows, &pooled, &mut grads);
        for (index, &got) in grads.iter().enumerate() {
            let loss = |nudge: f32| {
                let mut rows = rows.clone();
                rows[index] += nudge;
                let factors = batch
                    .uses
                    .iter()
                    .flat_map(|(place, _)| &rows[place * DIM..][1..DIM]);
                let penalty = FACTOR_PENALTY / 2.0 * factors.map(|v| v * v).sum::<f32>();
                3.0 * log_loss(&predict(&batch, &rows), batch.labels()) + f64::from(penalty)
            };
            let want = (loss(0.002) - loss(-0.002)) / 0.004;
            assert!(
                (f64::from(got) - want).abs() < 5e-4,
                "float {index}: {got}, not {want}"
            );
        }
    }
}
