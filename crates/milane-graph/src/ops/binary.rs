//! Element-wise ops of several operands, which broadcast.

use serde::{Deserialize, Serialize};

use super::rules::*;
use super::{Args, Backward, Definition, Gradients, Spelling, flows, spelled};
use crate::{DataType, Operand, Result, Type};

macro_rules! binary_ops {
    ($($method:ident $variant:ident $name:literal $dtypes:expr;)*) => {
        /// A function of two elements. Comparisons and logic give `uint8` 0 or 1.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        #[allow(missing_docs)]
        pub enum Binary { $($variant),* }

        impl Binary {
            /// Every one.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The op with this WebNN name.
            pub fn named(name: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|op| op.signature().0 == name)
            }

            pub(super) fn signature(self) -> (&'static str, &'static [DataType]) {
                match self { $(Self::$variant => ($name, $dtypes),)* }
            }
        }

        impl Operand<'_> {$(
            #[doc = concat!("`", $name, "` of each pair of elements, with broadcasting.")]
            #[allow(clippy::should_implement_trait)]
            pub fn $method(self, other: Self) -> Result<Self> {
                self.apply(Binary::$variant, [other])
            }
        )*}
    };
}
binary_ops! {
    add Add "add" NUMBERS;
    sub Sub "sub" NUMBERS;
    mul Mul "mul" NUMBERS;
    div Div "div" NUMBERS;
    max Max "max" NUMBERS;
    min Min "min" NUMBERS;
    pow Pow "pow" NUMBERS;
    prelu Prelu "prelu" SIGNED;
    equal Equal "equal" NUMBERS;
    not_equal NotEqual "notEqual" NUMBERS;
    greater Greater "greater" NUMBERS;
    greater_or_equal GreaterOrEqual "greaterOrEqual" NUMBERS;
    lesser Lesser "lesser" NUMBERS;
    lesser_or_equal LesserOrEqual "lesserOrEqual" NUMBERS;
    logical_and LogicalAnd "logicalAnd" &[U8];
    logical_or LogicalOr "logicalOr" &[U8];
    logical_xor LogicalXor "logicalXor" &[U8];
}

impl Binary {
    /// Whether the result is a `uint8` truth value.
    pub fn is_predicate(self) -> bool {
        use Binary::*;
        !matches!(self, Add | Sub | Mul | Div | Max | Min | Pow | Prelu)
    }
}

impl Definition for Binary {
    fn name(&self) -> &'static str {
        self.signature().0
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [a, b] = given.exactly()?;
        check_dtype("the input", a, self.signature().1)?;
        check_same_dtype(a, b)?;
        let dtype = if self.is_predicate() { U8 } else { a.dtype };
        Ok(vec![Type::new(dtype, broadcast(&a.shape, &b.shape)?)])
    }

    fn decompose<'b>(&self, args: Args<'_, 'b>) -> Spelling<'b> {
        let [x, slope] = args.first();
        match self {
            Self::Prelu => spelled(x.is_positive()?.select(x, (x * slope)?)),
            _ => Ok(None),
        }
    }

    fn rounds_once(&self) -> bool {
        false
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        let ([a, b], y, dy) = (at.args.first(), at.results[0], at.dy);
        let zero = dy.scalar(0)?;
        let (da, db) = match self {
            Self::Add => (dy, dy),
            Self::Sub => (dy, (-dy)?),
            Self::Mul => ((dy * b)?, (dy * a)?),
            Self::Div => ((dy / b)?, (-dy * y / b)?),
            Self::Max | Self::Min => {
                let share = a.equal(b)?.select((dy * 0.5)?, dy)?;
                (
                    a.equal(y)?.select(share, zero)?,
                    b.equal(y)?.select(share, zero)?,
                )
            }
            Self::Pow => (
                b.equal(zero)?
                    .select(zero, (dy * b * a.pow((b - 1.0)?)?)?)?,
                a.equal(zero)?.select(zero, (dy * y * a.log()?)?)?,
            ),
            _ => return Ok(None),
        };
        flows([da.sum_to(&a.dims())?, db.sum_to(&b.dims())?])
    }
}

/// Chooses by a `uint8` condition. Operands: condition, value if true, value if false.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Where;

impl Definition for Where {
    fn name(&self) -> &'static str {
        "where"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [condition, a, b] = given.exactly()?;
        check_dtype("the condition", condition, &[U8])?;
        check_dtype("the true value", a, NUMBERS)?;
        check_same_dtype(a, b)?;
        Ok(vec![a.with_shape(broadcast(
            &condition.shape,
            &broadcast(&a.shape, &b.shape)?,
        )?)])
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        let ([condition, a, b], zero) = (at.args.first(), at.dy.scalar(0)?);
        let da = condition.select(at.dy, zero)?.sum_to(&a.dims())?;
        let db = condition.select(zero, at.dy)?.sum_to(&b.dims())?;
        Ok(Some(vec![None, Some(da), Some(db)]))
    }
}

impl Operand<'_> {
    /// WebNN's `where`, with this operand as the condition.
    ///
    /// ```
    /// # use milane_graph::{Builder, Type};
    /// # let builder = Builder::new();
    /// let x = builder.input("x", Type::f32([4]))?;
    /// let huber = x.abs()?.lesser(x.scalar(1)?)?.select(((x * x)? / 2.0)?, (x.abs()? - 0.5)?)?;
    /// assert_eq!(huber.ty(), x.ty());
    /// # Ok::<(), milane_graph::Error>(())
    /// ```
    #[doc(alias = "where")]
    pub fn select(self, if_true: Self, if_false: Self) -> Result<Self> {
        self.apply(Where, [if_true, if_false])
    }
}
