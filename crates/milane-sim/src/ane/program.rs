//! Loaded programs and their requests.

use std::sync::Arc;

use milane_apple::Surface;
use milane_apple::ane::driver::{self, Bindings, Error, Interface, Procedure, Strides, Symbol};
use milane_kernels::{Pool, StridedCopy, View};
use milane_mil::{Function, Port, Program, Type};

use super::rules;
use crate::eval::{Plan, constant_bytes, corrupt, element, padded_layout};
use crate::machine::{Machine, Residence};
use crate::record::Recording;
use crate::{Failure, Result, Rule, require};

/// A loaded program. Its requests keep it loaded.
#[derive(Clone)]
pub(super) struct Loaded(Arc<Shared>);

struct Shared {
    machine: Residence,
    program: Program,
    plans: Vec<Plan>,
    symbols: Interface,
    /// What the caller is told of `symbols`.
    interface: Interface,
    is_wrong: bool,
    recording: Recording,
}

impl Loaded {
    pub fn new(machine: &Arc<Machine>, program: Program, recording: Recording) -> Result<Self> {
        let settings = &machine.settings;
        let plan = |function| Plan::new(function, rules::behaviour(settings), &machine.pool);
        let plans = program
            .functions()
            .iter()
            .map(plan)
            .collect::<Result<_>>()?;
        let symbols = interface(&program, settings.has(Rule::DeclaredOrder));
        let interface = if settings.has(Rule::NoInterface) {
            Interface::default()
        } else {
            symbols.clone()
        };
        let is_wrong = machine.suffers(Failure::WrongProgram);
        Ok(Self(Arc::new(Shared {
            machine: Residence::new(machine),
            program,
            plans,
            symbols,
            interface,
            is_wrong,
            recording,
        })))
    }
}

/// Indices run across all functions, and within one follow the sorted names.
fn interface(program: &Program, in_declared_order: bool) -> Interface {
    let list = |symbols: &mut Vec<Symbol>, mut ports: Vec<Port>| {
        if !in_declared_order {
            ports.sort_by_key(|port| port.name);
        }
        let first = symbols.len();
        symbols.extend(ports.iter().map(|port| Symbol {
            name: port.name.into(),
            strides: strides(port.ty),
        }));
        (first..symbols.len()).collect()
    };
    let mut interface = Interface::default();
    for (index, function) in program.functions().iter().enumerate() {
        let inputs = list(&mut interface.inputs, function.inputs());
        let outputs = list(&mut interface.outputs, function.outputs());
        interface.procedures.push(Procedure {
            name: function.name().into(),
            index,
            inputs,
            outputs,
        });
    }
    interface
}

fn strides(ty: &Type) -> Option<Strides> {
    let (view, _) = padded_layout(ty, Surface::ROW_ALIGN);
    let bytes = |axis: usize| element(ty.dtype).bytes(view.strides[axis] as usize);
    (ty.rank() == 4).then(|| Strides {
        batch: bytes(0),
        plane: bytes(1),
        row: bytes(2),
    })
}

impl driver::Program for Loaded {
    fn interface(&self) -> &Interface {
        &self.0.interface
    }

    fn request(&self, bindings: Bindings) -> Result<Box<dyn driver::Request>, Error> {
        bindings.validate()?;
        if bindings.procedure >= self.0.plans.len() {
            return Err(Error::Binding(format!(
                "there is no procedure {}",
                bindings.procedure
            )));
        }
        Ok(Box::new(Request {
            loaded: self.clone(),
            bindings,
        }))
    }
}

struct Request {
    loaded: Loaded,
    bindings: Bindings,
}

/// Ports with their surfaces.
type Bound<'a> = Vec<(Port<'a>, &'a Surface)>;

impl driver::Request for Request {
    fn evaluate(&self) -> Result<(), Error> {
        self.dispatch().map_err(|why| {
            Error::Evaluate(format!(
                "Program Inference error, status=0x1d (simulated: {why})"
            ))
        })
    }
}

impl Request {
    fn function(&self) -> &Function {
        &self.loaded.0.program.functions()[self.bindings.procedure]
    }

    fn dispatch(&self) -> Result<()> {
        let (
            Shared {
                machine, symbols, ..
            },
            function,
        ) = (&*self.loaded.0, self.function());
        let procedure = &symbols.procedures[self.bindings.procedure];
        let mut inputs = bind(
            &function.inputs(),
            &symbols.inputs,
            &procedure.inputs,
            &self.bindings.inputs,
        )?;
        let mut outputs = bind(
            &function.outputs(),
            &symbols.outputs,
            &procedure.outputs,
            &self.bindings.outputs,
        )?;
        rules::check_request(&inputs, &outputs, &machine.settings)?;
        require!(!machine.suffers(Failure::Evaluate), "injected fault");
        if machine.suffers(Failure::StaleResult) {
            return Ok(());
        }
        for (bound, declared) in [
            (&mut inputs, function.inputs()),
            (&mut outputs, function.outputs()),
        ] {
            bound.sort_by_cached_key(|(port, _)| {
                declared.iter().position(|other| other.var == port.var)
            });
        }
        self.run(&inputs, &outputs)?;
        self.record(inputs.iter().chain(&outputs))
    }

    /// Ports are in declared order.
    fn run(&self, inputs: &Bound, outputs: &Bound) -> Result<()> {
        let Shared {
            machine,
            plans,
            is_wrong,
            ..
        } = &*self.loaded.0;
        let (plan, is_wrong) = (
            &plans[self.bindings.procedure],
            machine.suffers(Failure::WrongResult) || *is_wrong,
        );
        let mut memory = machine.memory();
        let guards: Vec<_> = inputs.iter().map(|(_, surface)| surface.read()).collect();
        let data: Vec<&[u8]> = guards.iter().map(|guard| &**guard).collect();
        let overflowed = plan.run(&machine.pool, &mut memory, &data, &mut |position, dense| {
            let (Port { ty, .. }, surface) = outputs[position];
            let ((view, len), width) = (
                padded_layout(ty, Surface::ROW_ALIGN),
                element(ty.dtype).bytes(1),
            );
            let mut target = surface.write();
            StridedCopy::new(width, &ty.shape, &View::dense(&ty.shape), &view).run(
                &machine.pool,
                dense,
                &mut target,
            );
            if is_wrong {
                corrupt(ty.dtype, len / width, &mut target);
            }
        })?;

        let bytes = |ports: &Bound| {
            ports
                .iter()
                .map(|(port, _)| padded_layout(port.ty, Surface::ROW_ALIGN).1 as u64)
                .sum::<u64>()
        };
        let mut statistics = machine.statistics();
        statistics.dispatches += 1;
        statistics.input_bytes += bytes(inputs);
        statistics.output_bytes += bytes(outputs);
        statistics.constant_bytes += constant_bytes(self.function());
        statistics.flops += plan.flops;
        statistics.overflows += u64::from(overflowed);
        Ok(())
    }

    fn record<'a>(&self, ports: impl Iterator<Item = &'a (Port<'a>, &'a Surface)>) -> Result<()> {
        let recording = &self.loaded.0.recording;
        if !recording.wants_values() {
            return Ok(());
        }
        let dense = |&(port, surface): &(Port<'a>, &Surface)| {
            let (ty, mut bytes) = (port.ty, vec![0; port.ty.byte_len()]);
            let (view, _) = padded_layout(ty, Surface::ROW_ALIGN);
            StridedCopy::gather(element(ty.dtype).bytes(1), &ty.shape, &view).run(
                Pool::serial(),
                &surface.read(),
                &mut bytes,
            );
            (port, bytes)
        };
        let values: Vec<_> = ports.map(dense).collect();
        recording.finish(
            self.function().name(),
            &values
                .iter()
                .map(|(port, bytes)| (*port, &bytes[..]))
                .collect::<Vec<_>>(),
        )
    }
}

/// Gives each of a function's `indices` its port and the surface that the request put there.
fn bind<'a>(
    ports: &[Port<'a>],
    symbols: &[Symbol],
    indices: &[usize],
    given: &'a [(usize, Surface)],
) -> Result<Bound<'a>> {
    require!(
        given.len() == ports.len(),
        "{} surfaces are bound to {} ports",
        given.len(),
        ports.len()
    );
    let bound = indices.iter().map(|&index| {
        let name = &symbols[index].name;
        let port = ports.iter().find(|port| port.name == name).copied();
        let surface = given
            .iter()
            .find(|(at, _)| *at == index)
            .map(|(_, surface)| surface);
        port.zip(surface)
            .ok_or_else(|| format!("no surface is bound to '{name}', at index {index}"))
    });
    bound.collect()
}
