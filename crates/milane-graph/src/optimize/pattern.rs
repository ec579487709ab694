//! Takes operands apart, so that a rule reads like its formula.

use crate::ops::{Binary, Reduce, Reduction, Unary};
use crate::{Array, Op, Operand};

impl Operand<'_> {
    /// The op that made it, if that has one result, and the first `N` operands, if it has no more.
    pub(super) fn parts<const N: usize>(self) -> Option<(Op, [Self; N])> {
        let node = self.producer();
        let operands: Vec<_> = node
            .inputs()
            .take(N + 1)
            .map(|value| self.builder().operand(value))
            .collect();
        let operands = operands
            .try_into()
            .ok()
            .filter(|_| node.outputs.len() == 1)?;
        Some((node.op.clone(), operands))
    }

    pub(super) fn is(self, other: Self) -> Option<()> {
        (self.value() == other.value()).then_some(())
    }

    /// Whether it is a state's memory, which a later update may overwrite.
    pub(super) fn is_state(self) -> bool {
        matches!(self.producer().op, Op::State(_) | Op::Update(_))
    }

    pub(super) fn is_port(self) -> bool {
        self.is_state() || matches!(self.producer().op, Op::Input(_))
    }

    pub(super) fn as_unary(self, kind: Unary) -> Option<Self> {
        self.parts()
            .filter(|(op, _)| *op == Op::Unary(kind))
            .map(|(_, [x])| x)
    }

    pub(super) fn as_binary(self, kind: Binary) -> Option<[Self; 2]> {
        self.parts()
            .filter(|(op, _)| *op == Op::Binary(kind))
            .map(|(_, operands)| operands)
    }

    /// Tries `matches` on the operands of a commutative op, in both orders.
    pub(super) fn either<T>(
        self,
        kind: Binary,
        matches: impl Fn(Self, Self) -> Option<T>,
    ) -> Option<T> {
        let [a, b] = self.as_binary(kind)?;
        matches(a, b).or_else(|| matches(b, a))
    }

    pub(super) fn as_constant(self) -> Option<Array> {
        self.builder().graph().constant(self.value()).cloned()
    }

    /// The value of a constant with one element.
    pub(super) fn as_number(self) -> Option<f64> {
        let data = self.as_constant().filter(|data| data.ty().count() == 1)?;
        data.numbers().next().map(|number| number.to_f64())
    }

    /// `x` and `c` of `x + c`.
    pub(super) fn as_offset(self) -> Option<(Self, f64)> {
        self.either(Binary::Add, |x, offset| Some((x, offset.as_number()?)))
    }

    /// `x` and `c` of `x * c`, where `c` may come from several products and quotients, or none.
    pub(super) fn as_scaled(self) -> (Self, f64) {
        let (mut x, mut factor) = (self, 1.0);
        loop {
            let product = x.either(Binary::Mul, |x, by| Some((x, by.as_number()?)));
            let quotient = || {
                x.as_binary(Binary::Div)
                    .and_then(|[x, by]| Some((x, 1.0 / by.as_number()?)))
            };
            match product.or_else(quotient) {
                Some((inner, by)) if inner.ty() == x.ty() && x.dtype().is_float() => {
                    (x, factor) = (inner, factor * by)
                }
                _ => return (x, factor),
            }
        }
    }

    /// `x` of `x * x` or `pow(x, 2)`.
    pub(super) fn as_square(self) -> Option<Self> {
        let product = self
            .as_binary(Binary::Mul)
            .and_then(|[a, b]| a.is(b).map(|()| a));
        product.or_else(|| {
            self.as_binary(Binary::Pow)
                .filter(|[_, power]| power.as_number() == Some(2.0))
                .map(|[x, _]| x)
        })
    }

    /// `x` of a mean over its last axis, which is kept.
    pub(super) fn as_row_mean(self) -> Option<Self> {
        let (op, [x]) = self.parts()?;
        let mean = Reduce {
            kind: Reduction::Mean,
            axes: vec![x.rank().checked_sub(1)?],
            keep_dimensions: true,
        };
        (op == mean.into()).then_some(x)
    }

    /// `x` and the permutation of a transpose.
    pub(super) fn as_transpose(self) -> Option<(Self, Vec<usize>)> {
        let (Op::Transpose(permutation), [x]) = self.parts()? else {
            return None;
        };
        Some((x, permutation.0))
    }

    pub(super) fn as_reshape(self) -> Option<Self> {
        let (Op::Reshape(_), [x]) = self.parts()? else {
            return None;
        };
        Some(x)
    }
}

/// The permutation that transposes each matrix of a tensor of rank 2 or more.
pub(super) fn matrix_transpose(rank: usize) -> Vec<usize> {
    let mut axes: Vec<_> = (0..rank).collect();
    axes[rank.saturating_sub(2)..].reverse();
    axes
}

/// Whether two constants agree as far as float32 can tell.
pub(super) fn near(a: f64, b: f64) -> Option<()> {
    ((a - b).abs() <= b.abs() * 2e-7).then_some(())
}
