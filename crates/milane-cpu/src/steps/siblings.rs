//! Products of the same few rows with several weights, as one step.
//!
//! While decoding, each is a few microseconds of work, and threads would spend as long meeting
//! between them.

use milane_graph::{Node, NodeId, Op};
use milane_kernels::matmul::{FEW_ROWS, side_by_side};

use super::epilogue::activation;
use super::product::{Right, all_rows, linear_weight};
use crate::plan::{Planner, Slot, Typed};

/// As many as attention's queries, keys and values.
const MOST: usize = 3;

/// Lowers a product together with its siblings, or says that it has none.
pub(super) fn lower(plan: &mut Planner<'_>, first: NodeId) -> bool {
    let nodes = plan.graph.nodes();
    let a = nodes[first].input(0);
    let later = plan
        .readers(a)
        .iter()
        .copied()
        .filter(|&id| !plan.is_done(id));
    let suits = |&id: &NodeId| is_bare_layer(plan, &nodes[id]) && nodes[id].input(0) == a;
    let ids: Vec<_> = [first]
        .into_iter()
        .chain(later)
        .filter(suits)
        .take(MOST)
        .collect();
    if ids.len() < 2 || ids[0] != first {
        return false;
    }
    let left = all_rows(plan, a);
    let (mut reads, mut writes) = ([Typed::bytes(Slot::NONE); 1 + MOST], [Typed::NONE; MOST]);
    reads[0] = Typed::bytes(left.slot);
    let (mut rights, mut columns) = (Vec::new(), 0);
    for (index, &id) in ids.iter().enumerate() {
        plan.absorb(id);
        let right = Right::new(plan, nodes[id].input(1), true, &[]);
        reads[1 + index] = Typed::bytes(right.slot());
        writes[index] = plan.write_typed(nodes[id].output());
        columns += plan.shape(nodes[id].input(1))[0];
        rights.push(right);
    }
    let (m, k, precision) = (left.rows, left.columns, plan.device.product_precision());
    let work = plan.typed_step(reads, writes, move |pool, [a, weights @ ..], outs| {
        let factors =
            std::array::from_fn(|index| Some(rights.get(index)?.get(weights[index].bytes, 0)));
        side_by_side(pool, left.get(a.bytes, 0), precision, factors, outs);
    });
    work.name = format!("{} matmuls [{m} x {k} x {columns}]", ids.len());
    work.flops = 2 * m * k * columns;
    true
}

/// Whether `node` is `a·Wᵀ` for a few rows and a given weight, with nothing to absorb after it.
fn is_bare_layer(plan: &Planner<'_>, node: &Node) -> bool {
    let Some(weight) = linear_weight(plan, node) else {
        return false;
    };
    let next = plan
        .sole_reader(node.output())
        .map(|id| &plan.graph.nodes()[id]);
    let has_epilogue =
        next.is_some_and(|next| matches!(next.op, Op::Binary(_)) || activation(next).is_some());
    plan.count(node.input(0)) <= FEW_ROWS * plan.shape(weight)[1] && !has_epilogue
}
