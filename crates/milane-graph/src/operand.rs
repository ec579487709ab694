//! The handle to a value under construction, and its arithmetic operators.

use std::cell::Ref;
use std::fmt;

use crate::ops::{Binary, Unary};
use crate::{Builder, DataType, Dim, Node, Number, Op, Result, Type, Value};

/// WebNN's `MLOperand`. Its methods are the operators; `+ - * /` also take plain numbers.
#[derive(Clone, Copy)]
pub struct Operand<'b> {
    builder: &'b Builder,
    value: Value,
}

impl<'b> Operand<'b> {
    pub(crate) fn new(builder: &'b Builder, value: Value) -> Self {
        Self { builder, value }
    }

    /// The builder that made it.
    pub fn builder(self) -> &'b Builder {
        self.builder
    }

    /// Its value in [`Builder::graph`].
    pub fn value(self) -> Value {
        self.value
    }

    /// Its element type and shape.
    pub fn ty(self) -> Type {
        self.builder.graph().ty(self.value).clone()
    }

    /// Its element type.
    pub fn dtype(self) -> DataType {
        self.builder.graph().ty(self.value).dtype
    }

    /// The length of each axis.
    pub fn dims(self) -> Vec<Dim> {
        self.ty().shape
    }

    /// The number of axes.
    pub fn rank(self) -> usize {
        self.builder.graph().ty(self.value).rank()
    }

    /// A scalar constant of this operand's element type.
    pub fn scalar(self, value: impl Into<Number>) -> Result<Self> {
        self.builder.scalar(self.dtype(), value)
    }

    pub(crate) fn producer(self) -> Ref<'b, Node> {
        Ref::map(self.builder.graph(), |graph| graph.producer(self.value))
    }

    /// Applies a one-result op to this operand and `rest`.
    pub fn apply<const N: usize>(self, op: impl Into<Op>, rest: [Self; N]) -> Result<Self> {
        self.builder.apply(op, std::iter::once(self).chain(rest))
    }

    /// Applies a one-result op to this operand and `rest`, of which some may be absent.
    pub(crate) fn apply_optional<const N: usize>(
        self,
        op: impl Into<Op>,
        rest: [Option<Self>; N],
    ) -> Result<Self> {
        Ok(self.builder.op(op, &[&[Some(self)], &rest[..]].concat())?[0])
    }
}

impl fmt::Debug for Operand<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{}: {}", self.value.0, self.ty())
    }
}

macro_rules! operators {
    ($($operator:ident::$method:ident),*) => {$(
        impl<'b> std::ops::$operator for Operand<'b> {
            type Output = Result<Self>;
            fn $method(self, other: Self) -> Result<Self> {
                self.apply(Binary::$operator, [other])
            }
        }
        impl<'b> std::ops::$operator<Operand<'b>> for Result<Operand<'b>> {
            type Output = Self;
            fn $method(self, other: Operand<'b>) -> Self {
                self?.$method(other)
            }
        }
        impl<'b> std::ops::$operator<Result<Operand<'b>>> for Operand<'b> {
            type Output = Result<Self>;
            fn $method(self, other: Result<Self>) -> Result<Self> {
                self.$method(other?)
            }
        }
        impl<'b> std::ops::$operator<f64> for Operand<'b> {
            type Output = Result<Self>;
            fn $method(self, other: f64) -> Result<Self> {
                self.$method(self.scalar(other)?)
            }
        }
        impl<'b> std::ops::$operator<Operand<'b>> for f64 {
            type Output = Result<Operand<'b>>;
            fn $method(self, other: Operand<'b>) -> Self::Output {
                other.scalar(self).$method(other)
            }
        }
    )*};
}
operators!(Add::add, Sub::sub, Mul::mul, Div::div);

impl std::ops::Neg for Operand<'_> {
    type Output = Result<Self>;

    fn neg(self) -> Result<Self> {
        self.apply(Unary::Neg, [])
    }
}
