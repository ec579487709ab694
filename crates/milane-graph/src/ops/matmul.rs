//! Matrix products.

use serde::{Deserialize, Serialize};

use super::rules::*;
use super::{Args, Backward, Definition, Gradients, Spelling, flows, spelled};
use crate::error::require;
use crate::{Operand, Result, Type};

/// Multiplies the matrices in the last two axes; the other axes broadcast.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MatMul {
    /// Whether the first operand holds `[k, m]`.
    pub transpose_a: bool,
    /// Whether the second operand holds `[n, k]`, as a linear layer's weight does.
    pub transpose_b: bool,
}

impl Definition for MatMul {
    fn name(&self) -> &'static str {
        "matmul"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [a, b] = given.exactly()?;
        check_dtype("the input", a, FLOATS)?;
        check_same_dtype(a, b)?;
        require!(
            a.rank() >= 2 && b.rank() >= 2,
            "both operands must have rank 2 or more"
        );
        let ((batch_a, a_sides), (batch_b, b_sides)) = (
            a.shape.split_at(a.rank() - 2),
            b.shape.split_at(b.rank() - 2),
        );
        let (ta, tb) = (usize::from(self.transpose_a), usize::from(self.transpose_b));
        require!(
            a_sides[1 - ta] == b_sides[tb],
            "the inner dimensions {} and {} differ",
            a_sides[1 - ta],
            b_sides[tb]
        );
        Ok(vec![
            a.with_shape(
                broadcast(batch_a, batch_b)?
                    .iter()
                    .chain([&a_sides[ta], &b_sides[1 - tb]]),
            ),
        ])
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        let ([a, b], dy) = (at.args.first(), at.dy);
        let product = |x: Operand<'b>, transpose_a, y, transpose_b| {
            x.apply(
                Self {
                    transpose_a,
                    transpose_b,
                },
                [y],
            )
        };
        let (ta, tb) = (self.transpose_a, self.transpose_b);
        let da = if ta {
            product(b, tb, dy, true)
        } else {
            product(dy, false, b, !tb)
        }?;
        // A weight that every batch shares gets one long product, not a sum of short ones.
        let (rows, dy) = if b.rank() == 2 && !ta {
            (a.as_matrix()?, dy.as_matrix()?)
        } else {
            (a, dy)
        };
        let db = if tb {
            product(dy, true, rows, ta)
        } else {
            product(rows, !ta, dy, false)
        }?;
        flows([da.sum_to(&a.dims())?, db.sum_to(&b.dims())?])
    }
}

/// `alpha * a·b + beta * c`. Operands: a, b, optional c.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Gemm {
    pub alpha: f64,
    pub beta: f64,
    pub transpose_a: bool,
    pub transpose_b: bool,
}

impl Default for Gemm {
    fn default() -> Self {
        Self {
            alpha: 1.0,
            beta: 1.0,
            transpose_a: false,
            transpose_b: false,
        }
    }
}

impl Gemm {
    fn product(self) -> MatMul {
        MatMul {
            transpose_a: self.transpose_a,
            transpose_b: self.transpose_b,
        }
    }
}

impl Definition for Gemm {
    fn name(&self) -> &'static str {
        "gemm"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let ([a, b], [c]) = given.with_optional()?;
        dims_of::<2>("a", a)?;
        dims_of::<2>("b", b)?;
        check_finite("alpha and beta", &[self.alpha, self.beta])?;
        let results = self.product().infer(Signature(&[Some(a), Some(b)]))?;
        if let Some(c) = c {
            check_same_dtype(a, c)?;
            check_broadcasts_to(&c.shape, &results[0].shape)?;
        }
        Ok(results)
    }

    fn decompose<'b>(&self, args: Args<'_, 'b>) -> Spelling<'b> {
        let [a, b] = args.first();
        let product = a.apply(self.product(), [b])?.scaled(self.alpha);
        spelled(match args.optional(2) {
            Some(c) => product + c.scaled(self.beta)?,
            None => product,
        })
    }
}

impl Operand<'_> {
    /// The matrix product over the last two axes; the other axes broadcast.
    ///
    /// ```
    /// # use milane_graph::{Builder, Type};
    /// # let builder = Builder::new();
    /// let a = builder.input("a", Type::f32([8, 1, 2, 3]))?;
    /// let b = builder.input("b", Type::f32([5, 3, 4]))?;
    /// assert_eq!(a.matmul(b)?.dims(), [8, 5, 2, 4]);
    /// assert!(b.matmul(a).is_err());
    /// # Ok::<(), milane_graph::Error>(())
    /// ```
    pub fn matmul(self, other: Self) -> Result<Self> {
        self.apply(MatMul::default(), [other])
    }

    /// `self · weightᵀ`: a linear layer with a weight `[out, in]`.
    pub fn matmul_transposed(self, weight: Self) -> Result<Self> {
        self.apply(
            MatMul {
                transpose_a: false,
                transpose_b: true,
            },
            [weight],
        )
    }

    /// `selfᵀ · other`, over the last two axes.
    pub fn transposed_matmul(self, other: Self) -> Result<Self> {
        self.apply(
            MatMul {
                transpose_a: true,
                transpose_b: false,
            },
            [other],
        )
    }

    /// `alpha * self·b + beta * c`.
    pub fn gemm(self, b: Self, c: Option<Self>, options: Gemm) -> Result<Self> {
        self.apply_optional(options, [Some(b), c])
    }

    pub(super) fn scaled(self, factor: f64) -> Result<Self> {
        if factor == 1.0 {
            Ok(self)
        } else {
            self * factor
        }
    }
}
