//! WebNN's element-wise, reducing, moving and windowed ops.

use milane_graph::ops::{
    self, Binary, FilterLayout, ImageLayout, PadMode, Pooling, Reduction, Transpose, Unary,
};
use milane_graph::{Array, Dim, Number, Reason};
use milane_mil::lower::pool_window;
use milane_mil::{Pool, Reduce, Window};

use super::node::Operands;
use crate::ane::emit::{Half, SAFE_SUM, Sides, Size};

pub(super) const NO_SAFE_FORM: &str = "the Neural Engine has no safe form of this op";

const MAX_CUMULATIVE: usize = 1024;

pub(super) fn unary(op: Unary, x: Half<'_>) -> Result<Half<'_>, Reason> {
    Ok(match op {
        Unary::Identity => x,
        Unary::Sign => x.is_positive() - (-x).is_positive(),
        Unary::LogicalNot => 1.0 - x.min(1.0),
        Unary::Abs => x.abs(),
        Unary::Erf => x.erf(),
        Unary::Exp => x.exp(),
        Unary::Log => x.log(),
        Unary::Neg => -x,
        Unary::Reciprocal => 1.0 / x,
        Unary::Sqrt => x.sqrt(),
        Unary::Gelu => x.gelu(),
        Unary::HardSwish => x * ((x + 3.0).clamp(0.0, 6.0) / 6.0),
        Unary::Relu => x.relu(),
        Unary::Sigmoid => x.sigmoid(),
        Unary::Softplus => x.relu() + ((-x.abs()).exp() + 1.0).log(),
        Unary::Softsign => x / (x.abs() + 1.0),
        Unary::Tanh => x.tanh(),
        Unary::Silu => x.silu(),
        Unary::Elu { alpha } => x.relu() + (x.min(0.0).exp() - 1.0).scale(alpha),
        Unary::LeakyRelu { alpha } => x.relu() + x.min(0.0) * alpha,
        Unary::HardSigmoid { alpha, beta } => (x * alpha + beta).clamp(0.0, 1.0),
        Unary::Linear { alpha, beta } => x * alpha + beta,
        _ => return Err(NO_SAFE_FORM.into()),
    })
}

pub(super) fn binary<'e>(op: Binary, operands: &Operands<'_, 'e>) -> Result<Half<'e>, Reason> {
    let (x, y) = (operands.required(0), operands.required(1));
    Ok(match op {
        Binary::Add => x + y,
        Binary::Sub => x - y,
        Binary::Mul => x * y,
        Binary::Div => x / y,
        Binary::Max => x.max(y),
        Binary::Min => x.min(y),
        Binary::Prelu => x.relu() + x.min(0.0) * y,
        Binary::Pow => {
            let exponent = operands.constant(1).filter(|data| data.ty().count() == 1);
            match exponent
                .and_then(|data| data.numbers().next())
                .map(|number| number.to_f64())
            {
                Some(1.0) => x,
                Some(2.0) => x * x,
                Some(3.0) => x * x * x,
                Some(exponent) if exponent.fract() != 0.0 => x.pow(exponent),
                _ => return Err("the exponent must be one constant: 2, 3 or a fraction".into()),
            }
        }
        _ => return Err(NO_SAFE_FORM.into()),
    })
}

pub(super) fn reduce<'e>(op: &ops::Reduce, x: Half<'e>) -> Result<Half<'e>, Reason> {
    let axes = &op.axes[..];
    // A sum overflows from 2^15, perhaps to zero; sums of magnitudes up to 1 do not.
    let in_units = |x: Half<'e>, term: fn(Half<'e>) -> Half<'e>| {
        let count = axes.iter().map(|&axis| x.shape[axis]).product::<usize>();
        let (unit, factor) = x.normalized(axes, (SAFE_SUM / count as f64).min(1.0), true);
        (term(unit).reduce(Reduce::Sum, axes), factor)
    };
    let sum = |x| {
        let (sum, factor) = in_units(x, |unit| unit);
        sum * factor
    };
    let squares = || in_units(x, |unit| unit * unit);
    Ok(match op.kind {
        Reduction::Sum => sum(x),
        Reduction::Mean => x.mean(axes),
        Reduction::Max => x.reduce(Reduce::Max, axes),
        Reduction::Min => -(-x).reduce(Reduce::Max, axes),
        Reduction::L1 => sum(x.abs()),
        Reduction::L2 => squares().0.sqrt() * squares().1,
        Reduction::SumSquare => squares().0 * squares().1 * squares().1,
        Reduction::LogSum => sum(x).log(),
        Reduction::LogSumExp => {
            let top = x.reduce(Reduce::Max, axes);
            top + sum((x - top).exp()).log()
        }
        Reduction::Product => return Err(NO_SAFE_FORM.into()),
    })
}

pub(super) fn slice<'e>(op: &ops::Slice, x: Half<'e>) -> Half<'e> {
    (0..x.rank()).fold(x, |x, axis| {
        match (
            op.starts[axis].bound(),
            op.sizes[axis].bound(),
            op.strides[axis],
        ) {
            (start, size, 1) => x.slice(axis, start, size),
            (start, size, stride) => x.pick(
                axis,
                &(start..start + size).step_by(stride).collect::<Vec<_>>(),
            ),
        }
    })
}

pub(super) fn gather<'e>(
    axis: usize,
    x: Half<'e>,
    indices: Option<&Array>,
) -> Result<Half<'e>, Reason> {
    let (indices, length) = (
        indices.ok_or("the Neural Engine has no indexing")?,
        x.shape[axis] as f64,
    );
    let within = |index: Number| {
        index
            .to_f64()
            .clamp(-length, length - 1.0)
            .rem_euclid(length) as usize
    };
    Ok(x.pick(axis, &indices.numbers().map(within).collect::<Vec<_>>()))
}

/// A product with a triangle of ones.
pub(super) fn cumulative_sum<'e>(op: &ops::CumulativeSum, x: Half<'e>) -> Result<Half<'e>, Reason> {
    let (length, last) = (x.shape[op.axis], x.rank() - 1);
    if length > MAX_CUMULATIVE {
        return Err(format!("the axis is longer than {MAX_CUMULATIVE}"));
    }
    let is_summed = |at: usize| {
        let (from, to) = if op.reversed {
            (at % length, at / length)
        } else {
            (at / length, at % length)
        };
        from + usize::from(op.exclusive) <= to
    };
    let triangle = x
        .emitter()
        .table(&format!("{op:?}"), &[length, length], |at| {
            f32::from(is_summed(at))
        });
    let moved = x.swap(op.axis, last);
    let sums = moved
        .reshape(&[x.shape.count() / length, length])
        .matmul(triangle.sized(Size::Constant(1.0)), Sides::PLAIN);
    Ok(sums.reshape(&moved.shape).swap(op.axis, last))
}

pub(super) fn tile<'e>(repetitions: &[usize], x: Half<'e>) -> Half<'e> {
    repetitions.iter().enumerate().fold(x, |x, (axis, &times)| {
        let [outer, length, inner] = x.shape.around(axis);
        let repeated =
            x.reshape(&[outer, 1, length * inner])
                .expand(&[outer, times, length * inner]);
        repeated.reshape(&x.shape.with(axis, times * length))
    })
}

pub(super) fn pad<'e>(op: &ops::Pad, x: Half<'e>) -> Result<Half<'e>, Reason> {
    let PadMode::Constant(value) = op.mode else {
        return Err(NO_SAFE_FORM.into());
    };
    if value.to_f64().is_nan() {
        return Err("the Neural Engine has no NaN".into());
    }
    let sides = op
        .beginning
        .iter()
        .map(Dim::bound)
        .zip(op.ending.iter().map(Dim::bound));
    Ok(sides.enumerate().fold(x, |x, (axis, (before, after))| {
        x.pad(axis, before, after, value.to_f64() as f32)
    }))
}

pub(super) fn triangular<'e>(op: &ops::Triangular, x: Half<'e>) -> Half<'e> {
    let matrix = &x.shape[x.rank() - 2..];
    let is_kept = |at: usize| {
        let above = (at % matrix[1]) as i64 - (at / matrix[1]) as i64 - i64::from(op.diagonal);
        if op.upper { above >= 0 } else { above <= 0 }
    };
    x * x
        .emitter()
        .table(&format!("{op:?}"), matrix, |at| f32::from(is_kept(at)))
}

/// Applies `op` to an image as NCHW.
fn as_nchw<'e>(
    x: Half<'e>,
    layout: ImageLayout,
    op: impl FnOnce(Half<'e>) -> Half<'e>,
) -> Half<'e> {
    let order = Transpose(layout.axes().into());
    op(x.transpose(&order.0)).transpose(&order.inverse().0)
}

pub(super) fn conv<'e>(op: &ops::Conv2d, operands: &Operands<'_, 'e>) -> Result<Half<'e>, Reason> {
    if operands.constant(1).is_none() || op.filter_layout != FilterLayout::Oihw {
        return Err("only a constant filter is safe".into());
    }
    let ops::Sliding {
        padding,
        strides,
        dilations,
    } = op.sliding;
    let window = Window {
        strides,
        pad: padding,
        dilations,
        groups: op.groups,
    };
    Ok(as_nchw(operands.required(0), op.input_layout, |image| {
        let result = image.conv(operands.required(1), window);
        operands.optional(2).map_or(result, |bias| {
            result + bias.reshape(&[bias.shape.count(), 1, 1])
        })
    }))
}

pub(super) fn pool<'e>(
    op: &ops::Pool2d,
    x: Half<'e>,
    result: &[usize],
) -> Result<Half<'e>, Reason> {
    let kind = match op.kind {
        Pooling::Max => Pool::Max,
        Pooling::Average => Pool::Average,
        Pooling::L2 => return Err(NO_SAFE_FORM.into()),
    };
    let (kernel, window) = pool_window(op, &x.shape, result)
        .ok_or("the window is dilated, or lies wholly in the padding")?;
    let layout = op.options.layout;
    let axes = &layout.axes()[2..];
    if window.pad == [0; 4] && kernel == [0, 1].map(|at| x.shape[axes[at]]) {
        return Ok(if kind == Pool::Max {
            x.reduce(Reduce::Max, axes)
        } else {
            x.mean(axes)
        });
    }
    Ok(as_nchw(x, layout, |image| image.pool(kind, kernel, window)))
}
