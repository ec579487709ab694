//! `milane.raw`

use std::collections::BTreeMap;

use milane::raw;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use crate::errors::{Result, invalid};

/// The Neural Engine, or with `device="ane-sim"` a simulation of `chip`.
#[pyclass(frozen, module = "milane.raw")]
pub struct Engine(raw::Engine);

/// A compiled program, with a buffer for each port. Ports count in the order of their sorted names.
#[pyclass(frozen, module = "milane.raw")]
pub struct Kernel(raw::Kernel);

#[pymethods]
impl Engine {
    #[new]
    #[pyo3(signature = (device = "ane", chip = "m4"))]
    fn new(py: Python<'_>, device: &str, chip: &str) -> Result<Self> {
        let device = device
            .parse()
            .map_err(|_| invalid(format_args!("there is no device {device:?}")))?;
        let chip = chip.parse().map_err(invalid)?;
        Ok(Self(py.detach(|| raw::Engine::open(device, chip))?))
    }

    /// Compiles MIL text, given its weight files by name and the size of each port in bytes.
    fn compile(
        &self,
        py: Python<'_>,
        text: &str,
        weights: BTreeMap<String, PyBackedBytes>,
        input_bytes: Vec<usize>,
        output_bytes: Vec<usize>,
    ) -> Result<Kernel> {
        let weights: Vec<_> = weights
            .iter()
            .map(|(name, bytes)| (name.as_str(), &bytes[..]))
            .collect();
        Ok(Kernel(py.detach(|| {
            self.0.compile(text, &weights, &input_bytes, &output_bytes)
        })?))
    }

    /// How many programs this process has compiled.
    #[getter]
    fn compiles(&self) -> usize {
        self.0.compiles()
    }
}

#[pymethods]
impl Kernel {
    /// Fills an input's buffer.
    fn write_input(&self, py: Python<'_>, index: usize, data: PyBackedBytes) -> Result<()> {
        Ok(py.detach(|| self.0.write_input(index, &data))?)
    }

    /// Runs the program once.
    fn evaluate(&self, py: Python<'_>) -> Result<()> {
        Ok(py.detach(|| self.0.evaluate())?)
    }

    /// The contents of an output's buffer.
    fn read_output(&self, py: Python<'_>, index: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.0.output_bytes(index)?];
        py.detach(|| self.0.read_output(index, &mut bytes))?;
        Ok(bytes)
    }
}

/// The elements of an array or list, converted to `dtype`.
fn elements<T: milane::Element>(values: &Bound<'_, PyAny>) -> Result<Vec<T>> {
    Ok(crate::arrays::Dense::of(values, Some(T::DTYPE))?
        .shared()?
        .values()?
        .to_vec())
}

/// A weight file that holds float32 `values` as fp16, at offset 64.
#[pyfunction]
pub fn blob_f16(values: &Bound<'_, PyAny>) -> Result<Vec<u8>> {
    Ok(raw::blob_f16(&elements(values)?)?)
}

/// A weight file that holds int8 `values`, at offset 64.
#[pyfunction]
pub fn blob_int8(values: &Bound<'_, PyAny>) -> Result<Vec<u8>> {
    Ok(raw::blob_int8(&elements(values)?)?)
}

/// A weight file that holds float32 `values` in int8, and the scale that restores them.
#[pyfunction]
pub fn quantize_int8<'py>(values: &Bound<'py, PyAny>) -> Result<(Bound<'py, PyBytes>, f32)> {
    let (blob, scale) = raw::quantize_int8(&elements(values)?)?;
    Ok((PyBytes::new(values.py(), &blob), scale))
}
