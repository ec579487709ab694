//! Element-wise operations, run as chains: every operation finishes one small block before the
//! next block is read, so values between them never leave the first-level cache.

mod builder;
mod chain;
mod load;
mod loops;
pub(crate) mod math;
#[cfg(test)]
mod tests;

pub use builder::{ChainBuilder, Value};
pub use chain::Chain;

/// An operation on one value. The result has its type, except that tests give `U8`.
///
/// Integers take `Abs`, `Neg`, `Sign` and `Relu`; `LogicalNot` takes `U8`; floats take the rest too.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)] // Each is the WebNN operation of its name.
pub enum Unary {
    Abs,
    Ceil,
    Cos,
    Erf,
    Exp,
    Floor,
    Log,
    Neg,
    Reciprocal,
    RoundEven,
    Sign,
    Sin,
    Sqrt,
    Tan,
    Relu,
    Sigmoid,
    Tanh,
    Gelu,
    /// x · sigmoid(x).
    Silu,
    Softplus,
    Softsign,
    HardSwish,
    Elu {
        alpha: f32,
    },
    LeakyRelu {
        alpha: f32,
    },
    HardSigmoid {
        alpha: f32,
        beta: f32,
    },
    Linear {
        alpha: f32,
        beta: f32,
    },
    /// A NaN bound is no bound. Clamp integers with [`Binary::Max`] and [`Binary::Min`].
    Clamp {
        min: f32,
        max: f32,
    },
    IsNan,
    IsInfinite,
    LogicalNot,
}

/// An operation on two values of one type. The result has that type, except that comparisons give
/// `U8`. Logical operations take `U8`.
///
/// Integers wrap, and their division truncates, giving 0 for a divisor of 0. `Max` and `Min` pass NaN on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)] // Each is the WebNN operation of its name.
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Max,
    Min,
    Pow,
    Prelu,
    Equal,
    NotEqual,
    Greater,
    GreaterOrEqual,
    Lesser,
    LesserOrEqual,
    LogicalAnd,
    LogicalOr,
    LogicalXor,
}
