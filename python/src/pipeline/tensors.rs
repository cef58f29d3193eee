//! Turns a dict of arrays into a message and back, without copying values.
//!
//! A contiguous NumPy array of a known type is used as it is, and anything else goes through
//! `sparsewire._tensors`. Its memory is read on the terms that `crate::array` sets out.
#![allow(unsafe_code)]

use std::ptr::{NonNull, null_mut};

use numpy::npyffi::{NPY_ARRAY_WRITEABLE, NpyTypes, get_type_object};
use numpy::prelude::*;
use numpy::{PY_ARRAY_API, PyArray1, PyArrayDescr, PyUntypedArray};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyString, PyTuple};
use sparsewire_pipeline::{Bytes, DType, Tensor, Tensors};

use crate::array::Input;
use crate::error::{Failure, Result};

fn helpers(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let import = || py.import("sparsewire._tensors").map(Bound::unbind);
    Ok(MODULE.get_or_try_init(py, import)?.bind(py))
}

/// The memory of a contiguous array.
struct Borrowed {
    _array: Py<PyUntypedArray>,
    memory: NonNull<[u8]>,
}

// SAFETY: the memory is only read, and belongs to an object that any thread may keep alive.
unsafe impl Send for Borrowed {}

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: it is all of a contiguous array, which `self` keeps alive.
        unsafe { self.memory.as_ref() }
    }
}

fn dtype_of(array: &Bound<'_, PyUntypedArray>) -> Option<DType> {
    let dtype = array.dtype();
    if dtype.is_native_byteorder() == Some(false) {
        return None;
    }
    Some(match dtype.char() {
        b'f' => DType::F32,
        b'd' => DType::F64,
        b'e' => DType::F16,
        b'i' => DType::I32,
        b'l' | b'q' => DType::I64,
        b'B' => DType::U8,
        b'?' => DType::Bool,
        _ => return None,
    })
}

fn borrow(name: &str, dtype: DType, array: &Bound<'_, PyUntypedArray>) -> Result<Tensor> {
    assert!(array.is_c_contiguous());
    let len = array.len() * array.dtype().itemsize();
    // SAFETY: the pointer is to a live array object.
    let data = unsafe { (*array.as_array_ptr()).fields.data }.cast::<u8>();
    let memory =
        NonNull::slice_from_raw_parts(NonNull::new(data).unwrap_or(NonNull::dangling()), len);
    let bytes = Bytes::from_owner(Borrowed {
        _array: array.clone().unbind(),
        memory,
    });
    Ok(Tensor::new(name, dtype, array.shape(), bytes)?)
}

fn tensor(name: &str, value: &Bound<'_, PyAny>) -> Result<Tensor> {
    if let Ok(array) = value.cast::<PyUntypedArray>()
        && let Some(dtype) = dtype_of(array).filter(|_| array.is_c_contiguous())
    {
        return borrow(name, dtype, array);
    }
    let parts =
        helpers(value.py())?.call_method1(intern!(value.py(), "take_apart"), (name, value))?;
    let (array, levels): (Bound<'_, PyUntypedArray>, Vec<Bound<'_, PyAny>>) = parts.extract()?;
    let levels = levels.iter().map(|level| {
        let level = Input::<u64>::new(level, "offsets")?;
        Ok(level.values().iter().map(|&offset| offset as i64).collect())
    });
    // The only other type that `take_apart` gives.
    let tensor = borrow(name, dtype_of(&array).unwrap_or(DType::Bf16), &array)?;
    Ok(tensor.with_offsets(levels.collect::<Result<_>>()?)?)
}

/// A message that borrows the arrays of a mapping. Drop it while holding the GIL.
pub fn from_python(mapping: &Bound<'_, PyAny>) -> Result<Tensors> {
    let dict = match mapping.cast::<PyDict>() {
        // A copy, since converting a value may let another thread change the original.
        Ok(dict) => dict.copy()?,
        Err(_) => helpers(mapping.py())?
            .call_method1("as_dict", (mapping,))?
            .cast_into()
            .map_err(PyErr::from)?,
    };
    let tensors = dict.iter().map(|(name, value)| {
        let text = name
            .cast::<PyString>()
            .ok()
            .and_then(|name| name.to_str().ok());
        tensor(
            text.ok_or_else(|| Failure::wrong_type("a tensor's name", "a string", &name))?,
            &value,
        )
    });
    Ok(Tensors::new(tensors.collect::<Result<Vec<_>>>()?)?)
}

/// The same message, with values that nobody else can see. It copies only those that are shared.
pub fn unshared(tensors: Tensors) -> sparsewire_pipeline::Result<Tensors> {
    let mut tensors: Vec<_> = tensors.into_iter().collect();
    tensors
        .iter_mut()
        .try_for_each(|tensor| tensor.data_mut().map(drop))?;
    Tensors::new(tensors)
}

/// Keeps the values of an array alive.
#[pyclass(frozen, module = "sparsewire._native")]
struct TensorMemory(Tensor);

fn descriptor(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyArrayDescr>> {
    static BY_NAME: PyOnceLock<Vec<(String, Py<PyArrayDescr>)>> = PyOnceLock::new();
    let all = BY_NAME.get_or_try_init(py, || helpers(py)?.getattr("DTYPES")?.extract())?;
    let found = all
        .iter()
        .find(|(name, _)| name == dtype.name())
        .map(|(_, found)| found.bind(py));
    let found = found.filter(|found| found.itemsize() == dtype.size_bytes());
    found
        .cloned()
        .ok_or_else(|| Failure::invalid(format!("NumPy has no type for {dtype}")).into())
}

fn array<'py>(
    py: Python<'py>,
    mut tensor: Tensor,
) -> Result<(Bound<'py, PyString>, Bound<'py, PyAny>)> {
    let descriptor = descriptor(py, tensor.dtype())?;
    let mut shape: Vec<_> = tensor.shape().iter().map(|&axis| axis as isize).collect();
    let data = tensor.data_mut()?.as_mut_ptr();
    let memory = Bound::new(py, TensorMemory(tensor))?;
    let tensor = &memory.get().0;
    // SAFETY: `data` has the bytes that the shape and the type call for. Nothing else refers to
    // them, and they stay in place for as long as `memory`, which becomes the array's base. Each
    // call takes over the reference that it is given, even if it fails.
    let array = unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            get_type_object(py, NpyTypes::PyArray_Type),
            descriptor.into_dtype_ptr(),
            shape.len() as _,
            shape.as_mut_ptr(),
            null_mut(),
            data.cast(),
            NPY_ARRAY_WRITEABLE,
            null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        if PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), memory.clone().into_ptr())
            != 0
        {
            return Err(PyErr::fetch(py).into());
        }
        array
    };
    let name = PyString::new(py, tensor.name());
    if tensor.offsets().is_empty() {
        return Ok((name, array));
    }
    let levels = PyTuple::new(
        py,
        tensor
            .offsets()
            .iter()
            .map(|level| PyArray1::from_slice(py, level)),
    )?;
    Ok((
        name,
        helpers(py)?.call_method1(intern!(py, "Ragged"), (array, levels))?,
    ))
}

/// A dict of writable arrays.
pub fn to_python(py: Python<'_>, tensors: Tensors) -> Result<Bound<'_, PyDict>> {
    let dict = PyDict::new(py);
    for tensor in tensors {
        let (name, array) = array(py, tensor)?;
        dict.set_item(name, array)?;
    }
    Ok(dict)
}
