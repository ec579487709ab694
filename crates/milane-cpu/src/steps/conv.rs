//! Convolutions. They read and write channels-last, whatever layout the graph declares.

use std::sync::Arc;

use bytemuck::cast_slice;
use milane_graph::ops::{Binary, Conv2d, ConvTranspose2d, ImageLayout};
use milane_graph::{Error, Node, Op, Result, Value};
use milane_kernels::matmul::{Activation, Epilogue, Precision, Residual};
use milane_kernels::{ConvShape, Convolution, Element, Matrix, View, Window};

use super::epilogue::activation;
use super::movement::copy;
use super::order::Order;
use super::pooling::{channels_last, windows};
use crate::plan::{Planner, Slot, Strided, Typed};

/// `result = activation(convolution + bias + residual)`.
struct Ending {
    bias: Option<Value>,
    residual: Option<Value>,
    activation: Activation,
    result: Value,
}

impl Ending {
    fn plain(node: &Node) -> Self {
        Self {
            bias: node.optional(2),
            residual: None,
            activation: Activation::Identity,
            result: node.output(),
        }
    }

    /// Absorbs the additions and the activation that follow `node`.
    fn after(plan: &mut Planner<'_>, node: &Node, layout: ImageLayout) -> Result<Self> {
        let (mut ending, shape) = (Self::plain(node), plan.shape(node.output()));
        let mut per_channel = [1; 4];
        per_channel[layout.axes()[1]] = shape[layout.axes()[1]];
        while let Some(id) = plan
            .sole_reader(ending.result)
            .filter(|_| ending.activation == Activation::Identity)
        {
            let reader = &plan.graph.nodes()[id];
            let term = reader
                .inputs()
                .find(|&value| value != ending.result && reader.op == Op::Binary(Binary::Add));
            match (activation(reader), term) {
                (Some(activation), _) => ending.activation = activation,
                (None, Some(term)) if plan.make_ready(term)? => {
                    let own = plan.shape(term);
                    let is_bias = per_channel.ends_with(&own)
                        && plan.count(term) == per_channel.iter().product::<usize>();
                    match (is_bias, ending.bias, ending.residual) {
                        (true, None, _) => ending.bias = Some(term),
                        (_, _, None) if own == shape => ending.residual = Some(term),
                        _ => break,
                    }
                }
                _ => break,
            }
            plan.absorb(id);
            ending.result = reader.output();
        }
        Ok(ending)
    }
}

/// One convolution of a node's input.
struct Pass<'a> {
    node: &'a Node,
    order: &'a Order,
    shape: ConvShape,
    /// f32 values, and their view as `[groups, outputs, height, width, inputs]`.
    filter: (Slot, View),
}

impl Pass<'_> {
    fn add(self, plan: &mut Planner<'_>, ending: &Ending, target: Typed) -> Result<()> {
        let (shape, x, (filter, view)) = (self.shape, self.node.input(0), self.filter);
        let (stored, is_constant) = (plan.view(x).element, plan.known(filter).is_some());
        let kernel = Convolution::new(
            shape,
            stored,
            &view,
            plan.device.product_precision(),
            is_constant,
        );
        let kernel = Arc::new(kernel.ok_or_else(|| {
            Error::NotSupported(format!(
                "{}: one row of the result reads over 2^31 values",
                self.node
            ))
        })?);
        let preparing = Arc::clone(&kernel);
        let filter = plan.derive(
            "pack",
            filter,
            kernel.prepared_bytes(),
            move |pool, filter, prepared| preparing.prepare(pool, cast_slice(filter), prepared),
        );

        let read = |plan: &mut Planner<'_>, value: Value, element: Element| Typed {
            slot: self.order.read(plan, value, element),
            element,
        };
        let residual = ending.residual.map_or(Typed::NONE, |residual| {
            let element = plan.view(residual).element;
            read(plan, residual, element)
        });
        let reads = [
            read(plan, x, kernel.input()),
            Typed::bytes(filter),
            plan.read_typed_as(ending.bias, Element::F32),
            residual,
        ];
        let (activation, method, channels) = (
            ending.activation,
            kernel.method(),
            shape.groups * shape.outputs,
        );
        let work = plan.typed_step(
            reads,
            [target],
            move |pool, [x, filter, bias, residual], [out]| {
                let residual = residual.present().map_or(Residual::None, |all| {
                    Residual::Matrix(Matrix::new(all.floats(), shape.pixels(), channels))
                });
                let epilogue = Epilogue {
                    scale: 1.0,
                    bias: bias.present().map(|bias| bias.values()),
                    residual,
                    activation,
                };
                kernel.run(pool, x.floats(), filter.bytes, &epilogue, out);
            },
        );
        let ([down, across], inputs) = (shape.windows, shape.groups * shape.inputs);
        let sizes = format!(
            "{}x{}/{} [{}x{}, {inputs} to {channels}]",
            down.size, across.size, down.stride, down.output, across.output
        );
        work.name = format!(
            "{} {method} {sizes}{}",
            self.node.op.name(),
            if residual.slot.is_empty() {
                ""
            } else {
                " +residual"
            }
        );
        work.flops = 2 * shape.pixels() * channels * shape.depth();
        Ok(())
    }
}

/// The filter as f32, with its axes and their sizes in the order output, height, width, input.
fn filter(
    plan: &mut Planner<'_>,
    value: Value,
    [o, i, h, w]: [usize; 4],
) -> (Slot, View, [usize; 4]) {
    let (mut strided, shape) = (plan.view(value), plan.shape(value));
    if strided.element != Element::F32 {
        strided = Strided::dense(plan.read_as(value, Element::F32), Element::F32, &shape);
    }
    (
        strided.slot,
        strided.view.permuted(&[o, h, w, i]),
        [o, h, w, i].map(|axis| shape[axis]),
    )
}

/// `view` with a first axis for groups, which lie `size` apart along its `axis`.
fn grouped(mut view: View, axis: usize, size: usize) -> View {
    view.strides.insert(0, view.strides[axis] * size as isize);
    view
}

pub(super) fn conv(plan: &mut Planner<'_>, node: &Node, op: &Conv2d) -> Result<()> {
    let (slot, view, [channels, height, width, inputs]) =
        filter(plan, node.input(1), op.filter_layout.axes());
    let windows = windows(plan, node, op.input_layout, op.sliding, [height, width]);
    let shape = ConvShape {
        images: plan.shape(node.output())[0],
        groups: op.groups,
        inputs,
        outputs: channels / op.groups,
        windows,
    };
    let (ending, order) = (
        Ending::after(plan, node, op.input_layout)?,
        &channels_last(op.input_layout),
    );
    let element = stored_element(plan, ending.result);
    let target = Typed {
        slot: order.write(plan, ending.result, element),
        element,
    };
    Pass {
        node,
        order,
        shape,
        filter: (slot, grouped(view, 0, shape.outputs)),
    }
    .add(plan, &ending, target)
}

/// An image that a dense convolution will round to bf16 is stored so, also for the sum that skips
/// that convolution: memory bounds the layers with few channels.
fn stored_element(plan: &Planner<'_>, image: Value) -> Element {
    let readers = || {
        plan.readers(image)
            .iter()
            .map(|&id| &plan.graph.nodes()[id])
    };
    let multiplies =
        |node: &Node| matches!(node.op, Op::Conv2d(op) if op.groups == 1) && node.input(0) == image;
    let adds = |node: &Node| node.op == Op::Binary(Binary::Add);
    let narrows = plan.device.product_precision() == Precision::Bf16
        && plan.element(image) == Element::F32
        && !plan.is_output(image);
    if narrows && readers().any(multiplies) && readers().all(|node| multiplies(node) || adds(node))
    {
        Element::Bf16
    } else {
        plan.best_element(image)
    }
}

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
pub(super) fn conv_transpose(
    plan: &mut Planner<'_>,
    node: &Node,
    op: &ConvTranspose2d,
) -> Result<()> {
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
            order,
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
