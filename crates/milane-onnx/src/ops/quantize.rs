//! Quantized models: QDQ pairs, and the integer products.

use milane_graph::ops::PadMode;
use milane_graph::{Array, DataType, Dim, Operand, Result, Type};

use super::Converter::{Many, One};
use super::Family;
use super::convolution::convolve;
use super::product::matmul;
use super::support::{Shaping, check_table, fold};
use crate::node::{Node, fixed};
use crate::tensor::data_type;

pub(super) const OPS: Family = &[
    ("QuantizeLinear", One(quantize)),
    ("DequantizeLinear", One(dequantize)),
    ("DynamicQuantizeLinear", Many(dynamic)),
    (
        "MatMulInteger",
        One(|n| integer_matmul(n.x()?, n.optional(2), n.input(1)?, n.optional(3))),
    ),
    (
        "ConvInteger",
        One(|n| integer_conv(n, n.optional(2), n.input(1)?, n.optional(3))),
    ),
    ("QLinearMatMul", One(linear_matmul)),
    ("QLinearConv", One(linear_conv)),
];

/// How many products of two centered 8-bit integers float32 can sum exactly.
const EXACT_TERMS: usize = 256;

/// For blocks that do not divide their axis, that axis and the block's size.
type Ragged = Option<(usize, usize)>;

/// The scale and the zero point, with the input's rank.
fn parameters<'b>(n: &Node<'_, 'b>, dtype: DataType) -> Result<([Operand<'b>; 2], Ragged)> {
    let (x, scale, block) = (n.x()?, n.input(1)?, n.int("block_size", 0)?);
    let zero_point = match n.optional(2) {
        Some(given) => given,
        None => {
            let ty = Type::new(
                dtype,
                scale.dims().iter().map(fixed).collect::<Result<Vec<_>>>()?,
            );
            check_table([ty.count()])?;
            n.builder().constant(Array::filled_by(ty, |_| Ok(()))?)?
        }
    };
    if block == 0 {
        n.ignore(&["axis"]);
        let axis = if scale.ty().count() == 1 {
            0
        } else {
            n.axis(1, x.rank())?
        };
        require!(
            scale.ty().count() == 1 || scale.dims() == x.dims()[axis..=axis],
            "{} is no scale for axis {axis} of {}",
            scale.ty(),
            x.ty()
        );
        return Ok((
            [
                scale.lying_along(axis, x.rank())?,
                zero_point.lying_along(axis, x.rank())?,
            ],
            None,
        ));
    }
    let (axis, block) = (n.axis(1, x.rank())?, n.count("block_size", None)?);
    let mut blocks = x.dims();
    blocks[axis] = blocks[axis].div_ceil(block);
    require!(
        scale.dims() == blocks,
        "the scale must have the shape {blocks:?}"
    );
    Ok((
        [scale, zero_point],
        (&blocks[axis] * block != x.dims()[axis]).then_some((axis, block)),
    ))
}

/// Applies `op` to the input, extended to whole blocks.
fn in_blocks<'b>(
    x: Operand<'b>,
    ragged: Ragged,
    op: impl FnOnce(Operand<'b>) -> Result<Operand<'b>>,
) -> Result<Operand<'b>> {
    let Some((axis, block)) = ragged else {
        return op(x);
    };
    let len = &x.dims()[axis];
    op(x.pad_axis(
        axis,
        0,
        len.div_ceil(block) * block - len,
        PadMode::default(),
    )?)?
    .narrow(axis, 0, len)
}

fn output_type(n: &Node<'_, '_>, default: DataType) -> Result<DataType> {
    match n.int("output_dtype", 0)? {
        0 => Ok(default),
        element => data_type(element),
    }
}

fn quantize<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    n.ignore(&["saturate"]);
    let ([scale, zero_point], ragged) = parameters(n, output_type(n, DataType::U8)?)?;
    let precision = match n.int("precision", 0)? {
        0 => scale.dtype(),
        element => data_type(element)?,
    };
    in_blocks(n.x()?.to(precision)?, ragged, |x| {
        x.quantize_linear(scale.to(precision)?, zero_point)
    })
}

fn dequantize<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let ([scale, zero_point], ragged) = parameters(n, n.x()?.dtype())?;
    let scale = scale.to(output_type(n, scale.dtype())?)?;
    in_blocks(n.x()?, ragged, |x| x.dequantize_linear(scale, zero_point))
}

fn dynamic<'b>(n: &Node<'_, 'b>) -> Result<Vec<Operand<'b>>> {
    let x = n.x()?;
    let (zero, one) = (x.scalar(0)?, x.scalar(1)?);
    let (least, most) = (
        x.reduce_min(x.axes(), false)?.min(zero)?,
        x.reduce_max(x.axes(), false)?.max(zero)?,
    );
    let scale = most.equal(least)?.select(one, ((most - least)? / 255.0)?)?;
    let zero_point = (least.neg()? / scale)?
        .clamp(0, 255)?
        .round_even()?
        .cast(DataType::U8)?;
    let y = x.quantize_linear(
        scale.lying_along(0, x.rank())?,
        zero_point.lying_along(0, x.rank())?,
    )?;
    Ok(vec![y, scale, zero_point])
}

/// A scale or zero point in float32. A vector runs along `axis` of a tensor of `rank`.
fn along(parameter: Operand<'_>, axis: usize, rank: usize) -> Result<Operand<'_>> {
    let parameter = parameter.to(DataType::F32)?;
    if parameter.rank() == 1 {
        parameter.lying_along(axis, rank)
    } else {
        Ok(parameter)
    }
}

fn centered<'b>(
    x: Operand<'b>,
    zero_point: Option<Operand<'b>>,
    axis: usize,
) -> Result<Operand<'b>> {
    let x = x.to(DataType::F32)?;
    zero_point.map_or(Ok(x), |zero_point| x - along(zero_point, axis, x.rank()))
}

/// Sums, in int32, float32 products over runs of `depth` that are short enough to be exact.
fn exactly<'b>(
    depth: &Dim,
    run: usize,
    product: impl Fn(usize, usize) -> Result<Operand<'b>>,
) -> Result<Operand<'b>> {
    let depth = fixed(depth)?;
    require!(
        depth / run <= 4096,
        "a depth of {depth} would overflow int32"
    );
    let part = |start| {
        product(start, run.min(depth - start))?
            .round_even()?
            .cast(DataType::I32)
    };
    fold((0..depth.max(1)).step_by(run).map(part), Operand::add)
}

fn integer_matmul<'b>(
    a: Operand<'b>,
    a_zero: Option<Operand<'b>>,
    b: Operand<'b>,
    b_zero: Option<Operand<'b>>,
) -> Result<Operand<'b>> {
    let (a_last, b_last) = (a.dims_from(1)?.len() - 1, b.dims_from(1)?.len() - 1);
    let (a, b) = (
        centered(a, a_zero, a_last.saturating_sub(1))?,
        centered(b, b_zero, b_last)?,
    );
    let (depth, b_depth) = (&a.dims()[a_last], b_last.saturating_sub(1));
    require!(
        *depth == b.dims()[b_depth],
        "{} and {} cannot be multiplied",
        a.ty(),
        b.ty()
    );
    exactly(depth, EXACT_TERMS, |start, len| {
        matmul(
            a.stride_axis(a_last, start, len, 1)?,
            b.stride_axis(b_depth, start, len, 1)?,
        )
    })
}

fn integer_conv<'b>(
    n: &Node<'_, 'b>,
    x_zero: Option<Operand<'b>>,
    filter: Operand<'b>,
    filter_zero: Option<Operand<'b>>,
) -> Result<Operand<'b>> {
    let (x, filter) = (
        centered(n.x()?, x_zero, 1)?,
        centered(filter, filter_zero, 0)?,
    );
    let dims = filter.dims_from(3)?;
    let grouped = x.regroup(1..2, [&n.count("group", Some(1))?.into(), &dims[1]])?;
    let run = (EXACT_TERMS / Dim::product(&dims[2..]).bound().max(1)).max(1);
    exactly(&dims[1], run, |start, len| {
        convolve(
            n,
            grouped.stride_axis(2, start, len, 1)?.merge(1..3)?,
            filter.stride_axis(1, start, len, 1)?,
            None,
        )
    })
}

/// Scales integer sums, whose first operand's scale runs along `axes[0]` and second's along `axes[1]`.
fn requantize<'b>(n: &Node<'_, 'b>, sums: Operand<'b>, axes: [usize; 2]) -> Result<Operand<'b>> {
    let parameter = |slot, axis| along(n.input(slot)?, axis, sums.rank());
    let factor = (parameter(1, axes[0])? * parameter(4, axes[1])? / parameter(6, axes[0])?)?;
    let (steps, dtype) = (
        (sums.to(DataType::F32)? * factor)?.round_even()?,
        n.input(7)?.dtype(),
    );
    let (least, most) = dtype.integer_range().unwrap_or_default();
    (steps + parameter(7, axes[0]))?
        .clamp(least, most)?
        .cast(dtype)
}

fn linear_matmul<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let sums = integer_matmul(n.x()?, n.optional(2), n.input(3)?, n.optional(5))?;
    requantize(
        n,
        sums,
        [2, 1].map(|from_end| sums.rank().saturating_sub(from_end)),
    )
}

fn linear_conv<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let sums = integer_conv(n, n.optional(2), n.input(3)?, n.optional(5))?;
    let sums = n
        .optional(8)
        .map_or(Ok(sums), |bias| sums + bias.lying_along(1, sums.rank()))?;
    requantize(n, sums, [1, 1])
}
