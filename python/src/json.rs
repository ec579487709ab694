//! Options and results cross as JSON values, so that each is declared once, in its own crate.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyString};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::builder::Dim;
use crate::errors::{Result, ill_typed, invalid};

/// How deep lists and dicts may nest, as in a message's tool calls.
const MAX_DEPTH: usize = 16;

/// The entries of `options` that choose something: all but `None` and the precision "auto".
pub fn object(options: &Bound<'_, PyDict>) -> Result<Map<String, Value>> {
    let given = options.iter().filter(|(_, value)| !value.is_none());
    let mut chosen: Map<_, _> = given
        .map(|(name, item)| Ok((name.to_string(), value(&name.to_string(), &item, 0)?)))
        .collect::<Result<_>>()?;
    chosen.retain(|name, value| name != "precision" || value != "auto");
    Ok(chosen)
}

/// JSON has no NaN or infinity, so those are text, which WebNN's numbers are parsed from.
fn value(name: &str, item: &Bound<'_, PyAny>, depth: usize) -> Result<Value> {
    if item.is_none() {
        Ok(Value::Null)
    } else if let Ok(truth) = item.cast::<PyBool>() {
        Ok(truth.is_true().into())
    } else if let Ok(text) = item.cast::<PyString>() {
        Ok(text.to_cow()?.into())
    } else if item.is_instance_of::<PyBytes>() {
        Err(ill_typed(format_args!(
            "{name} cannot be bytes: decode them"
        )))
    } else if let Ok(dim) = item.cast::<Dim>() {
        serde_json::to_value(&dim.get().0).map_err(invalid)
    } else if let Ok(whole) = item.extract::<i128>() {
        Ok(serde_json::Number::from_i128(whole)
            .map_or_else(|| whole.to_string().into(), Value::Number))
    } else if let (Ok(fields), ..MAX_DEPTH) = (item.cast::<PyDict>(), depth) {
        let entry = |(key, item): (Bound<'_, PyAny>, _)| {
            Ok((key.to_string(), value(name, &item, depth + 1)?))
        };
        fields.iter().map(entry).collect()
    } else if let (Ok(items), ..MAX_DEPTH) = (item.try_iter(), depth) {
        items.map(|item| value(name, &item?, depth + 1)).collect()
    } else if let Ok(real) = item.extract::<f64>() {
        Ok(if real.is_finite() {
            real.into()
        } else {
            real.to_string().into()
        })
    } else if let Ok(path) = item.extract::<PathBuf>() {
        serde_json::to_value(path).map_err(invalid)
    } else {
        Err(ill_typed(format_args!(
            "{name} cannot be of the type {}",
            item.get_type().name()?
        )))
    }
}

/// `T`'s defaults, with the fields that `options` names taken out of it.
pub fn take<T: Default + Serialize + DeserializeOwned>(
    options: &mut Map<String, Value>,
) -> Result<T> {
    let mut fields = serde_json::to_value(T::default()).map_err(invalid)?;
    let names: Vec<_> = options
        .keys()
        .filter(|name| fields.get(name).is_some())
        .cloned()
        .collect();
    for name in names {
        fields[&name] = options.remove(&name).unwrap_or_default();
        T::deserialize(&fields).map_err(|cause| invalid(format_args!("{name}: {cause}")))?;
    }
    T::deserialize(fields).map_err(invalid)
}

/// Takes one option out.
pub fn field<T: DeserializeOwned>(
    options: &mut Map<String, Value>,
    name: &str,
) -> Result<Option<T>> {
    let typed = options.remove(name).map(T::deserialize).transpose();
    typed.map_err(|cause| invalid(format_args!("{name}: {cause}")))
}

/// Refuses the options that nothing took.
pub fn finish(options: Map<String, Value>) -> Result<()> {
    options.keys().next().map_or(Ok(()), |name| {
        Err(ill_typed(format_args!("there is no option {name:?}")))
    })
}

pub fn to_python<'py>(py: Python<'py>, result: &impl Serialize) -> Result<Bound<'py, PyAny>> {
    let text = serde_json::to_string(result).map_err(invalid)?;
    Ok(py.import("json")?.call_method1("loads", (text,))?)
}

/// A `milane.Report`: the result's fields, and its text.
pub fn report(
    py: Python<'_>,
    result: impl Serialize + std::fmt::Display,
) -> Result<Bound<'_, PyAny>> {
    report_as(py, &result, &result.to_string())
}

pub fn report_as<'py>(
    py: Python<'py>,
    result: &impl Serialize,
    text: &str,
) -> Result<Bound<'py, PyAny>> {
    Ok(py
        .import("milane")?
        .call_method1("Report", (to_python(py, result)?, text))?)
}
