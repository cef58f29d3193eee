//! Turns strings into keys.

use numpy::{PyArray1, PyArrayMethods};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyString};

use crate::error::{Failure, Result};
use crate::settings::unsigned;

/// Returns a key for each string or bytes object: the XXH3-64 hash of its UTF-8 bytes, as int64.
///
/// `strings` is a list, an array or a column of any shape, and the result has that shape. Keys are
/// the same in every process and release. Give features that share a table different seeds.
#[pyfunction]
#[pyo3(signature = (strings, seed=0))]
pub fn hash_keys<'py>(strings: &Bound<'py, PyAny>, seed: i128) -> Result<Bound<'py, PyAny>> {
    let (py, seed) = (strings.py(), unsigned("seed", seed)?);
    let flatten = py.import("sparsewire._arrays")?.getattr("flat_objects")?;
    let (items, shape): (Bound<'py, PyList>, Vec<usize>) = flatten.call1((strings,))?.extract()?;
    let mut keys = Vec::with_capacity(items.len());
    for (at, item) in items.iter().enumerate() {
        let key = if let Ok(text) = item.cast::<PyString>() {
            let unencodable = |error| Failure::invalid(format!("item {at} has no UTF-8: {error}"));
            sparsewire::hash_key(text.to_str().map_err(unencodable)?, seed)
        } else if let Ok(bytes) = item.cast::<PyBytes>() {
            sparsewire::hash_key(bytes.as_bytes(), seed)
        } else {
            return Err(Failure::wrong_type(
                &format!("item {at}"),
                "str or bytes",
                &item,
            ));
        };
        keys.push(key as i64);
    }
    Ok(PyArray1::from_vec(py, keys).reshape(shape)?.into_any())
}
