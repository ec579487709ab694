//! Turns a graph into steps.
//!
//! Nodes are lowered in order. Lowering a node asks the [`Planner`] for its operands in the layout
//! that its kernel wants, asks for room for its results, and adds a step:
//!
//! ```text
//! let (x, y) = (plan.read(node.input(0)), plan.write(node.output()));
//! plan.step([x], [y], move |pool, [x], [y]| kernel.run(pool, x, y));
//! ```
//!
//! Fusion only ever runs a node *earlier*: a step absorbs later nodes whose other operands are
//! ready. So a state is never read after the update that replaces it.

mod arena;
mod fusion;
mod layout;
mod link;
mod slots;
mod typed;
mod values;

use std::collections::HashMap;
use std::sync::Arc;

use milane_graph::{Error, Graph, NodeId, Op, Port, Result, Value};
use milane_kernels::{Aligned, Element};

pub(crate) use self::layout::{Matrices, Strided};
pub(crate) use self::slots::Slot;
use self::slots::{Block, Draft, Place};
pub(crate) use self::typed::{Operand, Typed};
use self::values::{Derivation, Stored};
use crate::device::Device;
use crate::form::{Form, element};
use crate::program::{CpuProgram, Expected};
use crate::steps;

pub(crate) fn compile(device: &Arc<Device>, graph: &Graph) -> Result<CpuProgram> {
    if !graph.is_static() {
        return Err(Error::NotSupported(
            "a backend compiles only graphs whose shapes are fixed".into(),
        ));
    }
    if (0..graph.nodes().len()).all(|id| steps::has_step(graph, id)) {
        Planner::new(device, graph).plan()
    } else {
        Planner::new(device, &graph.decompose(steps::has_step)?).plan()
    }
}

/// A plan under construction.
pub(crate) struct Planner<'g> {
    pub graph: &'g Graph,
    pub device: &'g Arc<Device>,
    /// For each value, the nodes that read it.
    readers: Vec<Vec<NodeId>>,
    /// For each value, the output port that takes it.
    output_port: Vec<Option<usize>>,
    /// For each value that has been lowered, where it lies.
    stored: Vec<Option<Stored>>,
    /// For each node, whether it has been lowered or absorbed.
    is_done: Vec<bool>,
    /// Copies in other layouts, so that none is made twice.
    derived: HashMap<Derivation, Slot>,
    blocks: Vec<Block>,
    drafts: Vec<Draft>,
    /// For each state, how many steps come before its last use so far has ended.
    state_used_until: Vec<usize>,
    /// The node being lowered, which names its steps.
    current: NodeId,
    /// Holds a misaligned constant while something is derived from it.
    aligned: Aligned,
    /// The first allocation for a constant that was refused.
    failure: Option<Error>,
}

impl<'g> Planner<'g> {
    fn new(device: &'g Arc<Device>, graph: &'g Graph) -> Self {
        let mut output_port = vec![None; graph.value_count()];
        for (index, port) in graph.outputs().iter().enumerate() {
            output_port[port.value.index()] = Some(index);
        }
        Self {
            graph,
            device,
            readers: graph.readers(),
            output_port,
            stored: vec![None; graph.value_count()],
            is_done: graph
                .nodes()
                .iter()
                .map(|node| node.op.is_source())
                .collect(),
            derived: HashMap::new(),
            blocks: Vec::new(),
            drafts: Vec::new(),
            state_used_until: vec![0; graph.states().len()],
            current: 0,
            aligned: Aligned::zeroed(0),
            failure: None,
        }
    }

    fn plan(mut self) -> Result<CpuProgram> {
        let graph = self.graph;
        self.place_sources();
        for (id, node) in graph.nodes().iter().enumerate() {
            self.lower(id)?;
            node.outputs.iter().for_each(|&value| self.deliver(value));
        }
        let expected = |port: &Port| Expected {
            name: port.name.clone(),
            form: self.form(port),
            count: self.count(port.value),
        };
        let ports = [graph.inputs(), graph.outputs(), graph.states()]
            .map(|ports| ports.iter().map(expected).collect());
        let (steps, arena_bytes) = link::link(&self.blocks, self.drafts);
        Ok(CpuProgram {
            device: self.device.clone(),
            steps,
            arena_bytes,
            ports,
        })
    }

    fn place_sources(&mut self) {
        let graph = self.graph;
        let inputs = graph
            .inputs()
            .iter()
            .enumerate()
            .map(|(index, port)| (port, Place::Input(index)));
        let states = graph
            .states()
            .iter()
            .enumerate()
            .map(|(index, port)| (port, Place::State(index)));
        for (port, place) in inputs.chain(states) {
            self.place(port.value, place, self.form(port));
        }
        for node in graph.nodes() {
            if let Op::Constant(constant) = &node.op {
                let (value, bytes) = (node.output(), constant.0.unaligned_bytes());
                let element = self.element(value);
                let slot = self.place(value, Place::Constant(bytes.clone()), Form::Dense(element));
                if !slot.is_empty() && !bytes.as_ptr().addr().is_multiple_of(element.bytes(1)) {
                    self.blocks[slot.block].misaligned = Some(constant.0.clone());
                }
            }
        }
    }

    /// Adds the steps for a node, unless an earlier step has absorbed it.
    fn lower(&mut self, id: NodeId) -> Result<()> {
        if std::mem::replace(&mut self.is_done[id], true) {
            return Ok(());
        }
        let outer = std::mem::replace(&mut self.current, id);
        let outputs = &self.graph.nodes()[id].outputs;
        if outputs.iter().all(|&value| self.count(value) == 0) {
            outputs.iter().for_each(|&value| _ = self.write(value));
        } else {
            steps::lower(self, id)?;
        }
        self.current = outer;
        self.failure.take().map_or(Ok(()), Err)
    }

    /// How the tensor at `port` is stored.
    fn form(&self, port: &Port) -> Form {
        Form::of(self.device, self.graph.ty(port.value), port.role)
    }

    /// The length of each axis of `value`.
    pub fn shape(&self, value: Value) -> Vec<usize> {
        self.graph.ty(value).sizes()
    }

    /// The number of elements of `value`.
    pub fn count(&self, value: Value) -> usize {
        self.graph.ty(value).count()
    }

    /// The declared type of the elements of `value`.
    pub fn element(&self, value: Value) -> Element {
        element(self.graph.ty(value).dtype)
    }
}
