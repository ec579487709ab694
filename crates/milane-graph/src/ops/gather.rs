//! Reading and writing by index. A negative index counts from the end; any other that is out of
//! range is clamped.

use serde::{Deserialize, Serialize};

use super::rules::*;
use super::{Backward, Definition, Gradients, Transpose, flows};
use crate::error::require;
use crate::{Dim, Operand, Result, Type};

fn check_indexing(x: &Type, indices: &Type) -> Result<()> {
    check_dtype("the input", x, WHOLE_BYTES)?;
    check_dtype("indices", indices, INDICES)?;
    require!(x.rank() > 0, "the input must have rank 1 or more");
    Ok(())
}

/// No index, even clamped, reaches an element of an empty tensor.
fn picked(x: &Type, shape: Vec<Dim>) -> Result<Type> {
    let result = x.with_shape(shape);
    require!(x.count() > 0 || result.count() == 0, "the input is empty");
    Ok(result)
}

fn elements_type(x: &Type, indices: &Type, axis: usize) -> Result<Type> {
    check_indexing(x, indices)?;
    check_axes(&[axis], x.rank())?;
    let agrees = |other: usize| other == axis || indices.shape[other] == x.shape[other];
    require!(
        indices.rank() == x.rank() && (0..x.rank()).all(agrees),
        "indices may differ from the input only on axis {axis}"
    );
    picked(x, indices.shape.clone())
}

fn blocks_type(x: &Type, indices: &Type) -> Result<Type> {
    check_indexing(x, indices)?;
    let depth = indices
        .shape
        .last()
        .and_then(Dim::fixed)
        .unwrap_or(usize::MAX);
    require!(
        depth <= x.rank(),
        "the last axis of indices must be fixed and at most {} long",
        x.rank()
    );
    picked(
        x,
        [&indices.shape[..indices.rank() - 1], &x.shape[depth..]].concat(),
    )
}

/// Takes slices along an axis. Operands: input, indices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gather {
    /// The axis that the indices' shape replaces.
    pub axis: usize,
}

impl Definition for Gather {
    fn name(&self) -> &'static str {
        "gather"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [x, indices] = given.exactly()?;
        check_indexing(x, indices)?;
        check_axes(&[self.axis], x.rank())?;
        Ok(vec![picked(
            x,
            [
                &x.shape[..self.axis],
                &indices.shape,
                &x.shape[self.axis + 1..],
            ]
            .concat(),
        )?])
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        let [x, indices] = at.args.first();
        flows([at.dy.ungather(indices, self.axis, &x.dims()[self.axis])?])
    }
}

/// Takes one element for each index, along an axis. Operands: input, indices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GatherElements {
    /// The axis that the indices run along.
    pub axis: usize,
}

impl Definition for GatherElements {
    fn name(&self) -> &'static str {
        "gatherElements"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [x, indices] = given.exactly()?;
        Ok(vec![elements_type(x, indices, self.axis)?])
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        let [x, indices] = at.args.first();
        flows([x.zeros_like()?.apply(
            ScatterElements {
                axis: self.axis,
                add: true,
            },
            [indices, at.dy],
        )?])
    }
}

/// Takes the block at each tuple of leading indices. Operands: input, indices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GatherNd;

impl Definition for GatherNd {
    fn name(&self) -> &'static str {
        "gatherND"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [x, indices] = given.exactly()?;
        Ok(vec![blocks_type(x, indices)?])
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        let [x, indices] = at.args.first();
        flows([x
            .zeros_like()?
            .apply(ScatterNd { add: true }, [indices, at.dy])?])
    }
}

/// The inverse of [`GatherElements`]. Operands: input, indices, updates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ScatterElements {
    /// The axis that the indices run along.
    pub axis: usize,
    /// Whether updates are added, so that indices may repeat. WebNN lacks this; gradients need it.
    pub add: bool,
}

impl Definition for ScatterElements {
    fn name(&self) -> &'static str {
        "scatterElements"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [x, indices, updates] = given.exactly()?;
        check_dtype("the input", x, NUMBERS)?;
        check_type("updates", updates, &elements_type(x, indices, self.axis)?)?;
        Ok(vec![x.clone()])
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        let [_, indices, updates] = at.args.first();
        let dx = if self.add {
            at.dy
        } else {
            at.dy.apply(*self, [indices, updates.zeros_like()?])?
        };
        Ok(Some(vec![
            Some(dx),
            None,
            Some(at.dy.gather_elements(indices, self.axis)?),
        ]))
    }
}

/// The inverse of [`GatherNd`]. Operands: input, indices, updates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ScatterNd {
    /// Whether updates are added, so that indices may repeat. WebNN lacks this; gradients need it.
    pub add: bool,
}

impl Definition for ScatterNd {
    fn name(&self) -> &'static str {
        "scatterND"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [x, indices, updates] = given.exactly()?;
        check_dtype("the input", x, NUMBERS)?;
        check_type("updates", updates, &blocks_type(x, indices)?)?;
        Ok(vec![x.clone()])
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        let [_, indices, updates] = at.args.first();
        let dx = if self.add {
            at.dy
        } else {
            at.dy.apply(*self, [indices, updates.zeros_like()?])?
        };
        Ok(Some(vec![Some(dx), None, Some(at.dy.gather_nd(indices)?)]))
    }
}

impl Operand<'_> {
    /// Takes slices along `axis`.
    ///
    /// ```
    /// # use milane_graph::{Builder, Type};
    /// # let builder = Builder::new();
    /// let table = builder.input("table", Type::f32([1000, 64]))?;
    /// let ids = builder.input("ids", Type::i32([2, 5]))?;
    /// assert_eq!(table.gather(ids, 0)?.dims(), [2, 5, 64]);
    /// # Ok::<(), milane_graph::Error>(())
    /// ```
    pub fn gather(self, indices: Self, axis: usize) -> Result<Self> {
        self.apply(Gather { axis }, [indices])
    }

    /// Takes one element for each index, along `axis`.
    pub fn gather_elements(self, indices: Self, axis: usize) -> Result<Self> {
        self.apply(GatherElements { axis }, [indices])
    }

    /// Takes the block at each tuple along the last axis of `indices`.
    pub fn gather_nd(self, indices: Self) -> Result<Self> {
        self.apply(GatherNd, [indices])
    }

    /// A copy with `updates` where [`Self::gather_elements`] would read.
    pub fn scatter_elements(self, indices: Self, updates: Self, axis: usize) -> Result<Self> {
        self.apply(ScatterElements { axis, add: false }, [indices, updates])
    }

    /// A copy with `updates` where [`Self::gather_nd`] would read.
    pub fn scatter_nd(self, indices: Self, updates: Self) -> Result<Self> {
        self.apply(ScatterNd { add: false }, [indices, updates])
    }

    pub(crate) fn zeros_like(self) -> Result<Self> {
        self.builder().full(&self.ty(), 0)
    }

    /// The adjoint of [`Self::gather`]: sums slices back into an `axis` of `length`.
    pub(super) fn ungather(self, indices: Self, axis: usize, length: &Dim) -> Result<Self> {
        let (dims, count) = (self.dims(), Dim::product(&indices.dims()));
        let listed = self.reshape(
            [
                &dims[..axis],
                std::slice::from_ref(&count),
                &dims[axis + indices.rank()..],
            ]
            .concat(),
        )?;
        let to_front = Transpose(
            std::iter::once(axis)
                .chain(listed.axes().filter(|&other| other != axis))
                .collect(),
        );
        let rows = listed.transpose(to_front.0.clone())?;
        let mut sums = rows.ty();
        sums.shape[0] = length.clone();
        let indices = indices.reshape([count, 1.into()])?;
        self.builder()
            .full(&sums, 0)?
            .apply(ScatterNd { add: true }, [indices, rows])?
            .transpose(to_front.inverse().0)
    }
}
