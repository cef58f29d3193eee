//! What defines a table.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::limits::{MAX_DIM, MAX_NAME_BYTES};
use crate::{Error, Result};
use sparsewire_store::Dtype;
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

/// Which rows go first from a table that has [too many](TableOptions::max_rows).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Evict {
    /// Those that were written longest ago.
    #[default]
    Lru,
    /// Those with the fewest pushes, and of those the oldest.
    Lfu,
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
    /// The type that weights are stored, sent and saved in.
    pub dtype: Dtype,
    /// The type that gradients are sent in.
    pub grad_dtype: Dtype,
    /// The most rows of a sparse table, over all servers. As many keys may await admission.
    pub max_rows: Option<u64>,
    /// Which rows go to keep within that.
    pub evict: Evict,
    /// A sparse table's row goes once it has not been written for so long.
    pub ttl_ms: Option<u64>,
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

    /// Stores the weights in 16 bits. They are updated in `f32`, and rounded stochastically.
    pub fn dtype(self, dtype: Dtype) -> Self {
        Self { dtype, ..self }
    }

    /// Sends gradients as [`Dtype::BFloat16`], after those of equal keys are summed.
    pub fn grad_dtype(self, grad_dtype: Dtype) -> Self {
        Self { grad_dtype, ..self }
    }

    /// Evicts rows to stay within `rows`. An evicted key starts afresh.
    pub fn max_rows(self, rows: u64, evict: Evict) -> Self {
        Self {
            max_rows: Some(rows),
            evict,
            ..self
        }
    }

    /// Evicts the rows that have not been written for `ttl`.
    pub fn ttl(self, ttl: Duration) -> Self {
        let ttl_ms = Some(
            ttl.as_nanos()
                .div_ceil(1_000_000)
                .try_into()
                .unwrap_or(u64::MAX),
        );
        Self { ttl_ms, ..self }
    }

    /// Whether rows are evicted, by number or by age.
    pub fn evicts(&self) -> bool {
        self.max_rows.is_some() || self.ttl_ms.is_some()
    }

    /// Takes from `other` how rows are kept and pushes are combined, which is not part of what is learned.
    pub fn adopt_modes(&mut self, other: &Self) {
        (self.mode, self.reduce) = (other.mode, other.reduce);
        (self.dtype, self.grad_dtype) = (other.dtype, other.grad_dtype);
        (self.max_rows, self.evict, self.ttl_ms) = (other.max_rows, other.evict, other.ttl_ms);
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
        let (ours, theirs) = (&self.options, &live.options);
        if self.kind != live.kind {
            Err("the wrong shape")
        } else if self.options.mode != live.options.mode {
            Err("another mode")
        } else if (ours.dtype, ours.grad_dtype) != (theirs.dtype, theirs.grad_dtype) {
            Err("another dtype")
        } else if (ours.max_rows, ours.evict, ours.ttl_ms)
            != (theirs.max_rows, theirs.evict, theirs.ttl_ms)
        {
            Err("other settings for eviction")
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

    /// The same for one that may be a follower's.
    pub fn validate_copy(&self) -> Result<()> {
        let options = self.options.clone().dtype(Dtype::Float32);
        Self::new(&self.name, self.kind.clone(), &options).validate()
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
        self.validate_storage().map_err(Error::invalid)?;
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

    fn validate_storage(&self) -> Result<(), &'static str> {
        let options = &self.options;
        if options.dtype == Dtype::Int8 {
            Err("int8 rows cannot be trained. Use bfloat16 or float16")
        } else if !matches!(options.grad_dtype, Dtype::Float32 | Dtype::BFloat16) {
            Err("grad_dtype must be float32 or bfloat16")
        } else if self.kind.is_dense() && (options.dtype, options.grad_dtype) != Default::default()
        {
            Err("a dense tensor is always float32")
        } else if self.kind.fixed_rows().is_some() && options.evicts() {
            Err("only a sparse table can have max_rows or ttl")
        } else if options.max_rows == Some(0) || options.ttl_ms == Some(0) {
            Err("max_rows and ttl must be above 0")
        } else if options.max_rows.is_none() && options.evict != Evict::default() {
            Err("evict needs max_rows")
        } else {
            Ok(())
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
        if options.dtype != Dtype::Float32 {
            write!(f, ", {}", options.dtype)?;
        }
        if options.grad_dtype != Dtype::Float32 {
            write!(f, ", gradients in {}", options.grad_dtype)?;
        }
        if let Some(rows) = options.max_rows {
            let evict = if options.evict == Evict::Lru {
                "lru"
            } else {
                "lfu"
            };
            write!(f, ", at most {rows} rows by {evict}")?;
        }
        if let Some(ms) = options.ttl_ms {
            write!(f, ", ttl {:?}", Duration::from_millis(ms))?;
        }
        options
            .admit_at
            .map_or(Ok(()), |nth| write!(f, ", admitted at push {nth}"))
    }
}
