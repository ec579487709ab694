//! Changes to state.

use bytemuck::cast_slice;
use milane_graph::{Node, Update};
use milane_kernels::{Binary, ChainBuilder, Element, RowUpdate};

use crate::form::Form;
use crate::plan::{Matrices, Planner, Slot, Strided};

pub(super) fn lower(plan: &mut Planner<'_>, node: &Node, how: Update) {
    let form = plan.updated_form(node);
    if how == Update::Set {
        let contents = plan.read_form(node.input(1), form);
        return plan.replace_state(node, contents);
    }
    match form {
        Form::Dense(element) => {
            let state = plan.update(node);
            change(plan, node, how, state, element);
        }
        Form::Staged(layout) => {
            let before = plan.view(node.input(0));
            let after = Strided {
                slot: plan.duplicate(before.slot),
                ..before
            };
            change(plan, node, how, after.slot, after.element);
            let matrix = Matrices::of(&after, &plan.shape(node.output())).expect("it is row-major");
            let contents = plan.stage(matrix, layout);
            plan.replace_state(node, contents);
        }
    }
}

/// Applies the update to `state`, which is row-major and holds `element`s.
fn change(plan: &mut Planner<'_>, node: &Node, how: Update, state: Slot, element: Element) {
    let value = node.input(1);
    if how == Update::Add {
        let (addend, declared) = (plan.view(value), plan.element(value));
        let mut builder = ChainBuilder::new(&plan.shape(value));
        let operands = [
            builder.previous(0, element),
            builder.input(0, addend.element, addend.view),
        ];
        let [before, change] = operands.map(|operand| builder.cast(operand, declared));
        let sum = builder.binary(Binary::Add, before, change);
        let after = builder.cast(sum, element);
        let chain = builder.finish(&[after]);
        plan.step_many(&[addend.slot], &[state], move |pool, reads, writes| {
            chain.run(pool, reads, writes)
        });
    } else if plan.count(value) > 0 {
        let row_len = plan.count(value) / plan.count(node.input(2));
        let update = RowUpdate {
            element,
            row_len,
            adds: how == Update::AddRows,
        };
        let reads = [plan.read_as(value, element), plan.read(node.input(2))];
        plan.step(reads, [state], move |pool, [value, rows], [state]| {
            update.run(pool, value, cast_slice(rows), state)
        });
    }
}
