//! Convolutions of one or more spatial axes, on the graph's two-dimensional ones.

use milane_graph::ops::{Conv2d, ConvTranspose2d, PadMode};
use milane_graph::{Dim, Operand, Result};

use super::Converter::One;
use super::Family;
use super::support::{Shaping, fold};
use super::window::{self, Window};
use crate::node::{Node, fixed, value};

pub(super) const OPS: Family = &[
    (
        "Conv",
        One(|n| convolve(n, n.x()?, n.input(1)?, n.optional(2))),
    ),
    ("ConvTranspose", One(transposed)),
];

/// Each tap along an axis beyond the last two is a convolution of its own.
const MAX_OUTER_TAPS: usize = 1024;

/// A two-dimensional op on an image and a filter, with the windows for their last two axes.
type Planar<'a, 'b> = &'a dyn Fn(Operand<'b>, Operand<'b>, [Window; 2]) -> Result<Operand<'b>>;

fn kernel_sizes(n: &Node<'_, '_>, x: Operand<'_>, filter: Operand<'_>) -> Result<Vec<i64>> {
    require!(
        x.rank() == filter.rank(),
        "{} and {} must have one rank",
        x.ty(),
        filter.ty()
    );
    let sizes = filter.dims_from(3)?[2..]
        .iter()
        .map(value)
        .collect::<Result<Vec<_>>>()?;
    require!(
        n.ints("kernel_shape")?.is_none_or(|it| it == sizes),
        "kernel_shape disagrees with {}",
        filter.ty()
    );
    let outer = sizes.iter().rev().skip(2).product::<i64>();
    require!(
        outer <= MAX_OUTER_TAPS as i64,
        "the kernel is {outer} deep, above the limit of {MAX_OUTER_TAPS}"
    );
    Ok(sizes)
}

pub(super) fn convolve<'b>(
    n: &Node<'_, 'b>,
    x: Operand<'b>,
    filter: Operand<'b>,
    bias: Option<Operand<'b>>,
) -> Result<Operand<'b>> {
    let windows = window::windows(n, &kernel_sizes(n, x, filter)?, &x.dims()[2..])?;
    let (groups, fused) = (n.count("group", Some(1))?, bias.filter(|_| x.rank() <= 4));
    let planar = |x: Operand<'b>, filter, windows| {
        x.conv2d(
            filter,
            fused,
            Conv2d {
                sliding: window::sliding(windows),
                groups,
                ..Conv2d::default()
            },
        )
    };
    with_bias(
        by_planes(x, filter, &windows, &planar)?,
        bias.filter(|_| fused.is_none()),
    )
}

fn with_bias<'b>(y: Operand<'b>, bias: Option<Operand<'b>>) -> Result<Operand<'b>> {
    bias.map_or(Ok(y), |bias| y + bias.lying_along(1, y.rank()))
}

/// Adds a height to one spatial axis, and sums over the taps of any before the last two.
fn by_planes<'b>(
    x: Operand<'b>,
    filter: Operand<'b>,
    windows: &[Window],
    planar: Planar<'_, 'b>,
) -> Result<Operand<'b>> {
    let depth = match *windows {
        [across] => {
            return planar(
                x.regroup(2..2, [1])?,
                filter.regroup(2..2, [1])?,
                [Window::UNIT, across],
            )?
            .merge(2..4);
        }
        [down, across] => return planar(x, filter, [down, across]),
        _ => windows[0],
    };
    let swapped = || [0, 2, 1].into_iter().chain(3..x.rank());
    let padded = x
        .pad_axis(2, depth.before, depth.after, PadMode::default())?
        .transpose(swapped())?;
    let starts = &padded.dims()[1] - (depth.extent() - 1);
    let tap = |tap: usize| {
        let planes = padded.stride_axis(1, tap * depth.dilation, &starts, depth.stride)?;
        let filter = filter.narrow(2, tap, 1)?.regroup(2..3, [0; 0])?;
        by_planes(planes.merge(0..2)?, filter, &windows[1..], planar)?
            .regroup(0..1, &planes.dims()[..2])
    };
    fold((0..depth.size).map(tap), Operand::add)?.transpose(swapped())
}

fn transposed<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let (mut x, mut filter, groups) = (n.x()?, n.input(1)?, n.count("group", Some(1))?);
    let (mut windows, auto) = window::stated(n, &kernel_sizes(n, x, filter)?)?;
    let (rank, asked) = (windows.len(), n.ints("output_shape")?);
    require!(
        asked.is_none_or(|it| it.len() >= rank),
        "output_shape must have {rank} values"
    );
    let extras = window::list(n, "output_padding", rank, 0)?;
    // For each axis, the zeros that follow the last element that any input reaches.
    let mut tails = Vec::new();
    for (at, window) in windows.iter_mut().enumerate() {
        let (len, extra) = (&x.dims()[at + 2], Dim::from(extras[at]));
        let whole = (len - 1) * window.stride + window.extent() + &extra;
        let wanted = asked.map(|it| Dim::from(it[it.len() - rank + at]));
        let mut tail = extra;
        if let Some(wanted) =
            wanted.or_else(|| auto.starts_with("SAME").then(|| len * window.stride))
        {
            let total = whole - wanted;
            *window = window.centered(fixed(&total.greatest(0))?, auto == "SAME_UPPER");
            tail = tail - total.least(0);
        }
        let (tail, after) = (fixed(&tail)?, window.after);
        window.after = after.saturating_sub(tail);
        tails.push(tail.saturating_sub(after));
    }
    // Before the last two axes it is a plain convolution, of the spread input and the flipped filter.
    for (at, window) in windows.iter_mut().enumerate().take(rank.saturating_sub(2)) {
        let (axis, reach) = (at + 2, window.extent() - 1);
        let len = (&x.dims()[axis] - 1) * window.stride + 1;
        let spread = x.regroup(axis + 1..axis + 1, [1])?.pad_axis(
            axis + 1,
            0,
            window.stride - 1,
            PadMode::default(),
        )?;
        let padded =
            spread
                .merge(axis..axis + 2)?
                .pad_axis(axis, reach, reach, PadMode::default())?;
        x = padded.narrow(
            axis,
            window.before,
            len + 2 * reach - window.before - window.after,
        )?;
        filter = filter.reverse([axis])?;
        *window = Window {
            stride: 1,
            before: 0,
            after: 0,
            ..*window
        };
    }
    let fused = n
        .optional(2)
        .filter(|_| rank <= 2 && tails.iter().all(|&tail| tail == 0));
    let planar = |x: Operand<'b>, filter, windows| {
        let options = ConvTranspose2d {
            sliding: window::sliding(windows),
            groups,
            ..ConvTranspose2d::default()
        };
        x.conv_transpose2d(filter, fused, options)
    };
    let mut y = by_planes(x, filter, &windows, &planar)?;
    for (at, tail) in tails.into_iter().enumerate() {
        y = y.pad_axis(at + 2, 0, tail, PadMode::default())?;
    }
    with_bias(y, n.optional(2).filter(|_| fused.is_none()))
}
