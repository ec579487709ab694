//! What happens to a product's sums on their way out, while they are in the nearest cache.

use std::ops::Range;

use super::fetch::Lines;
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
    /// x · clamp(x + 3, 0, 6) / 6.
    HardSwish,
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

/// An epilogue in the terms of a micro-kernel.
pub(super) struct Ending {
    /// In f32 or bf16.
    pub addend: Lines,
    pub bias: Option<*const f32>,
    pub clamp: Option<[f32; 2]>,
    pub is_bf16: bool,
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

    /// `None` if a micro-kernel cannot do all of it.
    pub(super) fn ending(&self, out: &MatrixMut) -> Option<Ending> {
        let clamp = match self.activation {
            Activation::Identity => None,
            Activation::Clamp { min, max } => Some([min, max]),
            _ => return None,
        };
        let (bias, is_bf16) = (self.bias.map(<[f32]>::as_ptr), out.is_bf16());
        let addend = self.residual_lines(out);
        let adds_f16 = matches!(
            self.residual,
            Residual::Matrix(Matrix {
                values: Floats::F16(_),
                ..
            })
        );
        (!adds_f16 && (is_bf16 || out.as_f32().is_some())).then_some(Ending {
            addend,
            bias,
            clamp,
            is_bf16,
        })
    }

    /// Where the residual lies.
    pub(super) fn residual_lines(&self, out: &MatrixMut) -> Lines {
        match self.residual {
            Residual::None => Lines::ZEROS,
            Residual::Output => Lines::new(out.raw(), out.stride),
            Residual::Matrix(matrix) => Lines::new(matrix.values.raw(), matrix.stride),
        }
    }

    /// Finishes `out` from `sums`, which are already scaled, and whose rows are `stride` apart.
    pub(crate) fn finish(&self, sums: &[f32], stride: usize, out: &mut MatrixMut) {
        if out.rows == 0 {
            return;
        }
        self.check(out.rows, out.columns);
        assert!((out.rows - 1) * stride + out.columns <= sums.len());
        // SAFETY: the sizes have just been checked.
        dispatch!(bf16 V => unsafe { self.finish_as::<V>(sums, stride, out) });
    }

    /// # Safety
    /// `sums`, the bias and the residual hold the rows and columns of `out`.
    #[inline(always)]
    unsafe fn finish_as<V: Vector>(&self, sums: &[f32], stride: usize, out: &mut MatrixMut) {
        macro_rules! each {
            ($x:ident => $y:expr) => {
                // SAFETY: the caller's promise.
                unsafe {
                    self.finish_with::<V>(
                        sums,
                        stride,
                        out,
                        #[inline(always)]
                        |$x| $y,
                    )
                }
            };
        }
        match self.activation {
            Activation::Identity => each!(x => x),
            Activation::Clamp { min, max } => each!(x => V::splat(max).min(V::splat(min).max(x))),
            Activation::Gelu => each!(x => math::gelu(x)),
            Activation::Silu => each!(x => math::silu(x)),
            Activation::HardSwish => each!(x => math::hard_swish(x)),
        }
    }

    /// # Safety
    /// As for [`Self::finish_as`].
    #[inline(always)]
    unsafe fn finish_with<V: Vector>(
        &self,
        sums: &[f32],
        stride: usize,
        out: &mut MatrixMut,
        activation: impl Fn(V) -> V,
    ) {
        let (columns, bias) = (out.columns, self.bias);
        let whole = columns - columns % V::LANES;
        let accumulates = matches!(self.residual, Residual::Output);
        for index in 0..out.rows {
            let (sums, mut row) = (&sums[index * stride..][..columns], out.row(index));
            let other = match &self.residual {
                Residual::Matrix(matrix) => Some(matrix.line(index)),
                _ => None,
            };
            let mut at = 0;
            while at < whole {
                // SAFETY: each of these has `columns` values.
                unsafe {
                    let mut x = V::read(sums.as_ptr().add(at));
                    if let Some(bias) = bias {
                        x = x + V::read(bias.as_ptr().add(at));
                    }
                    if let Some(other) = other {
                        x = x + other.read(at);
                    } else if accumulates {
                        x = x + row.as_floats().read(at);
                    }
                    row.write(at, activation(x));
                }
                at += V::LANES;
            }
            if whole < columns {
                let mut x = V::load_or(&sums[at..], 0.0);
                if let Some(bias) = bias {
                    x = x + V::load_or(&bias[at..], 0.0);
                }
                if let Some(residual) = other.or(accumulates.then(|| row.as_floats())) {
                    x = x + residual.load(at);
                }
                row.store(at, activation(x));
            }
        }
    }
}
