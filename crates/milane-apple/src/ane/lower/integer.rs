//! The ops that read or make 8-bit integers.

use milane_graph::ops::{Binary, Unary};
use milane_graph::{Array, DataType, Graph, Node, Op, Reason};

use super::node::Operands;
use crate::ane::emit::{Emitter, Half, SMALLEST};

/// Whether the lowering reads a slot's constant itself, so that it needs no tensor.
pub(in crate::ane) fn is_parameter(graph: &Graph, node: &Node, slot: usize) -> bool {
    let is_constant = node
        .optional(slot)
        .is_some_and(|value| graph.constant(value).is_some());
    is_constant
        && matches!(
            (&node.op, slot),
            (Op::Gather(_), 1) | (Op::Quantize(_), 1..) | (Op::Dequantize(_), _)
        )
}

/// Whether an op's 8-bit operands and results are exact in fp16. Arithmetic would have to wrap.
pub(in crate::ane) fn is_exact_on_bytes(graph: &Graph, node: &Node) -> bool {
    match &node.op {
        Op::Cast(_) => graph.ty(node.output()).dtype.is_float(),
        Op::Unary(op) => matches!(
            op,
            Unary::Identity | Unary::LogicalNot | Unary::Relu | Unary::Sign
        ),
        Op::Binary(op) => op.is_predicate() || matches!(op, Binary::Max | Binary::Min),
        Op::Where(_) | Op::Quantize(_) | Op::Dequantize(_) | Op::Triangular(_) => true,
        Op::Reshape(_) | Op::Expand(_) | Op::Transpose(_) | Op::Slice(_) | Op::Concat(_) => true,
        Op::Tile(_) | Op::Reverse(_) | Op::Gather(_) => true,
        _ => false,
    }
}

/// A comparison or a logical op.
pub(super) fn predicate<'e>(op: Binary, x: Half<'e>, y: Half<'e>) -> Half<'e> {
    let differ = |x: Half<'e>, y| (x - y).abs().is_positive();
    match op {
        Binary::Greater => (x - y).is_positive(),
        Binary::Lesser => (y - x).is_positive(),
        Binary::GreaterOrEqual => 1.0 - (y - x).is_positive(),
        Binary::LesserOrEqual => 1.0 - (x - y).is_positive(),
        Binary::Equal => 1.0 - differ(x, y),
        Binary::LogicalAnd => x.min(y).min(1.0),
        Binary::LogicalOr => x.max(y).min(1.0),
        Binary::LogicalXor => differ(x.min(1.0), y.min(1.0)),
        _ => differ(x, y),
    }
}

/// The scale and the zero point, if each is one constant.
fn uniform(operands: &Operands<'_, '_>) -> Result<[f64; 2], Reason> {
    let one = |slot| match operands.constant(slot).map(numbers).as_deref() {
        Some([first, rest @ ..]) if rest.iter().all(|other| other == first) => Ok(*first),
        _ => Err("the scale and the zero point must each be one constant"),
    };
    Ok([normal(one(1)?)?, one(2)?])
}

fn normal(scale: f64) -> Result<f64, Reason> {
    let fits = (SMALLEST..=128.0).contains(&scale.abs());
    fits.then_some(scale)
        .ok_or_else(|| format!("the scale {scale:e} does not suit float16"))
}

fn numbers(data: &Array) -> Vec<f64> {
    data.numbers().map(|number| number.to_f64()).collect()
}

pub(super) fn quantize<'e>(operands: &Operands<'_, 'e>) -> Result<Half<'e>, Reason> {
    let [scale, zero] = uniform(operands)?;
    let least = if operands.graph.ty(operands.node.output()).dtype == DataType::I8 {
        -128.0
    } else {
        0.0
    };
    let steps = operands
        .required(0)
        .steps(scale, least - zero, least + 255.0 - zero);
    Ok(if zero == 0.0 { steps } else { steps + zero })
}

pub(super) fn dequantize<'e>(
    emitter: &'e Emitter<'e>,
    operands: &Operands<'_, 'e>,
) -> Result<Half<'e>, Reason> {
    let Some(data) = operands.constant(0) else {
        let [scale, zero] = uniform(operands)?;
        return Ok(operands.required(0).dequantized(scale, zero));
    };
    let (shape, refusal) = (
        data.ty().sizes(),
        "only int8 weights with constant scales along one axis and no zero point are safe",
    );
    let (scales, zeros) = operands
        .constant(1)
        .zip(operands.constant(2))
        .ok_or(refusal)?;
    let (blocks, count) = (scales.ty().sizes(), scales.ty().count());
    let axis = (0..shape.len())
        .find(|&axis| count == 1 || (blocks[axis], shape[axis]) == (count, count))
        .ok_or(refusal)?;
    if data.dtype() != DataType::I8 || zeros.bytes().iter().any(|&byte| byte != 0) {
        return Err(refusal.into());
    }
    let scales = numbers(scales)
        .into_iter()
        .map(|scale| normal(scale).map(|scale| scale as f32));
    let name = format!("weight {}", operands.node.output().index());
    Ok(emitter.int8_constant(
        &name,
        &shape,
        data.bytes(),
        &scales.collect::<Result<Vec<_>, _>>()?,
        axis,
    ))
}
