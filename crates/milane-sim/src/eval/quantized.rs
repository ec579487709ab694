//! Quantization ops.

use milane_kernels::Binary::{Add, Div, Mul, Sub};
use milane_kernels::{Element, Unary};
use milane_mil::{DType, Op, Tensor, Type};

use super::element;
use super::planner::{Planner, Slot};
use crate::Result;

/// A scale and a zero point that broadcast to their data.
struct Affine {
    scale: Slot,
    zero: Option<Slot>,
}

impl Planner<'_> {
    pub fn quantized(&mut self, op: &Op, ty: &Type) -> Result<Slot> {
        match op {
            Op::Quantize {
                input,
                scale,
                zero_point,
                axis,
                output_dtype,
            } => {
                let x = self.slot(*input);
                let affine = self.along_axis(&x, scale, zero_point.as_ref(), *axis)?;
                self.quantize(&x, &affine, *output_dtype)
            }
            Op::Dequantize {
                input,
                scale,
                zero_point,
                axis,
            } => {
                let x = self.slot(*input);
                let affine = self.along_axis(&x, scale, zero_point.as_ref(), *axis)?;
                self.dequantize(&x, &affine)
            }
            Op::AffineDequantize {
                quantized_data,
                scale,
                zero_point,
                axis,
            } => {
                let x = self.constant(quantized_data)?;
                let affine = self.along_axis(&x, scale, Some(zero_point), Some(*axis))?;
                self.dequantize(&x, &affine)
            }
            Op::BlockwiseShiftScale {
                data,
                scale,
                offset,
            } => {
                // Each axis splits into its blocks and the positions within one.
                let axes = || ty.shape.iter().zip(&scale.ty().shape);
                let split: Vec<_> = axes()
                    .flat_map(|(all, &blocks)| [blocks, all / blocks])
                    .collect();
                let blocks: Vec<_> = axes().flat_map(|(_, &blocks)| [blocks, 1]).collect();
                let (x, affine) = (
                    self.constant(data)?.reshaped(&split),
                    self.affine(scale, offset.as_ref(), &blocks)?,
                );
                self.dequantize(&x, &affine)
            }
            _ => unreachable!("{} is no quantization", op.name()),
        }
    }

    fn along_axis(
        &mut self,
        x: &Slot,
        scale: &Tensor,
        zero: Option<&Tensor>,
        axis: Option<i32>,
    ) -> Result<Affine> {
        let mut shape = vec![1; x.shape.len()];
        if let Some(axis) = axis {
            shape[x.axis(axis)?] = x.shape[x.axis(axis)?];
        }
        self.affine(scale, zero, &shape)
    }

    /// Gives `shape` to those of `scale` and `zero` that are no scalars.
    fn affine(&mut self, scale: &Tensor, zero: Option<&Tensor>, shape: &[usize]) -> Result<Affine> {
        let mut shaped = |tensor: &Tensor| {
            self.constant(tensor).map(|slot| {
                if slot.shape.is_empty() {
                    slot
                } else {
                    slot.reshaped(shape)
                }
            })
        };
        Ok(Affine {
            scale: shaped(scale)?,
            zero: zero.map(shaped).transpose()?,
        })
    }

    fn quantize(
        &mut self,
        x: &Slot,
        Affine { scale, zero }: &Affine,
        dtype: DType,
    ) -> Result<Slot> {
        let (min, max) = if dtype == DType::I8 {
            (-128.0, 127.0)
        } else {
            (0.0, 255.0)
        };
        self.map(&x.shape, |_, each| {
            let (value, scale) = (each.number(x), each.number(scale));
            let ratio = each.binary(Div, value, scale);
            let ratio = each.store(ratio, x.element);
            let ratio = each.cast(ratio, Element::F32);
            let mut level = each.unary(Unary::RoundEven, ratio);
            if let Some(zero) = zero {
                let zero = each.number(zero);
                level = each.binary(Add, level, zero);
            }
            let level = each.unary(Unary::Clamp { min, max }, level);
            each.cast(level, element(dtype))
        })
    }

    fn dequantize(&mut self, x: &Slot, Affine { scale, zero }: &Affine) -> Result<Slot> {
        self.map(&x.shape, |_, each| {
            let mut level = each.number(x);
            if let Some(zero) = zero {
                let zero = each.number(zero);
                level = each.binary(Sub, level, zero);
            }
            let factor = each.number(scale);
            let value = each.binary(Mul, level, factor);
            each.cast(value, scale.element)
        })
    }
}
