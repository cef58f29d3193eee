//! Dense tensors.

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::array::{Input, Output};
use crate::client::Client;
use crate::error::Result;
use crate::future::{Future, Pending};
use crate::registered::TensorBuffer;
use crate::settings::{self, to_python};

/// A float32 tensor on the servers, with its optimizer. Get one from `Client.dense_tensor`.
#[pyclass(frozen, module = "sparsewire")]
pub struct DenseTensor {
    pub inner: sparsewire::DenseTensor,
    /// The client that opened the tensor.
    #[pyo3(get)]
    pub client: Py<Client>,
}

impl DenseTensor {
    fn input<'py>(&self, object: &Bound<'py, PyAny>, name: &str) -> Result<Input<'py, f32>> {
        let input = Input::new(object, name)?;
        input.expect_shape(name, self.inner.shape(), None)?;
        Ok(input)
    }

    fn write<T: Send>(
        &self,
        object: &Bound<'_, PyAny>,
        name: &str,
        write: fn(&sparsewire::DenseTensor, &[f32]) -> sparsewire::Result<T>,
    ) -> Result<T> {
        let input = self.input(object, name)?;
        let values = input.values();
        Ok(object.py().detach(|| write(&self.inner, values))?)
    }
}

#[pymethods]
impl DenseTensor {
    /// The tensor's name.
    #[getter]
    fn name(&self) -> &str {
        self.inner.name()
    }

    /// The tensor's shape.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.inner.shape())
    }

    /// The definition, as it was when this client first opened the tensor.
    #[getter]
    fn spec<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        to_python(py, self.inner.spec())
    }

    /// Sets the first value. Of all clients' calls the first wins and returns True; the others
    /// return False once that value is on every server.
    fn init(&self, values: &Bound<'_, PyAny>) -> Result<bool> {
        self.write(values, "values", sparsewire::DenseTensor::init)
    }

    /// Overwrites the value at once. Optimizer state is kept.
    fn assign(&self, values: &Bound<'_, PyAny>) -> Result<()> {
        self.write(values, "values", sparsewire::DenseTensor::assign)
    }

    /// Returns the value, in `out` if that is given. It includes this client's earlier pushes.
    #[pyo3(signature = (out=None))]
    fn pull<'py>(
        &self,
        py: Python<'py>,
        out: Option<&Bound<'py, PyAny>>,
    ) -> Result<Bound<'py, PyAny>> {
        let mut out = Output::new(py, out, self.inner.shape(), None, [])?;
        let values = out.values();
        py.detach(|| self.inner.pull(values))?;
        Ok(out.into_object())
    }

    /// Starts a `pull`, and returns its future.
    fn pull_async(&self, py: Python<'_>) -> Result<Future> {
        let pull = py.detach(|| self.inner.pull_async())?;
        let pending = Pending::Tensor(pull, self.inner.shape().to_vec());
        Ok(Future::new(self.client.bind(py), pending))
    }

    /// Takes one optimizer step; see `Table.push`.
    fn push(&self, grad: &Bound<'_, PyAny>) -> Result<()> {
        self.write(grad, "grad", sparsewire::DenseTensor::push)
    }

    /// Starts a `push`, and returns its future. The gradient is copied before it returns.
    fn push_async(&self, grad: &Bound<'_, PyAny>) -> Result<Future> {
        let push = self.write(grad, "grad", sparsewire::DenseTensor::push_async)?;
        Ok(Future::new(
            self.client.bind(grad.py()),
            Pending::Push(push),
        ))
    }

    /// Pushes and then pulls, in one round trip. `out` may be `grad` itself.
    #[pyo3(signature = (grad, out=None))]
    fn push_pull<'py>(
        &self,
        grad: &Bound<'py, PyAny>,
        out: Option<&Bound<'py, PyAny>>,
    ) -> Result<Bound<'py, PyAny>> {
        let (py, mut grad) = (grad.py(), self.input(grad, "grad")?);
        let mut out = Output::new(py, out, self.inner.shape(), None, [])?;
        if grad.span().start < out.span().end && out.span().start < grad.span().end {
            grad = Input::new(&grad.array().call_method0("copy")?, "grad")?;
        }
        let (grad, values) = (grad.values(), out.values());
        py.detach(|| self.inner.push_pull(grad, values))?;
        Ok(out.into_object())
    }

    /// A buffer of zeros for `push_from` and `pull_into`, pinned once for each RDMA server.
    fn registered_buffer(&self, py: Python<'_>) -> Result<TensorBuffer> {
        let buffer = py.detach(|| self.inner.registered_buffer())?;
        Ok(TensorBuffer::new(buffer, self.inner.shape()))
    }

    /// Like `push`. An RDMA card reads the gradient from `buffer`.
    fn push_from(&self, buffer: &Bound<'_, TensorBuffer>) -> Result<()> {
        let values = &TensorBuffer::take(buffer)?.inner;
        Ok(buffer.py().detach(|| self.inner.push_from(values))?)
    }

    /// Like `pull`. RDMA servers write into `buffer`, and may do so only during this call.
    fn pull_into(&self, buffer: &Bound<'_, TensorBuffer>) -> Result<()> {
        let values = &mut TensorBuffer::take(buffer)?.inner;
        Ok(buffer.py().detach(|| self.inner.pull_into(values))?)
    }

    /// See `Table.flush`.
    fn flush(&self, py: Python<'_>) -> Result<()> {
        Ok(py.detach(|| self.inner.flush())?)
    }

    /// See `Table.is_ready_for_push`.
    fn is_ready_for_push(&self, py: Python<'_>) -> Result<bool> {
        Ok(py.detach(|| self.inner.is_ready_for_push())?)
    }

    /// See `Table.is_ready_for_pull`.
    fn is_ready_for_pull(&self, py: Python<'_>) -> Result<bool> {
        Ok(py.detach(|| self.inner.is_ready_for_pull())?)
    }

    /// Returns the tensor to its initial value. `init` can then be called again.
    fn clear(&self, py: Python<'_>) -> Result<()> {
        Ok(py.detach(|| self.inner.clear())?)
    }

    /// Each server's share of the tensor.
    fn stats<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        to_python(py, &py.detach(|| self.inner.stats())?)
    }

    /// The tensor's own optimizer, as it is now.
    fn optimizer(&self, py: Python<'_>) -> Result<Py<PyAny>> {
        settings::optimizer_to_python(py, py.detach(|| self.inner.optimizer())?)
    }

    /// See `Table.set_optimizer`.
    fn set_optimizer(&self, py: Python<'_>, optimizer: &Bound<'_, PyAny>) -> Result<()> {
        let optimizer = settings::optimizer(optimizer)?;
        Ok(py.detach(|| self.inner.set_optimizer(&optimizer))?)
    }

    /// See `Table.with_priority`.
    fn with_priority(&self, py: Python<'_>, priority: i32) -> Self {
        Self {
            inner: self.inner.with_priority(priority),
            client: self.client.clone_ref(py),
        }
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.inner)
    }
}
