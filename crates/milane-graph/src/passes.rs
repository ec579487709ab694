//! Splits a block into a forward graph that saves what is needed, and a backward graph.

use std::collections::{HashMap, HashSet};

use crate::autodiff::Sweep;
use crate::error::require;
use crate::ops::{ScatterNd, Update};
use crate::{Builder, DataType, Error, Graph, Node, Op, Operand, Port, Result, Role, Value};

/// The name of the port that carries the gradient of the port `name`.
pub fn gradient_name(name: &str) -> String {
    format!("{name}.grad")
}

/// How the backward graph hands over an input's gradient.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// As an output, with the input's role if that is [`Role::Activation`].
    Output,
    /// Added to a plain state. A `gather`'s gradient touches only the rows that it read.
    Add,
    /// Written over a plain state, which then needs no zeroing.
    Set,
}

/// Which forward values are kept for the backward graph. It recomputes the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Saving {
    /// All that it reads.
    Everything,
    /// All but norms, their rotations and gates, which take one pass over values that are kept anyway.
    #[default]
    Costly,
    /// None: it starts again from the block's inputs.
    Nothing,
}

impl Saving {
    fn recomputes(self, graph: &Graph, node: &Node) -> bool {
        let op = &node.op;
        let is_free = matches!(
            op,
            Op::Constant(_) | Op::Lengths(_) | Op::Reshape(_) | Op::Expand(_)
        );
        match self {
            Self::Everything => is_free,
            Self::Costly => match op {
                Op::RmsNorm(_) | Op::SwiGlu(_) => true,
                Op::Rope(_) => matches!(graph.producer(node.input(0)).op, Op::RmsNorm(_)),
                _ => is_free,
            },
            Self::Nothing => true,
        }
    }
}

/// The two graphs that train a block. Ports of the same name take the same tensor.
#[derive(Clone, Debug)]
pub struct Passes {
    /// The block, with the saved values (`saved.0`, `saved.1`, ...) after its own outputs.
    pub forward: Graph,
    /// Reads the gradient of each float output, and whichever of the forward graph's inputs and
    /// outputs it needs. Gradients are named by [`gradient_name`].
    pub backward: Graph,
}

impl Graph {
    /// The passes that give the gradients of the named inputs. The graph must have no state.
    pub fn differentiate(
        &self,
        parameters: &[(impl AsRef<str>, Delivery)],
        saving: Saving,
    ) -> Result<Passes> {
        require!(self.states.is_empty(), "differentiate: the graph has state");
        let joint = Builder::allowing_empty_tensors();
        let declare =
            |name: &str, port: &Port| joint.input_as(name, self.ty(port.value).clone(), port.role);
        let inputs = self
            .inputs
            .iter()
            .map(|port| declare(&port.name, port))
            .collect::<Result<Vec<_>>>()?;
        let outputs = joint.inline(self, &inputs, &[])?;
        let forward_len = joint.graph().nodes.len();
        let mut forward_ports: Vec<_> = self
            .outputs
            .iter()
            .zip(&outputs)
            .map(|(port, &output)| (port.name.clone(), output, port.role))
            .collect();

        let floats = self
            .outputs
            .iter()
            .zip(&outputs)
            .filter(|(_, output)| output.dtype().is_float());
        let seeds = floats
            .map(|(port, &output)| Ok((output, declare(&gradient_name(&port.name), port)?)))
            .collect::<Result<Vec<_>>>()?;
        let position = |name: &str| {
            self.inputs
                .iter()
                .position(|port| port.name == name)
                .ok_or_else(|| Error::Type(format!("differentiate: there is no input {name:?}")))
        };
        let positions = parameters
            .iter()
            .map(|(name, _)| position(name.as_ref()))
            .collect::<Result<Vec<_>>>()?;
        let mut sweep = Sweep::seeded(
            &joint,
            &seeds,
            &positions.iter().map(|&at| inputs[at]).collect::<Vec<_>>(),
        )?
        .finish()?;
        let mut backward_ports = Vec::new();
        for (&at, (name, delivery)) in positions.iter().zip(parameters) {
            let (input, name) = (inputs[at], gradient_name(name.as_ref()));
            let state = || joint.state(&name, input.ty(), Role::Plain);
            match delivery {
                Delivery::Output => {
                    let role = if self.inputs[at].role == Role::Activation {
                        Role::Activation
                    } else {
                        Role::Plain
                    };
                    backward_ports.push((name, sweep.totals(&[input])?[0], role));
                }
                Delivery::Add => drop(
                    sweep
                        .terms(input.value())
                        .iter()
                        .try_fold(state()?, |sum, &term| accumulate(sum, term))?,
                ),
                Delivery::Set => drop(state()?.update(Update::Set, sweep.totals(&[input])?[0])?),
            }
        }

        let whole = joint.graph().clone();
        let mut cut = Cut {
            whole: &whole,
            forward_len,
            saving,
            ports: HashMap::new(),
            saved: Vec::new(),
        };
        cut.ports.extend(
            whole
                .inputs
                .iter()
                .map(|port| (port.value, (port.name.clone(), port.role))),
        );
        cut.ports.extend(
            forward_ports
                .iter()
                .map(|(name, output, role)| (output.value(), (name.clone(), *role))),
        );
        let backward = cut.backward(&backward_ports)?;
        forward_ports.extend(cut.saved.iter().map(|value| {
            (
                cut.ports[value].0.clone(),
                joint.operand(*value),
                cut.ports[value].1,
            )
        }));
        let forward_part = Graph {
            nodes: whole.nodes[..forward_len].to_vec(),
            inputs: whole.inputs[..inputs.len()].to_vec(),
            states: Vec::new(),
            ..whole.clone()
        };
        let outputs = forward_ports.into_iter().map(|(name, output, role)| Port {
            name,
            value: output.value(),
            role,
        });
        Ok(Passes {
            forward: forward_part.live_part(outputs.collect()),
            backward,
        })
    }
}

/// Adds a term to a state; by rows if the term is rows scattered over zeros.
fn accumulate<'b>(sum: Operand<'b>, term: Operand<'b>) -> Result<Operand<'b>> {
    let (builder, node) = (sum.builder(), term.producer().clone());
    if node.op == (ScatterNd { add: true }).into() && is_zeros(&builder.graph(), node.input(0)) {
        let (indices, rows) = (
            builder.operand(node.input(1)),
            builder.operand(node.input(2)),
        );
        if let ([count, depth], DataType::I32) = (&indices.dims()[..], indices.dtype())
            && *depth == 1
        {
            return sum.update_rows(Update::AddRows, rows, indices.reshape([count])?);
        }
    }
    sum.update(Update::Add, term)
}

fn is_zeros(graph: &Graph, value: Value) -> bool {
    let Node {
        op: Op::Expand(_),
        slots,
        ..
    } = graph.producer(value)
    else {
        return false;
    };
    slots[0]
        .and_then(|scalar| graph.constant(scalar))
        .is_some_and(|data| data.unaligned_bytes().iter().all(|&byte| byte == 0))
}

/// The boundary between the forward and backward nodes of one graph.
struct Cut<'a> {
    whole: &'a Graph,
    forward_len: usize,
    saving: Saving,
    /// The values that the backward graph can read from a tensor.
    ports: HashMap<Value, (String, Role)>,
    saved: Vec<Value>,
}

impl Cut<'_> {
    fn backward(&mut self, outputs: &[(String, Operand<'_>, Role)]) -> Result<Graph> {
        let (whole, builder) = (self.whole, Builder::allowing_empty_tensors());
        let mut needed = vec![false; whole.values.len()];
        outputs
            .iter()
            .for_each(|(_, output, _)| needed[output.value().0] = true);
        let mut computed = Vec::new();
        for (id, node) in whole.nodes.iter().enumerate().rev() {
            let missing = node
                .outputs
                .iter()
                .any(|value| needed[value.0] && !self.ports.contains_key(value));
            let is_wanted =
                matches!(node.op, Op::Update(_)) || missing && !matches!(node.op, Op::State(_));
            if is_wanted && (id >= self.forward_len || self.saving.recomputes(whole, node)) {
                node.inputs().for_each(|value| needed[value.0] = true);
                computed.push(node);
            }
        }
        let mut copies = HashMap::new();
        for port in &whole.states {
            copies.insert(
                port.value,
                builder.state(&port.name, whole.ty(port.value).clone(), port.role)?,
            );
        }
        let made: HashSet<_> = computed.iter().flat_map(|node| &node.outputs).collect();
        let is_read = |value: &Value| {
            needed[value.0]
                && !made.contains(value)
                && !matches!(whole.producer(*value).op, Op::State(_))
        };
        for value in (0..needed.len()).map(Value).filter(is_read) {
            let (name, role) = self.port(value);
            copies.insert(
                value,
                builder.input_as(&name, whole.ty(value).clone(), role)?,
            );
        }
        for node in computed.into_iter().rev() {
            let slots: Vec<_> = node
                .slots
                .iter()
                .map(|slot| slot.map(|value| copies[&value]))
                .collect();
            let results = builder.labeled(&node.label, || builder.op(node.op.clone(), &slots))?;
            copies.extend(node.outputs.iter().copied().zip(results));
        }
        builder.build_as(
            outputs
                .iter()
                .map(|(name, output, role)| (name, copies[&output.value()], *role)),
        )
    }

    /// The port that carries `value`, which is saved if none does yet.
    fn port(&mut self, value: Value) -> (String, Role) {
        let node = self.whole.producer(value);
        let role = match node.op {
            _ if !self.whole.ty(value).dtype.is_float() => Role::Plain,
            // The log-sum-exp goes into an exponential, which would magnify its rounding.
            Op::Attention(_) if value != node.output() => Role::Activation,
            _ => Role::Saved,
        };
        let save = || {
            self.saved.push(value);
            (format!("saved.{}", self.saved.len() - 1), role)
        };
        self.ports.entry(value).or_insert_with(save).clone()
    }
}
