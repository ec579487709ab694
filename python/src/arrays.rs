//! NumPy's arrays, read and written as bytes.
#![allow(unsafe_code)] // NumPy's C interface

use bytes::Bytes;
use milane::{Array, DataType, Type};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyMapping};

use crate::errors::{Result, ill_typed};

/// The types that NumPy also has, with its kind for each.
const SHARED: [(DataType, u8); 8] = {
    use DataType::*;
    [
        (F32, b'f'),
        (I64, b'i'),
        (I32, b'i'),
        (F16, b'f'),
        (U8, b'u'),
        (I8, b'i'),
        (U32, b'u'),
        (U64, b'u'),
    ]
};

/// A type by its WebNN name, or as anything that `numpy.dtype` takes.
pub fn data_type(given: &Bound<'_, PyAny>) -> Result<DataType> {
    let name = match given.extract::<String>() {
        Ok(name) => name,
        Err(_) => PyArrayDescr::new(given.py(), given)?
            .getattr("name")?
            .extract()?,
    };
    let found = DataType::ALL.into_iter().find(|dtype| dtype.name() == name);
    found.ok_or_else(|| {
        ill_typed(format_args!(
            "the data type must be one of {:?}, not {name:?}",
            DataType::ALL.map(DataType::name)
        ))
    })
}

/// A dict, or another mapping such as `numpy.load` gives.
pub fn by_name<'py>(given: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
    if let Ok(dict) = given.cast::<PyDict>() {
        return Ok(dict.clone());
    }
    let dict = PyDict::new(given.py());
    dict.update(given.cast::<PyMapping>()?)?;
    Ok(dict)
}

fn descriptor(py: Python<'_>, dtype: DataType) -> Result<&Bound<'_, PyArrayDescr>> {
    static ALL: PyOnceLock<Vec<Py<PyArrayDescr>>> = PyOnceLock::new();
    let make = |(dtype, _): &(DataType, u8)| PyArrayDescr::new(py, dtype.name()).map(Bound::unbind);
    let all = ALL.get_or_try_init(py, || SHARED.iter().map(make).collect())?;
    let at = SHARED.iter().position(|it| it.0 == dtype);
    Ok(all
        [at.ok_or_else(|| ill_typed(format_args!("NumPy has no {dtype}: cast it in the graph")))?]
    .bind(py))
}

/// An aligned, row-major array in the machine's byte order.
pub struct Dense<'py> {
    array: Bound<'py, PyUntypedArray>,
    pub dtype: DataType,
}

impl<'py> Dense<'py> {
    /// The array itself if it is laid out so, and else a copy. `bool` is `uint8`, as in WebNN.
    /// Lists and Python's numbers become `wanted`; an array keeps its own type.
    pub fn of(given: &Bound<'py, PyAny>, wanted: Option<DataType>) -> Result<Self> {
        if let Ok(array) = given.cast::<PyUntypedArray>()
            && let Some(dense) = Self::as_it_is(array)
        {
            return Ok(dense);
        }
        let convert = given.py().import("milane._arrays")?.getattr("dense")?;
        let array = convert
            .call1((given, wanted.map(DataType::name)))?
            .cast_into::<PyUntypedArray>()
            .map_err(PyErr::from)?;
        Self::as_it_is(&array).ok_or_else(|| {
            ill_typed(format_args!(
                "an array of {} is not supported: convert it with astype, to float32 for example",
                array.dtype()
            ))
        })
    }

    fn as_it_is(array: &Bound<'py, PyUntypedArray>) -> Option<Self> {
        let element = array.dtype();
        let kind = if element.kind() == b'b' {
            b'u'
        } else {
            element.kind()
        };
        let &(dtype, _) = SHARED
            .iter()
            .find(|it| it.1 == kind && it.0.bytes(1) == element.itemsize())?;
        let is_dense = array.is_c_contiguous()
            && array.is_aligned()
            && element.is_native_byteorder() != Some(false);
        is_dense.then(|| Self {
            array: array.clone(),
            dtype,
        })
    }

    pub fn shape(&self) -> &[usize] {
        self.array.shape()
    }

    fn span(&self) -> (*mut u8, usize) {
        // SAFETY: the object is an array, so it has the header of one.
        let start =
            unsafe { (*numpy::npyffi::_PyArray_GET_ITEM_DATA(self.array.as_array_ptr())).data };
        (start.cast(), self.dtype.bytes(self.array.len()))
    }

    /// The caller's other threads must not write the array meanwhile, as for NumPy's own functions.
    pub fn bytes(&self) -> &[u8] {
        match self.span() {
            (_, 0) => &[],
            // SAFETY: a contiguous array owns this span for as long as `self` refers to it.
            (start, len) => unsafe { std::slice::from_raw_parts(start, len) },
        }
    }

    pub fn copied(&self) -> Result<Array> {
        let fill = |bytes: &mut [u8]| {
            bytes.copy_from_slice(self.bytes());
            Ok(())
        };
        Ok(Array::filled_by(Type::new(self.dtype, self.shape()), fill)?)
    }

    /// The same memory, for the length of one call.
    pub fn shared(&self) -> Result<Array> {
        let owner = Borrowed {
            bytes: self.bytes(),
            _array: self.array.clone().unbind(),
        };
        Ok(Array::from_bytes(
            Type::new(self.dtype, self.shape()),
            Bytes::from_owner(owner),
        )?)
    }

    /// A new array, which `fill` writes.
    pub fn filled(
        py: Python<'py>,
        dtype: DataType,
        shape: &[usize],
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Bound<'py, PyAny>> {
        let (element, rank) = (
            descriptor(py, dtype)?.clone().into_dtype_ptr(),
            shape.len() as i32,
        );
        // SAFETY: the call takes over the descriptor's reference, and only reads `rank` lengths,
        // each below 2³¹. It gives a new array, or null with an exception.
        let array = unsafe {
            let array = numpy::PY_ARRAY_API.PyArray_Zeros(
                py,
                rank,
                shape.as_ptr().cast_mut().cast(),
                element,
                0,
            );
            Bound::from_owned_ptr_or_err(py, array)?.cast_into_unchecked()
        };
        let new = Self { array, dtype };
        if let (start, len @ 1..) = new.span() {
            // SAFETY: the span is the new array's zeroed memory, which nothing else refers to yet.
            fill(unsafe { std::slice::from_raw_parts_mut(start, len) })?;
        }
        Ok(new.array.into_any())
    }
}

struct Borrowed {
    bytes: *const [u8],
    _array: Py<PyUntypedArray>,
}

// SAFETY: the memory is only read, and the reference that keeps it alive may move between threads.
unsafe impl Send for Borrowed {}

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: `_array` keeps the memory alive, and NumPy does not resize an array with references.
        unsafe { &*self.bytes }
    }
}
