//! Transposed convolutions, as one plain convolution for each phase of the stride.

use milane_graph::ops::ConvTranspose2d;
use milane_graph::{Node, Result, Value};
use milane_kernels::{ConvShape, Element, View, Window};

use super::conv::{Ending, Pass, filter, grouped};
use super::movement::copy;
use super::pooling::{channels_last, windows};
use crate::plan::{Planner, Slot, Strided, Typed};

/// The outputs `first`, `first + stride`, .. of one axis of a transposed convolution. They use the
/// taps `last_tap`, `last_tap - tap_step`, .. and are a plain convolution with those.
struct Phase {
    first: usize,
    last_tap: usize,
    tap_step: usize,
    window: Window,
}

/// The phases that have any tap and any output.
fn phases(
    Window {
        input,
        output,
        size,
        stride,
        dilation,
        pad,
    }: Window,
) -> Vec<Phase> {
    let (mut common, mut rest) = (stride, dilation);
    while rest > 0 {
        (common, rest) = (rest, common % rest);
    }
    let tap_step = stride / common;
    let phase = |first_tap: usize| {
        let taps = (size - first_tap).div_ceil(tap_step);
        let last_tap = first_tap + (taps - 1) * tap_step;
        // Input 0 and the last tap add to output `reach`.
        let reach = (last_tap * dilation) as isize - pad;
        let (first, pad) = (
            reach.rem_euclid(stride as isize) as usize,
            reach.div_euclid(stride as isize),
        );
        let output = output.saturating_sub(first).div_ceil(stride);
        let window = Window {
            input,
            output,
            size: taps,
            stride: 1,
            dilation: dilation / common,
            pad,
        };
        (output > 0).then_some(Phase {
            first,
            last_tap,
            tap_step,
            window,
        })
    };
    (0..size.min(tap_step)).filter_map(phase).collect()
}

/// One convolution for each phase, so that no product is with an inserted zero.
pub(super) fn lower(plan: &mut Planner<'_>, node: &Node, op: &ConvTranspose2d) -> Result<()> {
    let (slot, view, [outputs, height, width, channels]) =
        filter(plan, node.input(1), op.filter_layout.axes());
    let (windows, order) = (
        windows(plan, node, op.input_layout, op.sliding, [height, width]),
        &channels_last(op.input_layout),
    );
    let (y, ending, groups) = (node.output(), Ending::plain(node), op.groups);
    let (sizes, view) = (
        order.arrange(&plan.shape(y)),
        grouped(view, 3, channels / groups),
    );
    let (target, [downs, acrosses]) = (order.write(plan, y, Element::F32), windows.map(phases));
    let covered = |phases: &[Phase]| {
        phases
            .iter()
            .map(|phase| phase.window.output)
            .sum::<usize>()
    };
    if [covered(&downs), covered(&acrosses)] != sizes[1..3] {
        fill_with_bias(plan, ending.bias, &sizes, target);
    }
    for (down, across) in downs
        .iter()
        .flat_map(|down| acrosses.iter().map(move |across| (down, across)))
    {
        let shape = ConvShape {
            images: sizes[0],
            groups,
            inputs: channels / groups,
            outputs,
            windows: [down.window, across.window],
        };
        let flip = |view: View, axis, phase: &Phase| {
            view.sliced(axis, phase.last_tap, -(phase.tap_step as isize))
        };
        let pass = Pass {
            node,
            order: order.clone(),
            shape,
            filter: (slot, flip(flip(view.clone(), 2, down), 3, across)),
        };
        let own = [sizes[0], down.window.output, across.window.output, sizes[3]];
        let part = if own[..] == sizes {
            target
        } else {
            plan.temp(Element::F32.bytes(own.iter().product()))
        };
        pass.add(
            plan,
            &ending,
            Typed {
                slot: part,
                element: Element::F32,
            },
        )?;
        if part != target {
            let to = View::dense(&sizes)
                .sliced(1, down.first, windows[0].stride as isize)
                .sliced(2, across.first, windows[1].stride as isize);
            copy(
                plan,
                &Strided::dense(part, Element::F32, &own),
                &own,
                target,
                &to,
            );
        }
    }
    Ok(())
}

/// Fills a channels-last f32 image of `sizes` with the bias, or with zeros.
fn fill_with_bias(plan: &mut Planner<'_>, bias: Option<Value>, sizes: &[usize], target: Slot) {
    let Some(bias) = bias else {
        plan.step([], [target], |_, [], [target]| target.fill(0));
        return;
    };
    let from = Strided {
        slot: plan.read_as(bias, Element::F32),
        element: Element::F32,
        view: View::broadcast(&sizes[3..], sizes),
    };
    copy(plan, &from, sizes, target, &View::dense(sizes));
}
