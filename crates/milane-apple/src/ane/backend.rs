//! The Neural Engine as a backend.

use std::path::Path;
use std::sync::Arc;

use milane_graph::{
    Accelerator, Backend, Buffer, Costs, Counters, DataType, Graph, Limits, Node, NodeId, Op,
    Precision, Reason, Result, Role, Type,
};

use super::driver::MAX_PORTS;
use super::emit::LARGEST;
use super::engine::Engine;
use super::program::Program;
use super::tensor::{Tensor, element};
use super::{Capabilities, Feature, Timings, lower, prepare};
use crate::Surface;

/// What to plan with where nothing has been measured: published figures for an M4.
const PUBLISHED: Timings = Timings {
    dispatch_seconds: 1e-4,
    flops_per_second: 3.5e12,
    bytes_per_second: 30e9,
};

/// Runs float graphs on an [`Engine`], in fp16.
#[derive(Clone)]
pub struct Ane {
    engine: Arc<Engine>,
    capabilities: Capabilities,
    /// Whether float32 nodes may be narrowed.
    narrows: bool,
}

impl Ane {
    /// A backend that relies on `capabilities`. It takes float32 nodes only if `precision` allows
    /// float16 or less.
    pub fn new(engine: Arc<Engine>, capabilities: Capabilities, precision: Precision) -> Self {
        Self {
            engine,
            capabilities,
            narrows: matches!(precision, Precision::F16 | Precision::Int8),
        }
    }

    /// A tensor whose dense fp16 elements are the first bytes of `surface`.
    pub(crate) fn adopt(&self, surface: &Surface, ty: &Type) -> Result<Buffer> {
        Ok(Box::new(Tensor::adopt(&self.engine, &ty.sizes(), surface)?))
    }

    fn check_dtype(&self, dtype: DataType) -> Result<(), Reason> {
        match dtype {
            DataType::F16 => Ok(()),
            _ if !dtype.is_float() => Err(format!("the Neural Engine has no {dtype}")),
            _ if self.narrows => Ok(()),
            _ => Err(format!(
                "it is declared in {dtype}, and the precision is not f16"
            )),
        }
    }

    fn takes_only_spelled_out(&self, graph: &Graph, id: NodeId) -> bool {
        let node = &graph.nodes()[id];
        if !matches!(node.op, Op::Recurrent(_) | Op::Resample2d(_) | Op::Pad(_))
            || self.takes(graph, id).is_ok()
        {
            return false;
        }

        self.narrows
            && prepare::spelling(graph, node).is_ok_and(|alone| {
                let mut ops =
                    (0..alone.nodes().len()).filter(|&id| !alone.nodes()[id].op.is_source());
                ops.all(|id| self.takes(&alone, id).is_ok())
            })
    }

    fn is_eligible(&self, graph: &Graph, node: &Node) -> bool {
        self.check_dtype(graph.ty(node.output()).dtype).is_ok()
    }
}

impl Backend for Ane {
    fn takes(&self, graph: &Graph, id: NodeId) -> Result<(), Reason> {
        let node = &graph.nodes()[id];
        if prepare::is_host_part(node) {
            return Err("it needs ids or float32's range".into());
        }
        let slots = (0..node.slots.len()).filter(|&slot| !lower::is_parameter(graph, node, slot));
        let operands: Vec<_> = slots.filter_map(|slot| node.optional(slot)).collect();
        for &value in operands.iter().chain(&node.outputs) {
            match graph.ty(value).dtype {
                DataType::I8 | DataType::U8 if lower::is_exact_on_bytes(graph, node) => {}
                dtype => self.check_dtype(dtype)?,
            }
            if graph.ty(value).count() == 0 {
                return Err("a tensor is empty".into());
            }
        }
        // A selection saturates, so it takes the huge numbers that masks are made of.
        let limit = if let Op::Where(_) = node.op {
            f64::INFINITY
        } else {
            LARGEST
        };
        let scalars = operands
            .iter()
            .filter_map(|&value| graph.constant(value))
            .filter(|data| data.ty().count() == 1);
        let is_unfit =
            |number: &f64| number.is_nan() || (number.is_finite() && number.abs() > limit);
        if let Some(number) = scalars
            .flat_map(|data| data.numbers())
            .map(|number| number.to_f64())
            .find(is_unfit)
        {
            return Err(format!("the constant {number:e} does not fit float16"));
        }
        lower::try_node(graph, id, &self.capabilities)
    }

    fn alloc(&self, ty: &Type, _role: Role) -> Result<Buffer> {
        element(ty.dtype)?;
        Ok(Box::new(Tensor::zeroed(&self.engine, &ty.sizes())?))
    }

    fn compile(&self, graph: &Graph) -> Result<Box<dyn milane_graph::Program>> {
        Ok(Box::new(Program::compile(
            &self.engine,
            &self.capabilities,
            graph,
        )?))
    }
}

impl Accelerator for Ane {
    fn holds(&self, ty: &Type, role: Role) -> bool {
        role != Role::Plain && self.check_dtype(ty.dtype).is_ok()
    }

    fn bytes(&self, ty: &Type) -> usize {
        DataType::F16.bytes(ty.count())
    }

    fn prepare(&self, graph: &Graph) -> Result<Graph> {
        // A composite op is spelled out if the engine then takes all of it.
        let spelled = graph.decompose(|graph, id| !self.takes_only_spelled_out(graph, id))?;
        prepare::prepare(&spelled, |node| self.is_eligible(&spelled, node))
    }

    fn costs(&self) -> Option<Costs> {
        let Timings {
            dispatch_seconds,
            flops_per_second,
            bytes_per_second,
        } = self.capabilities.timings.unwrap_or(PUBLISHED);
        Some(Costs {
            dispatch_seconds,
            flops_per_second,
            bytes_per_second,
        })
    }

    fn limits(&self) -> Limits {
        // Compile time grows steeply with size, so the safe plan stops at about one layer.
        let products = if self.capabilities.has(Feature::UnequalInputs) {
            256
        } else {
            64
        };
        // One output is the status, and constants stay under 1 GB.
        Limits {
            ports: MAX_PORTS - 1,
            products,
            constants: 500_000_000,
        }
    }

    /// First the safe plan. Reports disagree on whether several outputs or `concat` is the safe
    /// way to return several tensors, so then the other.
    fn simpler(&self) -> Option<Arc<dyn Accelerator>> {
        let features = match self.capabilities.features.iter().collect::<Vec<_>>()[..] {
            [Feature::ConcatChannels] => return None,
            [] => [Feature::ConcatChannels].into(),
            _ => [].into(),
        };
        Some(Arc::new(Self {
            capabilities: Capabilities {
                features,
                ..self.capabilities
            },
            ..self.clone()
        }))
    }

    fn needs_checking(&self) -> bool {
        true
    }

    fn write_programs_to(&self, directory: &Path) -> bool {
        self.engine.write_programs_to(directory);
        true
    }

    fn counters(&self) -> Counters {
        self.engine.counters()
    }

    fn take_gradient_peak(&self) -> Option<f32> {
        Some(self.engine.take_gradient_peak())
    }
}
