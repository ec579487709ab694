//! Tensor types.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::require;
use crate::{DataType, Dim, Result, Sizes};

/// The most axes that a tensor may have.
pub const MAX_RANK: usize = 8;
/// The most elements that a tensor may have, as in WebNN.
pub const MAX_ELEMENTS: usize = i32::MAX as usize;

/// An element type and a shape: WebNN's `MLOperandDescriptor`.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Type {
    /// The type of each element.
    pub dtype: DataType,
    /// The length of each axis, outermost first; empty for a scalar.
    pub shape: Vec<Dim>,
}

impl Type {
    /// A type with any mix of fixed and named dimensions.
    pub fn new(dtype: DataType, shape: impl IntoIterator<Item: Into<Dim>>) -> Self {
        Self {
            dtype,
            shape: shape.into_iter().map(Into::into).collect(),
        }
    }

    /// A `float32` type.
    pub fn f32(shape: impl IntoIterator<Item: Into<Dim>>) -> Self {
        Self::new(DataType::F32, shape)
    }

    /// An `int32` type.
    pub fn i32(shape: impl IntoIterator<Item: Into<Dim>>) -> Self {
        Self::new(DataType::I32, shape)
    }

    /// A type of rank 0.
    pub fn scalar(dtype: DataType) -> Self {
        Self {
            dtype,
            shape: Vec::new(),
        }
    }

    /// The same shape with another element type.
    pub fn with_dtype(&self, dtype: DataType) -> Self {
        Self::new(dtype, &self.shape)
    }

    /// The same element type with another shape.
    pub fn with_shape(&self, shape: impl IntoIterator<Item: Into<Dim>>) -> Self {
        Self::new(self.dtype, shape)
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// Whether every dimension is fixed.
    pub fn is_static(&self) -> bool {
        self.shape.iter().all(|dim| dim.fixed().is_some())
    }

    /// The length of each axis; its bound where it is not fixed.
    pub fn sizes(&self) -> Vec<usize> {
        self.shape.iter().map(Dim::bound).collect()
    }

    /// The number of elements; its bound where it is not fixed.
    pub fn count(&self) -> usize {
        self.shape
            .iter()
            .map(Dim::bound)
            .fold(1, usize::saturating_mul)
    }

    /// The size of the dense tensor in bytes; its bound where it is not fixed.
    pub fn bytes(&self) -> usize {
        self.dtype.bytes(self.count())
    }

    /// Replaces the named dimensions that `sizes` gives.
    pub fn bind(&self, sizes: &Sizes) -> Self {
        self.with_shape(self.shape.iter().map(|dim| dim.bind(sizes)))
    }

    /// Checks the limits on rank and size. Named dimensions are checked once they are bound.
    pub fn validate(&self) -> Result<()> {
        require!(
            self.rank() <= MAX_RANK,
            "rank {} is above the limit of {MAX_RANK}",
            self.rank()
        );
        require!(
            self.shape.iter().all(|dim| dim.range().1 >= 0),
            "{self} has a negative dimension"
        );
        let fixed = self.shape.iter().filter_map(Dim::fixed);
        let count = fixed.map(|size| size.max(1)).fold(1, usize::saturating_mul);
        require!(
            count <= MAX_ELEMENTS,
            "{self} has more than {MAX_ELEMENTS} elements"
        );
        Ok(())
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

impl fmt::Debug for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
