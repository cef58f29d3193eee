//! Sums gradients by key, in the order in which they are added.

use sparsewire_protocol::pooling::{accumulate, ranges_of};
use sparsewire_protocol::{Result, Section};
use sparsewire_store::{Distinct, Dtype, make_room};

#[derive(Default)]
pub(crate) struct Sum {
    distinct: Distinct,
    /// Kept at its greatest length; the first `dim` values for each key are in use.
    grads: Vec<f32>,
    dim: usize,
    /// One gradient that has come in another type.
    decoded: Vec<f32>,
}

impl Sum {
    /// Starts again, with room for `most` keys.
    pub fn reset(&mut self, most: usize, dim: usize) -> Result<()> {
        self.distinct.make_room(most)?;
        make_room(&mut self.grads, most * dim)?;
        self.distinct.reset(most);
        self.dim = dim;
        Ok(())
    }

    #[inline]
    pub fn add(&mut self, key: u64, grad: &[f32], weight: Option<f32>) {
        let (number, first) = self.distinct.insert(key);
        let end = (number + 1) * self.dim;
        if self.grads.len() < end {
            self.grads.resize(end, 0.0);
        }
        accumulate(&mut self.grads[end - self.dim..end], grad, weight, first);
    }

    pub fn add_rows(&mut self, keys: &[u64], grads: &[f32]) {
        for (&key, grad) in keys.iter().zip(grads.chunks_exact(self.dim)) {
            self.add(key, grad, None);
        }
    }

    /// Becomes the sum of a push's section, with each bag's gradient spread over its keys.
    pub fn set(&mut self, section: &Section<'_>) -> Result<()> {
        self.reset(section.keys.len(), section.target.dim)?;
        let (dim, element) = (self.dim, section.target.element);
        if element != Dtype::Float32 {
            let mut grad = std::mem::take(&mut self.decoded);
            grad.resize(dim, 0.0);
            for (&key, words) in section
                .keys
                .iter()
                .zip(section.values.chunks_exact(element.words(dim)))
            {
                element.decode(dim, words, None, &mut grad);
                self.add(key, &grad, None);
            }
            self.decoded = grad;
            return Ok(());
        }
        let Some(bags) = section.bags else {
            self.add_rows(section.keys, section.values);
            return Ok(());
        };
        for (entries, grad) in
            ranges_of(bags.ends).zip(section.values.chunks_exact(section.target.dim))
        {
            for entry in entries {
                let key = section.keys[bags.rows[entry] as usize];
                self.add(key, grad, bags.weights.map(|weights| weights[entry]));
            }
        }
        Ok(())
    }

    /// The distinct keys and their gradients.
    pub fn get(&self) -> (&[u64], &[f32]) {
        let keys = self.distinct.keys();
        (keys, &self.grads[..keys.len() * self.dim])
    }

    pub fn get_mut(&mut self) -> (&[u64], &mut [f32]) {
        let keys = self.distinct.keys();
        (keys, &mut self.grads[..keys.len() * self.dim])
    }
}
