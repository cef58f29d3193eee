//! Ties a connection's end to the life of its Python object; see `sparsewire/_lifetime.py`.

use pyo3::prelude::*;
use pyo3::types::PyCFunction;

use crate::error::Result;

/// Calls `leave` without the GIL when `owner` is collected or the process exits, and never in a
/// forked child. Its argument is false if the process is dying of an exception. The owner's class
/// needs `#[pyclass(weakref)]`.
pub fn watch(
    owner: &Bound<'_, PyAny>,
    leave: impl Fn(bool) -> Result<()> + Send + Sync + 'static,
) -> Result<()> {
    let py = owner.py();
    let leave = PyCFunction::new_closure(py, None, None, move |args, _| -> PyResult<()> {
        let (clean,): (bool,) = args.extract()?;
        Ok(args.py().detach(|| leave(clean))?)
    })?;
    py.import("sparsewire._lifetime")?
        .call_method1("watch", (owner, leave))?;
    Ok(())
}

/// Whether a `with` block that ends with this exception, or with `None`, has done its work.
pub fn is_clean(exception: &Bound<'_, PyAny>) -> Result<bool> {
    let module = exception.py().import("sparsewire._lifetime")?;
    Ok(module.call_method1("is_clean", (exception,))?.is_truthy()?)
}
