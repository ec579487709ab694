//! Named dimensions, and the builder behind `milane.GraphBuilder`.

use std::sync::{Mutex, MutexGuard, PoisonError};

use milane::{Array, Number, Operand, Role, Type, Value};
use milane_tools::webnn::{self, Arguments, Refusal};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use serde_json::Map;

use crate::arrays::{Dense, data_type};
use crate::context::Context;
use crate::errors::{Result, ill_typed};
use crate::graph::Graph;
use crate::json;

/// A named dimension, which takes any size from 0 to `max_size`. `+ - * //` give derived ones.
#[pyclass(frozen, eq, hash, module = "milane")]
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Dim(pub milane::Dim);

#[derive(FromPyObject)]
pub enum Length {
    #[pyo3(annotation = "int")]
    Fixed(i64),
    #[pyo3(annotation = "Dim")]
    Named(Py<Dim>),
}

impl From<Length> for milane::Dim {
    fn from(length: Length) -> Self {
        match length {
            Length::Fixed(size) => size.into(),
            Length::Named(dim) => dim.get().0.clone(),
        }
    }
}

#[pymethods]
impl Dim {
    #[new]
    fn new(name: &str, max_size: usize) -> Self {
        Self(milane::Dim::named(name, max_size))
    }

    /// The greatest size that it can have.
    #[getter]
    fn max_size(&self) -> usize {
        self.0.bound()
    }

    fn __add__(&self, other: Length) -> Self {
        Self(&self.0 + other)
    }

    fn __radd__(&self, other: Length) -> Self {
        self.__add__(other)
    }

    fn __sub__(&self, other: Length) -> Self {
        Self(&self.0 - other)
    }

    fn __rsub__(&self, other: Length) -> Self {
        Self(milane::Dim::from(other) - &self.0)
    }

    fn __mul__(&self, other: Length) -> Self {
        Self(&self.0 * other)
    }

    fn __rmul__(&self, other: Length) -> Self {
        self.__mul__(other)
    }

    fn __floordiv__(&self, other: Length) -> Self {
        Self(&self.0 / other)
    }

    fn __repr__(&self) -> String {
        self.0.to_string()
    }
}

/// A type as Python sees it: its name, and a tuple of ints and `Dim`s.
pub fn describe<'py>(py: Python<'py>, ty: &Type) -> PyResult<(&'static str, Bound<'py, PyTuple>)> {
    let length = |dim: &milane::Dim| match dim.fixed() {
        Some(size) => Ok(size.into_pyobject(py)?.into_any()),
        None => Bound::new(py, Dim(dim.clone())).map(Bound::into_any),
    };
    let shape = ty.shape.iter().map(length).collect::<PyResult<Vec<_>>>()?;
    Ok((ty.dtype.name(), PyTuple::new(py, shape)?))
}

/// Python holds an operand as its place in `values`, since it cannot hold a borrow.
#[derive(Default)]
struct Draft {
    builder: milane::Builder,
    values: Vec<Value>,
}

impl Draft {
    fn operand(&self, handle: usize) -> milane::Result<Operand<'_>> {
        let value = self
            .values
            .get(handle)
            .ok_or_else(|| milane::Error::Type("there is no such operand".into()))?;
        Ok(self.builder.operand(*value))
    }
}

/// Operands are numbers here; `milane.GraphBuilder` wraps them.
#[pyclass(frozen, module = "milane._native")]
pub struct Builder(Mutex<Draft>);

impl Builder {
    /// No Python code runs while this is held, so the lock and the GIL cannot wait on each other.
    fn draft(&self) -> MutexGuard<'_, Draft> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn add(&self, make: impl FnOnce(&Draft) -> Result<Vec<Operand<'_>>>) -> Result<Vec<usize>> {
        let mut draft = self.draft();
        let values: Vec<_> = make(&draft)?.into_iter().map(Operand::value).collect();
        let first = draft.values.len();
        draft.values.extend(values);
        Ok((first..draft.values.len()).collect())
    }
}

#[pymethods]
impl Builder {
    #[new]
    fn new() -> Self {
        Self(Mutex::default())
    }

    fn port(
        &self,
        name: &str,
        shape: Vec<Length>,
        dtype: &Bound<'_, PyAny>,
        is_state: bool,
    ) -> Result<Vec<usize>> {
        let ty = Type::new(data_type(dtype)?, shape);
        self.add(|Draft { builder, .. }| {
            Ok(vec![if is_state {
                builder.state(name, ty, Role::Plain)
            } else {
                builder.input(name, ty)
            }?])
        })
    }

    /// `packed` gives the shape and the type of data that NumPy holds only as bytes.
    fn constant(
        &self,
        data: &Bound<'_, PyAny>,
        packed: Option<(Vec<usize>, Bound<'_, PyAny>)>,
    ) -> Result<Vec<usize>> {
        let mut array = Dense::of(data, None)?.copied()?;
        if let Some((shape, dtype)) = packed {
            array = Array::from_bytes(Type::new(data_type(&dtype)?, shape), array.bytes().clone())?;
        }
        self.add(|draft| Ok(vec![draft.builder.constant(array)?]))
    }

    /// A scalar with the type of the operand `like`. An integer type must hold it exactly.
    fn scalar(&self, like: usize, value: &Bound<'_, PyAny>) -> Result<Vec<usize>> {
        let number = value
            .extract::<i128>()
            .map(Number::Int)
            .or_else(|_| value.extract().map(Number::Float))?;
        self.add(|draft| {
            let like = draft.operand(like)?;
            if !like.dtype().is_float() && number.cast(like.dtype()) != number {
                return Err(ill_typed(format_args!(
                    "{} is not a value of {}",
                    String::from(number),
                    like.dtype()
                )));
            }
            Ok(vec![like.scalar(number)?])
        })
    }

    /// Adds the operator that WebNN calls `name`, with its arguments in order.
    fn call(&self, name: &str, arguments: &Bound<'_, PyDict>) -> Result<Vec<usize>> {
        let list: Vec<_> = json::object(arguments)?
            .into_iter()
            .map(|it| Map::from_iter([it]))
            .collect();
        self.add(|draft| {
            let resolve = |handle: &serde_json::Value| {
                Ok(draft.operand(webnn::typed("an operand", handle)?)?)
            };
            webnn::call(
                &draft.builder,
                name,
                &Arguments {
                    list: &list,
                    resolve: &resolve,
                },
            )
            .map_err(|refusal| match refusal {
                Refusal::IllTyped(cause) => ill_typed(format_args!("{name}: {cause}")),
                Refusal::Builder(error) => error.into(),
            })
        })
    }

    fn gradients(&self, loss: usize, parameters: Vec<usize>) -> Result<Vec<usize>> {
        self.add(|draft| {
            let parameters = parameters
                .iter()
                .map(|&it| draft.operand(it))
                .collect::<milane::Result<Vec<_>>>()?;
            Ok(draft.builder.gradients(draft.operand(loss)?, &parameters)?)
        })
    }

    fn describe<'py>(
        &self,
        py: Python<'py>,
        operand: usize,
    ) -> Result<(&'static str, Bound<'py, PyTuple>)> {
        let ty = self.draft().operand(operand)?.ty();
        Ok(describe(py, &ty)?)
    }

    fn type_name(&self, dtype: &Bound<'_, PyAny>) -> Result<&'static str> {
        Ok(data_type(dtype)?.name())
    }

    fn build(&self, context: &Bound<'_, Context>, outputs: Vec<(String, usize)>) -> Result<Graph> {
        let graph = {
            let draft = self.draft();
            let outputs = outputs
                .iter()
                .map(|(name, handle)| Ok((name, draft.operand(*handle)?)));
            draft
                .builder
                .build(outputs.collect::<milane::Result<Vec<_>>>()?)?
        };
        Graph::new(context, graph, |_| false)
    }
}
