//! Conformance cases: a graph, its inputs, and the outputs that it must give.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};

use milane::{Array, Builder, Context, Device, Error, Graph, Operand, Result};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::tensor::{Tensor, Tolerance};
use crate::webnn::{Arguments, Refusal, call};

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Computation {
    tolerance: Tolerance,
    inputs: HashMap<String, Tensor>,
    operators: Vec<Operator>,
    expected_outputs: BTreeMap<String, Tensor>,
}

#[derive(Debug, Deserialize)]
struct Operator {
    name: String,
    arguments: Vec<Map<String, Value>>,
    outputs: Names,
}

#[derive(Debug, Deserialize)]
#[serde(untagged)]
enum Names {
    One(String),
    Several(Vec<String>),
}

impl Computation {
    /// Its operator, or `subgraph` if it has several.
    pub fn op(&self) -> &str {
        match &self.operators[..] {
            [only] => &only.name,
            _ => "subgraph",
        }
    }

    pub fn graph(&self) -> Result<Graph> {
        let builder = Builder::new();
        let made = RefCell::new(HashMap::new());
        let operand = |name: &str| {
            if let Some(&operand) = made.borrow().get(name) {
                return Ok(operand);
            }
            let operand = self.source(&builder, name)?;
            made.borrow_mut().insert(name.to_owned(), operand);
            Ok(operand)
        };
        let resolve = |value: &Value| match value.as_str() {
            Some(name) => operand(name).map_err(Refusal::Builder),
            None => Err(Refusal::IllTyped(format!("{value} names no operand"))),
        };
        for Operator {
            name,
            arguments,
            outputs,
        } in &self.operators
        {
            let with = Arguments {
                list: arguments,
                resolve: &resolve,
            };
            let results =
                call(&builder, name, &with).map_err(|cause| Error::Type(cause.to_string()))?;
            let names = match outputs {
                Names::One(name) => std::slice::from_ref(name),
                Names::Several(names) => names,
            };
            made.borrow_mut().extend(names.iter().cloned().zip(results));
        }
        let outputs = self
            .expected_outputs
            .keys()
            .map(|name| Ok((name, operand(name)?)));
        builder.build(outputs.collect::<Result<Vec<_>>>()?)
    }

    fn source<'b>(&self, builder: &'b Builder, name: &str) -> Result<Operand<'b>> {
        match self.inputs.get(name) {
            Some(tensor) if tensor.constant => builder.constant(tensor.to_array()?),
            Some(tensor) => builder.input(name, tensor.descriptor.ty()),
            None => Err(Error::Type(format!("nothing is named {name:?}"))),
        }
    }

    /// Runs its graph, compares the outputs, and says whether no op ran on the CPU.
    pub fn check(&self, graph: &Graph, context: &Context) -> Result<bool> {
        // A simulated Neural Engine compiles only as many programs as one process may.
        let executable = match context.options() {
            options if options.device == Device::AneSim => {
                Context::new(options.clone())?.build(graph)
            }
            _ => context.build(graph),
        }?;
        let inputs = graph
            .inputs()
            .iter()
            .map(|port| Ok((&port.name[..], self.inputs[&port.name].to_array()?)));
        let inputs: Vec<(&str, Array)> = inputs.collect::<Result<_>>()?;
        let outputs = executable.compute(
            &inputs
                .iter()
                .map(|(name, data)| (*name, data))
                .collect::<Vec<_>>(),
        )?;
        for ((name, expected), actual) in self.expected_outputs.iter().zip(outputs) {
            expected
                .compare(&actual, self.tolerance)
                .map_err(|cause| Error::Operation(format!("{name:?}: {cause}")))?;
        }
        Ok(executable.explain(&[])?.is_all_on_device())
    }
}
