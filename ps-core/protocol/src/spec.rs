//! What defines a table.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::limits::{MAX_DIM, MAX_NAME_BYTES};
use crate::{Error, Result};
use sparsewire_store::optim::{Init, Optimizer};

/// The most values in one piece of a dense tensor. A piece is stored, updated and read as a row.
const DENSE_PIECE_LEN: u64 = 16_384;
/// Keeps sizes in bytes, optimizer state included, far from overflowing.
const MAX_VALUES: u64 = 1 << 44;
/// Admission counts are kept in an `f32`.
const MAX_ADMIT_AT: u32 = 1 << 24;

/// When pushes take effect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Mode {
    /// Each push is applied on arrival.
    #[default]
    Async,
    /// A round takes one push from each worker and makes one optimizer step.
    Sync,
}

/// How a round combines its workers' pushes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reduce {
    /// The sum divided by the number of workers that pushed in the round.
    #[default]
    Mean,
    /// The sum.
    Sum,
}

/// What a table holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum TableKind {
    /// A row for any `u64` key.
    Sparse {
        /// Values in a row.
        dim: usize,
    },
    /// A row for each id in `0..rows`.
    Bounded {
        /// The number of rows.
        rows: u64,
        /// Values in a row.
        dim: usize,
    },
    /// One tensor.
    Dense {
        /// The tensor's shape, in row-major order.
        shape: Vec<usize>,
    },
}

impl TableKind {
    /// Values in a stored row. A dense tensor is cut into equal pieces, the last one padded.
    pub fn row_len(&self) -> usize {
        match self {
            Self::Sparse { dim } | Self::Bounded { dim, .. } => *dim,
            Self::Dense { shape } => {
                let len = dense_len(shape);
                len.div_ceil(len.div_ceil(DENSE_PIECE_LEN).max(1)) as usize
            }
        }
    }

    /// The number of stored rows, where it is fixed.
    pub fn fixed_rows(&self) -> Option<u64> {
        match self {
            Self::Sparse { .. } => None,
            Self::Bounded { rows, .. } => Some(*rows),
            Self::Dense { shape } => Some(dense_len(shape).div_ceil(DENSE_PIECE_LEN)),
        }
    }

    /// Whether it is a dense tensor.
    pub fn is_dense(&self) -> bool {
        matches!(self, Self::Dense { .. })
    }
}

fn dense_len(shape: &[usize]) -> u64 {
    shape
        .iter()
        .fold(1u64, |len, &axis| len.saturating_mul(axis as u64))
}

/// How a table learns. The default is an asynchronous table of zeros with no optimizer.
///
/// ```
/// use sparsewire::{Init, Mode, Optimizer, TableOptions};
///
/// let options = TableOptions::new(Optimizer::adagrad(0.05))
///     .init(Init::normal(0.0, 0.01, 7))
///     .mode(Mode::Sync);
/// assert_eq!(options.mode, Mode::Sync);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TableOptions {
    /// The update rule. A table without one follows
    /// `Client::set_default_optimizer`. If there is no
    /// default either, a synchronous round replaces the rows and an asynchronous push is an error.
    pub optimizer: Option<Optimizer>,
    /// The value of a row that has not been written.
    pub init: Init,
    /// When pushes take effect.
    pub mode: Mode,
    /// How a synchronous round combines pushes.
    pub reduce: Reduce,
    /// Whether the schedule scales the learning rate.
    pub scheduled: bool,
    /// A sparse table's key gets a row at this push; earlier ones are only counted.
    pub admit_at: Option<u32>,
}

impl TableOptions {
    /// The defaults, with an optimizer.
    pub fn new(optimizer: Optimizer) -> Self {
        Self {
            optimizer: Some(optimizer),
            ..Self::default()
        }
    }

    /// Sets the value of rows that have not been written.
    pub fn init(self, init: Init) -> Self {
        Self { init, ..self }
    }

    /// Sets when pushes take effect.
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// Sets how a synchronous round combines pushes.
    pub fn reduce(self, reduce: Reduce) -> Self {
        Self { reduce, ..self }
    }

    /// Sets whether the schedule scales the learning rate.
    pub fn scheduled(self, scheduled: bool) -> Self {
        Self { scheduled, ..self }
    }

    /// Gives a key its row at its `nth` push. On a synchronous table a round is one push.
    pub fn admit_at(self, nth: u32) -> Self {
        Self {
            admit_at: Some(nth),
            ..self
        }
    }
}

/// A table's whole definition.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TableSpec {
    /// The name that clients open it by.
    pub name: String,
    /// What it holds.
    pub kind: TableKind,
    /// How it learns.
    pub options: TableOptions,
}

impl TableSpec {
    /// A definition, which is not yet [checked](Self::validate).
    pub fn new(name: &str, kind: TableKind, options: &TableOptions) -> Self {
        Self {
            name: name.to_owned(),
            kind,
            options: options.clone(),
        }
    }

    /// Whether pushes are applied in rounds.
    pub fn is_sync(&self) -> bool {
        self.options.mode == Mode::Sync
    }

    /// Whether it is one of the tables that Sparsewire's own packages coordinate through. A save
    /// leaves those out unless it names them.
    pub fn is_scratch(&self) -> bool {
        self.name.starts_with("sparsewire.")
    }

    /// The seeds of a table that was defined without one: that which its name gives, and 0, which
    /// is what release 0.1 stored.
    pub fn implied_seeds(&self) -> [u64; 2] {
        [crate::hash_key(&self.name, 0), 0]
    }

    /// The definition with `seed`, if its initialiser lacks one.
    pub fn or_seed(mut self, seed: u64) -> Self {
        let seed = self.options.init.seed().or(Some(seed));
        self.options.init = self.options.init.with_seed(seed);
        self
    }

    /// Whether the handles to a table defined as `live` can refer to this one. If not, says what
    /// this one has.
    pub fn can_replace(&self, live: &Self) -> Result<(), &'static str> {
        // Mapped readers work out a missing row themselves, and are told only of a new seed.
        let general = |init: &Init| {
            let explicit = init
                .seed()
                .filter(|seed| !self.implied_seeds().contains(seed));
            init.clone().with_seed(explicit)
        };
        if self.kind != live.kind {
            Err("the wrong shape")
        } else if self.options.mode != live.options.mode {
            Err("another mode")
        } else if self.kind.fixed_rows().is_none()
            && general(&self.options.init) != general(&live.options.init)
        {
            Err("another initialiser")
        } else {
            Ok(())
        }
    }

    /// Refuses a definition that no server would take.
    pub fn validate(&self) -> Result<()> {
        if self.name.is_empty() {
            return Err(Error::invalid("a table's name cannot be empty"));
        }
        if self.name.len() > MAX_NAME_BYTES {
            return Err(Error::limit(
                "bytes in a table's name",
                self.name.len(),
                MAX_NAME_BYTES,
            ));
        }
        self.validate_contents()
            .map_err(|error| error.context(format_args!("table {:?}", self.name)))
    }

    fn validate_contents(&self) -> Result<()> {
        let row_len = self.kind.row_len();
        if row_len == 0 || self.kind.fixed_rows() == Some(0) {
            return Err(Error::invalid(
                "a dimension, a number of rows or an axis cannot be 0",
            ));
        }
        if row_len > MAX_DIM {
            return Err(Error::limit("values in a row", row_len, MAX_DIM));
        }
        let values = self
            .kind
            .fixed_rows()
            .unwrap_or(0)
            .saturating_mul(row_len as u64);
        if values > MAX_VALUES {
            return Err(Error::limit("values", values, MAX_VALUES));
        }
        self.options
            .optimizer
            .as_ref()
            .map_or(Ok(()), Optimizer::validate)?;
        match self.options.admit_at {
            Some(_) if self.kind.fixed_rows().is_some() => {
                Err(Error::invalid("only a sparse table can have admission"))
            }
            Some(nth) if !(1..=MAX_ADMIT_AT).contains(&nth) => Err(Error::invalid(format!(
                "admit_at must be from 1 to {MAX_ADMIT_AT}, not {nth}"
            ))),
            _ => Ok(self.options.init.validate()?),
        }
    }
}

impl fmt::Display for TableSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            TableKind::Sparse { dim } => write!(f, "sparse, dim {dim}")?,
            TableKind::Bounded { rows, dim } => write!(f, "bounded, {rows} rows, dim {dim}")?,
            TableKind::Dense { shape } => write!(f, "dense, shape {shape:?}")?,
        }
        let options = &self.options;
        match &options.optimizer {
            Some(optimizer) => write!(f, ", {optimizer}")?,
            None => f.write_str(", no optimizer")?,
        }
        let mode = if self.is_sync() { "sync" } else { "async" };
        let reduce = if options.reduce == Reduce::Mean {
            "mean"
        } else {
            "sum"
        };
        write!(f, ", init {}, {mode}, reduce {reduce}", options.init)?;
        if options.scheduled {
            f.write_str(", scheduled")?;
        }
        options
            .admit_at
            .map_or(Ok(()), |nth| write!(f, ", admitted at push {nth}"))
    }
}
