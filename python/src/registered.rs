//! Registered buffers, which Python sees as NumPy arrays.
#![allow(unsafe_code)]

use numpy::PyArrayDyn;
use numpy::ndarray::ArrayViewMutD;
use pyo3::prelude::*;
use sparsewire_transport::fork::Origin;

use crate::error::{Failure, Result, check_origin};

/// Room for one tensor's values, which an RDMA card reads and writes in place. Over other
/// transports it is ordinary memory. Get one from `DenseTensor.registered_buffer`.
#[pyclass(module = "sparsewire")]
pub struct TensorBuffer {
    pub inner: sparsewire::TensorBuffer,
    shape: Vec<usize>,
    origin: Origin,
}

impl TensorBuffer {
    pub fn new(inner: sparsewire::TensorBuffer, shape: &[usize]) -> Self {
        Self {
            inner,
            shape: shape.to_vec(),
            origin: Origin::current(),
        }
    }

    /// Takes the buffer for one call.
    pub fn take<'py>(this: &Bound<'py, Self>) -> Result<PyRefMut<'py, Self>> {
        let buffer = this.try_borrow_mut();
        let buffer = buffer.map_err(|_| Failure::invalid("another thread is using the buffer"))?;
        check_origin(buffer.origin, "buffer")?;
        Ok(buffer)
    }
}

#[pymethods]
impl TensorBuffer {
    /// The values, as a writable array of the tensor's shape that keeps the buffer alive. Leave it
    /// alone during `push_from` and `pull_into`, and after an interrupted push until `flush`. A
    /// forked child has no such memory.
    #[getter]
    fn array<'py>(this: &Bound<'py, Self>) -> Result<Bound<'py, PyArrayDyn<f32>>> {
        let buffer = &mut *Self::take(this)?;
        let values = ArrayViewMutD::from_shape(&buffer.shape[..], buffer.inner.values_mut()?);
        let values = values.expect("the buffer has the tensor's size");
        // SAFETY: the memory never moves, and lives as long as `this`, which the array holds. It is
        // then shared on the terms that `array.rs` gives for any array.
        Ok(unsafe { PyArrayDyn::borrow_from_array(&values, this.clone().into_any()) })
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.inner)
    }
}
