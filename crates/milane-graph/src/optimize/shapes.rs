//! Rules that remove or merge data movement.

use super::Rule;
use super::pattern::matrix_transpose;
use crate::ops::{MatMul, PadMode, Unary};
use crate::{Op, Operand};

pub(super) const RULES: &[Rule] = &[
    no_effect,
    reshape_of_reshape,
    transpose_of_transpose,
    transpose_of_unit_axes,
    transpose_between_reshapes,
    transposed_operand,
    gather_of_one_index,
    padded_convolution,
];

/// The result is offered whatever its shape, and used only if the type is unchanged.
fn no_effect(y: Operand<'_>) -> Option<Operand<'_>> {
    let (op, [x]) = y.parts()?;
    let keeps_order = match op {
        Op::Transpose(permutation) => permutation.0.is_sorted(),
        Op::Reverse(axes) => axes.0.is_empty(),
        op => matches!(
            op,
            Op::Unary(Unary::Identity)
                | Op::Reshape(_)
                | Op::Expand(_)
                | Op::Slice(_)
                | Op::Concat(_)
                | Op::Tile(_)
                | Op::Pad(_)
                | Op::Cast(_)
        ),
    };
    keeps_order.then_some(x)
}

fn reshape_of_reshape(y: Operand<'_>) -> Option<Operand<'_>> {
    y.as_reshape()?.as_reshape()?.reshape(y.dims()).ok()
}

fn transpose_of_transpose(y: Operand<'_>) -> Option<Operand<'_>> {
    let (inner, second) = y.as_transpose()?;
    let (x, first) = inner.as_transpose()?;
    x.transpose(second.iter().map(|&axis| first[axis])).ok()
}

/// Moving axes of length 1 moves no data.
fn transpose_of_unit_axes(y: Operand<'_>) -> Option<Operand<'_>> {
    let (x, permutation) = y.as_transpose()?;
    let dims = x.dims();
    permutation
        .iter()
        .filter(|&&axis| dims[axis] != 1)
        .is_sorted()
        .then(|| x.reshape(y.dims()).ok())?
}

/// PyTorch transposes the matrices of a tensor by merging its batch axes and splitting them again.
fn transpose_between_reshapes(y: Operand<'_>) -> Option<Operand<'_>> {
    let (merged, permutation) = y.as_reshape()?.as_transpose()?;
    let x = merged.as_reshape()?;
    let keeps_matrices =
        merged.rank() >= 2 && x.dims().ends_with(&merged.dims()[merged.rank() - 2..]);
    (keeps_matrices && permutation == matrix_transpose(merged.rank()))
        .then(|| x.transpose(matrix_transpose(x.rank())).ok())?
}

fn transposed_operand(y: Operand<'_>) -> Option<Operand<'_>> {
    let (Op::MatMul(product), operands @ [_, _]) = y.parts()? else {
        return None;
    };
    let [(a, flip_a), (b, flip_b)] = operands.map(|operand| match operand.as_transpose() {
        Some((x, permutation)) if permutation == matrix_transpose(x.rank()) => (x, true),
        _ => (operand, false),
    });
    let product = MatMul {
        transpose_a: product.transpose_a != flip_a,
        transpose_b: product.transpose_b != flip_b,
    };
    (flip_a || flip_b).then(|| a.apply(product, [b]).ok())?
}

/// A slice is a view, and tells earlier ops what is needed of them. Ports keep their gather, since
/// a staged weight has no view.
fn gather_of_one_index(y: Operand<'_>) -> Option<Operand<'_>> {
    let (Op::Gather(gather), [x, index]) = y.parts()? else {
        return None;
    };
    let length = x.dims()[gather.axis]
        .value()
        .filter(|&length| length > 0 && !x.is_port())?;
    let start = (index.as_number()? as i64)
        .clamp(-length, length - 1)
        .rem_euclid(length);
    x.narrow(gather.axis, start, 1).ok()?.reshape(y.dims()).ok()
}

/// Zeros around an image become the padding of the convolution that reads it.
fn padded_convolution(y: Operand<'_>) -> Option<Operand<'_>> {
    let node = y.producer().clone();
    let Op::Conv2d(mut conv) = node.op else {
        return None;
    };
    let operand = |slot| node.optional(slot).map(|value| y.builder().operand(value));
    let (Op::Pad(pad), [x]) = operand(0)?.parts()? else {
        return None;
    };
    let borders = |axis: usize| Some([pad.beginning[axis].fixed()?, pad.ending[axis].fixed()?]);
    let [batch, channel, height, width] = conv.input_layout.axes().map(borders);
    let is_zeros = matches!(pad.mode, PadMode::Constant(value) if value.to_f64() == 0.0);
    if !is_zeros || [batch?, channel?] != [[0; 2]; 2] {
        return None;
    }
    for (padding, more) in conv
        .sliding
        .padding
        .iter_mut()
        .zip([height?, width?].concat())
    {
        *padding += more;
    }
    x.conv2d(operand(1)?, operand(2), conv).ok()
}
