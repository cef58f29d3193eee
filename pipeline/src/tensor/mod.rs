//! A named tensor, and the rules that make one valid.

mod dtype;
mod list;
mod memory;

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use zerocopy::IntoBytes;

pub use dtype::{DType, Element};
pub(crate) use list::MAX_TENSORS;
pub use list::Tensors;
pub(crate) use memory::{ALIGN, Data, Pool};

use crate::{Error, Result};

const MAX_NAME_BYTES: usize = 1024;
/// The most dimensions, and the most levels of offsets.
const MAX_DEPTH: usize = 32;

/// A name, a type, a shape and row-major values, with optional offsets that group its rows into
/// sequences. Cloning shares the values.
///
/// ```
/// use sparsewire_pipeline::Tensor;
///
/// // Two documents, of two sentences and of one, with five words in all.
/// let words = Tensor::from_slice("words", &[5], &[7i64, 8, 9, 10, 11])?
///     .with_offsets(vec![vec![0, 2, 3], vec![0, 1, 4, 5]])?;
/// assert_eq!(words.values::<i64>()?[4], 11);
/// # Ok::<(), sparsewire_pipeline::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    layout: Arc<Layout>,
    data: Data,
}

/// Everything about a tensor but its values.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Layout {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub offsets: Vec<Vec<i64>>,
}

impl Tensor {
    /// A tensor of little-endian `data`, which is copied only if it is not aligned for its type.
    pub fn new(name: &str, dtype: DType, shape: &[usize], data: Bytes) -> Result<Self> {
        let data = if data.as_ptr().addr().is_multiple_of(dtype.size_bytes()) {
            Data::Shared(data)
        } else {
            Data::copy_of(&data, &mut Pool::default())?
        };
        Self::from_parts(Layout::flat(name, dtype, shape), data)
    }

    /// A tensor with a copy of `values`.
    pub fn from_slice<T: Element>(name: &str, shape: &[usize], values: &[T]) -> Result<Self> {
        let data = Data::copy_of(values.as_bytes(), &mut Pool::default())?;
        Self::from_parts(Layout::flat(name, T::DTYPE, shape), data)
    }

    pub(crate) fn from_parts(layout: Layout, data: Data) -> Result<Self> {
        let (needed, bytes) = (layout.check()?, data.as_ref());
        if needed != bytes.len() {
            let Layout { dtype, shape, .. } = &layout;
            let got = bytes.len();
            return Err(layout.refuse(format!(
                "{dtype} of shape {shape:?} needs {needed} bytes, not {got}"
            )));
        }
        if layout.dtype == DType::Bool && bytes.iter().fold(0, |all, byte| all | byte) > 1 {
            return Err(layout.refuse("a bool must be 0 or 1"));
        }
        Ok(Self {
            layout: Arc::new(layout),
            data,
        })
    }

    /// Sets the levels of offsets, the outermost first. A level of `n` sequences has `n + 1`
    /// offsets. It starts at 0, never decreases, and ends at the number of sequences in the next
    /// level; the last ends at the number of rows.
    pub fn with_offsets(mut self, levels: Vec<Vec<i64>>) -> Result<Self> {
        Arc::make_mut(&mut self.layout).offsets = levels;
        self.layout.check()?;
        Ok(self)
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.layout.name
    }

    /// The type of its values.
    pub fn dtype(&self) -> DType {
        self.layout.dtype
    }

    /// Its dimensions. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// Its levels of offsets, the outermost first.
    pub fn offsets(&self) -> &[Vec<i64>] {
        &self.layout.offsets
    }

    /// Its values, if they are of type `T`.
    pub fn values<T: Element>(&self) -> Result<&[T]> {
        if self.dtype() != T::DTYPE {
            return Err(self
                .layout
                .refuse(format!("it holds {}, not {}", self.dtype(), T::DTYPE)));
        }
        // Only an empty tensor can be misaligned.
        let values = T::view(self.data()).or(self.data().is_empty().then_some(&[]));
        values.ok_or_else(|| self.layout.refuse("a bool must be 0 or 1"))
    }

    /// Its values as bytes, aligned for their type.
    pub fn data(&self) -> &[u8] {
        self.data.as_ref()
    }

    /// Its values for writing. They are copied first if anyone else can see them, which is never
    /// so for a tensor that has just come from another process.
    pub fn data_mut(&mut self) -> Result<&mut [u8]> {
        if !matches!(&self.data, Data::Own(own) if Arc::strong_count(own) == 1) {
            self.data = Data::copy_of(self.data(), &mut Pool::default())?;
        }
        match &mut self.data {
            Data::Own(own) => Ok(&mut Arc::make_mut(own)[..]),
            Data::Shared(_) => unreachable!("shared values were copied above"),
        }
    }

    /// Its values, without a copy.
    pub fn into_bytes(self) -> Bytes {
        self.data.into_bytes()
    }

    pub(crate) fn into_data(self) -> Data {
        self.data
    }

    fn copy(&self, pool: &mut Pool) -> Result<Self> {
        Ok(Self {
            layout: self.layout.clone(),
            data: Data::copy_of(self.data(), pool)?,
        })
    }
}

/// Compares values bit by bit.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.layout == other.layout && self.data() == other.data()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Tensor({:?}, {}, {:?})",
            self.name(),
            self.dtype(),
            self.shape()
        )
    }
}

impl Layout {
    fn flat(name: &str, dtype: DType, shape: &[usize]) -> Self {
        Self {
            name: name.into(),
            dtype,
            shape: shape.into(),
            offsets: Vec::new(),
        }
    }

    /// Checks every rule, and returns the size of the values.
    pub fn check(&self) -> Result<usize> {
        check_name("a tensor", &self.name)?;
        if self.shape.len().max(self.offsets.len()) > MAX_DEPTH {
            return Err(self.refuse(format!(
                "it has over {MAX_DEPTH} dimensions or levels of offsets"
            )));
        }
        // Without its zeros, or an empty tensor could have strides that overflow.
        let extent = self
            .shape
            .iter()
            .try_fold(self.dtype.size_bytes(), |bytes, &dimension| {
                bytes
                    .checked_mul(dimension.max(1))
                    .filter(|&bytes| isize::try_from(bytes).is_ok())
            });
        let extent =
            extent.ok_or_else(|| self.refuse(format!("shape {:?} is too large", self.shape)))?;
        // The innermost first, so that each level is measured against one that is known to be good.
        (0..self.offsets.len())
            .rev()
            .try_for_each(|level| self.check_level(level))?;
        Ok(if self.shape.contains(&0) { 0 } else { extent })
    }

    fn check_level(&self, level: usize) -> Result<()> {
        let offsets = &self.offsets[level];
        let (end, counted) = match (self.offsets.get(level + 1), self.shape.first()) {
            (Some(next), _) => (next.len() - 1, "sequences in the next level"),
            (None, Some(&rows)) => (rows, "rows"),
            (None, None) => return Err(self.refuse("a scalar has no rows for offsets to group")),
        };
        let fall = offsets.windows(2).position(|pair| pair[0] > pair[1]);
        let fault = match (offsets.first().zip(offsets.last()), fall) {
            (None, _) => "is empty: it must start at 0".into(),
            (Some((&first, _)), _) if first != 0 => format!("starts at {first}, not at 0"),
            (_, Some(at)) => {
                format!(
                    "decreases from {} to {} at index {}",
                    offsets[at],
                    offsets[at + 1],
                    at + 1
                )
            }
            (Some((_, &last)), _) if usize::try_from(last) != Ok(end) => {
                format!("ends at {last}, not at {end}, the number of {counted}")
            }
            _ => return Ok(()),
        };
        Err(self.refuse(format!("level {level} of its offsets {fault}")))
    }

    fn refuse(&self, cause: impl fmt::Display) -> Error {
        Error::invalid(format!("tensor {:?}: {cause}", self.name))
    }
}

/// The rule for the names of tensors and of messages.
pub(crate) fn check_name(of: &str, name: &str) -> Result<()> {
    if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains('\0') {
        return Err(Error::invalid(format!(
            "the name of {of} must have 1 to {MAX_NAME_BYTES} bytes, none of them NUL"
        )));
    }
    Ok(())
}
