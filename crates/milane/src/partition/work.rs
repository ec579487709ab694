//! What a node costs.

use milane_graph::Node;
use milane_graph::ops::FilterLayout;

use crate::{Costs, Graph, Op};

/// What the CPU is planned with: the published rate of an M4's matrix units, and the rate of a
/// converting pass over memory. They are fixed, so that a graph is always cut in the same places.
pub(super) const HOST: Costs = Costs {
    dispatch_seconds: 0.0,
    flops_per_second: 1.5e12,
    bytes_per_second: 30e9,
};

/// The multiplications and additions in a node's products.
pub(super) fn flops(graph: &Graph, node: &Node) -> u64 {
    let sizes = |slot| graph.ty(node.input(slot)).sizes();
    let count = |slot| graph.ty(node.input(slot)).count() as u64;
    let result = graph.ty(node.output()).count() as u64;
    let inner = |transposed: bool| {
        sizes(0)
            .iter()
            .rev()
            .nth(transposed.into())
            .map_or(0, |&size| size as u64)
    };
    let per_output_channel =
        |layout: FilterLayout| count(1) / sizes(1)[layout.axes()[0]].max(1) as u64;
    2 * match &node.op {
        Op::MatMul(op) => result * inner(op.transpose_a),
        Op::Gemm(op) => result * inner(op.transpose_a),
        Op::Conv2d(op) => result * per_output_channel(op.filter_layout),
        Op::Attention(_) => (count(0) + result) * sizes(1)[1] as u64,
        Op::AttentionGrad(_) => (2 * count(0) + 3 * count(3)) * sizes(4)[1] as u64,
        Op::CrossEntropy(_) => count(1) * count(2),
        Op::CrossEntropyGrad(_) => 3 * count(1) * count(2),
        _ => 0,
    }
}
