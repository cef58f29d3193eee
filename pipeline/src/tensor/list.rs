//! A message: a list of tensors with distinct names.

use std::collections::{HashMap, HashSet};
use std::ops::Deref;

use super::{Pool, Tensor};
use crate::{Error, ErrorKind, Result};

pub(crate) const MAX_TENSORS: usize = 1 << 16;

/// Up to this many names are compared with each other instead of hashed.
const FEW: usize = 16;

/// A message: tensors in order, with distinct names. Cloning shares their values.
///
/// ```
/// use sparsewire_pipeline::{Tensor, Tensors};
///
/// let batch = Tensors::new([
///     Tensor::from_slice("x", &[2, 2], &[0.5f32, 1.0, 1.5, 2.0])?,
///     Tensor::from_slice("clicked", &[2], &[true, false])?,
/// ])?;
/// assert_eq!(batch.get("clicked")?.values::<bool>()?, [true, false]);
/// assert_eq!(batch[0].name(), "x");
/// # Ok::<(), sparsewire_pipeline::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tensors(Vec<Tensor>);

impl Tensors {
    /// A message of up to 65,536 tensors.
    pub fn new(tensors: impl Into<Vec<Tensor>>) -> Result<Self> {
        let tensors = tensors.into();
        if tensors.len() > MAX_TENSORS {
            return Err(Error::invalid(format!(
                "a message has over {MAX_TENSORS} tensors"
            )));
        }
        let mut names = tensors.iter().map(Tensor::name).enumerate();
        let repeated = if tensors.len() <= FEW {
            names.find(|&(at, name)| tensors[..at].iter().any(|other| other.name() == name))
        } else {
            let mut seen = HashSet::new();
            names.find(|&(_, name)| !seen.insert(name))
        };
        match repeated {
            Some((_, name)) => Err(Error::invalid(format!("two tensors are named {name:?}"))),
            None => Ok(Self(tensors)),
        }
    }

    /// The tensor of this name.
    pub fn get(&self, name: &str) -> Result<&Tensor> {
        self.iter()
            .find(|tensor| tensor.name() == name)
            .ok_or_else(|| self.lacks(name))
    }

    /// The tensors of these names, in that order.
    pub(crate) fn select<'a>(&self, names: impl Iterator<Item = &'a str>) -> Result<Self> {
        let by_name: HashMap<_, _> = self.iter().map(|tensor| (tensor.name(), tensor)).collect();
        let chosen = names.take(MAX_TENSORS + 1).map(|name| {
            by_name
                .get(name)
                .map(|&tensor| tensor.clone())
                .ok_or_else(|| self.lacks(name))
        });
        Self::new(chosen.collect::<Result<Vec<_>>>()?)
    }

    /// The same message, sharing no values with this one.
    pub(crate) fn copy(&self, pool: &mut Pool) -> Result<Self> {
        self.iter()
            .map(|tensor| tensor.copy(pool))
            .collect::<Result<_>>()
            .map(Self)
    }

    fn lacks(&self, name: &str) -> Error {
        let some: Vec<_> = self.iter().take(FEW).map(Tensor::name).collect();
        let more = if self.len() > FEW { " and more" } else { "" };
        let message = format!("no tensor is named {name:?}: there are {some:?}{more}");
        Error::new(ErrorKind::NotFound, message)
    }
}

impl Deref for Tensors {
    type Target = [Tensor];

    fn deref(&self) -> &[Tensor] {
        &self.0
    }
}

impl IntoIterator for Tensors {
    type Item = Tensor;
    type IntoIter = std::vec::IntoIter<Tensor>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}
