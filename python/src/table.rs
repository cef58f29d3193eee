//! Sparse and bounded tables.

use numpy::{PyArray1, PyArrayMethods};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use sparsewire::{Mode, Shrink, TableKind};
use sparsewire_transport::fork::Origin;

use crate::array::Input;
use crate::batch::{Cuts, Selection};
use crate::client::Client;
use crate::error::{Failure, Result, check_origin};
use crate::future::{Future, Pending};
use crate::settings::{self, to_python, unsigned};

/// A mapped read of no more than this keeps the GIL. It takes microseconds, and getting the GIL back
/// from a busy thread takes milliseconds.
const BRIEF_KEYS: usize = 64;
const BRIEF_VALUES: usize = 2048;

/// Rows of float32, by 64-bit key. Get one from `Client.sparse_table` or `Client.bounded_table`.
///
/// Keys are integers in an array, a CPU tensor or a list, of any shape, in any order and with
/// repeats. A negative key stands for its bit pattern.
#[pyclass(frozen, module = "sparsewire")]
pub struct Table {
    pub inner: sparsewire::Table,
    /// The client that opened the table.
    #[pyo3(get)]
    pub client: Py<Client>,
}

impl Table {
    #[inline]
    fn read<'py>(
        table: &Bound<'py, Self>,
        selection: &Selection<'py>,
        out: Option<&Bound<'py, PyAny>>,
        zeros_for_missing: bool,
    ) -> Result<Bound<'py, PyAny>> {
        let mut out = selection.output(out, selection.spans())?;
        let (this, rows) = (table.get(), out.values());
        if zeros_for_missing {
            let pull = selection.pull(true);
            table
                .py()
                .detach(|| this.client.get().inner.pull_many(&[pull], &mut [rows]))?;
        } else {
            let (keys, bags) = (selection.keys(), selection.bags());
            let is_brief = bags.is_none() && keys.len() <= BRIEF_KEYS && rows.len() <= BRIEF_VALUES;
            if !(is_brief && this.inner.try_pull(keys, rows)) {
                table.py().detach(|| match bags {
                    None => this.inner.pull(keys, rows),
                    Some(bags) => this.inner.lookup(keys, bags, rows),
                })?;
            }
        }
        Ok(out.into_object())
    }
}

#[pymethods]
impl Table {
    /// The table's name.
    #[getter]
    fn name(&self) -> &str {
        self.inner.name()
    }

    /// The number of values in a row.
    #[getter]
    fn dim(&self) -> usize {
        self.inner.dim()
    }

    /// The number of rows of a bounded table, or None for a sparse one.
    #[getter]
    fn rows(&self) -> Option<u64> {
        match self.inner.spec().kind {
            TableKind::Bounded { rows, .. } => Some(rows),
            _ => None,
        }
    }

    /// "async" or "sync".
    #[getter]
    fn mode(&self) -> &'static str {
        if self.inner.spec().options.mode == Mode::Sync {
            "sync"
        } else {
            "async"
        }
    }

    /// The definition, as it was when this client first opened the table.
    #[getter]
    fn spec<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        to_python(py, self.inner.spec())
    }

    /// Returns the rows of `keys`, in an array of their shape plus `dim`.
    ///
    /// A key without a row gives its initial value, or zeros with `zeros_for_missing`, and gets no
    /// row. The result includes this client's earlier pushes. `out`, a contiguous float32 array or
    /// CPU tensor, is filled and returned in place of a new array.
    #[pyo3(signature = (keys, out=None, *, zeros_for_missing=false))]
    fn pull<'py>(
        this: &Bound<'py, Self>,
        keys: &Bound<'py, PyAny>,
        out: Option<&Bound<'py, PyAny>>,
        zeros_for_missing: bool,
    ) -> Result<Bound<'py, PyAny>> {
        Self::read(
            this,
            &Selection::new(this, keys, None)?,
            out,
            zeros_for_missing,
        )
    }

    /// Returns the values that the rows of `keys` have before they are first written.
    fn initial<'py>(
        this: &Bound<'py, Self>,
        keys: &Bound<'py, PyAny>,
    ) -> Result<Bound<'py, PyAny>> {
        let selection = Selection::new(this, keys, None)?;
        let mut out = selection.output(None, selection.spans())?;
        let (table, keys, rows) = (&this.get().inner, selection.keys(), out.values());
        this.py().detach(|| table.initial(keys, rows))?;
        Ok(out.into_object())
    }

    /// Starts a `pull`, and returns its future. The keys are copied before it returns.
    fn pull_async<'py>(this: &Bound<'py, Self>, keys: &Bound<'py, PyAny>) -> Result<Future> {
        let selection = Selection::new(this, keys, None)?;
        let (table, keys) = (&this.get().inner, selection.keys());
        let pull = this.py().detach(|| table.pull_async(keys))?;
        Ok(Future::new(
            this,
            Pending::Rows(pull, selection.result_shape()),
        ))
    }

    /// Returns one pooled row for each bag, as `torch.nn.EmbeddingBag` does.
    ///
    /// Bag `i` starts at `keys[offsets[i]]` and ends where the next starts; an empty one gives
    /// zeros. `mode` is "sum", "mean" or "max". `weights` has a factor for each key.
    #[pyo3(signature = (keys, offsets, mode="sum", *, weights=None, out=None, zeros_for_missing=false))]
    fn lookup<'py>(
        this: &Bound<'py, Self>,
        keys: &Bound<'py, PyAny>,
        offsets: &Bound<'py, PyAny>,
        mode: &str,
        weights: Option<&Bound<'py, PyAny>>,
        out: Option<&Bound<'py, PyAny>>,
        zeros_for_missing: bool,
    ) -> Result<Bound<'py, PyAny>> {
        let selection = Selection::new(this, keys, Some(Cuts::new(offsets, mode, weights)?))?;
        Self::read(this, &selection, out, zeros_for_missing)
    }

    /// Sums the gradients of equal keys, and takes one optimizer step.
    ///
    /// `grads` has the shape of `keys` plus `dim`. The call returns when every server has applied
    /// the push or, for a synchronous table, staged it.
    fn push<'py>(
        this: &Bound<'py, Self>,
        keys: &Bound<'py, PyAny>,
        grads: &Bound<'py, PyAny>,
    ) -> Result<()> {
        let update = Selection::new(this, keys, None)?.with_rows(grads, "grads")?;
        let (table, keys, grads) = (
            &this.get().inner,
            update.selection.keys(),
            update.rows.values(),
        );
        Ok(this.py().detach(|| table.push(keys, grads))?)
    }

    /// Starts a `push`, and returns its future. The arguments are copied before it returns.
    fn push_async<'py>(
        this: &Bound<'py, Self>,
        keys: &Bound<'py, PyAny>,
        grads: &Bound<'py, PyAny>,
    ) -> Result<Future> {
        let update = Selection::new(this, keys, None)?.with_rows(grads, "grads")?;
        let (table, keys, grads) = (
            &this.get().inner,
            update.selection.keys(),
            update.rows.values(),
        );
        let push = this.py().detach(|| table.push_async(keys, grads))?;
        Ok(Future::new(this, Pending::Push(push)))
    }

    /// Pushes the gradient of a `lookup` by "sum" or "mean": one row of `grads` for each bag.
    #[pyo3(signature = (keys, offsets, grads, mode="sum", *, weights=None))]
    fn push_pooled<'py>(
        this: &Bound<'py, Self>,
        keys: &Bound<'py, PyAny>,
        offsets: &Bound<'py, PyAny>,
        grads: &Bound<'py, PyAny>,
        mode: &str,
        weights: Option<&Bound<'py, PyAny>>,
    ) -> Result<()> {
        let cuts = Cuts::new(offsets, mode, weights)?;
        let update = Selection::new(this, keys, Some(cuts))?.with_rows(grads, "grads")?;
        let (table, keys, grads) = (
            &this.get().inner,
            update.selection.keys(),
            update.rows.values(),
        );
        let bags = update
            .selection
            .bags()
            .expect("the selection was made with bags");
        Ok(this.py().detach(|| table.push_pooled(keys, bags, grads))?)
    }

    /// Overwrites rows at once. The last of equal keys wins, and optimizer state is kept unless
    /// `state` has it for each key, as `scan(state=True)` gives it.
    #[pyo3(signature = (keys, rows, *, state=None))]
    fn assign<'py>(
        this: &Bound<'py, Self>,
        keys: &Bound<'py, PyAny>,
        rows: &Bound<'py, PyAny>,
        state: Option<&Bound<'py, PyAny>>,
    ) -> Result<()> {
        let update = Selection::new(this, keys, None)?.with_rows(rows, "rows")?;
        let (table, keys, rows) = (
            &this.get().inner,
            update.selection.keys(),
            update.rows.values(),
        );
        let state = state.map(|it| Input::<f32>::new(it, "state")).transpose()?;
        let state = state.as_ref().map(Input::values);
        Ok(this.py().detach(|| match state {
            None => table.assign(keys, rows),
            Some(state) => table.assign_with_state(keys, rows, state),
        })?)
    }

    /// Sets the optimizer's step count, which `stats()` has as "updates".
    fn set_updates(&self, py: Python<'_>, updates: i128) -> Result<()> {
        let updates = unsigned("updates", updates)?;
        Ok(py.detach(|| self.inner.set_updates(updates))?)
    }

    /// Deletes rows of a sparse table, and returns how many there were.
    fn remove(&self, py: Python<'_>, keys: &Bound<'_, PyAny>) -> Result<u64> {
        let keys = Input::<u64>::new(keys, "keys")?;
        let keys = keys.values();
        Ok(py.detach(|| self.inner.remove(keys))?)
    }

    /// Waits until this client's earlier pushes to the table are applied, and raises the error of
    /// any push whose future was dropped.
    fn flush(&self, py: Python<'_>) -> Result<()> {
        Ok(py.detach(|| self.inner.flush())?)
    }

    /// Whether a push would go ahead without waiting for other workers.
    fn is_ready_for_push(&self, py: Python<'_>) -> Result<bool> {
        Ok(py.detach(|| self.inner.is_ready_for_push())?)
    }

    /// Whether a pull would go ahead without waiting for other workers.
    fn is_ready_for_pull(&self, py: Python<'_>) -> Result<bool> {
        Ok(py.detach(|| self.inner.is_ready_for_pull())?)
    }

    /// Returns every row to its initial value, with new optimizer state.
    fn clear(&self, py: Python<'_>) -> Result<()> {
        Ok(py.detach(|| self.inner.clear())?)
    }

    /// Drops the rows of a sparse table that were not written in the last `idle_steps` global
    /// steps, or were pushed fewer than `min_pushes` times. Returns how many. `idle_steps` is an
    /// error until `Client.advance_step` has been called.
    #[pyo3(signature = (*, idle_steps=None, min_pushes=None))]
    fn shrink(
        &self,
        py: Python<'_>,
        idle_steps: Option<i128>,
        min_pushes: Option<i128>,
    ) -> Result<u64> {
        let mut which = Shrink::default();
        if let Some(steps) = idle_steps {
            which = which.idle_for(unsigned("idle_steps", steps)?);
        }
        if let Some(pushes) = min_pushes {
            which = which.pushed_fewer_than(unsigned("min_pushes", pushes)?);
        }
        Ok(py.detach(|| self.inner.shrink(which))?)
    }

    /// Yields all stored rows as `(keys, rows)` batches, in no particular order. Keys are uint64.
    ///
    /// With `state`, each batch has a third array: the optimizer's state for each row.
    #[pyo3(signature = (*, state=false))]
    fn scan(this: &Bound<'_, Self>, state: bool) -> Scan {
        let scan = this.get().inner.scan();
        Scan {
            inner: Mutex::new(if state { scan.with_state() } else { scan }),
            with_state: state,
            table: this.clone().unbind(),
            origin: Origin::current(),
        }
    }

    /// Each server's share of the table.
    fn stats<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        to_python(py, &py.detach(|| self.inner.stats())?)
    }

    /// The table's own optimizer, as it is now.
    fn optimizer(&self, py: Python<'_>) -> Result<Py<PyAny>> {
        settings::optimizer_to_python(py, py.detach(|| self.inner.optimizer())?)
    }

    /// Changes the optimizer. New hyper-parameters keep its state; another rule keeps only the
    /// weights. For a synchronous table, call this between two barriers.
    fn set_optimizer(&self, py: Python<'_>, optimizer: &Bound<'_, PyAny>) -> Result<()> {
        let optimizer = settings::optimizer(optimizer)?;
        Ok(py.detach(|| self.inner.set_optimizer(&optimizer))?)
    }

    /// A handle whose calls overtake this client's queued ones of lower priority for other tables.
    fn with_priority(&self, py: Python<'_>, priority: i32) -> Self {
        Self {
            inner: self.inner.with_priority(priority),
            client: self.client.clone_ref(py),
        }
    }

    fn __len__(&self, py: Python<'_>) -> Result<usize> {
        Ok(py.detach(|| self.inner.len())? as usize)
    }

    // Without this, `if table:` would ask the servers for its length.
    fn __bool__(&self) -> bool {
        true
    }

    /// A table is a handle: a copy of a model refers to the same rows.
    #[pyo3(signature = (_memo, /))]
    fn __deepcopy__(this: Py<Self>, _memo: &Bound<'_, PyAny>) -> Py<Self> {
        this
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.inner)
    }
}

/// The iterator of `Table.scan`.
#[pyclass(frozen, module = "sparsewire._native")]
pub struct Scan {
    inner: Mutex<sparsewire::Scan>,
    with_state: bool,
    table: Py<Table>,
    origin: Origin,
}

#[pymethods]
impl Scan {
    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyTuple>>> {
        check_origin(self.origin, "scan")?;
        let busy = || Failure::invalid("another thread is reading this scan");
        let next =
            || -> Result<_> { Ok(self.inner.try_lock().ok_or_else(busy)?.next().transpose()?) };
        let Some(batch) = py.detach(next)? else {
            return Ok(None);
        };
        let shape = [batch.keys.len(), self.table.get().inner.dim()];
        let rows = PyArray1::from_vec(py, batch.rows).reshape(shape)?;
        let keys = PyArray1::from_vec(py, batch.keys);
        if !self.with_state {
            return (keys, rows).into_pyobject(py).map(Some);
        }
        let shape = [shape[0], batch.state.len() / shape[0]];
        let state = PyArray1::from_vec(py, batch.state).reshape(shape)?;
        (keys, rows, state).into_pyobject(py).map(Some)
    }
}
