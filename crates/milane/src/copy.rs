//! Copies a graph's nodes into another graph, where any of their values may become an output.

use std::collections::HashMap;

use milane_graph::Node;

use crate::{Builder, Graph, Op, Operand, Result, Value};

/// The copy of each value so far.
pub(crate) type Copies<'b> = HashMap<Value, Operand<'b>>;

/// Copies the inputs and the first `count` nodes of a graph with no state.
pub(crate) fn copy_nodes<'b>(
    builder: &'b Builder,
    graph: &Graph,
    count: usize,
) -> Result<Copies<'b>> {
    let mut copies = Copies::new();
    for port in graph.inputs() {
        let ty = graph.ty(port.value).clone();
        copies.insert(port.value, builder.input_as(&port.name, ty, port.role)?);
    }
    for node in &graph.nodes()[..count] {
        if !matches!(node.op, Op::Input(_)) {
            copy_node(builder, node, &mut copies)?;
        }
    }
    Ok(copies)
}

/// Copies a node whose operands are among `copies`, and adds its results to them.
pub(crate) fn copy_node<'b>(
    builder: &'b Builder,
    node: &Node,
    copies: &mut Copies<'b>,
) -> Result<()> {
    let slots = node
        .slots
        .iter()
        .map(|slot| slot.map(|value| copies[&value]));
    let slots: Vec<_> = slots.collect();
    let results = builder.labeled(&node.label, || builder.op(node.op.clone(), &slots))?;
    copies.extend(node.outputs.iter().copied().zip(results));
    Ok(())
}
