//! A checkpoint's tables, read from their files. `sparsewire.saved` has the public classes.

use std::path::PathBuf;

use numpy::PyArray1;
use pyo3::prelude::*;
use sparsewire::{SavedTable, TableKind};

use crate::array::Output;
use crate::batch::{Cuts, HasRows, Selection};
use crate::error::{Failure, Result};
use crate::settings::to_python;

/// Opens a checkpoint, and returns which it is and its tables.
#[pyfunction]
pub fn open_saved(py: Python<'_>, path: PathBuf) -> Result<(Bound<'_, PyAny>, Vec<SavedRows>)> {
    let checkpoint = py.detach(|| sparsewire::open_checkpoint(path))?;
    let tables = checkpoint.tables().iter().cloned().map(SavedRows);
    Ok((to_python(py, checkpoint.info())?, tables.collect()))
}

/// One table or tensor of a checkpoint.
#[pyclass(frozen, module = "sparsewire._native")]
pub struct SavedRows(SavedTable);

impl HasRows for SavedRows {
    fn dim_of(this: &Bound<'_, Self>) -> usize {
        this.get().0.dim()
    }
}

#[pymethods]
impl SavedRows {
    fn spec<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        to_python(py, self.0.spec())
    }

    fn count(&self, py: Python<'_>) -> Result<u64> {
        Ok(py.detach(|| self.0.len())?)
    }

    fn keys<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyArray1<u64>>> {
        Ok(PyArray1::from_vec(py, py.detach(|| self.0.keys())?))
    }

    /// A pull, or with `bags` a pooled lookup.
    fn read<'py>(
        this: &Bound<'py, Self>,
        keys: &Bound<'py, PyAny>,
        bags: Option<&Bound<'py, PyAny>>,
        out: Option<&Bound<'py, PyAny>>,
        zeros_for_missing: bool,
    ) -> Result<Bound<'py, PyAny>> {
        let selection = Selection::new(this, keys, bags.map(Cuts::of).transpose()?)?;
        let mut out = selection.output(out, selection.spans())?;
        let table = this.get().0.zeros_for_missing(zeros_for_missing);
        let (keys, bags, rows) = (selection.keys(), selection.bags(), out.values());
        this.py().detach(|| match bags {
            None => table.pull(keys, rows),
            Some(bags) => table.lookup(keys, bags, rows),
        })?;
        Ok(out.into_object())
    }

    fn initial<'py>(
        this: &Bound<'py, Self>,
        keys: &Bound<'py, PyAny>,
    ) -> Result<Bound<'py, PyAny>> {
        let selection = Selection::new(this, keys, None)?;
        let mut out = selection.output(None, selection.spans())?;
        let (table, keys, rows) = (&this.get().0, selection.keys(), out.values());
        this.py().detach(|| table.initial(keys, rows))?;
        Ok(out.into_object())
    }

    /// A dense tensor's value.
    fn tensor<'py>(
        &self,
        py: Python<'py>,
        out: Option<&Bound<'py, PyAny>>,
    ) -> Result<Bound<'py, PyAny>> {
        let TableKind::Dense { shape } = &self.0.spec().kind else {
            return Err(Failure::invalid("it is a table, not a dense tensor"));
        };
        let mut out = Output::new(py, out, shape, None, [])?;
        let values = out.values();
        py.detach(|| self.0.tensor().map(|it| values.copy_from_slice(&it)))?;
        Ok(out.into_object())
    }
}
