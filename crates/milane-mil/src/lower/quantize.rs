//! Linear quantization. What MIL's own ops do not take is arithmetic, by the ops' decompositions.

use super::shape::MAX_RANK;
use super::site::{Site, carrier};
use crate::{DType, Op, Result, Tensor, Var};

/// The parameters of `quantize` and `dequantize`.
struct Affine {
    scale: Tensor,
    zero_point: Option<Tensor>,
    axis: Option<i32>,
}

impl Site<'_> {
    pub fn quantize(&mut self) -> Result<Option<Var>> {
        let (input, dtype) = (self.var(0), self.dtype(2));
        if let Some(Affine {
            scale,
            zero_point,
            axis,
        }) = self.affine()?.filter(|_| !self.widens(input))
        {
            let output_dtype = carrier(dtype);
            return self
                .b
                .push(Op::Quantize {
                    input,
                    scale,
                    zero_point,
                    axis,
                    output_dtype,
                })
                .map(Some);
        }
        let Some((least, most)) = dtype.integer_range().filter(|_| dtype.bits() == 4) else {
            return Ok(None);
        };
        let levels = self.by_decomposition()?;
        self.limited(levels, least as f64, most as f64).map(Some)
    }

    pub fn dequantize(&mut self) -> Result<Option<Var>> {
        let fits = self.dtype(0).bits() <= 8 && self.shape(0).len() <= MAX_RANK;
        let is_stored = |slot| {
            self.data(slot)
                .filter(|data| data.ty().dtype == carrier(self.dtype(slot)))
        };
        if let (true, Some(data), Some(scale), Some(zero)) =
            (fits, is_stored(0), self.data(1), is_stored(2))
        {
            // A weight stays compressed in the package, and on the way to the device.
            let offset = unless_zero(zero);
            return self
                .b
                .push(Op::BlockwiseShiftScale {
                    data,
                    scale,
                    offset,
                })
                .map(Some);
        }
        let Some(Affine {
            scale,
            zero_point,
            axis,
        }) = self.affine()?
        else {
            return Ok(None);
        };
        let input = self.b.cast(self.var(0), carrier(self.dtype(0)))?;
        self.b
            .push(Op::Dequantize {
                input,
                scale,
                zero_point,
                axis,
            })
            .map(Some)
    }

    /// The parameters, if they are 8-bit constants for the whole tensor or along one axis.
    fn affine(&self) -> Result<Option<Affine>> {
        let (shape, blocks) = (self.shape(0), self.shape(1));
        let is_byte = |zero: &Tensor| {
            let dtype = zero.ty().dtype;
            matches!(dtype, DType::I8 | DType::U8) && dtype == carrier(self.dtype(2))
        };
        let (Some(scale), Some(zero)) = (self.data(1), self.data(2).filter(is_byte)) else {
            return Ok(None);
        };
        let axes: Vec<_> = (0..blocks.len()).filter(|&axis| blocks[axis] > 1).collect();
        let (axis, view) = match axes[..] {
            [] => (None, vec![]),
            [axis] if blocks[axis] == shape[axis] && shape.len() <= MAX_RANK => {
                (Some(axis as i32), vec![shape[axis]])
            }
            _ => return Ok(None),
        };
        let (scale, zero_point) = (
            scale.reshaped(view.clone())?,
            unless_zero(zero.reshaped(view)?),
        );
        Ok(Some(Affine {
            scale,
            zero_point,
            axis,
        }))
    }
}

fn unless_zero(offset: Tensor) -> Option<Tensor> {
    Some(offset).filter(|offset| offset.bytes().iter().any(|&byte| byte != 0))
}
