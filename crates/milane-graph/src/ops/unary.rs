//! Element-wise ops of one operand, including activations.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use serde::{Deserialize, Serialize};

use super::rules::*;
use super::{Args, Backward, Definition, Gradients, Spelling, flows, spelled};
use crate::error::require;
use crate::{DataType, Number, Operand, Result, Type};

/// A function of each element.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Unary {
    Abs,
    Ceil,
    Cos,
    Erf,
    Exp,
    Floor,
    Identity,
    Log,
    Neg,
    Reciprocal,
    RoundEven,
    Sign,
    Sin,
    Sqrt,
    Tan,
    Gelu,
    HardSwish,
    Relu,
    Sigmoid,
    Softplus,
    Softsign,
    Tanh,
    /// `x * sigmoid(x)`, which WebNN lacks.
    Silu,
    /// `x` above 0, else `alpha * (exp(x) - 1)`.
    Elu {
        alpha: f64,
    },
    /// `x` above 0, else `alpha * x`.
    LeakyRelu {
        alpha: f64,
    },
    /// `clamp(alpha * x + beta, 0, 1)`
    HardSigmoid {
        alpha: f64,
        beta: f64,
    },
    /// `alpha * x + beta`
    Linear {
        alpha: f64,
        beta: f64,
    },
    LogicalNot,
    IsNan,
    IsInfinite,
}

/// Gives each variant its WebNN name, the types it takes, and its method.
macro_rules! unary_ops {
    ($($method:ident $variant:ident $({$($option:ident = $default:literal),*})? $name:literal $dtypes:expr;)*) => {
        impl Unary {
            /// Every one, with WebNN's default options.
            pub const ALL: &[Self] = &[$(Self::$variant $({$($option: $default),*})?),*];

            /// The op with this WebNN name, and WebNN's default options.
            pub fn named(name: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|op| op.signature().0 == name)
            }

            pub(super) fn signature(self) -> (&'static str, &'static [DataType], Vec<f64>) {
                match self {
                    $(Self::$variant $({$($option),*})? => ($name, $dtypes, vec![$($($option),*)?]),)*
                }
            }
        }

        impl Operand<'_> {$(
            #[doc = concat!("`", $name, "` of each element: [`Unary::", stringify!($variant), "`].")]
            #[allow(clippy::should_implement_trait)]
            pub fn $method(self $($(, $option: f64)*)?) -> Result<Self> {
                self.apply(Unary::$variant $({$($option),*})?, [])
            }
        )*}
    };
}
unary_ops! {
    abs Abs "abs" SIGNED;
    ceil Ceil "ceil" FLOATS;
    cos Cos "cos" FLOATS;
    erf Erf "erf" FLOATS;
    exp Exp "exp" FLOATS;
    floor Floor "floor" FLOATS;
    identity Identity "identity" &DataType::ALL;
    log Log "log" FLOATS;
    neg Neg "neg" SIGNED;
    reciprocal Reciprocal "reciprocal" FLOATS;
    round_even RoundEven "roundEven" FLOATS;
    sign Sign "sign" SIGNED;
    sin Sin "sin" FLOATS;
    sqrt Sqrt "sqrt" FLOATS;
    tan Tan "tan" FLOATS;
    gelu Gelu "gelu" FLOATS;
    hard_swish HardSwish "hardSwish" FLOATS;
    relu Relu "relu" SIGNED;
    sigmoid Sigmoid "sigmoid" FLOATS;
    softplus Softplus "softplus" FLOATS;
    softsign Softsign "softsign" FLOATS;
    tanh Tanh "tanh" FLOATS;
    silu Silu "silu" FLOATS;
    elu Elu {alpha = 1.0} "elu" FLOATS;
    leaky_relu LeakyRelu {alpha = 0.01} "leakyRelu" FLOATS;
    hard_sigmoid HardSigmoid {alpha = 0.2, beta = 0.5} "hardSigmoid" FLOATS;
    linear Linear {alpha = 1.0, beta = 0.0} "linear" FLOATS;
    logical_not LogicalNot "logicalNot" &[U8];
    is_nan IsNan "isNaN" FLOATS;
    is_infinite IsInfinite "isInfinite" FLOATS;
}

impl Definition for Unary {
    fn name(&self) -> &'static str {
        self.signature().0
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [x] = given.exactly()?;
        let (_, dtypes, options) = self.signature();
        check_dtype("the input", x, dtypes)?;
        check_finite("alpha and beta", &options)?;
        Ok(vec![x.with_dtype(if self.is_test() {
            U8
        } else {
            x.dtype
        })])
    }

    fn decompose<'b>(&self, args: Args<'_, 'b>) -> Spelling<'b> {
        let [x] = args.first();
        spelled(match *self {
            Self::Gelu => x * (x * FRAC_1_SQRT_2)?.erf()?.linear(0.5, 0.5),
            Self::HardSwish => x * x.hard_sigmoid(1.0 / 6.0, 0.5),
            Self::Softplus => x.relu() + (1.0 + (-x.abs()?)?.exp()?)?.log()?,
            Self::Softsign => x / (1.0 + x.abs()?),
            Self::Silu => x * x.sigmoid(),
            Self::Elu { alpha } => x
                .is_positive()?
                .select(x, x.min(x.scalar(0)?)?.exp()?.linear(alpha, -alpha)?),
            Self::LeakyRelu { alpha } => x.prelu(x.scalar(alpha)?),
            Self::HardSigmoid { alpha, beta } => x.linear(alpha, beta)?.clamp(0, 1),
            Self::Linear { alpha, beta } => (x * alpha)? + beta,
            Self::IsNan => x.not_equal(x),
            Self::IsInfinite => x.abs()?.equal(x.scalar(f64::INFINITY)?),
            _ => return Ok(None),
        })
    }

    fn rounds_once(&self) -> bool {
        !self.is_test()
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        let ([x], y, dy) = (at.args.first(), at.results[0], at.dy);
        flows([match self {
            Self::Abs => dy * x.sign(),
            Self::Cos => dy * -x.sin()?,
            Self::Erf => dy * ((x * -x)?.exp()? * FRAC_2_SQRT_PI),
            Self::Exp => dy * y,
            Self::Identity => Ok(dy),
            Self::Log => dy / x,
            Self::Neg => -dy,
            Self::Reciprocal => dy * (y * -y),
            Self::Sin => dy * x.cos(),
            Self::Sqrt => dy / (y * 2.0),
            Self::Tan => dy * (1.0 + (y * y)?),
            Self::Relu => y.is_positive()?.select(dy, dy.scalar(0)?),
            Self::Sigmoid => dy * (y * (1.0 - y)),
            Self::Softplus => dy * x.sigmoid(),
            Self::Tanh => dy * (1.0 - (y * y)?),
            Self::Ceil | Self::Floor | Self::RoundEven | Self::Sign => return flows([]),
            _ => return Ok(None),
        }?])
    }
}

impl Unary {
    pub(super) fn is_test(self) -> bool {
        matches!(self, Self::IsNan | Self::IsInfinite)
    }
}

/// Limits each element. The bounds are cast to the operand's type; a NaN bound is no bound.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Clamp {
    /// The least result.
    pub min: Number,
    /// The greatest result.
    pub max: Number,
}

impl Clamp {
    /// The bounds as values of `dtype`, never NaN.
    pub fn bounds(self, dtype: DataType) -> (Number, Number) {
        let or = |bound: Number, open: f64| {
            if bound.to_f64().is_nan() {
                open.into()
            } else {
                bound
            }
        };
        (
            or(self.min, f64::NEG_INFINITY).cast(dtype),
            or(self.max, f64::INFINITY).cast(dtype),
        )
    }
}

impl Definition for Clamp {
    fn name(&self) -> &'static str {
        "clamp"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [x] = given.exactly()?;
        check_dtype("the input", x, NUMBERS)?;
        let is_ordered = match self.bounds(x.dtype) {
            (Number::Int(min), Number::Int(max)) => min <= max,
            (min, max) => min.to_f64() <= max.to_f64(),
        };
        require!(
            is_ordered,
            "the minimum {} is above the maximum {}",
            self.min.to_f64(),
            self.max.to_f64()
        );
        Ok(vec![x.clone()])
    }

    fn decompose<'b>(&self, args: Args<'_, 'b>) -> Spelling<'b> {
        let [x] = args.first();
        let (min, max) = self.bounds(x.dtype());
        spelled(x.max(x.scalar(min)?)?.min(x.scalar(max)?))
    }

    fn rounds_once(&self) -> bool {
        false
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        let [x] = at.args.first();
        flows([x.equal(at.results[0])?.select(at.dy, x.scalar(0)?)?])
    }
}

/// Converts each element to another type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cast(pub DataType);

impl Definition for Cast {
    fn name(&self) -> &'static str {
        "cast"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [x] = given.exactly()?;
        let result = x.with_dtype(self.0);
        check_dtype("the input", x, WHOLE_BYTES)?;
        check_dtype("the result", &result, WHOLE_BYTES)?;
        Ok(vec![result])
    }

    fn rounds_once(&self) -> bool {
        false
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        let [x] = at.args.first();
        flows([at.dy.cast(x.dtype())?])
    }
}

impl Operand<'_> {
    /// Limits each element to `min..=max`. An infinite bound leaves that side open.
    pub fn clamp(self, min: impl Into<Number>, max: impl Into<Number>) -> Result<Self> {
        self.apply(
            Clamp {
                min: min.into(),
                max: max.into(),
            },
            [],
        )
    }

    /// Converts each element to `dtype`.
    pub fn cast(self, dtype: DataType) -> Result<Self> {
        if dtype == self.dtype() {
            Ok(self)
        } else {
            self.apply(Cast(dtype), [])
        }
    }

    pub(super) fn is_positive(self) -> Result<Self> {
        self.greater(self.scalar(0)?)
    }
}
