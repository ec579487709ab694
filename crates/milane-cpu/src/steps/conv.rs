//! Convolutions. They read and write channels-last, whatever layout the graph declares.

use std::sync::Arc;

use bytemuck::cast_slice;
use milane_graph::ops::{Binary, Conv2d, ImageLayout};
use milane_graph::{Error, Node, Op, Result, Value};
use milane_kernels::matmul::{Activation, Epilogue, Precision, Residual};
use milane_kernels::{ConvShape, Convolution, Element, Matrix, View};

use super::epilogue::activation;
use super::order::Order;
use super::pooling::{channels_last, windows};
use crate::plan::{Operand, Planner, Slot, Strided, Typed};
use crate::profile::Work;

/// `result = activation(convolution + bias + residual)`.
pub(super) struct Ending {
    pub bias: Option<Value>,
    residual: Option<Value>,
    activation: Activation,
    result: Value,
}

impl Ending {
    pub fn plain(node: &Node) -> Self {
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
pub(super) struct Pass<'a> {
    pub node: &'a Node,
    pub order: Order,
    pub shape: ConvShape,
    /// f32 values, and their view as `[groups, outputs, height, width, inputs]`.
    pub filter: (Slot, View),
}

/// A convolution whose step can run.
struct Ready {
    kernel: Arc<Convolution>,
    shape: ConvShape,
    activation: Activation,
}

impl Ready {
    fn epilogue<'a>(&self, bias: Operand<'a>, residual: Operand<'a>) -> Epilogue<'a> {
        let matrix =
            |all: Operand<'a>| Matrix::new(all.floats(), self.shape.pixels(), self.channels());
        Epilogue {
            scale: 1.0,
            bias: bias.present().map(Operand::values),
            residual: residual
                .present()
                .map(matrix)
                .map_or(Residual::None, Residual::Matrix),
            activation: self.activation,
        }
    }

    fn channels(&self) -> usize {
        self.shape.groups * self.shape.outputs
    }

    fn work(&self) -> Work {
        let ([down, across], inputs) = (self.shape.windows, self.shape.groups * self.shape.inputs);
        let window = format!(
            "{} {}x{}/{}",
            self.kernel.method(),
            down.size,
            across.size,
            down.stride
        );
        Work {
            name: format!(
                "{window} [{}x{}, {inputs} to {}]",
                down.output,
                across.output,
                self.channels()
            ),
            flops: 2 * self.shape.pixels() * self.channels() * self.shape.depth(),
        }
    }
}

impl<'a> Pass<'a> {
    fn of(plan: &mut Planner<'_>, node: &'a Node, op: &Conv2d) -> Self {
        let (slot, view, [channels, height, width, inputs]) =
            filter(plan, node.input(1), op.filter_layout.axes());
        let shape = ConvShape {
            images: plan.shape(node.output())[0],
            groups: op.groups,
            inputs,
            outputs: channels / op.groups,
            windows: windows(plan, node, op.input_layout, op.sliding, [height, width]),
        };
        Self {
            node,
            order: channels_last(op.input_layout),
            shape,
            filter: (slot, grouped(view, 0, shape.outputs)),
        }
    }

    /// Plans for an input stored as `input`. Gives the prepared filter, the bias and the residual too.
    fn prepare(
        &self,
        plan: &mut Planner<'_>,
        input: Element,
        ending: &Ending,
    ) -> Result<(Ready, [Typed; 3])> {
        let (shape, (filter, view), precision) =
            (self.shape, &self.filter, plan.device.product_precision());
        let too_large = || {
            Error::NotSupported(format!(
                "{}: one row of the result reads over 2^31 values",
                self.node
            ))
        };
        let kernel = Convolution::new(shape, input, view, precision, plan.known(*filter).is_some());
        let kernel = Arc::new(kernel.ok_or_else(too_large)?);
        let preparing = Arc::clone(&kernel);
        let filter = plan.derive(
            "pack",
            *filter,
            kernel.prepared_bytes(),
            move |pool, filter, prepared| preparing.prepare(pool, cast_slice(filter), prepared),
        );
        let residual = ending.residual.map_or(Typed::NONE, |residual| {
            self.order.read_typed(plan, residual)
        });
        let reads = [
            Typed::bytes(filter),
            plan.read_typed_as(ending.bias, Element::F32),
            residual,
        ];
        Ok((
            Ready {
                kernel,
                shape,
                activation: ending.activation,
            },
            reads,
        ))
    }

    fn read(&self, plan: &mut Planner<'_>, image: Value, element: Element) -> Typed {
        Typed {
            slot: self.order.read(plan, image, element),
            element,
        }
    }

    fn write(&self, plan: &mut Planner<'_>, image: Value) -> Typed {
        let element = stored_element(plan, image);
        Typed {
            slot: self.order.write(plan, image, element),
            element,
        }
    }

    pub fn add(self, plan: &mut Planner<'_>, ending: &Ending, target: Typed) -> Result<()> {
        let stored = plan.view(self.node.input(0)).element;
        let (ready, [filter, bias, residual]) = self.prepare(plan, stored, ending)?;
        let (x, Work { name, flops }) = (
            self.read(plan, self.node.input(0), ready.kernel.input()),
            ready.work(),
        );
        let work = plan.typed_step(
            [x, filter, bias, residual],
            [target],
            move |pool, [x, filter, bias, residual], [out]| {
                ready.kernel.run(
                    pool,
                    x.floats(),
                    filter.bytes,
                    &ready.epilogue(bias, residual),
                    out,
                )
            },
        );
        *work = Work {
            name: format!("{} {name}", self.node.op.name()),
            flops,
        };
        Ok(())
    }

    /// One step for this pointwise convolution and the depthwise one that alone reads it.
    fn add_with(self, plan: &mut Planner<'_>, next: Pass<'_>, endings: [Ending; 2]) -> Result<()> {
        let stored = plan.view(self.node.input(0)).element;
        let (first, [a, b, c]) = self.prepare(plan, stored, &endings[0])?;
        let (second, [d, e, f]) = next.prepare(plan, Element::F32, &endings[1])?;
        let (x, target) = (
            self.read(plan, self.node.input(0), stored),
            next.write(plan, endings[1].result),
        );
        let works = [first.work(), second.work()];
        let work = plan.typed_step(
            [x, a, b, c, d, e, f],
            [target],
            move |pool, reads, [out]| {
                let [
                    x,
                    filter,
                    bias,
                    residual,
                    next_filter,
                    next_bias,
                    next_residual,
                ] = reads;
                let epilogues = [
                    &first.epilogue(bias, residual),
                    &second.epilogue(next_bias, next_residual),
                ];
                first.kernel.run_with_depthwise(
                    &second.kernel,
                    pool,
                    x.floats(),
                    [filter.bytes, next_filter.bytes],
                    epilogues,
                    out,
                )
            },
        );
        work.name = format!(
            "conv2d pointwise and {} from {}",
            works[1].name, self.shape.inputs
        );
        work.flops = works[0].flops + works[1].flops;
        Ok(())
    }
}

/// The filter as f32, with its axes and their sizes in the order output, height, width, input.
pub(super) fn filter(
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
pub(super) fn grouped(mut view: View, axis: usize, size: usize) -> View {
    view.strides.insert(0, view.strides[axis] * size as isize);
    view
}

pub(super) fn conv(plan: &mut Planner<'_>, node: &Node, op: &Conv2d) -> Result<()> {
    let (pass, ending) = (
        Pass::of(plan, node, op),
        Ending::after(plan, node, op.input_layout)?,
    );
    if pass.shape.is_pointwise()
        && let Some(next) = absorb_depthwise(plan, ending.result, op.input_layout)?
    {
        let endings = [ending, Ending::after(plan, next.node, op.input_layout)?];
        return pass.add_with(plan, next, endings);
    }
    let target = pass.write(plan, ending.result);
    pass.add(plan, &ending, target)
}

/// The depthwise convolution that alone reads `image`, if it can run now.
fn absorb_depthwise<'g>(
    plan: &mut Planner<'g>,
    image: Value,
    layout: ImageLayout,
) -> Result<Option<Pass<'g>>> {
    let graph = plan.graph;
    let Some((id, node)) = plan.sole_reader(image).map(|id| (id, &graph.nodes()[id])) else {
        return Ok(None);
    };
    let (Op::Conv2d(op), true) = (&node.op, node.input(0) == image) else {
        return Ok(None);
    };
    for value in node.inputs().skip(1) {
        if !plan.make_ready(value)? {
            return Ok(None);
        }
    }
    let next = Pass::of(plan, node, op);
    let fits = op.input_layout == layout && next.shape.is_depthwise();
    Ok(fits.then_some(next).inspect(|_| plan.absorb(id)))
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
