//! Reductions, scans and normalizations, each in the order in which its operand lies.

use bytemuck::{cast_slice, cast_slice_mut};
use milane_graph::{Graph, Node, Number, Op, Value, ops};
use milane_kernels::{
    Along, ArgExtreme, CumulativeSum, Element::F32, LayerNorm, Reduce, Reduction,
};

use super::elementwise::same_names;
use super::order::Order;
use crate::plan::{Operand, Planner, Typed};

/// The order of the node's first operand, and that operand seen from `axis`.
fn along(plan: &mut Planner<'_>, node: &Node, axis: usize) -> (Order, Along) {
    let shape = plan.shape(node.input(0));
    let order = Order::of_first(plan, [node.input(0)], shape.len());
    let along = Along::new(&order.arrange(&shape), order.place(axis));
    (order, along)
}

pub(super) fn reduce(plan: &mut Planner<'_>, node: &Node, op: &ops::Reduce) {
    let kind = same_names!(op.kind, Reduction => Reduction: L1 L2 LogSum LogSumExp Max Mean Min Product Sum SumSquare;);
    reduce_axes(plan, node, kind, &op.axes);
}

/// Reduces `axes` of the node's operand. Its result has them with length 1, or not at all.
pub(super) fn reduce_axes(plan: &mut Planner<'_>, node: &Node, kind: Reduction, axes: &[usize]) {
    let (x, y) = (node.input(0), node.output());
    let (shape, element) = (plan.shape(x), plan.element(x));
    if plan.count(x) == 0 && matches!(kind, Reduction::Max | Reduction::Min) {
        // The kernel starts from the limits of the wider type in which it computes.
        let limit = if kind == Reduction::Max {
            f64::NEG_INFINITY
        } else {
            f64::INFINITY
        };
        let (limit, target) = (
            Number::from(limit).to_bytes(plan.graph.ty(y).dtype),
            plan.write(y),
        );
        plan.step([], [target], move |_, [], [target]| {
            target
                .chunks_exact_mut(limit.len())
                .for_each(|each| each.copy_from_slice(&limit))
        });
        return;
    }
    let order = Order::of_first(plan, [x], shape.len());
    let places: Vec<usize> = axes.iter().map(|&axis| order.place(axis)).collect();
    let reduce = Reduce::new(kind, element, &order.arrange(&shape), &places);
    let (source, target) = (
        order.read(plan, x, element),
        reduced(plan, order, axes, y).write(plan, y, element),
    );
    plan.step([source], [target], move |pool, [source], [target]| {
        reduce.run(pool, source, target)
    });
}

fn reduced(plan: &Planner<'_>, order: Order, axes: &[usize], result: Value) -> Order {
    if plan.shape(result).len() == order.0.len() {
        order
    } else {
        order.without(axes)
    }
}

pub(super) fn arg_extreme(plan: &mut Planner<'_>, node: &Node, op: ops::ArgExtreme) {
    let (x, y, (order, along)) = (node.input(0), node.output(), along(plan, node, op.axis));
    let (element, index) = (plan.element(x), plan.element(y));
    let search = ArgExtreme::new(
        if op.greatest {
            Reduction::Max
        } else {
            Reduction::Min
        },
        element,
        along,
        index,
    );
    let (source, target) = (
        order.read(plan, x, element),
        reduced(plan, order, &[op.axis], y).write(plan, y, index),
    );
    plan.step([source], [target], move |pool, [source], [target]| {
        search.run(pool, source, target)
    });
}

pub(super) fn cumulative_sum(plan: &mut Planner<'_>, node: &Node, op: ops::CumulativeSum) {
    let (element, (order, along)) = (plan.element(node.output()), along(plan, node, op.axis));
    let scan = CumulativeSum {
        element,
        along,
        exclusive: op.exclusive,
        reversed: op.reversed,
    };
    let (source, target) = (
        order.read(plan, node.input(0), element),
        order.write(plan, node.output(), element),
    );
    plan.step([source], [target], move |pool, [source], [target]| {
        scan.run(pool, source, target)
    });
}

pub(super) fn softmax(plan: &mut Planner<'_>, node: &Node, axis: usize) {
    let (order, along) = along(plan, node, axis);
    let (source, target) = (
        order.read(plan, node.input(0), F32),
        order.write(plan, node.output(), F32),
    );
    plan.step([source], [target], move |pool, [x], [y]| {
        milane_kernels::softmax(pool, along, cast_slice(x), cast_slice_mut(y))
    });
}

/// Whether the node is a layer norm over its last axes, in their order.
pub(super) fn normalizes_rows(graph: &Graph, node: &Node) -> bool {
    let Op::LayerNorm(op) = &node.op else {
        return false;
    };
    let rank = graph.ty(node.output()).rank();
    let axes = op.axes(rank);
    (rank - axes.len()..rank).eq(axes)
}

pub(super) fn layer_norm(plan: &mut Planner<'_>, node: &Node, op: &ops::LayerNorm) {
    let shape = plan.shape(node.output());
    let len = op
        .axes(shape.len())
        .iter()
        .map(|&axis| shape[axis])
        .product();
    normalize(
        plan,
        node,
        Order::row_major(shape.len()),
        len,
        op.epsilon,
        false,
    );
}

/// Each channel of each image is a row.
pub(super) fn instance_norm(plan: &mut Planner<'_>, node: &Node, op: ops::InstanceNorm) {
    let order = Order(op.layout.axes().into());
    let len = order.arrange(&plan.shape(node.output()))[2..]
        .iter()
        .product();
    normalize(plan, node, order, len, op.epsilon, true);
}

fn normalize(
    plan: &mut Planner<'_>,
    node: &Node,
    order: Order,
    len: usize,
    epsilon: f64,
    by_row: bool,
) {
    let x = Typed::bytes(order.read(plan, node.input(0), F32));
    let [scale, bias] = [1, 2].map(|slot| plan.read_typed_as(node.optional(slot), F32));
    let (element, epsilon) = (plan.best_element(node.output()), epsilon as f32);
    let target = Typed {
        slot: order.write(plan, node.output(), element),
        element,
    };
    plan.typed_step(
        [x, scale, bias],
        [target],
        move |pool, [x, scale, bias], [y]| {
            let [scale, bias] = [scale, bias].map(|it| it.present().map(Operand::values));
            LayerNorm {
                len,
                epsilon,
                by_row,
                scale,
                bias,
            }
            .run(pool, x.values(), y);
        },
    );
}
