//! Element-wise functions and softmax. Each has a form in the ops that work on every engine.

use std::ops::{Add, Div, Mul, Neg, Sub};

use milane_mil::{Binary, DType, GeluMode, Guarded, Op, Reduce, Tensor, Unary};

use super::{Emitter, Half, LARGEST, SAFE_SUM, Size};
use crate::ane::Feature;
use crate::ane::layout::MAX_AXIS;

/// The second operand of an element-wise op: a tensor or a number.
pub(in crate::ane) trait Term<'e> {
    fn emitted(self, emitter: &'e Emitter<'e>) -> Half<'e>;
}

impl<'e> Term<'e> for Half<'e> {
    fn emitted(self, _: &'e Emitter<'e>) -> Self {
        self
    }
}

impl<'e> Term<'e> for f64 {
    fn emitted(self, emitter: &'e Emitter<'e>) -> Half<'e> {
        emitter.scalar(self)
    }
}

macro_rules! operators {
    ($($operator:ident::$method:ident),*) => {$(
        impl<'e, T: Term<'e>> $operator<T> for Half<'e> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary(Binary::$operator, other.emitted(self.emitter))
            }
        }

        impl<'e> $operator<Half<'e>> for f64 {
            type Output = Half<'e>;

            fn $method(self, other: Half<'e>) -> Half<'e> {
                other.emitter.scalar(self).$method(other)
            }
        }
    )*};
}
operators!(Add::add, Sub::sub, Mul::mul, Div::div);

impl Neg for Half<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self * -1.0
    }
}

impl<'e> Half<'e> {
    pub fn max(self, other: impl Term<'e>) -> Self {
        self.binary(Binary::Maximum, other.emitted(self.emitter))
    }

    pub fn min(self, other: impl Term<'e>) -> Self {
        self.binary(Binary::Minimum, other.emitted(self.emitter))
    }

    pub fn pow(self, exponent: f64) -> Self {
        self.binary(Binary::Pow, self.emitter.scalar(exponent))
    }

    /// `self * factor`, with no op for a factor of 1.
    pub fn scale(self, factor: f64) -> Self {
        if factor == 1.0 { self } else { self * factor }
    }

    /// The engine's own op, if its probe has passed.
    fn native(self, feature: Feature, kind: Unary) -> Option<Self> {
        self.emitter
            .has(feature)
            .then(|| self.map(|x| Op::Unary { kind, x }))
    }

    pub fn abs(self) -> Self {
        self.native(Feature::Abs, Unary::Abs)
            .unwrap_or_else(|| self.max(-self))
    }

    pub fn relu(self) -> Self {
        self.native(Feature::Relu, Unary::Relu)
            .unwrap_or_else(|| self.max(0.0))
    }

    pub fn sqrt(self) -> Self {
        self.native(Feature::Sqrt, Unary::Sqrt)
            .unwrap_or_else(|| self.pow(0.5))
    }

    pub fn tanh(self) -> Self {
        self.map(|x| Op::Unary {
            kind: Unary::Tanh,
            x,
        })
    }

    /// The engine's `sigmoid` is a coarse table; its `tanh` is several times finer.
    pub fn sigmoid(self) -> Self {
        (self * 0.5).tanh() * 0.5 + 0.5
    }

    pub fn silu(self) -> Self {
        let half = self * 0.5;
        half * (half.tanh() + 1.0)
    }

    pub fn exp(self) -> Self {
        self.native(Feature::Exp, Unary::Exp).unwrap_or_else(|| {
            // The softmax of (x, 0) is (e^x, 1) over a common divisor.
            let first = self
                .emitter
                .table("first", &[2, 1], |index| f32::from(index == 0));
            let x = self
                .max(-20.0)
                .min(20.0)
                .reshape(&[&[1], &self.shape[..]].concat());
            let pair = (x * first.reshape(
                &x.shape
                    .iter()
                    .map(|_| 1)
                    .collect::<super::Shape>()
                    .with(0, 2),
            ))
            .native_softmax(0);
            (pair.slice(0, 0, 1) / pair.slice(0, 1, 1)).reshape(&self.shape)
        })
    }

    pub fn log(self) -> Self {
        if self.emitter.has(Feature::Log) {
            return self.map(|x| Op::Guarded {
                kind: Guarded::Log,
                x,
                epsilon: Tensor::scalar(DType::F16, 0.0),
            });
        }
        // 16 sinh(ln x / 16) is within 1.2 of ln x, and each of Halley's steps cubes the error.
        let (root, sixteenth) = (self.sqrt(), self.pow(1.0 / 16.0));
        (0..2).fold((sixteenth - 1.0 / sixteenth) * 8.0, |guess, _| {
            let ratio = root * (guess * -0.5).exp();
            let ratio = ratio * ratio;
            guess + (ratio - 1.0) / (ratio + 1.0) * 2.0
        })
    }

    /// Within 4e-4, which is less than fp16's spacing near 1.
    pub fn erf(self) -> Self {
        let x = self.max(-4.0).min(4.0);
        (x * (x * x * 0.100_906 + std::f64::consts::FRAC_2_SQRT_PI)).tanh()
    }

    pub fn gelu(self) -> Self {
        if self.emitter.has(Feature::Gelu) {
            return self.map(|x| Op::Gelu {
                x,
                mode: GeluMode::Exact,
            });
        }
        self * 0.5 * ((self * std::f64::consts::FRAC_1_SQRT_2).erf() + 1.0)
    }

    /// Bounds beyond fp16's range are left out.
    pub fn clamp(self, low: f64, high: f64) -> Self {
        let x = if low >= -LARGEST { self.max(low) } else { self };
        if high <= LARGEST { x.min(high) } else { x }
    }

    /// The mean over `axes`, with no sum that could overflow.
    pub fn mean(self, axes: &[usize]) -> Self {
        axes.iter().fold(self, |x, &axis| {
            // A power of two is exact, and keeps the sum within the range of its terms.
            let (length, step) = (
                x.shape[axis] as f64,
                x.shape[axis].next_power_of_two().min(256) as f64,
            );
            x.scale(1.0 / step).sum(axis).scale(step / length)
        })
    }

    /// Whether the engine's own softmax takes `length` terms.
    pub fn has_softmax(self, length: usize) -> bool {
        let is_known = length.is_power_of_two()
            || (length.is_multiple_of(32) && self.emitter.has(Feature::AnySoftmaxLength));
        is_known && (2..=MAX_AXIS).contains(&length)
    }

    fn native_softmax(self, axis: usize) -> Self {
        self.derive(
            self.along(&[axis], |x, axes| Op::Softmax { x, axis: axes[0] }),
            self.shape,
        )
    }

    pub fn softmax(self, axis: usize) -> Self {
        let length = self.shape[axis];
        let weights = if self.has_softmax(length) {
            self.native_softmax(axis)
        } else {
            // Clamping keeps a row of minus infinities finite, and the shrinking keeps the sum so.
            let x = self.max(-LARGEST);
            let terms = (x - x.reduce(Reduce::Max, &[axis])).exp();
            let terms = terms.scale((SAFE_SUM / length.next_power_of_two() as f64).min(1.0));
            terms / terms.sum(axis)
        };
        if axis + 1 == self.rank() {
            weights.sized(Size::Probability)
        } else {
            weights
        }
    }
}
