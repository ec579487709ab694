//! One function for each family of ops, which adds its steps to a plan.

mod chain;
mod elementwise;
mod epilogue;
mod product;
mod update;

use milane_graph::ops::{Gather, Unary};
use milane_graph::{Error, Graph, Node, NodeId, Op, Result};

use crate::plan::{Planner, Strided};

/// Whether a node is lowered as it is. Others are decomposed first.
pub(crate) fn has_step(graph: &Graph, id: NodeId) -> bool {
    let op = &graph.nodes()[id].op;
    op.is_source()
        || matches!(op, Op::Reshape(_) | Op::Update(_) | Op::MatMul(_))
        || elementwise::is_elementwise(graph, id)
}

/// Adds the steps for a node that has a result with at least one element. Operands may be empty.
pub(crate) fn lower(plan: &mut Planner<'_>, id: NodeId) -> Result<()> {
    let node = &plan.graph.nodes()[id];
    match &node.op {
        Op::Reshape(_) | Op::Unary(Unary::Identity) => reshape(plan, node),
        Op::MatMul(options) => product::lower(plan, node, *options)?,
        Op::Gather(Gather { axis: 0 }) if plan.staged(node.input(0)).is_some() => {
            product::gather_rows(plan, node)
        }
        Op::Update(how) => update::lower(plan, node, *how),
        _ if elementwise::is_elementwise(plan.graph, id) => chain::lower(plan, id)?,
        _ => {
            return Err(Error::NotSupported(format!(
                "{node}: the CPU has no step for it"
            )));
        }
    }
    Ok(())
}

/// A view where strides allow it, else a view of a row-major copy.
fn reshape(plan: &mut Planner<'_>, node: &Node) {
    let (x, y) = (node.input(0), node.output());
    let (strided, shape) = (plan.view(x), plan.shape(y));
    let element = strided.element;
    let reshaped = strided.reshaped(&plan.shape(x), &shape);
    let reshaped =
        reshaped.unwrap_or_else(|| Strided::dense(plan.read_as(x, element), element, &shape));
    plan.alias(y, reshaped);
}
