//! One function for each family of ops, which adds its steps to a plan.

mod attention;
mod chain;
mod conv;
mod conv_transpose;
mod elementwise;
mod epilogue;
mod exchanged;
mod index;
mod movement;
mod order;
mod pooling;
mod product;
mod quantize;
mod reduce;
mod siblings;
mod training;
mod transformer;
mod update;

use milane_graph::ops::{Gather, Unary};
use milane_graph::{Error, Graph, Node, NodeId, Op, Result};

use crate::plan::{Planner, Strided};

/// Whether a node is lowered as it is. Others are decomposed first.
pub(crate) fn has_step(graph: &Graph, id: NodeId) -> bool {
    let node = &graph.nodes()[id];
    let is_full = || node.inputs().all(|value| graph.ty(value).count() > 0);
    match &node.op {
        Op::Update(_) | Op::MatMul(_) | Op::Pool2d(_) | Op::Unary(Unary::Identity) => true,
        Op::Reshape(_) | Op::Expand(_) | Op::Transpose(_) | Op::Slice(_) | Op::Reverse(_) => true,
        Op::Conv2d(_) | Op::ConvTranspose2d(_) => true,
        Op::Tile(_) | Op::Concat(_) | Op::Pad(_) | Op::Triangular(_) => true,
        Op::Gather(_) | Op::GatherElements(_) | Op::GatherNd(_) => true,
        Op::ScatterElements(_) | Op::ScatterNd(_) => true,
        Op::Reduce(_) | Op::ArgExtreme(_) | Op::CumulativeSum(_) | Op::Softmax(_) => true,
        Op::InstanceNorm(_) => true,
        Op::LayerNorm(_) => reduce::normalizes_rows(graph, node),
        Op::Quantize(_) | Op::Dequantize(_) => quantize::has_step(graph, node),
        Op::Attention(_) | Op::AttentionGrad(_) | Op::CrossEntropy(_) | Op::CrossEntropyGrad(_) => {
            is_full()
        }
        Op::RmsNorm(_) | Op::RmsNormGrad(_) | Op::Rope(_) | Op::AdamW(_) => is_full(),
        Op::SwiGlu(_) | Op::SwiGluGrad(_) => is_full(),
        op => op.is_source() || elementwise::is_elementwise(graph, id),
    }
}

/// Adds the steps for a node that has a result with at least one element. Operands may be empty.
pub(crate) fn lower(plan: &mut Planner<'_>, id: NodeId) -> Result<()> {
    let node = &plan.graph.nodes()[id];
    match &node.op {
        Op::Reshape(_) | Op::Unary(Unary::Identity) => reshape(plan, node),
        Op::MatMul(_) if siblings::lower(plan, id) || exchanged::lower(plan, node) => {}
        Op::MatMul(_) => product::lower(plan, node)?,
        Op::Gather(Gather { axis: 0 }) if plan.staged(node.input(0)).is_some() => {
            product::gather_rows(plan, node)
        }
        Op::Gather(op) => index::gather(plan, node, op.axis),
        Op::GatherElements(op) => index::gather_elements(plan, node, op.axis),
        Op::GatherNd(_) => index::gather_nd(plan, node),
        Op::ScatterElements(op) => index::scatter(plan, node, Some(op.axis), op.add),
        Op::ScatterNd(op) => index::scatter(plan, node, None, op.add),
        Op::Expand(_) | Op::Transpose(_) | Op::Slice(_) | Op::Reverse(_) => {
            movement::view(plan, node)
        }
        Op::Tile(op) => movement::tile(plan, node, &op.0),
        Op::Concat(op) => movement::concat(plan, node, op.axis),
        Op::Pad(op) => movement::pad(plan, node, op),
        Op::Triangular(op) => movement::triangular(plan, node, *op),
        Op::Attention(op) => attention::forward(plan, node, *op),
        Op::AttentionGrad(op) => attention::backward(plan, node, op.0),
        Op::RmsNorm(op) => transformer::rms_norm(plan, node, *op),
        Op::RmsNormGrad(op) => transformer::rms_norm_gradient(plan, node, op.0)?,
        Op::Rope(op) => transformer::rope(plan, node, *op),
        Op::SwiGlu(_) => transformer::swiglu(plan, node),
        Op::SwiGluGrad(_) => transformer::swiglu_gradient(plan, node),
        Op::CrossEntropy(_) | Op::CrossEntropyGrad(_) => training::cross_entropy(plan, node),
        Op::AdamW(op) => training::adamw(plan, node, id, *op),
        Op::Reduce(op) if training::is_sum_of_squares(plan, node, op) => {
            training::sum_of_squares(plan, node)
        }
        Op::Reduce(op) => reduce::reduce(plan, node, op),
        Op::ArgExtreme(op) => reduce::arg_extreme(plan, node, *op),
        Op::CumulativeSum(op) => reduce::cumulative_sum(plan, node, *op),
        Op::Softmax(op) => reduce::softmax(plan, node, op.axis),
        Op::InstanceNorm(op) => reduce::instance_norm(plan, node, *op),
        Op::LayerNorm(op) => reduce::layer_norm(plan, node, op),
        Op::Conv2d(op) => conv::conv(plan, node, op)?,
        Op::ConvTranspose2d(op) => conv_transpose::lower(plan, node, op)?,
        Op::Pool2d(op) => pooling::lower(plan, node, op),
        Op::Quantize(_) | Op::Dequantize(_) => quantize::lower(plan, node),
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
