//! The finished graph: plain data, in execution order.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::error::require;
use crate::{Array, Error, Op, Result, Role, Sizes, Type};

/// One result of one node. Its index is dense, so a `Vec` can hold facts about values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Value(pub(crate) usize);

impl Value {
    /// The position among the graph's values.
    pub fn index(self) -> usize {
        self.0
    }
}

/// A node's position in [`Graph::nodes`].
pub type NodeId = usize;

/// An op and the values that it reads and makes.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// What it computes.
    pub op: Op,
    /// Its operands, in the order that the op documents; `None` where an optional one is absent.
    pub slots: Vec<Option<Value>>,
    /// Its results.
    pub outputs: Vec<Value>,
    /// The user's label, or an empty one.
    pub label: Arc<str>,
}

impl Node {
    /// A required operand.
    pub fn input(&self, slot: usize) -> Value {
        self.optional(slot)
            .expect("the builder checks required operands")
    }

    /// An optional operand.
    pub fn optional(&self, slot: usize) -> Option<Value> {
        self.slots.get(slot).copied().flatten()
    }

    /// The operands that are present.
    pub fn inputs(&self) -> impl Iterator<Item = Value> {
        self.slots.iter().copied().flatten()
    }

    /// The first result.
    pub fn output(&self) -> Value {
        self.outputs[0]
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.op.describe(&self.label))
    }
}

/// A named place where a tensor is bound.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Port {
    /// The user's name.
    pub name: String,
    /// The value that is read from or written to the tensor.
    pub value: Value,
    /// The role of the tensor, which decides its layout.
    pub role: Role,
}

/// A validated computation. Nodes come after the nodes that they read.
///
/// Each output port has a value of its own, which is never an input, a constant or a state. No
/// node reads a state's value after the update that replaces it, so running the nodes in order
/// and updating in place is right, provided that a *view* of the old value is not kept.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    pub(crate) nodes: Vec<Node>,
    pub(crate) values: Vec<(Type, NodeId)>,
    pub(crate) inputs: Vec<Port>,
    pub(crate) outputs: Vec<Port>,
    pub(crate) states: Vec<Port>,
}

impl Graph {
    /// Every node, including inputs, states and constants.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The input ports, in the order declared. Unused ones are kept.
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// The output ports, in the order declared.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// The state ports, in the order declared.
    pub fn states(&self) -> &[Port] {
        &self.states
    }

    /// One more than the greatest [`Value::index`].
    pub fn value_count(&self) -> usize {
        self.values.len()
    }

    /// The type of a value.
    pub fn ty(&self, value: Value) -> &Type {
        &self.values[value.0].0
    }

    /// Where the node that makes `value` stands.
    pub fn source(&self, value: Value) -> NodeId {
        self.values[value.0].1
    }

    /// The node that makes `value`.
    pub fn producer(&self, value: Value) -> &Node {
        &self.nodes[self.source(value)]
    }

    /// The data of `value`, if it is a constant.
    pub fn constant(&self, value: Value) -> Option<&Array> {
        match &self.producer(value).op {
            Op::Constant(constant) => Some(&constant.0),
            _ => None,
        }
    }

    /// For each value, the nodes that read it, once for each slot. Output ports are not counted.
    pub fn readers(&self) -> Vec<Vec<NodeId>> {
        let mut readers = vec![Vec::new(); self.values.len()];
        for (id, node) in self.nodes.iter().enumerate() {
            node.inputs().for_each(|value| readers[value.0].push(id));
        }
        readers
    }

    /// The state port, by position, that `value` is some version of.
    pub fn state_of(&self, mut value: Value) -> Option<usize> {
        while let Op::Update(_) = self.producer(value).op {
            value = self.producer(value).input(0);
        }
        self.states.iter().position(|port| port.value == value)
    }

    /// Whether no dimension is named. Backends are only given static graphs.
    pub fn is_static(&self) -> bool {
        self.values.iter().all(|(ty, _)| ty.is_static())
    }

    /// Checks that a tensor of `shape` fits `port`, and adds the sizes that it implies.
    pub fn match_shape(&self, port: &Port, shape: &[usize], sizes: &mut Sizes) -> Result<()> {
        let (name, ty) = (&port.name, self.ty(port.value));
        let misfit = || Error::Type(format!("{name:?} must be {ty}, but has shape {shape:?}"));
        if shape.len() != ty.rank() {
            return Err(misfit());
        }
        for (dim, &size) in ty.shape.iter().zip(shape) {
            if let Some(dim_name) = dim.name() {
                require!(
                    size <= dim.bound(),
                    "{name:?} has {dim} = {size}, above its bound of {}",
                    dim.bound()
                );
                let known = *sizes.entry(dim_name.to_owned()).or_insert(size);
                require!(
                    known == size,
                    "{name:?} has {dim} = {size}, but another tensor has {known}"
                );
            } else if dim.bind(sizes).fixed().is_some_and(|wanted| wanted != size) {
                return Err(misfit());
            }
        }
        Ok(())
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ports = || self.inputs.iter().chain(&self.states).chain(&self.outputs);
        for node in &self.nodes {
            let results = node
                .outputs
                .iter()
                .map(|&value| format!("%{}: {}", value.0, self.ty(value)));
            let operands = node.inputs().map(|value| format!("%{}", value.0));
            let (results, operands): (Vec<_>, Vec<_>) = (results.collect(), operands.collect());
            write!(
                f,
                "{} = {node}({})",
                results.join(", "),
                operands.join(", ")
            )?;
            for port in ports().filter(|port| node.outputs.contains(&port.value)) {
                write!(f, " {:?}", port.name)?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
