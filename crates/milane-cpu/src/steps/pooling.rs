//! Pooling, in whichever of the two image layouts its operand has.

use milane_graph::Node;
use milane_graph::ops::{self, ImageLayout, Pool2d, Sliding};
use milane_kernels::{Pooling, Reduction, Statistic, Window};

use super::elementwise::same_names;
use super::index::store;
use super::order::Order;
use super::reduce::reduce_axes;
use crate::plan::{Planner, Strided};

/// The order batch, height, width, channel.
pub(super) fn channels_last(layout: ImageLayout) -> Order {
    let [batch, channel, height, width] = layout.axes();
    Order(vec![batch, height, width, channel])
}

/// The windows down and across, between the node's first operand and its result.
pub(super) fn windows(
    plan: &Planner<'_>,
    node: &Node,
    layout: ImageLayout,
    sliding: Sliding,
    sizes: [usize; 2],
) -> [Window; 2] {
    let (input, output) = (plan.shape(node.input(0)), plan.shape(node.output()));
    [0, 1].map(|side| Window {
        input: input[layout.axes()[2 + side]],
        output: output[layout.axes()[2 + side]],
        size: sizes[side],
        stride: sliding.strides[side],
        dilation: sliding.dilations[side],
        pad: sliding.padding[2 * side] as isize,
    })
}

pub(super) fn lower(plan: &mut Planner<'_>, node: &Node, Pool2d { kind, options }: &Pool2d) {
    let (x, y, shape) = (node.input(0), node.output(), plan.shape(node.input(0)));
    let [_, channel, height, width] = options.layout.axes();
    let windows = windows(
        plan,
        node,
        options.layout,
        options.sliding,
        options.window.unwrap_or([shape[height], shape[width]]),
    );
    let statistic = same_names!(kind, Pooling => Statistic: Average L2 Max;);
    let is_global = |window: &Window| {
        (window.output, window.size, window.dilation, window.pad) == (1, window.input, 1, 0)
    };
    if windows.iter().all(is_global) && plan.count(x) > 0 {
        let kind = match statistic {
            Statistic::Average => Reduction::Mean,
            Statistic::L2 => Reduction::L2,
            Statistic::Max => Reduction::Max,
        };
        return reduce_axes(plan, node, kind, &[height, width]);
    }
    let lying = Order::of_first(plan, [x], 4);
    let (order, channels) = match lying.place(channel) < lying.place(width) {
        true => (Order(options.layout.axes().into()), 1),
        false => (channels_last(options.layout), shape[channel]),
    };
    let element = plan.element(x).computed_as();
    let pooling = Pooling {
        statistic,
        element,
        channels,
        windows,
    };
    let (source, slot) = (
        order.read(plan, x, element),
        plan.temp(element.bytes(plan.count(y))),
    );
    plan.step([source], [slot], move |pool, [source], [target]| {
        pooling.run(pool, source, target)
    });
    store(
        plan,
        y,
        Strided {
            slot,
            element,
            view: order.layout(&plan.shape(y)),
        },
    );
}
