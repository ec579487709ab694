//! Ops that rearrange elements without computing on them.

use serde::{Deserialize, Serialize};

use super::rules::*;
use super::{Backward, Definition, Gradients, Pad, flows};
use crate::error::require;
use crate::{Array, Builder, DataType, Dim, Operand, Result, Type};

/// The most tensors that `concat` joins or `split` makes, as in WebNN.
pub(super) const MAX_PIECES: usize = 8192;

fn into_dims(dims: impl IntoIterator<Item: Into<Dim>>) -> Vec<Dim> {
    dims.into_iter().map(Into::into).collect()
}

fn movable(given: Signature<'_>) -> Result<&Type> {
    let [x] = given.exactly()?;
    check_dtype("the input", x, WHOLE_BYTES)?;
    Ok(x)
}

/// The same elements under another shape.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reshape(pub Vec<Dim>);

impl Definition for Reshape {
    fn name(&self) -> &'static str {
        "reshape"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [x] = given.exactly()?;
        check_dtype("the input", x, &DataType::ALL)?;
        let (old, new) = (Dim::product(&x.shape), Dim::product(&self.0));
        // Between two expressions, equality may hold only for the sizes that are later bound.
        let is_open = old.value().is_none()
            && new.value().is_none()
            && old.may_be_at_most(&new)
            && new.may_be_at_most(&old);
        require!(
            old == new || is_open,
            "the shape {:?} has {new} elements, not {old}",
            self.0
        );
        Ok(vec![x.with_shape(&self.0)])
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        let [x] = at.args.first();
        flows([at.dy.reshape(x.dims())?])
    }

    fn dims_mut(&mut self) -> Vec<&mut Dim> {
        self.0.iter_mut().collect()
    }
}

/// Broadcasts to a shape.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Expand(pub Vec<Dim>);

impl Definition for Expand {
    fn name(&self) -> &'static str {
        "expand"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let x = movable(given)?;
        check_broadcasts_to(&x.shape, &self.0)?;
        Ok(vec![x.with_shape(&self.0)])
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        let [x] = at.args.first();
        flows([at.dy.sum_to(&x.dims())?])
    }

    fn dims_mut(&mut self) -> Vec<&mut Dim> {
        self.0.iter_mut().collect()
    }
}

/// Permutes the axes: result axis `i` is input axis `self.0[i]`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transpose(pub Vec<usize>);

impl Transpose {
    /// The permutation that undoes this one.
    pub fn inverse(&self) -> Self {
        let mut axes: Vec<_> = (0..self.0.len()).collect();
        axes.sort_by_key(|&axis| self.0[axis]);
        Self(axes)
    }
}

impl Definition for Transpose {
    fn name(&self) -> &'static str {
        "transpose"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let x = movable(given)?;
        require!(
            self.0.len() == x.rank(),
            "the permutation {:?} must list {} axes",
            self.0,
            x.rank()
        );
        check_axes(&self.0, x.rank())?;
        Ok(vec![
            x.with_shape(self.0.iter().map(|&axis| &x.shape[axis])),
        ])
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        flows([at.dy.transpose(self.inverse().0)?])
    }
}

/// Along each axis, every `stride`th element of `start..start + size`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Slice {
    pub starts: Vec<Dim>,
    pub sizes: Vec<Dim>,
    pub strides: Vec<usize>,
}

impl Definition for Slice {
    fn name(&self) -> &'static str {
        "slice"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let x = movable(given)?;
        let lengths = [self.starts.len(), self.sizes.len(), self.strides.len()];
        require!(
            lengths == [x.rank(); 3],
            "starts, sizes and strides must each have {} entries",
            x.rank()
        );
        let mut shape = Vec::new();
        for (axis, dim) in x.shape.iter().enumerate() {
            let (start, size, stride) = (&self.starts[axis], &self.sizes[axis], self.strides[axis]);
            require!(stride > 0, "the stride of axis {axis} is 0");
            let fits =
                start.range().1 >= 0 && size.range().1 >= 0 && (start + size).may_be_at_most(dim);
            require!(fits, "{size} elements from {start} do not fit axis {axis}");
            shape.push(size.div_ceil(stride));
        }
        Ok(vec![x.with_shape(shape)])
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        let [x] = at.args.first();
        let mut spread = at.dy;
        for (axis, &stride) in self
            .strides
            .iter()
            .enumerate()
            .filter(|(_, stride)| **stride > 1)
        {
            let size = known(&self.sizes[axis])?;
            let taken: Vec<_> = (0..size as i32).step_by(stride).collect();
            let taken = x.builder().constant(Array::new(&[taken.len()], taken)?)?;
            spread = spread.ungather(taken, axis, &self.sizes[axis])?;
        }
        let ending = x
            .dims()
            .iter()
            .zip(&self.starts)
            .zip(&self.sizes)
            .map(|((dim, start), size)| dim - start - size)
            .collect();
        flows([spread.pad(Pad {
            beginning: self.starts.clone(),
            ending,
            ..Pad::default()
        })?])
    }

    fn dims_mut(&mut self) -> Vec<&mut Dim> {
        self.starts.iter_mut().chain(&mut self.sizes).collect()
    }
}

/// Joins its operands along an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Concat {
    /// The axis.
    pub axis: usize,
}

impl Definition for Concat {
    fn name(&self) -> &'static str {
        "concat"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let pieces: Vec<_> = given.0.iter().flatten().collect();
        require!(
            pieces.len() == given.0.len() && (1..=MAX_PIECES).contains(&pieces.len()),
            "takes 1 to {MAX_PIECES} operands"
        );
        let mut result = (*pieces[0]).clone();
        check_dtype("the input", &result, WHOLE_BYTES)?;
        check_axes(&[self.axis], result.rank())?;
        for piece in &pieces[1..] {
            check_same_dtype(&result, piece)?;
            let agrees = |axis: usize| axis == self.axis || piece.shape[axis] == result.shape[axis];
            require!(
                piece.rank() == result.rank() && (0..piece.rank()).all(agrees),
                "the shapes may differ only on axis {}",
                self.axis
            );
            result.shape[self.axis] = &result.shape[self.axis] + &piece.shape[self.axis];
        }
        Ok(vec![result])
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        let sizes = at
            .args
            .0
            .iter()
            .flatten()
            .map(|piece| piece.dims().swap_remove(self.axis));
        flows(at.dy.split(sizes.collect::<Vec<_>>(), self.axis)?)
    }
}

/// Repeats the whole tensor along each axis.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tile(pub Vec<usize>);

impl Definition for Tile {
    fn name(&self) -> &'static str {
        "tile"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let x = movable(given)?;
        require!(
            self.0.len() == x.rank(),
            "the repetitions {:?} must have {} entries",
            self.0,
            x.rank()
        );
        Ok(vec![x.with_shape(
            x.shape.iter().zip(&self.0).map(|(dim, times)| dim * times),
        )])
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        let [x] = at.args.first();
        let mut sum = at.dy;
        for (axis, dim) in x
            .dims()
            .into_iter()
            .enumerate()
            .filter(|(axis, _)| self.0[*axis] != 1)
        {
            let mut shape = sum.dims();
            shape[axis] = dim;
            let copies = [
                Dim::product(&shape[..axis]),
                self.0[axis].into(),
                Dim::product(&shape[axis..]),
            ];
            sum = sum
                .reshape(copies)?
                .reduce_sum([1], false)?
                .reshape(shape)?;
        }
        flows([sum])
    }
}

/// Reverses the order of the elements along some axes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reverse(pub Vec<usize>);

impl Definition for Reverse {
    fn name(&self) -> &'static str {
        "reverse"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let x = movable(given)?;
        check_axes(&self.0, x.rank())?;
        Ok(vec![x.clone()])
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        flows([at.dy.apply(self.clone(), [])?])
    }
}

impl Builder {
    /// Joins `pieces` along `axis`.
    pub fn concat<'b>(
        &'b self,
        pieces: impl IntoIterator<Item = Operand<'b>>,
        axis: usize,
    ) -> Result<Operand<'b>> {
        self.apply(Concat { axis }, pieces)
    }
}

impl<'b> Operand<'b> {
    /// The same elements under another shape; `[0; 0]` is that of a scalar.
    ///
    /// ```
    /// # use milane_graph::{Builder, Dim, Type};
    /// # let builder = Builder::new();
    /// let tokens = Dim::named("tokens", 512);
    /// let x = builder.input("x", Type::f32([tokens.clone(), 384.into()]))?;
    /// let heads = x.reshape([tokens * 12, 32.into()])?;
    /// assert_eq!(heads.ty().to_string(), "float32[12*tokens, 32]");
    /// # Ok::<(), milane_graph::Error>(())
    /// ```
    pub fn reshape(self, shape: impl IntoIterator<Item: Into<Dim>>) -> Result<Self> {
        let shape = into_dims(shape);
        if shape == self.dims() {
            Ok(self)
        } else {
            self.apply(Reshape(shape), [])
        }
    }

    /// Broadcasts to `shape`.
    pub fn expand(self, shape: impl IntoIterator<Item: Into<Dim>>) -> Result<Self> {
        let shape = into_dims(shape);
        if shape == self.dims() {
            Ok(self)
        } else {
            self.apply(Expand(shape), [])
        }
    }

    /// Permutes the axes: result axis `i` is axis `permutation[i]` of this operand.
    pub fn transpose(self, permutation: impl IntoIterator<Item = usize>) -> Result<Self> {
        let permutation: Vec<_> = permutation.into_iter().collect();
        if permutation.iter().copied().eq(self.axes()) {
            Ok(self)
        } else {
            self.apply(Transpose(permutation), [])
        }
    }

    /// Along each axis, `size` elements from `start`.
    ///
    /// ```
    /// # use milane_graph::{Builder, Type};
    /// # let builder = Builder::new();
    /// let x = builder.input("x", Type::f32([4, 10]))?;
    /// assert_eq!(x.slice([1, 0], [2, 10])?.dims(), [2, 10]);
    /// assert_eq!(x.slice_strided([1, 0], [2, 10], [1, 3])?.dims(), [2, 4]);
    /// # Ok::<(), milane_graph::Error>(())
    /// ```
    pub fn slice(
        self,
        starts: impl IntoIterator<Item: Into<Dim>>,
        sizes: impl IntoIterator<Item: Into<Dim>>,
    ) -> Result<Self> {
        self.slice_strided(starts, sizes, vec![1; self.rank()])
    }

    /// Along each axis, every `stride`th element of `start..start + size`.
    pub fn slice_strided(
        self,
        starts: impl IntoIterator<Item: Into<Dim>>,
        sizes: impl IntoIterator<Item: Into<Dim>>,
        strides: impl IntoIterator<Item = usize>,
    ) -> Result<Self> {
        self.apply(
            Slice {
                starts: into_dims(starts),
                sizes: into_dims(sizes),
                strides: strides.into_iter().collect(),
            },
            [],
        )
    }

    /// Along one axis, `size` elements from `start`.
    pub fn narrow(self, axis: usize, start: impl Into<Dim>, size: impl Into<Dim>) -> Result<Self> {
        self.axis_length("slice", axis)?;
        let (mut starts, mut sizes) = (vec![Dim::from(0); self.rank()], self.dims());
        (starts[axis], sizes[axis]) = (start.into(), size.into());
        if sizes == self.dims() && starts[axis] == 0 {
            Ok(self)
        } else {
            self.slice(starts, sizes)
        }
    }

    /// Cuts `axis` into pieces of the given sizes.
    pub fn split(
        self,
        sizes: impl IntoIterator<Item: Into<Dim>>,
        axis: usize,
    ) -> Result<Vec<Self>> {
        let (length, sizes) = (self.axis_length("split", axis)?, into_dims(sizes));
        if sizes.len() > MAX_PIECES
            || sizes.iter().fold(Dim::from(0), |sum, size| sum + size) != length
        {
            let cause = format!(
                "1 to {MAX_PIECES} sizes must add up to {length}, the length of axis {axis} of {}",
                self.ty()
            );
            return Err(self.builder().refusal("split", cause));
        }
        let mut end = Dim::from(0);
        let piece = |size: Dim| {
            end = &end + &size;
            self.narrow(axis, &end - &size, size)
        };
        sizes.into_iter().map(piece).collect()
    }

    /// Cuts `axis` into `count` equal pieces.
    pub fn split_evenly(self, count: usize, axis: usize) -> Result<Vec<Self>> {
        self.split(
            vec![self.axis_length("split", axis)? / count; count.min(MAX_PIECES + 1)],
            axis,
        )
    }

    /// Repeats the whole tensor along each axis.
    pub fn tile(self, repetitions: impl IntoIterator<Item = usize>) -> Result<Self> {
        self.apply(Tile(repetitions.into_iter().collect()), [])
    }

    /// Reverses the order of the elements along `axes`.
    pub fn reverse(self, axes: impl IntoIterator<Item = usize>) -> Result<Self> {
        self.apply(Reverse(axes.into_iter().collect()), [])
    }

    fn axis_length(self, op: &str, axis: usize) -> Result<Dim> {
        let outside = || {
            self.builder()
                .refusal(op, format!("axis {axis} is outside {}", self.ty()))
        };
        self.dims().get(axis).cloned().ok_or_else(outside)
    }

    /// As `[rows, last axis]`.
    pub(super) fn as_matrix(self) -> Result<Self> {
        let mut shape = self.dims();
        let width = shape.pop().unwrap_or(1.into());
        self.reshape([Dim::product(&shape), width])
    }

    /// A vector, shaped to broadcast along `axis` of a tensor of `rank`.
    pub(crate) fn along(self, axis: usize, rank: usize) -> Result<Self> {
        let length = Dim::product(&self.dims());
        self.reshape((0..rank).map(|other| {
            if other == axis {
                length.clone()
            } else {
                1.into()
            }
        }))
    }
}
