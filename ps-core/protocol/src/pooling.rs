//! Bags of keys, and the arithmetic that pools their rows. Client and server run the same code.

use std::ops::Range;

use crate::limits::MAX_KEYS;
use crate::{Error, Result};
use sparsewire_store::optim::vector;

/// How the rows of a bag become one. An empty bag gives zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// The sum.
    #[default]
    Sum,
    /// The sum divided by the number of keys in the bag.
    Mean,
    /// The largest value in each column. It has no pooled push.
    Max,
}

/// Cuts a list of keys into bags, as `torch.nn.EmbeddingBag` does.
///
/// ```
/// use sparsewire::{Bags, Pooling};
///
/// // Over five keys: the first two, none, and the last three.
/// let bags = Bags::new(&[0, 2, 2], Pooling::Mean);
/// assert_eq!(bags.len(), 3);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Bags<'a> {
    offsets: &'a [usize],
    weights: Option<&'a [f32]>,
    pooling: Pooling,
}

impl<'a> Bags<'a> {
    /// Bag `i` starts at key `offsets[i]` and ends where the next one starts.
    pub fn new(offsets: &'a [usize], pooling: Pooling) -> Self {
        Self {
            offsets,
            weights: None,
            pooling,
        }
    }

    /// Multiplies each key's row by its weight before pooling.
    pub fn weights(self, weights: &'a [f32]) -> Self {
        Self {
            weights: Some(weights),
            ..self
        }
    }

    /// The number of bags.
    pub fn len(&self) -> usize {
        self.offsets.len()
    }

    /// Whether there are no bags.
    pub fn is_empty(&self) -> bool {
        self.offsets.is_empty()
    }

    /// Each key's weight, if they have any.
    pub fn get_weights(&self) -> Option<&'a [f32]> {
        self.weights
    }

    /// How a bag's rows are combined.
    pub fn pooling(&self) -> Pooling {
        self.pooling
    }

    /// Whether each of `keys` keys is a bag of its own, with no weight, so that there is nothing
    /// to pool. Most features of a recommendation model are like that.
    pub fn are_singletons(&self, keys: usize) -> bool {
        self.weights.is_none()
            && self.len() == keys
            // Without an early exit, this is vectorised.
            && (0..keys).zip(self.offsets).fold(0, |off, (i, offset)| off | i ^ offset) == 0
    }

    /// Each bag's positions among `keys` keys. Call [`check`](Self::check) first.
    pub fn ranges(&self, keys: usize) -> impl Iterator<Item = Range<usize>> + 'a {
        let ends = self.offsets.iter().skip(1).copied().chain([keys]);
        self.offsets
            .iter()
            .zip(ends)
            .map(|(&start, end)| start..end)
    }

    /// Refuses bags that do not fit so many keys.
    pub fn check(&self, keys: usize) -> Result<()> {
        if self.len() > MAX_KEYS {
            return Err(Error::limit("bags", self.len(), MAX_KEYS));
        }
        let problem = match self.offsets {
            [] if keys > 0 => format!("there are {keys} keys but no offsets"),
            [first, ..] if *first != 0 => format!("offsets must start at 0, not {}", *first as i64),
            [.., last] if *last > keys => {
                format!("offset {} is outside the {keys} keys", *last as i64)
            }
            offsets if !offsets.is_sorted() => {
                let at = offsets
                    .windows(2)
                    .position(|pair| pair[0] > pair[1])
                    .unwrap_or(0);
                let (this, next) = (offsets[at] as i64, offsets[at + 1] as i64);
                format!(
                    "offsets must rise from 0, but offset {at} is {this} and the next is {next}"
                )
            }
            _ => match self.weights {
                Some(weights) if weights.len() != keys => {
                    format!(
                        "expected one weight for each of {keys} keys, got {}",
                        weights.len()
                    )
                }
                _ => return Ok(()),
            },
        };
        Err(Error::invalid(problem))
    }
}

/// The ranges of bags that are given by their ends.
pub fn ranges_of(ends: &[u32]) -> impl Iterator<Item = Range<usize>> {
    let starts = [0].into_iter().chain(ends.iter().copied());
    starts
        .zip(ends)
        .map(|(start, &end)| start as usize..end as usize)
}

impl Pooling {
    /// The value that leaves a partial result unchanged.
    pub fn identity(self) -> f32 {
        if self == Self::Max {
            f32::NEG_INFINITY
        } else {
            0.0
        }
    }

    /// Folds rows, or another server's partial results, into `partial`.
    #[inline]
    pub fn fold(self, partial: &mut [f32], rows: &[f32]) {
        match self {
            Self::Max => vector::max(partial, rows),
            Self::Sum | Self::Mean => vector::add(partial, rows),
        }
    }

    /// Gives each bag of `out` its partial result. `row` finds an entry's row.
    pub fn partial<'r>(
        self,
        dim: usize,
        ends: &[u32],
        weights: Option<&[f32]>,
        row: impl Fn(usize) -> &'r [f32],
        out: &mut [f32],
    ) {
        self.partial_of(dim, ranges_of(ends), weights, row, out);
    }

    /// The same, for bags with these entries.
    pub fn partial_of<'r>(
        self,
        dim: usize,
        bags: impl Iterator<Item = Range<usize>>,
        weights: Option<&[f32]>,
        row: impl Fn(usize) -> &'r [f32],
        out: &mut [f32],
    ) {
        if self != Self::Max {
            return vector::sum_bags(out, dim, bags, weights, row);
        }
        out.fill(self.identity());
        for (bag, entries) in out.chunks_exact_mut(dim).zip(bags) {
            for entry in entries {
                self.add(bag, row(entry), weights.map(|weights| weights[entry]));
            }
        }
    }

    /// Folds one entry's row into its bag's partial result.
    #[inline]
    pub fn add(self, bag: &mut [f32], row: &[f32], weight: Option<f32>) {
        match weight {
            None => self.fold(bag, row),
            Some(weight) if self == Self::Max => {
                for (best, value) in bag.iter_mut().zip(row) {
                    *best = best.max(value * weight);
                }
            }
            Some(weight) => vector::add_scaled(bag, row, weight),
        }
    }

    /// Turns the partial results over all of each bag's keys into the final ones.
    pub fn finish(self, dim: usize, ends: &[u32], out: &mut [f32]) {
        if self == Self::Sum {
            return;
        }
        for (bag, entries) in out.chunks_exact_mut(dim).zip(ranges_of(ends)) {
            match entries.len() {
                0 => bag.fill(0.0),
                len if self == Self::Mean => vector::divide(bag, len as f32),
                _ => {}
            }
        }
    }
}

/// Sets or adds one gradient's share of a key's sum. Every sum of gradients goes through here,
/// so it has the same bits wherever it is taken.
#[inline]
pub fn accumulate(sum: &mut [f32], grad: &[f32], weight: Option<f32>, first: bool) {
    match (first, weight) {
        (true, None) => sum.copy_from_slice(grad),
        (true, Some(weight)) => vector::scaled(sum, grad, weight),
        (false, None) => vector::add(sum, grad),
        (false, Some(weight)) => vector::add_scaled(sum, grad, weight),
    }
}
