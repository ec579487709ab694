//! Picks the lowering of one node.

use milane_graph::ops::{self, LayerNorm};
use milane_graph::{Array, Graph, Node, Op, Reason};

use super::attention::Attention;
use super::layers::{rms_norm, rms_norm_grad, rope, standardized, swiglu_grad};
use super::{integer, primitive};
use crate::ane::emit::{Emitter, Half, Sides, Size};

/// A node, with its operands in the function.
pub(super) struct Operands<'a, 'e> {
    pub emitter: &'e Emitter<'e>,
    pub graph: &'a Graph,
    pub node: &'a Node,
    pub slots: Vec<Option<Half<'e>>>,
    /// For each result, whether anything reads it.
    pub wanted: Vec<bool>,
}

impl<'e> Operands<'_, 'e> {
    pub fn optional(&self, slot: usize) -> Option<Half<'e>> {
        self.slots.get(slot).copied().flatten()
    }

    pub fn required(&self, slot: usize) -> Half<'e> {
        self.optional(slot)
            .expect("the builder checks required operands")
    }

    pub fn constant(&self, slot: usize) -> Option<&Array> {
        self.graph.constant(self.node.optional(slot)?)
    }

    /// The shape of the first result.
    pub fn shape(&self) -> Vec<usize> {
        self.graph.ty(self.node.output()).sizes()
    }

    /// The results, of which the wanted ones are present.
    pub fn lower(&self) -> Result<Vec<Option<Half<'e>>>, Reason> {
        let at = |slot| self.required(slot);
        Ok(match &self.node.op {
            Op::RmsNormGrad(op) => rms_norm_grad(at(0), at(1), at(2).gradient(), op.0.epsilon)
                .map(Some)
                .into(),
            Op::SwiGluGrad(_) => swiglu_grad(at(0), at(1), at(2).gradient()).map(Some).into(),
            Op::Dequantize(_) => vec![Some(integer::dequantize(self.emitter, self)?)],
            Op::Attention(op) => self.attention(op, 0).forward().map(Some).into(),
            Op::AttentionGrad(op) => {
                // A classifier's `dout` does not carry the scale of the loss.
                let dout = if at(4).size == Size::Weight {
                    at(0)
                } else {
                    at(0).gradient()
                };
                self.attention(&op.0, 3)
                    .backward(dout, self.wanted[0] || self.wanted[1])
                    .into()
            }
            _ => vec![Some(self.single()?.reshape(&self.shape()))],
        })
    }

    fn single(&self) -> Result<Half<'e>, Reason> {
        let (x, at) = (self.required(0), |slot| self.required(slot));
        Ok(match &self.node.op {
            Op::Cast(_) | Op::Reshape(_) => x,
            Op::Unary(op) => primitive::unary(*op, x)?,
            Op::Binary(op) if op.is_predicate() => integer::predicate(*op, x, at(1)),
            Op::Where(_) => x.min(1.0).select(at(1), at(2)),
            Op::Quantize(_) => integer::quantize(self)?,
            Op::Gather(op) => primitive::gather(op.axis, x, self.constant(1))?,
            Op::Reverse(op) => op.0.iter().fold(x, |x, &axis| {
                x.pick(axis, &(0..x.shape[axis]).rev().collect::<Vec<_>>())
            }),
            Op::CumulativeSum(op) => primitive::cumulative_sum(op, x)?,
            Op::Binary(op) => primitive::binary(*op, self)?,
            Op::Clamp(op) => x.clamp(op.min.to_f64(), op.max.to_f64()),
            Op::Reduce(op) => primitive::reduce(op, x)?,
            Op::Softmax(op) => x.softmax(op.axis),
            Op::Expand(_) => x.expand(&self.shape()),
            Op::Transpose(op) => x.transpose(&op.0),
            Op::Slice(op) => primitive::slice(op, x),
            Op::Concat(op) => Half::concat(
                &self.slots.iter().flatten().copied().collect::<Vec<_>>(),
                op.axis,
            ),
            Op::Tile(op) => primitive::tile(&op.0, x),
            Op::Pad(op) => primitive::pad(op, x)?,
            Op::Triangular(op) => primitive::triangular(op, x),
            Op::MatMul(op) => x.matmul(at(1), Sides(op.transpose_a, op.transpose_b)),
            Op::Gemm(op) => {
                let product = x
                    .matmul(at(1), Sides(op.transpose_a, op.transpose_b))
                    .scale(op.alpha);
                self.optional(2)
                    .map_or(product, |addend| product + addend.scale(op.beta))
            }
            Op::Conv2d(op) => primitive::conv(op, self)?,
            Op::Pool2d(op) => primitive::pool(op, x, &self.shape())?,
            Op::BatchNorm(op) => {
                let along = |slot| spread(at(slot), x, &[op.axis]);
                self.affine(
                    (x - along(1)) / (along(2) + op.epsilon).sqrt(),
                    3,
                    &[op.axis],
                )
            }
            Op::InstanceNorm(op) => {
                let axes = op.layout.axes();
                self.affine(standardized(x, &axes[2..], op.epsilon), 1, &axes[1..2])
            }
            Op::LayerNorm(op) => {
                let axes = LayerNorm::axes(op, x.rank());
                self.affine(standardized(x, &axes, op.epsilon), 1, &axes)
            }
            Op::RmsNorm(op) => rms_norm(x, at(1), op.epsilon),
            Op::Rope(op) => rope(x, at(1), at(2), op.inverse),
            Op::SwiGlu(_) => x.silu() * at(1),
            _ => return Err(primitive::NO_SAFE_FORM.into()),
        })
    }

    /// `x` times the scale in `slot`, plus the bias after it, where present. Both run along `axes`.
    fn affine(&self, x: Half<'e>, slot: usize, axes: &[usize]) -> Half<'e> {
        let scaled = self
            .optional(slot)
            .map_or(x, |scale| x * spread(scale, x, axes));
        self.optional(slot + 1)
            .map_or(scaled, |bias| scaled + spread(bias, x, axes))
    }

    /// The attention whose queries are in slot `first`.
    fn attention(&self, op: &ops::Attention, first: usize) -> Attention<'e> {
        let [q, k, v] = [0, 1, 2].map(|slot| self.required(first + slot));
        Attention {
            q,
            k,
            v,
            bias: self.optional(first + 5),
            scale: op.scale,
            causal: op.causal,
        }
    }
}

/// Gives `values`, whose axes are `axes` of `like` in that order, the rank of `like`.
fn spread<'e>(values: Half<'e>, like: Half<'e>, axes: &[usize]) -> Half<'e> {
    let mut order: Vec<usize> = (0..axes.len()).collect();
    order.sort_by_key(|&at| axes[at]);
    let length = |axis| {
        if axes.contains(&axis) {
            like.shape[axis]
        } else {
            1
        }
    };
    values
        .transpose(&order)
        .reshape(&(0..like.rank()).map(length).collect::<Vec<_>>())
}
