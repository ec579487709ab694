//! Result types of quantization ops.

use super::{FLOATS, Inferred, Scope, resolve_axis};
use crate::DType::{I4, I8, U4, U8};
use crate::error::require;
use crate::{DType, Op, Tensor, Type};

impl Scope<'_> {
    pub(super) fn quantized(self, op: &Op) -> Inferred {
        match op {
            Op::Quantize {
                input,
                scale,
                zero_point,
                axis,
                output_dtype,
            } => {
                let input = self.tensor(*input, &[scale.ty().dtype])?;
                let result = Type::new(*output_dtype, input.shape.clone());
                affine(&result, scale, zero_point.as_ref(), *axis, true).map(|_| result)
            }
            Op::Dequantize {
                input,
                scale,
                zero_point,
                axis,
            } => affine(
                self.tensor(*input, &[I8, U8])?,
                scale,
                zero_point.as_ref(),
                *axis,
                true,
            ),
            Op::AffineDequantize {
                quantized_data,
                scale,
                zero_point,
                axis,
            } => affine(
                quantized_data.ty(),
                scale,
                Some(zero_point),
                Some(*axis),
                false,
            ),
            Op::BlockwiseShiftScale {
                data,
                scale,
                offset,
            } => {
                let (data, scale) = (data.ty(), scale.ty());
                require!(
                    [I4, U4, I8, U8].contains(&data.dtype),
                    "does not take {data}"
                );
                let divides = data
                    .shape
                    .iter()
                    .zip(&scale.shape)
                    .all(|(all, blocks)| all % blocks == 0);
                let fits = scale.dtype.is_float()
                    && data.rank() == scale.rank()
                    && data.rank() > 0
                    && divides;
                require!(fits, "scale {scale} does not divide {data} into blocks");
                let wanted = Type::new(data.dtype, scale.shape.clone());
                require!(
                    offset.iter().all(|offset| *offset.ty() == wanted),
                    "offset must be {wanted}"
                );
                Ok(Type::new(scale.dtype, data.shape.clone()))
            }
            _ => unreachable!("{} is no quantization", op.name()),
        }
    }
}

/// The float type that `quantized` stands for.
fn affine(
    quantized: &Type,
    scale: &Tensor,
    zero_point: Option<&Tensor>,
    axis: Option<i32>,
    axis_needs_vector: bool,
) -> Inferred {
    require!(
        [I8, U8].contains(&quantized.dtype) && quantized.rank() > 0,
        "does not take {quantized}"
    );
    let extent = axis
        .map(|axis| resolve_axis(axis, quantized.rank()))
        .transpose()?
        .map(|axis| quantized.shape[axis]);
    let fits = |given: &Tensor, allowed: &[DType]| {
        let ty = given.ty();
        allowed.contains(&ty.dtype)
            && (ty.rank() == 0 || extent.is_some_and(|extent| ty.shape == [extent]))
    };
    require!(
        fits(scale, FLOATS),
        "scale {} does not fit {quantized} along its axis",
        scale.ty()
    );
    require!(
        zero_point.is_none_or(|zero| fits(zero, &[quantized.dtype])),
        "zero_point does not fit {quantized}"
    );
    let has_vector = scale.ty().rank() == 1 || zero_point.is_some_and(|zero| zero.ty().rank() == 1);
    require!(
        has_vector || axis.is_none() || !axis_needs_vector,
        "a scalar scale takes no axis"
    );
    Ok(Type::new(scale.ty().dtype, quantized.shape.clone()))
}
