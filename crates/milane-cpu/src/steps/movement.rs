//! Ops that rearrange elements. Most only change a view; the rest copy in the type as stored.

use milane_graph::ops::{self, PadMode};
use milane_graph::{Dim, Node, Op};
use milane_kernels::{Border, Pad, StridedCopy, Triangular, View};

use super::elementwise::broadcast;
use super::order::Order;
use crate::plan::{Planner, Slot, Strided};

/// Expand, transpose, slice or reverse.
pub(super) fn view(plan: &mut Planner<'_>, node: &Node) {
    let (strided, shape) = (plan.view(node.input(0)), plan.shape(node.input(0)));
    let view = strided.view.clone();
    let view = match &node.op {
        Op::Expand(_) => broadcast(&view, &shape, &plan.shape(node.output())),
        Op::Transpose(op) => view.permuted(&op.0),
        Op::Reverse(op) => {
            op.0.iter()
                .fold(view, |view, &axis| view.sliced(axis, shape[axis] - 1, -1))
        }
        Op::Slice(op) => (0..shape.len()).fold(view, |view, axis| {
            // A stride beyond the axis takes one element, as the axis's own length does.
            view.sliced(
                axis,
                op.starts[axis].bound(),
                op.strides[axis].min(shape[axis]) as isize,
            )
        }),
        _ => unreachable!("{node} is no view"),
    };
    plan.alias(node.output(), Strided { view, ..strided });
}

/// Adds a step that copies `from`, of `shape`, into the view `to` of `target`.
pub(super) fn copy(
    plan: &mut Planner<'_>,
    from: &Strided,
    shape: &[usize],
    target: Slot,
    to: &View,
) {
    let copy = StridedCopy::new(from.element.bytes(1), shape, &from.view, to);
    plan.step([from.slot], [target], move |pool, [source], [target]| {
        copy.run(pool, source, target)
    });
}

pub(super) fn tile(plan: &mut Planner<'_>, node: &Node, repetitions: &[usize]) {
    let (mut from, shape) = (plan.view(node.input(0)), plan.shape(node.input(0)));
    // Each axis becomes two: the copies, and the elements of one.
    let split: Vec<usize> = repetitions
        .iter()
        .zip(&shape)
        .flat_map(|(&times, &size)| [times, size])
        .collect();
    from.view.strides = from
        .view
        .strides
        .iter()
        .flat_map(|&stride| [0, stride])
        .collect();
    let target = plan.write_as(node.output(), from.element);
    copy(plan, &from, &split, target, &View::dense(&split));
}

pub(super) fn concat(plan: &mut Planner<'_>, node: &Node, axis: usize) {
    let (graph, element, shape) = (
        plan.graph,
        plan.element(node.output()),
        plan.shape(node.output()),
    );
    let pieces = || node.inputs().filter(|&piece| graph.ty(piece).count() > 0);
    let largest = pieces().max_by_key(|&piece| graph.ty(piece).count());
    let order = Order::of_first(plan, largest, shape.len());
    let (target, mut start) = (order.write(plan, node.output(), element), 0);
    for piece in pieces() {
        let (mut from, own) = (plan.view(piece), plan.shape(piece));
        if from.element != element {
            from = Strided {
                slot: order.read(plan, piece, element),
                element,
                view: order.layout(&own),
            };
        }
        copy(
            plan,
            &from,
            &own,
            target,
            &order.layout(&shape).sliced(axis, start, 1),
        );
        start += own[axis];
    }
}

pub(super) fn pad(plan: &mut Planner<'_>, node: &Node, op: &ops::Pad) {
    let (x, element) = (node.input(0), plan.element(node.output()));
    let border = match op.mode {
        PadMode::Constant(value) => Border::Constant(value.to_bytes(plan.graph.ty(x).dtype)),
        PadMode::Edge => Border::Edge,
        PadMode::Reflection => Border::Reflection,
    };
    let order = Order::of_first(plan, [x], op.beginning.len());
    let widths = |dims: &[Dim]| order.arrange(&dims.iter().map(Dim::bound).collect::<Vec<_>>());
    let shape = order.arrange(&plan.shape(x));
    let pad = Pad::new(
        element.bytes(1),
        &shape,
        &widths(&op.beginning),
        &widths(&op.ending),
        border,
    );
    let (source, target) = (
        order.read(plan, x, element),
        order.write(plan, node.output(), element),
    );
    plan.step([source], [target], move |pool, [source], [target]| {
        pad.run(pool, source, target)
    });
}

pub(super) fn triangular(plan: &mut Planner<'_>, node: &Node, op: ops::Triangular) {
    let (x, shape) = (node.input(0), plan.shape(node.output()));
    let (rows, columns) = (shape[shape.len() - 2], shape[shape.len() - 1]);
    let mask = Triangular {
        width: plan.element(x).bytes(1),
        rows,
        columns,
        upper: op.upper,
        diagonal: op.diagonal.into(),
    };
    let (source, target) = (plan.read(x), plan.write(node.output()));
    plan.step([source], [target], move |pool, [source], [target]| {
        mask.run(pool, source, target)
    });
}
