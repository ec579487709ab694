//! `milane.Context`

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use milane::{Options, Type};
use milane_tools::GraphFile;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arrays::{self, Dense};
use crate::builder::Length;
use crate::errors::{Result, forward_logs, invalid};
use crate::graph::Graph;
use crate::json;
use crate::tensor::{self, Tensor};

/// WebNN's `MLContext`: a device, with the graphs and tensors made on it.
///
/// `device` is "auto", "cpu", "coreml", "ane", "coreml-sim" or "ane-sim". One that this machine
/// lacks raises `NotSupportedError`. The other options are listed in docs/python.md.
#[pyclass(frozen, module = "milane")]
pub struct Context {
    inner: milane::Context,
    is_closed: AtomicBool,
}

impl Context {
    pub fn open(&self) -> Result<&milane::Context> {
        if self.is_closed.load(Ordering::Relaxed) {
            Err(invalid("the context is closed"))
        } else {
            Ok(&self.inner)
        }
    }
}

#[pymethods]
impl Context {
    #[new]
    #[pyo3(signature = (device = "auto", **options))]
    fn new(py: Python<'_>, device: &str, options: Option<&Bound<'_, PyDict>>) -> Result<Self> {
        forward_logs();
        let mut given = options.map(json::object).transpose()?.unwrap_or_default();
        given.insert("device".into(), device.into());
        let options: Options = json::take(&mut given)?;
        json::finish(given)?;
        Ok(Self {
            inner: py.detach(|| milane::Context::new(options))?,
            is_closed: false.into(),
        })
    }

    /// The device in use, with "auto" resolved.
    #[getter]
    fn device(&self) -> String {
        self.inner.options().device.to_string()
    }

    /// Whether graphs run on Apple's GPU or Neural Engine. A simulator is not accelerated.
    #[getter]
    fn accelerated(&self) -> bool {
        matches!(
            self.inner.options().device,
            milane::Device::Coreml | milane::Device::Ane
        )
    }

    /// WebNN's hint: "default", "high-performance" or "low-power".
    #[getter]
    fn power_preference(&self) -> String {
        self.inner.options().power_preference.to_string()
    }

    /// A builder whose graphs are compiled for this context.
    fn create_graph_builder<'py>(this: &Bound<'py, Self>) -> Result<Bound<'py, PyAny>> {
        this.get().open()?;
        Ok(this
            .py()
            .import("milane")?
            .call_method1("GraphBuilder", (this,))?)
    }

    /// Reads and compiles an ONNX model or a saved graph. `dims` fixes named dimensions.
    #[pyo3(signature = (path, dims = None))]
    fn load(
        this: &Bound<'_, Self>,
        path: PathBuf,
        dims: Option<BTreeMap<String, usize>>,
    ) -> Result<Graph> {
        let context = this.get().open()?;
        let file = this.py().detach(|| GraphFile::open(&path))?;
        let graph = this
            .py()
            .detach(|| file.graph(&dims.unwrap_or_default(), context))?;
        Graph::new(this, graph, |name| file.is_boolean(name))
    }

    /// A zeroed tensor. A `Dim` in its shape starts at its bound.
    #[pyo3(signature = (shape, data_type = None))]
    fn create_tensor(
        &self,
        py: Python<'_>,
        shape: Vec<Length>,
        data_type: Option<&Bound<'_, PyAny>>,
    ) -> Result<Tensor> {
        let dtype = data_type.map_or(Ok(milane::DataType::F32), arrays::data_type)?;
        let (context, ty) = (self.open()?, Type::new(dtype, shape));
        Ok(Tensor(py.detach(|| context.tensor(ty))?))
    }

    /// A tensor that holds a copy of `data`, and never changes.
    fn create_constant_tensor(&self, data: &Bound<'_, PyAny>) -> Result<Tensor> {
        let (context, array) = (self.open()?, Dense::of(data, None)?.copied()?);
        Ok(Tensor(
            data.py().detach(|| context.constant_tensor(&array))?,
        ))
    }

    /// Replaces a tensor's contents by `data`, which has its shape and type.
    fn write_tensor(&self, tensor: &Tensor, data: &Bound<'_, PyAny>) -> Result<()> {
        self.open()?;
        tensor.write(data)
    }

    /// A tensor's contents, as a new array.
    fn read_tensor<'py>(&self, py: Python<'py>, tensor: &Tensor) -> Result<Bound<'py, PyAny>> {
        self.open()?;
        tensor::read(py, &tensor.0)
    }

    /// Runs a graph on tensors, given by port name.
    #[pyo3(signature = (graph, inputs, outputs, states = None))]
    fn dispatch(
        this: &Bound<'_, Self>,
        graph: &Graph,
        inputs: &Bound<'_, PyDict>,
        outputs: &Bound<'_, PyDict>,
        states: Option<&Bound<'_, PyDict>>,
    ) -> Result<()> {
        graph.within(this)?.dispatch(inputs, outputs, states)
    }

    /// Runs a graph on arrays, given by input name, and gives each output as a new array.
    fn compute<'py>(
        this: &Bound<'py, Self>,
        graph: &Graph,
        inputs: &Bound<'py, PyAny>,
    ) -> Result<Bound<'py, PyDict>> {
        graph.within(this)?.compute(&arrays::by_name(inputs)?)
    }

    /// For each operator, the data types and ranks that this context takes.
    fn op_support_limits<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        json::to_python(py, &self.open()?.op_support_limits())
    }

    /// What the device has done so far: dispatches, compiles, bytes and FLOPs. Empty for the CPU.
    fn statistics<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        #[derive(serde::Serialize)]
        struct Both<A, B> {
            #[serde(flatten)]
            counters: A,
            #[serde(flatten)]
            storage: B,
        }
        let context = self.open()?;
        json::to_python(
            py,
            &Both {
                counters: context.counters(),
                storage: context.coreml().map(|it| it.statistics()),
            },
        )
    }

    /// Refuses all further work. Memory is freed with the last graph or tensor that uses it.
    fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyAny>) {
        self.close();
    }

    fn __repr__(&self) -> String {
        format!("Context({})", self.inner.description())
    }
}
