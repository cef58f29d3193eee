//! A store's keys, and the shape of the value behind one.

use std::fmt;

use crate::{Error, Result, TableKind};

/// An integer or a string. `3` and `"3"` are different keys.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    /// An integer key.
    Int(i64),
    /// A string key.
    Str(String),
}

impl Key {
    /// The name of the table that holds its value.
    pub(super) fn table_name(&self) -> String {
        match self {
            Self::Int(number) => format!("kv#{number}"),
            Self::Str(name) => format!("kv/{name}"),
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(number) => write!(f, "key {number}"),
            Self::Str(name) => write!(f, "key {name:?}"),
        }
    }
}

impl From<i64> for Key {
    fn from(number: i64) -> Self {
        Self::Int(number)
    }
}

impl From<i32> for Key {
    fn from(number: i32) -> Self {
        Self::Int(number.into())
    }
}

impl From<&str> for Key {
    fn from(name: &str) -> Self {
        Self::Str(name.to_owned())
    }
}

impl From<String> for Key {
    fn from(name: String) -> Self {
        Self::Str(name)
    }
}

/// A key's first value.
#[derive(Clone, Copy, Debug)]
pub struct Value<'a> {
    pub(super) shape: &'a [usize],
    pub(super) values: &'a [f32],
    row_sparse: bool,
}

impl<'a> Value<'a> {
    /// A tensor in row-major order, which is mostly pushed and pulled whole.
    pub fn dense(shape: &'a [usize], values: &'a [f32]) -> Self {
        Self {
            shape,
            values,
            row_sparse: false,
        }
    }

    /// A tensor that is pushed and pulled a few rows at a time, such as an embedding table. A row
    /// is one index of the first axis.
    pub fn row_sparse(shape: &'a [usize], values: &'a [f32]) -> Self {
        Self {
            shape,
            values,
            row_sparse: true,
        }
    }

    pub(super) fn layout(&self) -> Result<Layout> {
        let len = self
            .shape
            .iter()
            .try_fold(1usize, |len, &axis| len.checked_mul(axis));
        if len != Some(self.values.len()) || self.values.is_empty() {
            return Err(Error::invalid(format!(
                "{} values cannot have shape {:?}",
                self.values.len(),
                self.shape
            )));
        }
        Ok(Layout {
            shape: self.shape.to_vec(),
            len: self.values.len(),
            row_sparse: self.row_sparse,
        })
    }
}

#[derive(Clone, Debug)]
pub(super) struct Layout {
    pub shape: Vec<usize>,
    pub len: usize,
    pub row_sparse: bool,
}

impl Layout {
    pub fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    pub fn row_len(&self) -> usize {
        self.len / self.rows()
    }

    pub fn kind(&self) -> TableKind {
        if self.row_sparse {
            TableKind::Bounded {
                rows: self.rows() as u64,
                dim: self.row_len(),
            }
        } else {
            TableKind::Dense {
                shape: self.shape.clone(),
            }
        }
    }

    pub fn check_len(&self, len: usize) -> Result<()> {
        if len != self.len {
            return Err(Error::invalid(format!(
                "its shape is {:?}: expected {} values, got {len}",
                self.shape, self.len
            )));
        }
        Ok(())
    }

    pub fn check_rows(&self, rows: &[u64], len: usize) -> Result<()> {
        if let Some(&row) = rows.iter().find(|&&row| row >= self.rows() as u64) {
            let message = format!(
                "row {} is out of range: it has rows 0..{}",
                row as i64,
                self.rows()
            );
            return Err(Error::new(crate::ErrorKind::OutOfRange, message).with_keys(vec![row]));
        }
        if len != rows.len() * self.row_len() {
            return Err(Error::invalid(format!(
                "expected {} values for each of {} rows, got {len}",
                self.row_len(),
                rows.len()
            )));
        }
        Ok(())
    }

    /// The whole gradient that `grads` for `rows` stand for.
    pub fn scatter(&self, rows: &[u64], grads: &[f32]) -> Vec<f32> {
        let (mut whole, row_len) = (vec![0.0; self.len], self.row_len());
        for (&row, grad) in rows.iter().zip(grads.chunks_exact(row_len)) {
            crate::optim::vector::add(&mut whole[row as usize * row_len..][..row_len], grad);
        }
        whole
    }

    /// Copies `rows` out of the whole value.
    pub fn gather(&self, whole: &[f32], rows: &[u64], out: &mut [f32]) {
        let row_len = self.row_len();
        for (&row, out) in rows.iter().zip(out.chunks_exact_mut(row_len)) {
            out.copy_from_slice(&whole[row as usize * row_len..][..row_len]);
        }
    }
}
