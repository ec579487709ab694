//! Linear quantization. Scale and zero point have the input's rank, and each of their elements
//! covers a block of it.

use serde::{Deserialize, Serialize};

use super::rules::*;
use super::{Args, Definition, Spelling, spelled};
use crate::error::require;
use crate::{Dim, Operand, Result, Type};

fn check_blocks(x: &Type, scale: &Type, zero_point: &Type) -> Result<()> {
    check_dtype("the scale", scale, FLOATS)?;
    check_dtype("the zero point", zero_point, QUANTIZED)?;
    require!(
        scale.shape == zero_point.shape,
        "the scale and the zero point must have one shape"
    );
    let divides = |(dim, blocks): (&Dim, &Dim)| dim / blocks * blocks == *dim;
    require!(
        scale.rank() == x.rank() && x.shape.iter().zip(&scale.shape).all(divides),
        "each axis of the scale must divide that of the input"
    );
    Ok(())
}

/// Repeats each element over its block, except along axes where broadcasting does that.
fn over_blocks<'b>(mut blocks: Operand<'b>, shape: &[Dim]) -> Result<Operand<'b>> {
    for (axis, dim) in shape.iter().enumerate() {
        let mut dims = blocks.dims();
        if dims[axis] != 1 && dims[axis] != *dim {
            let (outer, inner) = (
                Dim::product(&dims[..=axis]),
                Dim::product(&dims[axis + 1..]),
            );
            let repeated = blocks.reshape([&outer, &1.into(), &inner])?.expand([
                outer,
                dim / &dims[axis],
                inner,
            ])?;
            dims[axis] = dim.clone();
            blocks = repeated.reshape(dims)?;
        }
    }
    Ok(blocks)
}

/// `clamp(roundEven(x / scale) + zero_point)`. Operands: input, scale, zero point.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quantize;

impl Definition for Quantize {
    fn name(&self) -> &'static str {
        "quantizeLinear"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [x, scale, zero_point] = given.exactly()?;
        check_same_dtype(x, scale)?;
        check_blocks(x, scale, zero_point)?;
        Ok(vec![x.with_dtype(zero_point.dtype)])
    }

    /// Only 8-bit results have one: no other op makes 4 bits, and float32 cannot hold 32.
    fn decompose<'b>(&self, args: Args<'_, 'b>) -> Spelling<'b> {
        let [x, scale, zero_point] = args.first();
        let (dtype, shape) = (zero_point.dtype(), x.dims());
        let (8, Some((least, most))) = (dtype.bits(), dtype.integer_range()) else {
            return Ok(None);
        };
        let [scale, zero_point] =
            [scale, zero_point].map(|blocks| over_blocks(blocks.cast(F32)?, &shape));
        let steps = (x.cast(F32)? / scale)?.round_even()?;
        spelled((steps + zero_point)?.clamp(least, most)?.cast(dtype))
    }

    fn rounds_once(&self) -> bool {
        false
    }
}

/// `(x - zero_point) * scale`. Operands: input, scale, zero point.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dequantize;

impl Definition for Dequantize {
    fn name(&self) -> &'static str {
        "dequantizeLinear"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [x, scale, zero_point] = given.exactly()?;
        check_same_dtype(x, zero_point)?;
        check_blocks(x, scale, zero_point)?;
        Ok(vec![x.with_dtype(scale.dtype)])
    }

    /// 4-bit inputs have none, since no other op reads them.
    fn decompose<'b>(&self, args: Args<'_, 'b>) -> Spelling<'b> {
        let [x, scale, zero_point] = args.first();
        let exact = match x.dtype().bits() {
            4 => return Ok(None),
            8 => F32,
            _ => I64,
        };
        let (zero_point, scale) = (
            over_blocks(zero_point.cast(exact)?, &x.dims())?,
            over_blocks(scale, &x.dims())?,
        );
        spelled((x.cast(exact)? - zero_point)?.cast(F32)? * scale)
    }
}

impl Operand<'_> {
    /// Rounds to the zero point's integer type.
    pub fn quantize_linear(self, scale: Self, zero_point: Self) -> Result<Self> {
        self.apply(Quantize, [scale, zero_point])
    }

    /// Turns quantized integers into the scale's float type.
    ///
    /// ```
    /// # use milane_graph::{Builder, DataType, Type};
    /// # let builder = Builder::new();
    /// // Each row has two blocks of 32 weights.
    /// let weight = builder.input("weight", Type::new(DataType::I4, [8, 64]))?;
    /// let scale = builder.input("scale", Type::f32([8, 2]))?;
    /// let zero_point = builder.input("zero", Type::new(DataType::I4, [8, 2]))?;
    /// assert_eq!(weight.dequantize_linear(scale, zero_point)?.ty(), Type::f32([8, 64]));
    /// # Ok::<(), milane_graph::Error>(())
    /// ```
    pub fn dequantize_linear(self, scale: Self, zero_point: Self) -> Result<Self> {
        self.apply(Dequantize, [scale, zero_point])
    }
}
