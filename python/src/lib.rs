//! `sparsewire._native`: the compiled part of the Python package.
//!
//! Calls on the data path go from Python straight to the classes here. Everything that is rare,
//! such as converting an unusual array, is handed to the package's Python modules. `_native.pyi`
//! holds the types, and a test checks it against this module.

mod array;
mod batch;
mod channel;
mod client;
mod dense;
mod error;
mod future;
mod hash;
mod kvstore;
mod lifetime;
mod pipeline;
mod registered;
mod saved;
mod server;
mod settings;
mod sum;
mod table;
mod wait;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<batch::Bags>()?;
    module.add_class::<channel::Channel>()?;
    module.add_class::<channel::Listener>()?;
    module.add_class::<client::Client>()?;
    module.add_class::<dense::DenseTensor>()?;
    module.add_class::<future::Future>()?;
    module.add_class::<kvstore::Store>()?;
    module.add_class::<registered::TensorBuffer>()?;
    module.add_class::<saved::SavedRows>()?;
    module.add_class::<server::Server>()?;
    module.add_class::<table::Scan>()?;
    module.add_class::<table::Table>()?;
    module.add_function(wrap_pyfunction!(channel::connect_channel, module)?)?;
    module.add_function(wrap_pyfunction!(client::connect, module)?)?;
    module.add_function(wrap_pyfunction!(hash::hash_keys, module)?)?;
    module.add_function(wrap_pyfunction!(saved::open_saved, module)?)?;
    module.add_function(wrap_pyfunction!(server::run_command, module)?)?;
    module.add_function(wrap_pyfunction!(settings::check_setting, module)?)?;
    module.add_function(wrap_pyfunction!(settings::parse_mxnet, module)?)?;
    module.add_function(wrap_pyfunction!(server::role, module)?)?;
    module.add_function(wrap_pyfunction!(server::run_server, module)?)?;
    module.add_function(wrap_pyfunction!(sum::sum_by_key, module)?)?;
    lifetime::register(module)?;
    pipeline::register(module)
}
