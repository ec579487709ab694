//! The four types in which general kernels compute, under one set of rules.

use crate::{Element, Number};

/// Integers wrap and never trap. Floats pass NaN on, also through `max` and `min`.
pub(crate) trait Arithmetic: Number + PartialOrd {
    const ZERO: Self;
    const ONE: Self;
    const LOWEST: Self;
    const HIGHEST: Self;

    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// Integers truncate, and give 0 for a divisor of 0.
    fn over(self, other: Self) -> Self;

    #[inline(always)]
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    #[inline(always)]
    fn larger(self, other: Self) -> Self {
        if (self > other) | self.is_nan() {
            self
        } else {
            other
        }
    }

    #[inline(always)]
    fn smaller(self, other: Self) -> Self {
        if (self < other) | self.is_nan() {
            self
        } else {
            other
        }
    }

    #[inline(always)]
    fn magnitude(self) -> Self {
        if self < Self::ZERO {
            Self::ZERO.minus(self)
        } else {
            self
        }
    }
}

macro_rules! arithmetic {
    ($type:ty, $limits:expr, |$a:ident, $b:ident| $($name:ident: $body:expr),*) => {
        impl Arithmetic for $type {
            const ZERO: Self = 0 as Self;
            const ONE: Self = 1 as Self;
            const LOWEST: Self = $limits.0;
            const HIGHEST: Self = $limits.1;

            $(#[inline(always)]
            fn $name(self, $b: Self) -> Self {
                let $a = self;
                $body
            })*
        }
    };
    ($($type:ty),*) => {
        $(arithmetic!($type, (<$type>::MIN, <$type>::MAX), |a, b|
            plus: a.wrapping_add(b),
            minus: a.wrapping_sub(b),
            times: a.wrapping_mul(b),
            over: if b == 0 { 0 } else { a.wrapping_div(b) });)*
    };
}
arithmetic!(f32, (f32::NEG_INFINITY, f32::INFINITY), |a, b| plus: a + b, minus: a - b, times: a * b, over: a / b);
arithmetic!(i32, i64, u64);

impl Element {
    /// The type in which values of this type are computed: `F32`, `I32`, `I64` or `U64`.
    pub fn computed_as(self) -> Self {
        match self {
            Self::F64 | Self::F32 | Self::F16 | Self::Bf16 => Self::F32,
            Self::I32 | Self::I8 | Self::U8 | Self::I4 | Self::U4 => Self::I32,
            Self::I64 | Self::U32 => Self::I64,
            Self::U64 => Self::U64,
        }
    }
}

/// Evaluates an expression with `$T` as the [`Arithmetic`] type in which `$element` is computed.
macro_rules! with_arithmetic {
    ($element:expr, $T:ident => $body:expr) => {
        match $element.computed_as() {
            $crate::Element::F32 => {
                type $T = f32;
                $body
            }
            $crate::Element::I32 => {
                type $T = i32;
                $body
            }
            $crate::Element::I64 => {
                type $T = i64;
                $body
            }
            _ => {
                type $T = u64;
                $body
            }
        }
    };
}
pub(crate) use with_arithmetic;

/// `dispatch!` if `$T` is f32. Integer loops are vectorized for the baseline alone, which keeps up
/// with memory and saves compiling each of them three times.
macro_rules! dispatch_floats {
    ($T:ty, $body:expr) => {
        if const { <$T as $crate::Number>::ELEMENT.is_float() } {
            $crate::simd::dispatch!($body)
        } else {
            $body
        }
    };
}
pub(crate) use dispatch_floats;
