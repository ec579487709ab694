//! The loss, the optimizer and the norm of a gradient.

use bytemuck::{cast_slice, cast_slice_mut};
use milane_graph::ops::{self, Reduction};
use milane_graph::{Graph, Node, NodeId, Op, Update, Value};
use milane_kernels::Element::{F32, I32};
use milane_kernels::transformer::{self, AdamW, Classifier, CrossEntropy, LossGradients, Trained};

use super::epilogue::adds_in_place;
use super::product::Right;
use crate::form::{Form, floats, floats_mut};
use crate::plan::{Planner, Slot, Strided, Typed};

/// Where a weight's gradient goes, in f32.
pub(super) struct Summed {
    pub target: Typed,
    /// Whether the target is a state, to which the gradient is added.
    pub accumulates: bool,
}

impl Summed {
    /// Absorbs the update that adds `gradient` to a state, if nothing else reads it.
    pub fn write(plan: &mut Planner<'_>, gradient: Value) -> Self {
        let Some(update) = plan
            .sole_reader(gradient)
            .filter(|&id| adds_in_place(plan, id))
        else {
            return Self {
                target: plan.write_f32_if_needed(gradient),
                accumulates: false,
            };
        };
        plan.absorb(update);
        let slot = plan.update(&plan.graph.nodes()[update]);
        Self {
            target: Typed { slot, element: F32 },
            accumulates: true,
        }
    }
}

/// The loss, with its gradients if the node has them.
pub(super) fn cross_entropy(plan: &mut Planner<'_>, node: &Node) {
    let (hidden, classifier) = (plan.read_typed(node.input(0)), node.input(1));
    let (targets, weights) = (
        plan.read_as(node.input(2), I32),
        plan.read_as(node.input(3), F32),
    );
    let (rows, shape) = (plan.count(node.input(2)), plan.shape(classifier));
    let precision = plan.device.product_precision();
    let dhidden = node
        .outputs
        .get(1)
        .filter(|&&value| plan.is_needed(value))
        .copied();
    let forward = Right::new(plan, classifier, true, &[]);
    let backward = dhidden.map(|_| Right::new(plan, classifier, false, &[]));
    let loss = plan.write_as(node.output(), F32);
    let dhidden = dhidden.map_or(Typed::NONE, |value| plan.write_typed(value));
    let Summed {
        target: dclassifier,
        accumulates,
    } = match node.outputs.get(2) {
        Some(&value) => Summed::write(plan, value),
        None => Summed {
            target: Typed::NONE,
            accumulates: false,
        },
    };
    let products = [loss, dhidden.slot, dclassifier.slot]
        .iter()
        .filter(|slot| !slot.is_empty())
        .count();
    let workspace = plan.temp(if products > 1 {
        CrossEntropy::workspace_bytes(rows, shape[0], precision)
    } else {
        0
    });
    let reads = [
        hidden.slot,
        forward.slot(),
        backward.as_ref().map_or(Slot::NONE, Right::slot),
        targets,
        weights,
    ];
    let writes = [loss, dhidden.slot, dclassifier.slot, workspace];
    let work = plan.step(
        reads,
        writes,
        move |pool,
              [x, transposed, plain, targets, weights],
              [loss, dx, dclassifier, workspace]| {
            let classifier = Classifier {
                forward: forward.get(transposed, 0),
                backward: backward.as_ref().map(|it| it.get(plain, 0)),
            };
            let kernel = CrossEntropy {
                hidden: floats(hidden.element, x),
                classifier,
                targets: cast_slice(targets),
                weights: cast_slice(weights),
                precision,
            };
            let gradients = LossGradients {
                dhidden: floats_mut(dhidden.element, dx),
                dclassifier: cast_slice_mut(dclassifier),
                accumulates,
            };
            cast_slice_mut(loss)[0] = kernel.run(pool, gradients, workspace);
        },
    );
    work.flops = 2 * products * rows * shape[0] * shape[1];
}

/// The update that makes `result` the new value of a state, for each state that it goes to.
fn settings_of(graph: &Graph, result: Value) -> impl Iterator<Item = NodeId> {
    let sets = move |node: &Node| node.op == Op::Update(Update::Set) && node.input(1) == result;
    (graph.source(result)..graph.nodes().len()).filter(move |&id| sets(&graph.nodes()[id]))
}

/// One pass that changes the weight and its moments in place. Each that is not a state which the
/// graph then sets to the result is copied first.
pub(super) fn adamw(plan: &mut Planner<'_>, node: &Node, id: NodeId, op: ops::AdamW) {
    let graph = plan.graph;
    let reads = [1, 4].map(|slot| plan.read_as(node.input(slot), F32));
    let [master, first, second] = [(0, 0), (2, 1), (3, 2)].map(|(slot, index)| {
        let (old, new) = (node.input(slot), node.outputs[index]);
        let in_place = settings_of(graph, new).find(|&update| {
            let set = &graph.nodes()[update];
            set.input(0) == old
                && *plan.readers(old) == [id, update]
                && plan.readers(set.output()).is_empty()
                && plan.updated_form(set) == Form::Dense(F32)
        });
        let target = match in_place {
            Some(update) => {
                plan.absorb(update);
                plan.update(&graph.nodes()[update])
            }
            None => {
                let (source, target) = (
                    plan.read_as(old, F32),
                    plan.temp(F32.bytes(plan.count(old))),
                );
                plan.step([source], [target], |_, [source], [target]| {
                    target.copy_from_slice(source)
                });
                target
            }
        };
        let strided = Strided::dense(target, F32, &plan.shape(new));
        plan.alias(new, strided);
        target
    });
    let staging = settings_of(graph, node.output()).find_map(|update| {
        let set = &graph.nodes()[update];
        match (!plan.is_done(update) && plan.can_update_now(update))
            .then(|| plan.updated_form(set))?
        {
            Form::Staged(layout) => Some((update, layout)),
            _ => None,
        }
    });
    let staged = staging.map_or(Slot::NONE, |(update, _)| {
        plan.absorb(update);
        plan.update(&graph.nodes()[update])
    });
    plan.step(
        reads,
        [master, first, second, staged],
        move |pool, [gradient, step], [master, first, second, staged]| {
            let &[
                rate,
                weight_decay,
                factor,
                first_correction,
                second_correction,
            ] = cast_slice(step)
            else {
                unreachable!("a step has five settings");
            };
            let kernel = AdamW {
                betas: [op.beta1, op.beta2],
                epsilon: op.epsilon as f32,
                rate,
                weight_decay,
                factor,
                corrections: [first_correction, second_correction],
            };
            let trained = Trained {
                master: cast_slice_mut(master),
                moments: [first, second].map(cast_slice_mut),
                staged: staging.map(|(_, layout)| (layout, staged)),
            };
            kernel.run(pool, cast_slice(gradient), trained);
        },
    );
}

/// Whether the node sums the squares of a whole f32 tensor, as the norm of a gradient does.
pub(super) fn is_sum_of_squares(plan: &Planner<'_>, node: &Node, op: &ops::Reduce) -> bool {
    op.kind == Reduction::SumSquare
        && plan.count(node.output()) == 1
        && plan.element(node.output()) == F32
}

pub(super) fn sum_of_squares(plan: &mut Planner<'_>, node: &Node) {
    let (values, sum) = (plan.read(node.input(0)), plan.write(node.output()));
    plan.step([values], [sum], |pool, [values], [sum]| {
        cast_slice_mut(sum)[0] = transformer::sum_of_squares(pool, cast_slice(values));
    });
}
