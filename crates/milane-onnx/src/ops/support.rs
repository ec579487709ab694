//! Steps that several converters share.

use milane_graph::ops::{Pad, PadMode};
use milane_graph::{Array, Builder, DataType, Dim, Element, Error, Operand, Result};

/// The most elements of a table that importing computes, such as positions or a resize's taps.
pub const MAX_TABLE: usize = 1 << 26;

pub fn check_table(sizes: impl IntoIterator<Item = usize>) -> Result<()> {
    let count = sizes
        .into_iter()
        .map(|size| size.max(1))
        .fold(1, usize::saturating_mul);
    require!(
        count <= MAX_TABLE,
        "it needs a table of {count} elements, above the limit of {MAX_TABLE}"
    );
    Ok(())
}

/// `0, 1, ..` as `int32[len]`.
pub fn iota<'b>(builder: &'b Builder, len: &Dim) -> Result<Operand<'b>> {
    check_table(len.fixed())?;
    builder.iota(len)
}

pub fn vector<T: Element>(builder: &Builder, values: Vec<T>) -> Result<Operand<'_>> {
    builder.constant(Array::new(&[values.len()], values)?)
}

pub trait Shaping: Sized {
    /// The dimensions of an operand that must have rank `N`.
    fn ranked<const N: usize>(self) -> Result<[Dim; N]>;
    /// The dimensions of an operand that must have at least `rank` axes.
    fn dims_from(self, rank: usize) -> Result<Vec<Dim>>;
    /// With `axes` replaced by `dims`.
    fn regroup(
        self,
        axes: std::ops::Range<usize>,
        dims: impl IntoIterator<Item: Into<Dim>>,
    ) -> Result<Self>;
    /// With `axes` merged into one.
    fn merge(self, axes: std::ops::Range<usize>) -> Result<Self>;
    /// A vector or scalar, shaped to broadcast along `axis` of a tensor of `rank`.
    fn lying_along(self, axis: usize, rank: usize) -> Result<Self>;
    /// With a border along one axis.
    fn pad_axis(
        self,
        axis: usize,
        before: impl Into<Dim>,
        after: impl Into<Dim>,
        mode: PadMode,
    ) -> Result<Self>;
    /// Along one axis, every `stride`th element of `start..start + size`.
    fn stride_axis(
        self,
        axis: usize,
        start: impl Into<Dim>,
        size: impl Into<Dim>,
        stride: usize,
    ) -> Result<Self>;
    /// As `dtype`, with no node if it is that already.
    fn to(self, dtype: DataType) -> Result<Self>;
    /// Computes in float32 and rounds once to this operand's type.
    fn in_f32(self, work: impl FnOnce(Self) -> Result<Self>) -> Result<Self>;
}

impl Shaping for Operand<'_> {
    fn ranked<const N: usize>(self) -> Result<[Dim; N]> {
        self.dims()
            .try_into()
            .map_err(|_| Error::Type(format!("{} must have rank {N}", self.ty())))
    }

    fn dims_from(self, rank: usize) -> Result<Vec<Dim>> {
        require!(
            self.rank() >= rank,
            "{} must have at least {rank} axes",
            self.ty()
        );
        Ok(self.dims())
    }

    fn regroup(
        self,
        axes: std::ops::Range<usize>,
        dims: impl IntoIterator<Item: Into<Dim>>,
    ) -> Result<Self> {
        let mut shape = self.dims_from(axes.end)?;
        shape.splice(axes, dims.into_iter().map(Into::into));
        if shape == self.dims() {
            Ok(self)
        } else {
            self.reshape(shape)
        }
    }

    fn merge(self, axes: std::ops::Range<usize>) -> Result<Self> {
        let merged = Dim::product(&self.dims_from(axes.end)?[axes.clone()]);
        self.regroup(axes, [merged])
    }

    fn lying_along(self, axis: usize, rank: usize) -> Result<Self> {
        let len = Dim::product(&self.dims());
        self.reshape((0..rank).map(|it| if it == axis { len.clone() } else { 1.into() }))
    }

    fn pad_axis(
        self,
        axis: usize,
        before: impl Into<Dim>,
        after: impl Into<Dim>,
        mode: PadMode,
    ) -> Result<Self> {
        let rank = self.dims_from(axis + 1)?.len();
        let (mut beginning, mut ending) = (vec![Dim::from(0); rank], vec![Dim::from(0); rank]);
        (beginning[axis], ending[axis]) = (before.into(), after.into());
        if beginning[axis] == 0 && ending[axis] == 0 {
            return Ok(self);
        }
        self.pad(Pad {
            beginning,
            ending,
            mode,
        })
    }

    fn stride_axis(
        self,
        axis: usize,
        start: impl Into<Dim>,
        size: impl Into<Dim>,
        stride: usize,
    ) -> Result<Self> {
        let mut sizes = self.dims_from(axis + 1)?;
        let (mut starts, mut strides) = (vec![Dim::from(0); sizes.len()], vec![1; sizes.len()]);
        (starts[axis], sizes[axis], strides[axis]) = (start.into(), size.into(), stride);
        if sizes == self.dims() && starts[axis] == 0 && stride == 1 {
            return Ok(self);
        }
        self.slice_strided(starts, sizes, strides)
    }

    fn to(self, dtype: DataType) -> Result<Self> {
        if self.dtype() == dtype {
            Ok(self)
        } else {
            self.cast(dtype)
        }
    }

    fn in_f32(self, work: impl FnOnce(Self) -> Result<Self>) -> Result<Self> {
        work(self.to(DataType::F32)?)?.to(self.dtype())
    }
}

/// The shape that both broadcast to. Where they disagree, the op that uses it says so.
pub fn broadcast(a: &[Dim], b: &[Dim]) -> Vec<Dim> {
    let (long, short) = if a.len() < b.len() { (b, a) } else { (a, b) };
    let mut shape = long.to_vec();
    for (dim, other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        if *dim == 1 {
            *dim = other.clone();
        }
    }
    shape
}

/// Combines one or more operands from left to right.
pub fn fold<'b>(
    operands: impl IntoIterator<Item = Result<Operand<'b>>>,
    combine: fn(Operand<'b>, Operand<'b>) -> Result<Operand<'b>>,
) -> Result<Operand<'b>> {
    let mut operands = operands.into_iter();
    let first = operands
        .next()
        .ok_or_else(|| Error::Type("an operand is empty".into()))?;
    operands.try_fold(first?, |all, next| combine(all, next?))
}
