//! `milane.Tensor`

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arrays::Dense;
use crate::errors::{Result, ill_typed};

/// Memory on a context's device, which `Context.dispatch` reads and writes.
#[pyclass(frozen, module = "milane")]
pub struct Tensor(pub milane::Tensor);

#[pymethods]
impl Tensor {
    /// The length of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, py.detach(|| self.0.shape()))
    }

    /// The type of the elements, such as "float32".
    #[getter]
    fn data_type(&self) -> &'static str {
        self.0.dtype().name()
    }

    /// Takes another shape within the capacity. Elements keep their order, and new ones are zero.
    fn resize(&self, py: Python<'_>, shape: Vec<usize>) -> Result<()> {
        Ok(py.detach(|| self.0.resize(&shape))?)
    }

    /// Grows the capacity to hold `shape`, keeping the contents.
    fn reserve(&self, py: Python<'_>, shape: Vec<usize>) -> Result<()> {
        Ok(py.detach(|| self.0.reserve(&shape))?)
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        format!("Tensor({})", py.detach(|| self.0.ty()))
    }
}

impl Tensor {
    pub fn write(&self, data: &Bound<'_, PyAny>) -> Result<()> {
        let dense = Dense::of(data, Some(self.0.dtype()))?;
        let (dtype, shape, bytes) = (dense.dtype, dense.shape().to_vec(), dense.bytes());
        data.py().detach(|| {
            if shape != self.0.shape() {
                return Err(ill_typed(format_args!(
                    "the tensor is {}, but the data has the shape {shape:?}",
                    self.0.ty()
                )));
            }
            Ok(self.0.write_bytes(dtype, bytes)?)
        })
    }
}

/// A new NumPy array with the tensor's contents.
pub fn read<'py>(py: Python<'py>, tensor: &milane::Tensor) -> Result<Bound<'py, PyAny>> {
    let (dtype, shape) = (tensor.dtype(), py.detach(|| tensor.shape()));
    Dense::filled(py, dtype, &shape, |bytes| {
        Ok(py.detach(|| tensor.read_bytes(dtype, bytes))?)
    })
}
