//! A loaded program, and one dispatch of it.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use milane_graph::{Buffer, Counters, DataType, Error, Graph, Result, Role, Storage};
use milane_mil::{Function, Op};
use parking_lot::Mutex;

use super::Capabilities;
use super::driver::{self, Request};
use super::emit::LARGEST;
use super::engine::Engine;
use super::lower::{STATUS, Status, lower};
use super::ports::Side;
use super::tensor::Tensor;

/// Products take staged matrices unscaled, which is sound only for weights of a usual size.
const LARGEST_WEIGHT: f32 = 64.0;

/// A graph on the Neural Engine.
pub(super) struct Program {
    engine: Arc<Engine>,
    inputs: Side,
    outputs: Side,
    /// For each input, its name and the largest magnitude that it may hold.
    bounds: Vec<(String, f32)>,
    counts: Counters,
    /// Held for a whole dispatch, which also guards the staging surfaces.
    session: Mutex<Session>,
    loaded: Arc<dyn driver::Program>,
}

struct Session {
    status: Tensor,
    /// By the ids of the surfaces that they bind.
    requests: HashMap<Vec<usize>, Binding>,
}

struct Binding {
    request: Box<dyn Request>,
    /// A request keeps its surfaces alive, so it must go once any of their tensors has.
    tensors: Vec<Weak<()>>,
}

impl Program {
    pub fn compile(
        engine: &Arc<Engine>,
        capabilities: &Capabilities,
        graph: &Graph,
    ) -> Result<Self> {
        let lowered = lower(graph, capabilities, engine.pool()).map_err(Error::NotSupported)?;
        let (device_flops, device_bytes) = work(&lowered.function);
        let loaded = engine.load(&lowered.function.into())?;
        let (inputs, outputs) = (Side::new(lowered.inputs)?, Side::new(lowered.outputs)?);
        let interface = loaded.interface();
        for (side, symbols) in [(&inputs, &interface.inputs), (&outputs, &interface.outputs)] {
            side.ports()
                .try_for_each(|port| port.layout.check(&port.name, symbols))?;
        }
        let bound = |port: &milane_graph::Port| {
            let is_matrix =
                matches!(port.role, Role::Weight { .. }) && graph.ty(port.value).rank() > 1;
            (
                port.name.clone(),
                if is_matrix {
                    LARGEST_WEIGHT
                } else {
                    f32::INFINITY
                },
            )
        };
        let bytes = |port: &milane_graph::Port| 2 * graph.ty(port.value).count();
        let staged = inputs.staged_bytes(graph.inputs().iter().map(bytes).collect())
            + outputs.staged_bytes(
                graph
                    .outputs()
                    .iter()
                    .map(bytes)
                    .chain([2 * STATUS])
                    .collect(),
            );
        let host_bytes = (2 * staged + 2 * STATUS) as u64;
        let counts = Counters {
            dispatches: 1,
            host_bytes,
            device_bytes,
            device_flops,
            ..Counters::default()
        };
        let bounds = graph.inputs().iter().map(bound).collect();
        let session = Mutex::new(Session {
            status: Tensor::zeroed(engine, &[STATUS])?,
            requests: HashMap::new(),
        });
        Ok(Self {
            engine: engine.clone(),
            inputs,
            outputs,
            bounds,
            counts,
            session,
            loaded,
        })
    }

    /// The engine turns NaN into infinity and infinity into zero, so neither may go in unseen.
    fn check_inputs(&self, inputs: &[&Tensor]) -> Result<()> {
        for (tensor, (name, bound)) in inputs.iter().zip(&self.bounds) {
            match tensor.written_peak() {
                peak if peak.is_nan() => {
                    return Err(Error::NotSupported(format!("{name:?} holds NaN")));
                }
                peak if peak > *bound => {
                    return Err(Error::NotSupported(format!(
                        "{name:?} holds a weight of {peak}, which could overflow a sum"
                    )));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn evaluate(
        &self,
        requests: &mut HashMap<Vec<usize>, Binding>,
        inputs: &[&Tensor],
        outputs: &[&Tensor],
    ) -> Result<()> {
        let bound = || self.inputs.bound(inputs).chain(self.outputs.bound(outputs));
        let key: Vec<usize> = bound().map(|tensor| tensor.surface().id()).collect();
        if !requests.contains_key(&key) {
            requests
                .retain(|_, binding| binding.tensors.iter().all(|life| life.strong_count() > 0));
            let surfaces = self.loaded.interface().bind(
                "main",
                &self.inputs.surfaces(inputs),
                &self.outputs.surfaces(outputs),
            )?;
            let binding = Binding {
                request: self.loaded.request(surfaces)?,
                tensors: bound().map(Tensor::life).collect(),
            };
            requests.insert(key.clone(), binding);
        }
        self.engine
            .count_dispatch(self.counts.device_flops, self.counts.device_bytes);
        Ok(requests[&key].request.evaluate()?)
    }

    fn check_status(&self, tensor: &Tensor) -> Result<()> {
        let mut lanes = [0f32; STATUS];
        tensor.read(DataType::F32, bytemuck::cast_slice_mut(&mut lanes))?;
        let status = Status::from_lanes(&lanes);
        if !status.has_run {
            return Err(Error::Operation(
                "the Neural Engine reported success, but did not compute the outputs".into(),
            ));
        }
        if f64::from(status.peak) >= LARGEST {
            return Err(Error::NotSupported(
                "a value overflows float16 on the Neural Engine".into(),
            ));
        }
        self.engine.note_gradient_peak(status.gradient_peak);
        if f64::from(status.gradient_peak) >= LARGEST {
            return Err(Error::Range(
                "a gradient overflows float16 on the Neural Engine; scale the loss down".into(),
            ));
        }
        Ok(())
    }
}

impl milane_graph::Program for Program {
    fn run(
        &self,
        inputs: &[&Buffer],
        outputs: &mut [&mut Buffer],
        _state: &mut [&mut Buffer],
    ) -> Result<()> {
        let Session { status, requests } = &mut *self.session.lock();
        let inputs = inputs
            .iter()
            .map(|buffer| Tensor::of(buffer))
            .collect::<Result<Vec<_>>>()?;
        let mut outputs = outputs
            .iter_mut()
            .map(|buffer| Tensor::overwritten(buffer))
            .collect::<Result<Vec<_>>>()?;
        outputs.push(status);
        self.check_inputs(&inputs)?;
        self.inputs.pack(&self.engine, &inputs);
        self.outputs.clear_last(&outputs, 2 * STATUS);
        self.evaluate(requests, &inputs, &outputs)?;
        self.outputs.unpack(&self.engine, &outputs);
        self.check_status(status)
    }

    fn counts(&self) -> Option<Counters> {
        Some(self.counts)
    }
}

/// The FLOPs of a function's products, and the bytes of its ports and constants.
fn work(function: &Function) -> (u64, u64) {
    let shape = |var| &function.value(var).ty.shape;
    let (mut flops, mut bytes) = (
        0,
        function
            .outputs()
            .iter()
            .map(|port| port.ty.byte_len())
            .sum::<usize>(),
    );
    for value in function.values() {
        match value.op() {
            Some(&Op::MatMul { x, transpose_x, .. }) => {
                flops += 2 * value.ty.elements() * shape(x)[if transpose_x { 2 } else { 3 }]
            }
            Some(&Op::Conv { weight, .. }) => {
                flops += 2 * value.ty.elements() * shape(weight)[1..].iter().product::<usize>()
            }
            Some(Op::AffineDequantize { quantized_data, .. }) => {
                bytes += quantized_data.bytes().len()
            }
            Some(Op::Const { .. }) | None => bytes += value.ty.byte_len(),
            Some(_) => {}
        }
    }
    (flops as u64, bytes as u64)
}
