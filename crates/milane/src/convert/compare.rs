//! Runs a package beside the graph that it came from.

use std::collections::BTreeMap;

use milane_apple::coreml::{CoreMl, Forecast, Processor};
use milane_graph::{Backend, Buffer};

use super::{Comparison, Conversion, Miss, OutputError, Variant, overflow};
use crate::executable::in_port_order;
use crate::{
    Array, Context, DataType, Device, Difference, Error, Number, Options, Port, Precision, Result,
    Role, Sizes,
};

impl Conversion {
    /// Runs the function that fits `inputs` on the Core ML of `context`, and the graph as declared
    /// on the CPU. Fails, with the op's name, if a value overflows float16.
    ///
    /// The ops that miss the Neural Engine are listed if the context asks for their
    /// [placement](crate::CoreMlOptions::placement).
    pub fn compare(&self, context: &Context, inputs: &[(&str, &Array)]) -> Result<Comparison> {
        let (backend, variant) = (backend(context)?, self.variant_for(inputs)?);
        if !variant.declared.states().is_empty() {
            return Err(Error::NotSupported(
                "a package with state cannot be compared".into(),
            ));
        }
        let cpu = Context::new(Options {
            device: Device::Cpu,
            precision: Precision::F32,
            rewrites: false,
            ..context.options().clone()
        })?;
        let expected = cpu.build(&variant.declared)?.compute(inputs)?;
        variant
            .rescaled
            .iter()
            .try_for_each(|graph| overflow::check(&cpu, graph, inputs))?;
        let found = run(backend, variant, inputs)?;
        let pairs = variant
            .declared
            .outputs()
            .iter()
            .zip(expected.iter().zip(&found));
        let outputs = pairs
            .map(|(port, (expected, found))| output_error(&port.name, expected, found))
            .collect::<Result<_>>()?;

        let load = backend
            .loads()
            .pop()
            .expect("the model has just been loaded");
        Ok(Comparison {
            simulated: load.simulated,
            outputs,
            mil_ops: load.placement.len(),
            off_engine: misses(&load.placement),
        })
    }

    fn variant_for(&self, inputs: &[(&str, &Array)]) -> Result<&Variant> {
        let fits = |variant: &Variant| {
            let graph = &variant.declared;
            let arrays = in_port_order("input", graph.inputs(), inputs)?;
            graph
                .inputs()
                .iter()
                .zip(arrays)
                .try_for_each(|(port, array)| {
                    graph.match_shape(port, &array.ty().sizes(), &mut Sizes::new())
                })
        };
        let fitting = self.variants.iter().find(|variant| fits(variant).is_ok());
        fitting.map_or_else(|| fits(&self.variants[0]).map(|()| &self.variants[0]), Ok)
    }
}

/// The MIL ops that are not expected on the Neural Engine, grouped by their op in the graph.
fn misses(forecasts: &[Forecast]) -> Vec<Miss> {
    let (mut misses, mut positions) = (Vec::new(), BTreeMap::new());
    for Forecast {
        node, placement, ..
    } in forecasts
    {
        let processor = placement.processor;
        if processor != Processor::Ane {
            let at = *positions.entry((node, processor)).or_insert_with(|| {
                misses.push(Miss {
                    node: node.clone(),
                    processor,
                    mil_ops: Vec::new(),
                });
                misses.len() - 1
            });
            misses[at].mil_ops.push(placement.op.clone());
        }
    }
    misses
}

fn output_error(name: &str, expected: &Array, found: &Array) -> Result<OutputError> {
    let difference = Difference::between(found, expected);
    if difference.largest.is_infinite() {
        return Err(Error::Range(format!(
            "the output {name:?} is finite in only one of the package and the graph; convert with --precision f32"
        )));
    }
    Ok(OutputError {
        name: name.into(),
        difference,
    })
}

pub(super) fn backend(context: &Context) -> Result<&CoreMl> {
    let device = context.options().device;
    context.coreml().ok_or_else(|| {
        Error::NotSupported(format!(
            "a package runs on coreml or coreml-sim, not on {device}"
        ))
    })
}

/// The outputs of the very function that the package holds. The CPU has accepted `inputs`.
fn run(
    backend: &CoreMl,
    Variant { typed, lowered, .. }: &Variant,
    inputs: &[(&str, &Array)],
) -> Result<Vec<Array>> {
    let given = typed
        .inputs()
        .iter()
        .zip(in_port_order("input", typed.inputs(), inputs)?);
    let inputs = given.map(|(Port { name, .. }, array)| {
        let is_beyond =
            |number| matches!(number, Number::Int(value) if i32::try_from(value).is_err());
        if array.dtype() == DataType::I64 && array.numbers().any(is_beyond) {
            return Err(Error::Range(format!(
                "the input {name:?} does not fit int32, which Core ML's ports are"
            )));
        }
        backend.constant(array, array.dtype(), Role::Plain)
    });
    let inputs = inputs.collect::<Result<Vec<Buffer>>>()?;
    let types = || typed.outputs().iter().map(|port| typed.ty(port.value));
    let mut outputs = types()
        .map(|ty| backend.alloc(ty, Role::Plain))
        .collect::<Result<Vec<_>>>()?;
    backend.load(typed, lowered)?.run(
        &Vec::from_iter(&inputs),
        &mut Vec::from_iter(&mut outputs),
        &mut [],
    )?;
    types()
        .zip(outputs)
        .map(|(ty, buffer)| Array::filled_by(ty.clone(), |bytes| buffer.read(ty.dtype, bytes)))
        .collect()
}
