//! Ties a connection's end to the life of its Python object; see `sparsewire/_lifetime.py`.
//!
//! An owner's class needs `#[pyclass(weakref)]`. Every callback here runs without the GIL, and
//! never in a forked child.

use pyo3::prelude::*;
use pyo3::types::PyCFunction;
use sparsewire_transport::goodbye::{self, Goodbye};

use crate::error::Result;

/// Why an object that its program has not closed comes to its end.
#[derive(Clone, Copy, PartialEq)]
pub enum End {
    /// It was collected, and the process may go on.
    Collected,
    /// The process is exiting, with a status that Python does not tell.
    Exiting,
    /// The process is dying of an exception.
    Failed,
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(begin_exit, module)?)?;
    module.add_function(wrap_pyfunction!(hasten_goodbyes, module)?)?;
    module.add_function(wrap_pyfunction!(say_goodbyes, module)?)
}

/// Calls `release` once, when `owner` is collected or the process exits.
pub fn watch(
    owner: &Bound<'_, PyAny>,
    release: impl Fn(End) -> Result<()> + Send + Sync + 'static,
) -> Result<()> {
    let py = owner.py();
    let release = PyCFunction::new_closure(py, None, None, move |args, _| -> PyResult<()> {
        let end = match args.extract::<(String,)>()?.0.as_str() {
            "collected" => End::Collected,
            "exiting" => End::Exiting,
            _ => End::Failed,
        };
        Ok(args.py().detach(|| release(end))?)
    })?;
    py.import("sparsewire._lifetime")?
        .call_method1("watch", (owner, release))?;
    Ok(())
}

/// Like [`watch`], for a connection whose peer tells a clean leave from a death. `leave` is called
/// when it is known which this is, and that may be after the interpreter has ended.
pub fn watch_connection(
    owner: &Bound<'_, PyAny>,
    leave: impl FnOnce(bool) + Send + 'static,
) -> Result<()> {
    let goodbye = Goodbye::new(&[], move |clean| {
        leave(clean);
        Ok(())
    });
    watch(owner, move |end| {
        end.schedule(goodbye);
        Ok(())
    })
}

impl End {
    /// Has `goodbye` said as soon as it is known whether the process fails.
    pub fn schedule(self, goodbye: Goodbye) {
        match self {
            Self::Collected => goodbye.postpone(goodbye::DELAY),
            Self::Exiting => goodbye.postpone_to_exit(),
            Self::Failed => goodbye.say(false),
        }
    }
}

/// Whether a `with` block that ends with this exception, or with `None`, has done its work.
pub fn is_clean(exception: &Bound<'_, PyAny>) -> Result<bool> {
    let module = exception.py().import("sparsewire._lifetime")?;
    Ok(module.call_method1("is_clean", (exception,))?.is_truthy()?)
}

/// Makes the postponed goodbyes wait for the exit status, though not for long if the exit
/// `may_wait_for_peers`.
#[pyfunction]
fn begin_exit(py: Python<'_>, may_wait_for_peers: bool) {
    if may_wait_for_peers {
        py.detach(goodbye::limit_wait_for_exit);
    } else {
        goodbye::begin_exit();
    }
}

/// Says the postponed goodbyes now.
#[pyfunction]
fn hasten_goodbyes(py: Python<'_>) {
    py.detach(goodbye::hasten_all);
}

/// Ends every connection now, as an exit does.
#[pyfunction]
fn say_goodbyes(py: Python<'_>, clean: bool) {
    py.detach(|| goodbye::say_all(clean));
}
