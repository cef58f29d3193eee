//! The arguments of pulls and pushes, checked and borrowed.

use std::ops::Range;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use sparsewire::{Pooling, Pull, Push};

use crate::array::{Input, Output, show_shape};
use crate::error::{Failure, Result};
use crate::settings::choice;
use crate::table::Table;

const POOLINGS: [(&str, Pooling); 3] = [
    ("sum", Pooling::Sum),
    ("mean", Pooling::Mean),
    ("max", Pooling::Max),
];

/// Cuts a request's keys into bags, for `Client.pull_many` and `Client.push_many`.
///
/// The arguments are those of `Table.lookup`.
#[pyclass(frozen, module = "sparsewire")]
pub struct Bags {
    offsets: Py<PyAny>,
    pooling: Pooling,
    weights: Option<Py<PyAny>>,
}

#[pymethods]
impl Bags {
    #[new]
    #[pyo3(signature = (offsets, mode="sum", weights=None))]
    fn new(
        offsets: &Bound<'_, PyAny>,
        mode: &str,
        weights: Option<&Bound<'_, PyAny>>,
    ) -> Result<Self> {
        let cuts = Cuts::new(offsets, mode, weights)?;
        Ok(Self {
            offsets: cuts.offsets.array().clone().unbind(),
            pooling: cuts.pooling,
            weights: cuts.weights.map(|weights| weights.array().clone().unbind()),
        })
    }
}

/// [`Bags`], borrowed.
pub struct Cuts<'py> {
    offsets: Input<'py, usize>,
    pooling: Pooling,
    weights: Option<Input<'py, f32>>,
}

impl<'py> Cuts<'py> {
    pub fn new(
        offsets: &Bound<'py, PyAny>,
        mode: &str,
        weights: Option<&Bound<'py, PyAny>>,
    ) -> Result<Self> {
        Self::with(offsets, choice("mode", mode, &POOLINGS)?, weights)
    }

    fn with(
        offsets: &Bound<'py, PyAny>,
        pooling: Pooling,
        weights: Option<&Bound<'py, PyAny>>,
    ) -> Result<Self> {
        Ok(Self {
            offsets: Input::new(offsets, "offsets")?,
            pooling,
            weights: weights
                .map(|weights| Input::new(weights, "weights"))
                .transpose()?,
        })
    }

    pub fn of(object: &Bound<'py, PyAny>) -> Result<Self> {
        let wrong = |_| Failure::wrong_type("a request's bags", "a sparsewire.Bags", object);
        let (bags, py) = (object.cast::<Bags>().map_err(wrong)?.get(), object.py());
        let weights = bags.weights.as_ref().map(|weights| weights.bind(py));
        Self::with(bags.offsets.bind(py), bags.pooling, weights)
    }

    fn bags(&self) -> sparsewire::Bags<'_> {
        let bags = sparsewire::Bags::new(self.offsets.values(), self.pooling);
        self.weights
            .as_ref()
            .map_or(bags, |weights| bags.weights(weights.values()))
    }
}

/// A table, on servers or in a checkpoint.
pub trait HasRows: Sized {
    fn dim_of(this: &Bound<'_, Self>) -> usize;
}

impl HasRows for Table {
    #[inline]
    fn dim_of(this: &Bound<'_, Self>) -> usize {
        this.get().inner.dim()
    }
}

/// Some keys of one table.
pub struct Selection<'py, T = Table> {
    table: Bound<'py, T>,
    keys: Input<'py, u64>,
    cuts: Option<Cuts<'py>>,
}

impl<'py, T: HasRows> Selection<'py, T> {
    #[inline]
    pub fn new(
        table: &Bound<'py, T>,
        keys: &Bound<'py, PyAny>,
        cuts: Option<Cuts<'py>>,
    ) -> Result<Self> {
        let keys = Input::new(keys, "keys")?;
        if let Some(cuts) = &cuts {
            if keys.shape().len() != 1 || cuts.offsets.shape().len() != 1 {
                return Err(Failure::invalid(format!(
                    "expected keys and offsets with one axis each, got shapes {} and {}",
                    show_shape(keys.shape()),
                    show_shape(cuts.offsets.shape())
                )));
            }
            if let Some(weights) = &cuts.weights {
                weights.expect_shape("weights", keys.shape(), None)?;
            }
        }
        Ok(Self {
            table: table.clone(),
            keys,
            cuts,
        })
    }

    pub fn keys(&self) -> &[u64] {
        self.keys.values()
    }

    /// The shape of the rows, without the last axis.
    fn axes(&self) -> &[usize] {
        self.cuts
            .as_ref()
            .map_or(self.keys.shape(), |cuts| cuts.offsets.shape())
    }

    fn dim(&self) -> usize {
        T::dim_of(&self.table)
    }

    pub fn result_shape(&self) -> Vec<usize> {
        [self.axes(), &[self.dim()]].concat()
    }

    pub fn spans(&self) -> impl Iterator<Item = Range<usize>> {
        let of_cuts = self.cuts.iter().flat_map(|cuts| {
            let weights = cuts.weights.iter().map(Input::span);
            weights.chain([cuts.offsets.span()])
        });
        std::iter::once_with(|| self.keys.span()).chain(of_cuts)
    }

    /// Where its rows go; see [`Output::new`].
    #[inline]
    pub fn output(
        &self,
        out: Option<&Bound<'py, PyAny>>,
        in_use: impl IntoIterator<Item = Range<usize>>,
    ) -> Result<Output<'py>> {
        Output::new(self.table.py(), out, self.axes(), Some(self.dim()), in_use)
    }

    pub fn bags(&self) -> Option<sparsewire::Bags<'_>> {
        self.cuts.as_ref().map(Cuts::bags)
    }
}

impl<'py> Selection<'py> {
    /// Checks for a tuple of `fixed` items, which starts with a table and may have bags after.
    fn parse_table(
        request: &Bound<'py, PyAny>,
        fixed: usize,
        form: &str,
    ) -> Result<(Bound<'py, PyTuple>, Bound<'py, Table>)> {
        let tuple = request.cast::<PyTuple>().ok();
        let tuple = tuple.filter(|tuple| (fixed..=fixed + 1).contains(&tuple.len()));
        let tuple = tuple.ok_or_else(|| {
            let message = format!("each request must be a tuple ({form}) or ({form}, bags)");
            Failure::new("ArgumentTypeError", message)
        })?;
        let table = tuple.get_item(0)?;
        let wrong = |_| Failure::wrong_type("a request's table", "a sparsewire.Table", &table);
        Ok((tuple.clone(), table.cast().map_err(wrong)?.clone()))
    }

    /// Reads the keys and the bags of such a tuple.
    fn parse(tuple: &Bound<'py, PyTuple>, table: &Bound<'py, Table>, fixed: usize) -> Result<Self> {
        let bags = (tuple.len() > fixed)
            .then(|| tuple.get_item(fixed))
            .transpose()?;
        let cuts = bags
            .filter(|bags| !bags.is_none())
            .map(|bags| Cuts::of(&bags));
        Self::new(table, &tuple.get_item(1)?, cuts.transpose()?)
    }

    /// Reads the argument of `pull_many`.
    pub fn parse_all(requests: &Bound<'py, PyAny>) -> Result<Vec<Self>> {
        let requests = match requests.cast::<PyDict>() {
            Ok(by_table) => by_table.items().into_any(),
            Err(_) => requests.clone(),
        };
        let parse = |request: PyResult<_>| {
            let (tuple, table) = Self::parse_table(&request?, 2, "table, keys")?;
            Self::parse(&tuple, &table, 2)
        };
        requests.try_iter()?.map(parse).collect()
    }

    /// The pulls of `pull_many`.
    pub fn pulls<'a>(all: &'a [Self], zeros: &Zeros) -> Result<Vec<Pull<'a>>> {
        match zeros {
            Zeros::All(zeros) => Ok(all.iter().map(|it| it.pull(*zeros)).collect()),
            Zeros::Each(each) if each.len() == all.len() => Ok(all
                .iter()
                .zip(each)
                .map(|(it, &zeros)| it.pull(zeros))
                .collect()),
            Zeros::Each(each) => Err(Failure::invalid(format!(
                "expected {} items in zeros_for_missing, one a request, got {}",
                all.len(),
                each.len()
            ))),
        }
    }

    #[inline]
    pub fn pull(&self, zeros_for_missing: bool) -> Pull<'_> {
        let pull = Pull::new(&self.table.get().inner, self.keys());
        let pull = pull.zeros_for_missing(zeros_for_missing);
        self.bags().map_or(pull, |bags| pull.bags(bags))
    }

    /// Adds a row for each key or bag. Errors call them `name`.
    pub fn with_rows(self, rows: &Bound<'py, PyAny>, name: &str) -> Result<Update<'py>> {
        let rows = Input::new(rows, name)?;
        // An empty list has no way to show its last axis.
        if rows.shape() != [0] || !self.axes().contains(&0) {
            rows.expect_shape(name, self.axes(), Some(self.dim()))?;
        }
        Ok(Update {
            selection: self,
            rows,
        })
    }
}

/// Which requests of a `pull_many` get zeros for keys that have no row.
#[derive(FromPyObject)]
pub enum Zeros {
    #[pyo3(annotation = "bool")]
    All(bool),
    #[pyo3(annotation = "list[bool]")]
    Each(Vec<bool>),
}

/// Some keys of one table, with gradients or values.
pub struct Update<'py> {
    pub selection: Selection<'py>,
    pub rows: Input<'py, f32>,
}

/// One request of `push_many`.
pub struct Gradient<'py> {
    table: Bound<'py, Table>,
    /// Absent for a table that has no gradient.
    update: Option<Update<'py>>,
    lr: Option<f64>,
}

impl<'py> Gradient<'py> {
    /// Reads the arguments of `push_many`.
    pub fn parse_all(
        requests: &Bound<'py, PyAny>,
        lr: Option<Vec<Option<f64>>>,
    ) -> Result<Vec<Self>> {
        let requests = requests.try_iter()?.map(|request| Self::parse(&request?));
        let mut all = requests.collect::<Result<Vec<_>>>()?;
        if let Some(rates) = lr {
            if rates.len() != all.len() {
                let (expected, got) = (all.len(), rates.len());
                let message = format!("expected {expected} rates in lr, one a request, got {got}");
                return Err(Failure::invalid(message));
            }
            all.iter_mut().zip(rates).for_each(|(it, lr)| it.lr = lr);
        }
        Ok(all)
    }

    fn parse(request: &Bound<'py, PyAny>) -> Result<Self> {
        let (tuple, table) = Selection::parse_table(request, 3, "table, keys, grads")?;
        let (mut update, grads) = (None, tuple.get_item(2)?);
        if !(grads.is_none() && tuple.get_item(1)?.is_none()) {
            update = Some(Selection::parse(&tuple, &table, 3)?.with_rows(&grads, "grads")?);
        }
        Ok(Self {
            table,
            update,
            lr: None,
        })
    }

    pub fn push(&self) -> Push<'_> {
        let table = &self.table.get().inner;
        let push = match &self.update {
            None => Push::without_gradient(table),
            Some(Update { selection, rows }) => {
                let push = Push::new(table, selection.keys(), rows.values());
                selection.bags().map_or(push, |bags| push.bags(bags))
            }
        };
        self.lr.map_or(push, |lr| push.lr(lr))
    }
}
