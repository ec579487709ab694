//! RMSNorm, RoPE and SwiGLU, and their gradients.

use milane_graph::ops::{self, Binary};
use milane_graph::{Node, Op, Result, Value};
use milane_kernels::Element::F32;
use milane_kernels::transformer::{self, NormGradients, RmsNorm, Rope};

use super::order::Order;
use super::training::Summed;
use crate::plan::{Planner, Typed};

pub(super) fn rms_norm(plan: &mut Planner<'_>, node: &Node, op: ops::RmsNorm) {
    let reads = [
        plan.read_typed(node.input(0)),
        plan.read_typed_as(node.input(1), F32),
    ];
    let (out, epsilon) = (plan.write_typed(node.output()), op.epsilon as f32);
    plan.typed_step(reads, [out], move |pool, [x, gain], [out]| {
        RmsNorm {
            gain: gain.values(),
            epsilon,
        }
        .run(pool, x.floats(), out);
    });
}

pub(super) fn rms_norm_gradient(
    plan: &mut Planner<'_>,
    node: &Node,
    op: ops::RmsNorm,
) -> Result<()> {
    let (x, dy) = (
        plan.read_typed(node.input(0)),
        plan.read_typed(node.input(2)),
    );
    let gain = plan.read_typed_as(node.input(1), F32);
    let (dx, residual) = absorb_sum(plan, node.output())?;
    let (dx, dgain) = (plan.write_typed(dx), Summed::write(plan, node.outputs[1]));
    let (epsilon, accumulates) = (op.epsilon as f32, dgain.accumulates);
    plan.typed_step(
        [x, gain, dy, residual],
        [dx, dgain.target],
        move |pool, [x, gain, dy, residual], [dx, dgain]| {
            let residual = residual.present().map(|residual| residual.floats());
            let gradients = NormGradients {
                dx,
                residual,
                dgain: dgain.into_f32(),
                accumulates,
            };
            RmsNorm {
                gain: gain.values(),
                epsilon,
            }
            .gradient(pool, x.floats(), dy.floats(), gradients);
        },
    );
    Ok(())
}

/// If `value` is only added to another of its shape, takes that sum into the step being made.
/// Gives the value to store, and the other term.
fn absorb_sum(plan: &mut Planner<'_>, value: Value) -> Result<(Value, Typed)> {
    if let Some(id) = plan.sole_reader(value)
        && let sum = &plan.graph.nodes()[id]
        && sum.op == Op::Binary(Binary::Add)
        && let Some(term) = sum.inputs().find(|&term| term != value)
        && plan.shape(term) == plan.shape(value)
        && plan.make_ready(term)?
    {
        plan.absorb(id);
        return Ok((sum.output(), plan.read_typed(term)));
    }
    Ok((value, Typed::NONE))
}

pub(super) fn rope(plan: &mut Planner<'_>, node: &Node, op: ops::Rope) {
    let (x, shape) = (plan.read_typed(node.input(0)), plan.shape(node.output()));
    let [cos, sin] = [1, 2].map(|slot| plan.read_typed_as(node.input(slot), F32));
    let (out, heads, width) = (plan.write_typed(node.output()), shape[2], shape[3]);
    plan.typed_step([x, cos, sin], [out], move |pool, [x, cos, sin], [out]| {
        Rope {
            heads,
            width,
            cos: cos.values(),
            sin: sin.values(),
            inverse: op.inverse,
        }
        .run(pool, x.floats(), out);
    });
}

pub(super) fn swiglu(plan: &mut Planner<'_>, node: &Node) {
    let (operands, y) = ([0, 1].map(|slot| node.input(slot)), node.output());
    let order = Order::of_first(plan, operands, plan.shape(y).len());
    let reads = operands.map(|value| order.read_typed(plan, value));
    let element = plan.best_element(y);
    let out = Typed {
        slot: order.write(plan, y, element),
        element,
    };
    plan.typed_step(reads, [out], |pool, [gate, up], [out]| {
        transformer::swiglu(pool, gate.floats(), up.floats(), out);
    });
}

pub(super) fn swiglu_gradient(plan: &mut Planner<'_>, node: &Node) {
    let reads = [0, 1, 2].map(|slot| plan.read_typed(node.input(slot)));
    let writes = [0, 1].map(|index| plan.write_typed(node.outputs[index]));
    plan.typed_step(reads, writes, |pool, [gate, up, dy], gradients| {
        transformer::swiglu_gradient(pool, gate.floats(), up.floats(), dy.floats(), gradients);
    });
}
