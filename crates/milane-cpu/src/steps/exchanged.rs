//! A gate's products with weights that are read where they lie, as when a prompt is read.
//!
//! The kernels compute such an `x·Wᵀ` as `W·xᵀ`, and transpose the sums. A gate does not care about
//! the order of its axes, and the product after it wants its own `x` transposed, so here they stay.

use milane_graph::{Node, Op};
use milane_kernels::MatrixMut;
use milane_kernels::matmul::{Product, WeightLayout, exchanges};

use super::order::Order;
use super::product::{all_rows, linear_weight};
use crate::plan::{Planner, Typed};

/// Lowers a product whose result is left transposed, or says that this does not suit it.
pub(super) fn lower(plan: &mut Planner<'_>, node: &Node) -> bool {
    let (x, y) = (node.input(0), node.output());
    let reader = plan.sole_reader(y).map(|id| &plan.graph.nodes()[id].op);
    let weight = linear_weight(plan, node).filter(|&weight| plan.staged(weight).is_none());
    let (Some(Op::SwiGlu(_)), Some(weight), &[m, n]) = (reader, weight, &plan.shape(y)[..]) else {
        return false;
    };
    let k = plan.shape(x)[1];
    if !exchanges(m, k, n) {
        return false;
    }
    let (precision, element) = (plan.device.product_precision(), plan.best_element(y));
    let (rows, layout) = (
        all_rows(plan, x),
        WeightLayout::new(precision.format(), m, k, false),
    );
    let (packed, weight) = (plan.stage(rows, layout), plan.matrices(weight));
    let slot = Order(vec![1, 0]).write(plan, y, element);
    let work = plan.typed_step(
        [weight.slot, packed].map(Typed::bytes),
        [Typed { slot, element }],
        move |pool, [stored, packed], [out]| {
            Product::new(
                weight.get(stored.bytes, 0),
                layout.forward(packed.bytes),
                precision,
            )
            .run(pool, MatrixMut::new(out, n, m));
        },
    );
    work.name = format!("matmul, transposed [{m} x {k} x {n}]");
    work.flops = 2 * m * k * n;
    true
}
