//! Where values come from, and how state changes.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::rules::*;
use super::{Definition, Op};
use crate::error::require;
use crate::{Array, Builder, Dim, Operand, Result, Type};

/// The tensor at an input port.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Input(pub Type);

/// The tensor at a state port, before any update.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct State(pub Type);

/// Data that belongs to the graph.
#[derive(Clone, Debug, PartialEq)]
pub struct Constant(pub Array);

macro_rules! sources {
    ($($op:ident $name:literal $ty:expr;)*) => {$(
        impl Definition for $op {
            fn name(&self) -> &'static str { $name }

            fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
                let [] = given.exactly()?;
                let ty: fn(&Self) -> &Type = $ty;
                Ok(vec![ty(self).clone()])
            }
        }
    )*};
}
sources! {
    Input "input" |op| &op.0;
    State "state" |op| &op.0;
    Constant "constant" |op| op.0.ty();
}

/// Only the type is written: a graph file keeps the data apart.
impl Serialize for Constant {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.ty().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Constant {
    fn deserialize<D: Deserializer<'de>>(_: D) -> Result<Self, D::Error> {
        Err(serde::de::Error::custom(
            "a constant's data is not stored with its op",
        ))
    }
}

/// The values of some dimensions, as `int64[n]`. It becomes a constant once they are fixed, so
/// backends never see it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lengths(pub Vec<Dim>);

impl Lengths {
    pub(super) fn simplify(self) -> Result<Op> {
        Ok(match self.0.iter().map(Dim::value).collect() {
            Some(values) => Constant(Array::new::<i64>(&[self.0.len()], values)?).into(),
            None => self.into(),
        })
    }
}

impl Definition for Lengths {
    fn name(&self) -> &'static str {
        "shape"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [] = given.exactly()?;
        Ok(vec![Type::new(I64, [self.0.len()])])
    }

    fn dims_mut(&mut self) -> Vec<&mut Dim> {
        self.0.iter_mut().collect()
    }
}

/// Changes a state in place. Operands: state, value, and for the row forms `int32` rows.
///
/// A row form sees the state as a list of rows, whose shape is what `value` has after the shape of
/// `rows`. So `rows[b, t] = b * slots + position` writes `value[b, t, heads, width]` into a cache
/// `[batch, slots, heads, width]`. Rows out of range are clamped, as in `scatterND`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Update {
    /// `state = value`
    Set,
    /// `state += value`
    Add,
    /// `state[rows] = value`
    SetRows,
    /// `state[rows] += value`, where rows may repeat.
    AddRows,
}

impl Definition for Update {
    fn name(&self) -> &'static str {
        "update"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        if let Self::Set | Self::Add = self {
            let [state, value] = given.exactly()?;
            check_dtype("the state", state, NUMBERS)?;
            check_type("the value", value, state)?;
            return Ok(vec![state.clone()]);
        }
        let [state, value, rows] = given.exactly()?;
        check_dtype("the state", state, NUMBERS)?;
        check_dtype("rows", rows, &[I32])?;
        check_same_dtype(state, value)?;
        let row = value.shape.strip_prefix(&rows.shape[..]);
        let fits = row.is_some_and(|row| row.len() < state.rank() && state.shape.ends_with(row));
        require!(
            fits,
            "the value must hold one row of the state for each of rows"
        );
        Ok(vec![state.clone()])
    }
}

impl Builder {
    /// The values of `dims`, as `int64[n]`.
    pub fn lengths(&self, dims: impl IntoIterator<Item: Into<Dim>>) -> Result<Operand<'_>> {
        self.apply(
            Lengths(dims.into_iter().map(Into::into).collect()).simplify()?,
            [],
        )
    }

    /// `0, 1, ..` as `int32[len]`.
    pub fn iota(&self, len: impl Into<Dim>) -> Result<Operand<'_>> {
        let ty = Type::i32([len.into()]);
        ty.validate()?;
        match ty.shape[0].fixed() {
            Some(len) => self.constant(Array::new(&[len], (0..len as i32).collect())?),
            None => self.full(&ty, 1)?.cumulative_sum(super::CumulativeSum {
                axis: 0,
                exclusive: true,
                reversed: false,
            }),
        }
    }
}

impl<'b> Operand<'b> {
    /// The length of each axis, as `int64[rank]`.
    pub fn shape(self) -> Result<Self> {
        self.builder().lengths(self.dims())
    }

    /// The value of `dim` as a scalar of this operand's type.
    pub fn length_scalar(self, dim: Dim) -> Result<Self> {
        match dim.value() {
            Some(value) => self.scalar(value),
            None => self
                .builder()
                .lengths([dim])?
                .reshape([0; 0])?
                .cast(self.dtype()),
        }
    }

    /// Changes this state by [`Update::Set`] or [`Update::Add`], and gives its new value.
    pub fn update(self, how: Update, value: Self) -> Result<Self> {
        self.apply(how, [value])
    }

    /// Changes this state by [`Update::SetRows`] or [`Update::AddRows`], and gives its new value.
    pub fn update_rows(self, how: Update, value: Self, rows: Self) -> Result<Self> {
        self.apply(how, [value, rows])
    }
}
