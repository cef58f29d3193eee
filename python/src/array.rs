//! Borrows the memory of NumPy arrays.
//!
//! An array that is contiguous, aligned and of the right type is used as it is. Anything else goes
//! through `sparsewire._arrays`, which gives a view of a CPU tensor, a converted copy, or an error.
//!
//! The memory is used without the GIL, on the terms of NumPy's own functions: the array is kept
//! alive, and a thread that writes to it meanwhile gets meaningless numbers.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;

use numpy::npyffi::NPY_ARRAY_WRITEABLE;
use numpy::prelude::*;
use numpy::{PyArrayDyn, PyUntypedArray};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::error::{Failure, Result};

/// NumPy's limit on axes, in versions before 2.
const MAX_AXES: usize = 32;

/// A type for which any bits are a value.
pub trait Element: Copy + 'static {
    /// NumPy's one-letter names of the types whose memory can be read as this one.
    const CODES: &'static [u8];
    /// The function in `sparsewire._arrays` that makes such an array.
    const CONVERTER: &'static str;
}

impl Element for u64 {
    const CODES: &'static [u8] = b"lLqQ";
    const CONVERTER: &'static str = "as_integers";
}

impl Element for usize {
    const CODES: &'static [u8] = b"lLqQ";
    const CONVERTER: &'static str = "as_integers";
}

impl Element for f32 {
    const CODES: &'static [u8] = b"f";
    const CONVERTER: &'static str = "as_floats";
}

impl Element for u8 {
    const CODES: &'static [u8] = b"B";
    const CONVERTER: &'static str = "as_bytes";
}

const _: () = assert!(size_of::<std::ffi::c_long>() == 8 && size_of::<usize>() == 8);

/// A contiguous, aligned array of `T`, to read.
pub struct Input<'py, T> {
    array: Bound<'py, PyUntypedArray>,
    element: PhantomData<T>,
}

impl<'py, T: Element> Input<'py, T> {
    /// Borrows or converts `object`. Errors call it `name`.
    #[inline]
    pub fn new(object: &Bound<'py, PyAny>, name: &str) -> Result<Self> {
        Self::borrow(object).map_or_else(|| Self::convert(T::CONVERTER, object, name), Ok)
    }

    #[inline]
    fn borrow(object: &Bound<'py, PyAny>) -> Option<Self> {
        let array = object.cast::<PyUntypedArray>().ok()?;
        let dtype = array.dtype();
        let fits = T::CODES.contains(&dtype.char())
            && dtype.is_native_byteorder() != Some(false)
            && array.is_c_contiguous()
            && array.is_aligned();
        fits.then(|| Self {
            array: array.clone(),
            element: PhantomData,
        })
    }

    fn convert(converter: &str, object: &Bound<'py, PyAny>, name: &str) -> Result<Self> {
        static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
        let py = object.py();
        let import = || {
            py.import(intern!(py, "sparsewire._arrays"))
                .map(Bound::unbind)
        };
        let module = MODULE.get_or_try_init(py, import)?.bind(py);
        let converted = module.call_method1(converter, (object, name))?;
        Self::borrow(&converted).ok_or_else(|| Failure::wrong_type(name, "an array", object))
    }

    /// The array that holds the values.
    pub fn array(&self) -> &Bound<'py, PyAny> {
        self.array.as_any()
    }

    pub fn shape(&self) -> &[usize] {
        self.array.shape()
    }

    /// Fails unless the shape is `axes`, followed by `last` if there is one.
    pub fn expect_shape(&self, name: &str, axes: &[usize], last: Option<usize>) -> Result<()> {
        let expected = axes.iter().copied().chain(last);
        if self.shape().iter().copied().eq(expected.clone()) {
            return Ok(());
        }
        Err(Failure::invalid(format!(
            "expected {name} of shape {}, got {}",
            show_shape(&expected.collect::<Vec<_>>()),
            show_shape(self.shape())
        )))
    }

    #[inline]
    fn memory(&self) -> NonNull<[T]> {
        let len = self.array.len();
        // SAFETY: the pointer is to a live array object.
        let data = unsafe { (*self.array.as_array_ptr()).fields.data }.cast::<T>();
        // NumPy calls an empty array aligned wherever it points.
        let data = NonNull::new(data).filter(|_| len > 0);
        NonNull::slice_from_raw_parts(data.unwrap_or(NonNull::dangling()), len)
    }

    #[inline]
    pub fn values(&self) -> &[T] {
        // SAFETY: `borrow` checked type and layout, and `self` keeps the array alive. An `Output`
        // that overlaps it is refused before its values are borrowed.
        unsafe { self.memory().as_ref() }
    }

    /// The addresses that it occupies.
    pub fn span(&self) -> Range<usize> {
        let memory = self.memory();
        memory.addr().get()..memory.addr().get() + memory.len() * size_of::<T>()
    }
}

/// An array of `f32` to fill, and the object that the caller gets back.
pub struct Output<'py> {
    array: Input<'py, f32>,
    given: Option<Bound<'py, PyAny>>,
}

impl<'py> Output<'py> {
    /// Checks the caller's `out`, or makes an array. The shape is as in [`Input::expect_shape`].
    /// `in_use` has the [spans](Input::span) of the call's other arrays.
    #[inline]
    pub fn new(
        py: Python<'py>,
        out: Option<&Bound<'py, PyAny>>,
        axes: &[usize],
        last: Option<usize>,
        in_use: impl IntoIterator<Item = Range<usize>>,
    ) -> Result<Self> {
        let Some(out) = out else {
            return Self::allocate(py, axes, last);
        };
        let is_writable = |array: &Input<'py, f32>| {
            // SAFETY: the pointer is to a live array object.
            unsafe { (*array.array.as_array_ptr()).fields.flags & NPY_ARRAY_WRITEABLE != 0 }
        };
        let array = Input::borrow(out).filter(is_writable);
        let array = array.map_or_else(|| Input::convert("as_output", out, "out"), Ok)?;
        array.expect_shape("out", axes, last)?;
        let span = array.span();
        let overlaps = |other: Range<usize>| span.start.max(other.start) < span.end.min(other.end);
        if in_use.into_iter().any(overlaps) {
            return Err(Failure::invalid(
                "out shares memory with another argument; give it an array of its own",
            ));
        }
        Ok(Self {
            array,
            given: Some(out.clone()),
        })
    }

    /// A new array, whose values are not set.
    #[inline]
    pub fn allocate(py: Python<'py>, axes: &[usize], last: Option<usize>) -> Result<Self> {
        let count = axes.len() + usize::from(last.is_some());
        if count > MAX_AXES {
            let message = format!("the result would have {count} axes; the limit is {MAX_AXES}");
            return Err(Failure::invalid(message));
        }
        let mut shape = [0isize; MAX_AXES];
        for (to, from) in shape.iter_mut().zip(axes.iter().copied().chain(last)) {
            *to = from as isize;
        }
        // The `numpy` crate's constructors panic where this raises `MemoryError`.
        // SAFETY: `shape` has `count` axes, and the call takes over the reference to the type. It
        // returns a new C-contiguous array, or null with an exception set.
        let array = unsafe {
            let dtype = numpy::dtype::<f32>(py).into_dtype_ptr();
            let api = &numpy::PY_ARRAY_API;
            let array = api.PyArray_Empty(py, count as _, shape.as_mut_ptr(), dtype, 0);
            Bound::from_owned_ptr_or_err(py, array)?.cast_into_unchecked::<PyArrayDyn<f32>>()
        };
        Ok(Self {
            array: Input {
                array: array.as_untyped().clone(),
                element: PhantomData,
            },
            given: None,
        })
    }

    #[inline]
    pub fn values(&mut self) -> &mut [f32] {
        // SAFETY: the array is writable, `self` keeps it alive, and it is either new or was found
        // to be apart from the call's other arrays.
        unsafe { self.array.memory().as_mut() }
    }

    /// See [`Input::span`].
    pub fn span(&self) -> Range<usize> {
        self.array.span()
    }

    pub fn into_object(self) -> Bound<'py, PyAny> {
        self.given.unwrap_or_else(|| self.array.array.into_any())
    }
}

/// A shape as Python prints it.
pub fn show_shape(shape: &[usize]) -> String {
    match shape {
        [only] => format!("({only},)"),
        _ => format!("{shape:?}").replace('[', "(").replace(']', ")"),
    }
}
