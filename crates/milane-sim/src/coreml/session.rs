//! A loaded model: its functions, planned for each size on first use, and their state.

use std::collections::HashMap;
use std::sync::Arc;

use milane_apple::coreml::driver::Error;
use milane_kernels::Aligned;
use milane_mil::{Function, Package, Port, Tensor, Type, content_hash};

use super::{rules, simulated};
use crate::eval::{Behaviour, Plan, allocate, constant_bytes, corrupt};
use crate::machine::{Machine, Residence};
use crate::parse::model::{self, Described, Feature};
use crate::parse::{Weights, assemble};
use crate::record::Recording;
use crate::{Failure, Result, require};

/// The dense data of a feature.
pub(super) struct Given<'a> {
    pub name: &'a str,
    pub ty: Type,
    pub bytes: &'a [u8],
}

/// A function's index, and the shapes of its inputs.
type Size = (usize, Vec<Vec<usize>>);

/// A package on the simulated Core ML. All its functions share one state, which starts as zeros.
pub struct Session {
    pub(super) machine: Residence,
    functions: Vec<Described>,
    plans: HashMap<Size, (Function, Plan)>,
    states: HashMap<String, (Type, Aligned)>,
    is_wrong: bool,
    recording: Recording,
}

/// Parses `package`, and checks each function at its default size. The default function is first.
pub(super) fn compile(package: &Package) -> Result<Vec<(Described, Function)>> {
    let mut weights = Weights::default();
    weights.insert(milane_mil::package::WEIGHTS_NAME, package.weights.clone());
    let checked = |described: Described| {
        let defaults = described
            .inputs
            .iter()
            .map(|input| input.shapes.first().cloned());
        let defaults: Option<Vec<_>> = defaults.collect();
        let function = at_size(&described, &defaults.ok_or("an input has no shape")?)?;
        Ok((described, function))
    };
    model::parse(&package.model, &weights)?
        .into_iter()
        .map(checked)
        .collect()
}

/// `shapes` follow the description's inputs.
fn at_size(described: &Described, shapes: &[Vec<usize>]) -> Result<Function> {
    let names = described.inputs.iter().map(|input| &*input.name);
    let shapes: HashMap<_, _> = names.zip(shapes).collect();
    let shape_of = |name: &str| Some(shapes.get(name)?.to_vec());
    let function = assemble(&described.listing, &shape_of)?;
    rules::check(&function, described).map(|()| function)
}

impl Session {
    pub(super) fn new(machine: &Arc<Machine>, package: &Package, in_memory: bool) -> Result<Self> {
        let (mut functions, mut states) = (Vec::new(), HashMap::new());
        for (described, function) in compile(package)? {
            if in_memory {
                rules::check_in_memory(&function)?;
            }
            for Port { name, ty, .. } in function.states() {
                let old = states.insert(name.to_owned(), (ty.clone(), allocate(ty.byte_len())?));
                require!(
                    old.is_none_or(|old| old.0 == *ty),
                    "functions disagree on state '{name}'"
                );
            }
            functions.push(described);
        }
        let hash = || content_hash([&package.model[..], &package.weights]);
        Ok(Self {
            recording: Recording::start(&machine.settings, hash, || (None, Some(package.clone())))?,
            is_wrong: machine.suffers(Failure::WrongProgram),
            machine: Residence::new(machine),
            plans: HashMap::new(),
            functions,
            states,
        })
    }

    /// Runs `function`, and gives its outputs by name. Inputs that it lacks are ignored.
    pub fn predict(
        &mut self,
        function: &str,
        inputs: &[(&str, Tensor)],
    ) -> Result<HashMap<String, Tensor>, Error> {
        let failed = |why: String| Error::Predict(simulated(&why));
        let index = self
            .functions
            .iter()
            .position(|each| each.listing.name == function);
        let index = index.ok_or_else(|| failed(format!("there is no function {function:?}")))?;
        let copies = inputs.iter().map(|(_, tensor)| {
            let mut copy = allocate(tensor.bytes().len())?;
            copy.copy_from_slice(tensor.bytes());
            Ok(copy)
        });
        let copies: Vec<Aligned> = copies.collect::<Result<_>>().map_err(failed)?;
        let given = inputs.iter().zip(&copies);
        let given = given.map(|((name, tensor), bytes)| Given {
            name,
            ty: tensor.ty().clone(),
            bytes,
        });
        let mut outputs = HashMap::new();
        let mut keep = |output: Given| {
            let tensor = Tensor::new(output.ty, output.bytes.to_vec());
            outputs.insert(
                output.name.into(),
                tensor.map_err(|error| error.to_string())?,
            );
            Ok(())
        };
        self.run(index, &given.collect::<Vec<_>>(), &mut keep)
            .map_err(failed)?;
        Ok(outputs)
    }

    /// The names and types of the inputs of `function`, at its default size.
    pub fn inputs(&self, function: &str) -> Option<Vec<(String, Type)>> {
        let described = self
            .functions
            .iter()
            .find(|each| each.listing.name == function)?;
        let typed = |input: &Feature| {
            (
                input.name.clone(),
                Type::new(input.dtype, &input.shapes[0][..]),
            )
        };
        Some(described.inputs.iter().map(typed).collect())
    }

    /// The current value of a state.
    pub fn state(&self, name: &str) -> Option<Tensor> {
        let (ty, bytes) = self.states.get(name)?;
        Tensor::new(ty.clone(), bytes.to_vec()).ok()
    }

    /// Whether no input of the default function has several shapes.
    pub(super) fn is_static(&self) -> bool {
        self.functions[0]
            .inputs
            .iter()
            .all(|input| input.shapes.len() == 1)
    }

    /// Runs the function at `index`, and calls `receive` with each output.
    pub(super) fn run(
        &mut self,
        index: usize,
        inputs: &[Given],
        receive: &mut dyn FnMut(Given) -> Result<()>,
    ) -> Result<()> {
        let (machine, described) = (&self.machine, &self.functions[index]);
        let inputs: HashMap<_, _> = inputs.iter().map(|input| (input.name, input)).collect();
        let find = |name: &str| {
            let input = inputs.get(name).copied();
            input.ok_or_else(|| format!("Feature {name} is required but not specified"))
        };
        let given = described.inputs.iter().map(|input| find(&input.name));
        let key = (
            index,
            allowed_shapes(described, &given.collect::<Result<Vec<_>>>()?)?,
        );
        if !self.plans.contains_key(&key) {
            let function = at_size(described, &key.1)?;
            let plan = Plan::new(&function, Behaviour::PLAIN, &machine.pool)?;
            self.plans.insert(key.clone(), (function, plan));
        }
        require!(!machine.suffers(Failure::Evaluate), "injected fault");

        let (function, plan) = &self.plans[&key];
        let (ports, outputs, states) = (function.inputs(), function.outputs(), function.states());
        let data = ports.iter().map(|port| Ok(find(port.name)?.bytes));
        let mut data = data.collect::<Result<Vec<_>>>()?;
        data.extend(states.iter().map(|port| &self.states[port.name].1[..]));
        let mut results = Vec::new();
        plan.run(
            &machine.pool,
            &mut machine.memory(),
            &data,
            &mut |_, dense| {
                let copy = allocate(dense.len());
                results.push(copy.map(|mut copy| {
                    copy.copy_from_slice(dense);
                    copy
                }));
            },
        )?;
        let mut results = results.into_iter().collect::<Result<Vec<_>>>()?;

        let values = ports.iter().zip(data);
        let made = outputs
            .iter()
            .chain(&states)
            .zip(results.iter().map(|bytes| &bytes[..]));
        let values: Vec<_> = values
            .chain(made)
            .map(|(port, bytes)| (*port, bytes))
            .collect();
        self.recording.finish(function.name(), &values)?;
        let bytes = |ports: &[Port]| {
            ports
                .iter()
                .map(|port| port.ty.byte_len() as u64)
                .sum::<u64>()
        };
        let mut statistics = machine.statistics();
        statistics.dispatches += 1;
        statistics.input_bytes += bytes(&ports);
        statistics.output_bytes += bytes(&outputs);
        statistics.constant_bytes += constant_bytes(function);
        statistics.flops += plan.flops;
        drop(statistics);

        for (port, bytes) in states.iter().zip(results.split_off(outputs.len())) {
            self.states
                .insert(port.name.into(), (port.ty.clone(), bytes));
        }
        let is_wrong = machine.suffers(Failure::WrongResult) || self.is_wrong;
        for (Port { name, ty, .. }, mut bytes) in outputs.into_iter().zip(results) {
            if is_wrong {
                corrupt(ty.dtype, ty.elements(), &mut bytes);
            }
            receive(Given {
                name,
                ty: ty.clone(),
                bytes: &bytes,
            })?;
        }
        Ok(())
    }
}

/// The shapes of `given`, which follows the description's inputs, if that allows them together.
fn allowed_shapes(described: &Described, given: &[&Given]) -> Result<Vec<Vec<usize>>> {
    let pairs = || described.inputs.iter().zip(given);
    for (input, Given { name, ty, .. }) in pairs() {
        require!(
            input.dtype == ty.dtype && input.shapes.contains(&ty.shape),
            "Feature {name} cannot be {ty}"
        );
    }
    // Enumerated shapes are matched by position.
    let is_size = |size: usize| {
        pairs().all(|(input, given)| {
            input.shapes.len() == 1 || input.shapes.get(size) == Some(&given.ty.shape)
        })
    };
    let sizes = described
        .inputs
        .iter()
        .map(|input| input.shapes.len())
        .max();
    require!(
        (0..sizes.unwrap_or(1)).any(is_size),
        "the inputs' shapes belong to different sizes"
    );
    Ok(given.iter().map(|given| given.ty.shape.clone()).collect())
}
