//! Sums a backward pass's gradient by key, in the one pass that has to copy it anyway.

use std::cell::Cell;

use numpy::PyArray1;
use pyo3::prelude::*;
use sparsewire::{Bags, Pooling};
use sparsewire_store::Distinct;
use sparsewire_store::optim::vector;

use crate::array::{Input, Output};
use crate::error::{Failure, Result};

/// A thread keeps the memory for numbering this many keys.
const KEPT_KEYS: usize = 1 << 20;

#[derive(Default)]
struct Numbering {
    distinct: Distinct,
    numbers: Vec<u32>,
    first: Vec<u32>,
}

/// Writes the sum of each distinct key's `rows` to the first rows of `out`, and returns those keys in
/// order of appearance. With `offsets` that are not those of one key a bag, it returns None.
#[pyfunction]
pub fn sum_by_key<'py>(
    keys: &Bound<'py, PyAny>,
    offsets: Option<&Bound<'py, PyAny>>,
    rows: &Bound<'py, PyAny>,
    out: &Bound<'py, PyAny>,
) -> Result<Option<Bound<'py, PyArray1<i64>>>> {
    thread_local!(static NUMBERING: Cell<Option<Numbering>> = const { Cell::new(None) });
    let py = keys.py();
    let (keys, rows) = (
        Input::<u64>::new(keys, "keys")?,
        Input::<f32>::new(rows, "rows")?,
    );
    let (count, dim) = (
        keys.values().len(),
        rows.shape().last().copied().unwrap_or(0),
    );
    if let Some(offsets) = offsets
        && !Bags::new(Input::new(offsets, "offsets")?.values(), Pooling::Sum).are_singletons(count)
    {
        return Ok(None);
    }
    if dim == 0 || count > sparsewire::limits::MAX_KEYS {
        return Err(Failure::invalid(format!(
            "cannot sum {count} rows of {dim} values"
        )));
    }
    rows.expect_shape("rows", &[count], Some(dim))?;
    let mut out = Output::new(
        py,
        Some(out),
        &[count],
        Some(dim),
        [keys.span(), rows.span()],
    )?;
    let (keys, rows, sums) = (keys.values(), rows.values(), out.values());
    let distinct = py.detach(|| {
        let mut numbering = NUMBERING.take().unwrap_or_default();
        let Numbering {
            distinct,
            numbers,
            first,
        } = &mut numbering;
        numbers.resize(count, 0);
        first.resize(count, 0);
        distinct.set(keys, numbers, first);
        vector::sum_rows(&mut sums[..distinct.keys().len() * dim], rows, numbers, dim);
        let distinct = Vec::from_iter(distinct.keys().iter().map(|&key| key as i64));
        if count <= KEPT_KEYS {
            NUMBERING.set(Some(numbering));
        }
        distinct
    });
    Ok(Some(PyArray1::from_vec(py, distinct)))
}
