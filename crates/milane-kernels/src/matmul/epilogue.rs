//! What happens to a product's sums on their way out, while they are in the nearest cache.

use std::ops::Range;

use super::tile::MAX_COLUMNS;
use crate::{
    Floats, Matrix, MatrixMut,
    simd::{Vector, dispatch, math},
};

/// A function applied last.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Activation {
    /// Nothing.
    #[default]
    Identity,
    /// Limits values to a range, keeping NaN. ReLU is 0 to infinity.
    Clamp {
        /// The least result.
        min: f32,
        /// The greatest result.
        max: f32,
    },
    /// The exact form of GELU.
    Gelu,
    /// x · sigmoid(x).
    Silu,
}

/// An `[m, n]` term added before the activation.
#[derive(Clone, Copy, Debug, Default)]
pub enum Residual<'a> {
    /// Nothing: the output's old values are never read.
    #[default]
    None,
    /// The output's old values.
    Output,
    /// Another matrix, not transposed.
    Matrix(Matrix<'a>),
}

/// `out = activation(scale · sum + bias + residual)`.
#[derive(Clone, Copy, Debug)]
pub struct Epilogue<'a> {
    /// Multiplies each sum.
    pub scale: f32,
    /// One value for each column.
    pub bias: Option<&'a [f32]>,
    /// One value for each element.
    pub residual: Residual<'a>,
    /// Applied last.
    pub activation: Activation,
}

impl Default for Epilogue<'_> {
    fn default() -> Self {
        Self::scaled(1.0, false)
    }
}

static ZEROS: [f32; MAX_COLUMNS] = [0.0; MAX_COLUMNS];

/// Rows of f32 that a micro-kernel adds to its sums.
#[derive(Clone, Copy)]
pub(super) struct Addend {
    start: *const f32,
    pub stride: usize,
    column_stride: usize,
}

impl Addend {
    pub fn zeros() -> Self {
        Self {
            start: ZEROS.as_ptr(),
            stride: 0,
            column_stride: 0,
        }
    }

    #[inline(always)]
    pub fn at(&self, row: usize, column: usize) -> *const f32 {
        self.start
            .wrapping_add(row * self.stride + column * self.column_stride)
    }
}

impl Epilogue<'_> {
    /// `out = scale · sum`, or `out += scale · sum` if `accumulate`.
    pub fn scaled(scale: f32, accumulate: bool) -> Self {
        let residual = if accumulate {
            Residual::Output
        } else {
            Residual::None
        };
        Self {
            scale,
            bias: None,
            residual,
            activation: Activation::Identity,
        }
    }

    pub(super) fn check(&self, rows: usize, columns: usize) {
        assert!(self.bias.is_none_or(|bias| bias.len() == columns));
        if let Residual::Matrix(matrix) = self.residual {
            assert!(!matrix.transposed && (matrix.rows, matrix.columns) == (rows, columns));
        }
    }

    /// The epilogue of a rectangle of the output.
    #[inline(always)]
    pub(crate) fn block(&self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let residual = match self.residual {
            Residual::Matrix(matrix) => Residual::Matrix(matrix.block(rows, columns.clone())),
            other => other,
        };
        Self {
            bias: self.bias.map(|bias| &bias[columns]),
            residual,
            ..*self
        }
    }

    /// The one term to add, if that is all there is to do, so that a micro-kernel can do it.
    pub(super) fn only_addend(&self, out: &MatrixMut) -> Option<Addend> {
        let out_start = out
            .as_f32()
            .filter(|_| self.activation == Activation::Identity)?;
        let (start, stride) = match (self.bias, self.residual) {
            (None, Residual::None) => return Some(Addend::zeros()),
            (Some(bias), Residual::None) => (bias.as_ptr(), 0),
            (None, Residual::Output) => (out_start.cast_const(), out.stride),
            (
                None,
                Residual::Matrix(Matrix {
                    values: Floats::F32(values),
                    stride,
                    ..
                }),
            ) => (values.as_ptr(), stride),
            _ => return None,
        };
        Some(Addend {
            start,
            stride,
            column_stride: 1,
        })
    }

    /// Finishes `out` from `sums`, which are already scaled, and whose rows are `stride` apart.
    pub(crate) fn finish(&self, sums: &[f32], stride: usize, out: &mut MatrixMut) {
        dispatch!(bf16 V => for index in 0..out.rows {
            self.finish_row::<V>(index, &sums[index * stride..][..out.columns], out);
        });
    }

    #[inline(always)]
    fn finish_row<V: Vector>(&self, index: usize, sums: &[f32], out: &mut MatrixMut) {
        let mut row = out.row(index);
        let other = match &self.residual {
            Residual::Matrix(matrix) => Some(matrix.line(index)),
            _ => None,
        };
        let (bias, activation) = (self.bias, self.activation);
        let accumulates = matches!(self.residual, Residual::Output);
        for at in (0..sums.len()).step_by(V::LANES) {
            let mut x = V::load_or(&sums[at..], 0.0);
            if let Some(bias) = bias {
                x = x + V::load_or(&bias[at..], 0.0);
            }
            if let Some(residual) = if accumulates {
                Some(row.as_floats())
            } else {
                other
            } {
                x = x + residual.load(at);
            }
            row.store(at, activation.apply(x));
        }
    }
}

impl Activation {
    #[inline(always)]
    fn apply<V: Vector>(self, x: V) -> V {
        match self {
            Self::Identity => x,
            Self::Clamp { min, max } => V::splat(max).min(V::splat(min).max(x)),
            Self::Gelu => math::gelu(x),
            Self::Silu => math::silu(x),
        }
    }
}
