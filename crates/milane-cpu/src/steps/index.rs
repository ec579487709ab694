//! Gathers and scatters.

use milane_graph::{Node, Value};
use milane_kernels::{Along, Element, ElementIndex, Scatter, SliceIndex, View};

use super::movement::copy;
use super::order::Order;
use crate::plan::{Planner, Slot, Strided};

pub(super) fn gather(plan: &mut Planner<'_>, node: &Node, axis: usize) {
    let (x, indices, y) = (node.input(0), node.input(1), node.output());
    let (shape, rank, element) = (plan.shape(x), plan.shape(y).len(), plan.view(x).element);
    let order = Order::of_first(plan, (rank == shape.len()).then_some(x), shape.len());
    let Along { outer, len, inner } = Along::new(&order.arrange(&shape), order.place(axis));
    let index = SliceIndex {
        element,
        index: plan.element(indices),
        outer,
        sizes: vec![len],
        inner,
        count: plan.count(indices),
    };
    let table = order.read(plan, x, element);
    let reads = [plan.unaligned(table), plan.read(indices)];
    let picks = if rank == shape.len() {
        order.write(plan, y, element)
    } else {
        plan.write_as(y, element)
    };
    plan.step(reads, [picks], move |pool, [table, indices], [picks]| {
        index.gather(pool, table, indices, picks)
    });
}

pub(super) fn gather_nd(plan: &mut Planner<'_>, node: &Node) {
    let element = plan.view(node.input(0)).element;
    let index = slice_index(plan, node, element);
    let (reads, picks) = (
        [
            plan.read_as(node.input(0), element),
            plan.read(node.input(1)),
        ],
        plan.write_as(node.output(), element),
    );
    plan.step(reads, [picks], move |pool, [table, indices], [picks]| {
        index.gather(pool, table, indices, picks)
    });
}

pub(super) fn gather_elements(plan: &mut Planner<'_>, node: &Node, axis: usize) {
    let element = plan.view(node.input(0)).element;
    let index = element_index(plan, node, axis, element);
    let (reads, picks) = (
        [
            plan.read_as(node.input(0), element),
            plan.read(node.input(1)),
        ],
        plan.write_as(node.output(), element),
    );
    plan.step(reads, [picks], move |pool, [table, indices], [picks]| {
        index.gather(pool, table, indices, picks)
    });
}

/// `scatterElements` along an axis, or `scatterND` with none.
pub(super) fn scatter(plan: &mut Planner<'_>, node: &Node, axis: Option<usize>, add: bool) {
    let (y, declared) = (node.output(), plan.element(node.output()));
    let (how, element) = if add {
        (Scatter::Add, declared.computed_as())
    } else {
        (Scatter::Set, declared)
    };
    let table = copy_of(plan, node.input(0), element);
    let reads = [
        plan.read_as(node.input(2), element),
        plan.read(node.input(1)),
    ];
    match axis {
        Some(axis) => {
            let index = element_index(plan, node, axis, element);
            plan.step(reads, [table], move |pool, [picks, indices], [table]| {
                index.scatter(pool, how, picks, indices, table)
            })
        }
        None => {
            let index = slice_index(plan, node, element);
            plan.step(reads, [table], move |pool, [picks, indices], [table]| {
                index.scatter(pool, how, picks, indices, table)
            })
        }
    };
    store(plan, y, Strided::dense(table, element, &plan.shape(y)));
}

/// Makes `result`, which has no gaps, the value `y`. Only floats may be stored wider than declared.
pub(super) fn store(plan: &mut Planner<'_>, y: Value, result: Strided) {
    let (declared, view) = (plan.element(y), result.view.clone());
    plan.alias(y, result);
    if !declared.is_float() {
        let slot = plan.read_in(y, declared, &view);
        plan.alias(
            y,
            Strided {
                slot,
                element: declared,
                view,
            },
        );
    }
}

/// A row-major copy of `value` that may be changed.
fn copy_of(plan: &mut Planner<'_>, value: Value, element: Element) -> Slot {
    let (mut from, shape) = (plan.view(value), plan.shape(value));
    if from.element != element {
        from = Strided::dense(plan.read_as(value, element), element, &shape);
    }
    let target = plan.temp(element.bytes(plan.count(value)));
    copy(plan, &from, &shape, target, &View::dense(&shape));
    target
}

fn slice_index(plan: &Planner<'_>, node: &Node, element: Element) -> SliceIndex {
    let (shape, mut tuples) = (plan.shape(node.input(0)), plan.shape(node.input(1)));
    let (sizes, slice) = shape.split_at(tuples.pop().unwrap_or_default());
    let (inner, count) = (slice.iter().product(), tuples.iter().product());
    SliceIndex {
        element,
        index: plan.element(node.input(1)),
        outer: 1,
        sizes: sizes.to_vec(),
        inner,
        count,
    }
}

fn element_index(plan: &Planner<'_>, node: &Node, axis: usize, element: Element) -> ElementIndex {
    let (table, indices) = (Along::new(&plan.shape(node.input(0)), axis), node.input(1));
    ElementIndex {
        element,
        index: plan.element(indices),
        table,
        count: plan.shape(indices)[axis],
    }
}
