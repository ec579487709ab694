//! Reductions and scans along axes.

use serde::{Deserialize, Serialize};

use super::rules::*;
use super::{Args, Backward, Definition, Gradients, Spelling, flows, spelled};
use crate::{DataType, Dim, Operand, Result, Type};

macro_rules! reductions {
    ($($method:ident $variant:ident $name:literal $dtypes:expr;)*) => {
        /// How elements are combined.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        #[allow(missing_docs)]
        pub enum Reduction { $($variant),* }

        impl Reduction {
            /// Every one.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The one with this WebNN name, such as `reduceSum`.
            pub fn named(name: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|op| op.signature().0 == name)
            }

            pub(super) fn signature(self) -> (&'static str, &'static [DataType]) {
                match self { $(Self::$variant => ($name, $dtypes),)* }
            }
        }

        impl Operand<'_> {$(
            #[doc = concat!("`", $name, "` over `axes`; see [`Reduce`]. [`Self::axes`] lists them all.")]
            pub fn $method(self, axes: impl IntoIterator<Item = usize>, keep_dimensions: bool) -> Result<Self> {
                let axes = axes.into_iter().collect();
                self.apply(Reduce { kind: Reduction::$variant, axes, keep_dimensions }, [])
            }
        )*}
    };
}
reductions! {
    reduce_l1 L1 "reduceL1" SUMMABLE;
    reduce_l2 L2 "reduceL2" FLOATS;
    reduce_log_sum LogSum "reduceLogSum" FLOATS;
    reduce_log_sum_exp LogSumExp "reduceLogSumExp" FLOATS;
    reduce_max Max "reduceMax" NUMBERS;
    reduce_mean Mean "reduceMean" FLOATS;
    reduce_min Min "reduceMin" NUMBERS;
    reduce_product Product "reduceProduct" SUMMABLE;
    reduce_sum Sum "reduceSum" SUMMABLE;
    reduce_sum_square SumSquare "reduceSumSquare" SUMMABLE;
}

/// Combines the elements along some axes. With no axes, each element is reduced alone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reduce {
    /// How they are combined.
    pub kind: Reduction,
    /// The axes, in any order.
    pub axes: Vec<usize>,
    /// Whether they remain, with length 1.
    pub keep_dimensions: bool,
}

fn reduced(shape: &[Dim], axes: &[usize], keep: bool) -> Vec<Dim> {
    let left = |(axis, dim): (usize, &Dim)| {
        if axes.contains(&axis) {
            keep.then(|| 1.into())
        } else {
            Some(dim.clone())
        }
    };
    shape.iter().enumerate().filter_map(left).collect()
}

impl Definition for Reduce {
    fn name(&self) -> &'static str {
        self.kind.signature().0
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [x] = given.exactly()?;
        check_dtype("the input", x, self.kind.signature().1)?;
        check_axes(&self.axes, x.rank())?;
        Ok(vec![x.with_shape(reduced(
            &x.shape,
            &self.axes,
            self.keep_dimensions,
        ))])
    }

    fn decompose<'b>(&self, args: Args<'_, 'b>) -> Spelling<'b> {
        let [x] = args.first();
        let (shape, axes) = (x.dims(), || self.axes.iter().copied());
        let sum = |terms: Result<Operand<'b>>| terms?.reduce_sum(axes(), self.keep_dimensions);
        spelled(match self.kind {
            Reduction::L1 if SIGNED.contains(&x.dtype()) => sum(x.abs()),
            Reduction::L1 => sum(Ok(x)),
            Reduction::L2 => sum(x * x)?.sqrt(),
            Reduction::LogSum => sum(Ok(x))?.log(),
            Reduction::LogSumExp => {
                // A finite shift, so that infinities are never subtracted from each other.
                let shift = x.reduce_max(axes(), true)?;
                let shift = shift.is_infinite()?.select(x.scalar(0)?, shift)?;
                let log = sum((x - shift)?.exp())?.log()?;
                log + shift.reshape(log.dims())
            }
            Reduction::Mean => {
                sum(Ok(x)) / x.length_scalar(Dim::product(axes().map(|axis| &shape[axis])))?
            }
            Reduction::SumSquare => sum(x * x),
            _ => return Ok(None),
        })
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        let [x] = at.args.first();
        let (kept, axes) = (reduced(&x.dims(), &self.axes, true), || {
            self.axes.iter().copied()
        });
        let (y, dy) = (at.results[0].reshape(&kept)?, at.dy.reshape(&kept)?);
        let zero = x.scalar(0)?;
        flows([match self.kind {
            Reduction::Sum => dy.expand(x.dims()),
            Reduction::L2 => x * y.equal(zero)?.select(zero, (dy / y)?),
            Reduction::LogSumExp => dy * (x - y)?.exp(),
            Reduction::Max | Reduction::Min => {
                let chosen = x.equal(y)?.cast(x.dtype())?;
                chosen * (dy / chosen.reduce_sum(axes(), true))
            }
            Reduction::Product => {
                // The product of the other elements, which a division gives only where none is 0.
                let zeros = x.equal(zero)?.cast(x.dtype())?;
                let nonzero = (x + zeros)?;
                let others = (nonzero.reduce_product(axes(), true) / nonzero)?;
                zeros
                    .reduce_sum(axes(), true)?
                    .equal(zeros)?
                    .select((dy * others)?, zero)
            }
            _ => return Ok(None),
        }?])
    }
}

/// The index of the first greatest or least element along an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ArgExtreme {
    /// `argMax` if set, else `argMin`.
    pub greatest: bool,
    /// The axis.
    pub axis: usize,
    /// Whether it remains, with length 1.
    pub keep_dimensions: bool,
    /// `int32` or `int64`.
    pub output_type: DataType,
}

impl Definition for ArgExtreme {
    fn name(&self) -> &'static str {
        if self.greatest { "argMax" } else { "argMin" }
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [x] = given.exactly()?;
        check_dtype("the input", x, NUMBERS)?;
        check_axes(&[self.axis], x.rank())?;
        let result = Type::new(
            self.output_type,
            reduced(&x.shape, &[self.axis], self.keep_dimensions),
        );
        check_dtype("the result", &result, &[I32, I64])?;
        Ok(vec![result])
    }
}

/// Running sums along an axis.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CumulativeSum {
    /// The axis.
    pub axis: usize,
    /// Whether each sum leaves out its own element.
    pub exclusive: bool,
    /// Whether the sums run from the end.
    pub reversed: bool,
}

impl Definition for CumulativeSum {
    fn name(&self) -> &'static str {
        "cumulativeSum"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [x] = given.exactly()?;
        check_dtype("the input", x, SUMMABLE)?;
        check_axes(&[self.axis], x.rank())?;
        Ok(vec![x.clone()])
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        flows([at.dy.cumulative_sum(Self {
            reversed: !self.reversed,
            ..*self
        })?])
    }
}

/// Exponentials that sum to 1 along an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Softmax {
    /// The axis.
    pub axis: usize,
}

impl Definition for Softmax {
    fn name(&self) -> &'static str {
        "softmax"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [x] = given.exactly()?;
        check_dtype("the input", x, FLOATS)?;
        check_axes(&[self.axis], x.rank())?;
        Ok(vec![x.clone()])
    }

    fn decompose<'b>(&self, args: Args<'_, 'b>) -> Spelling<'b> {
        let [x] = args.first();
        let weights = (x - x.reduce_max([self.axis], true))?.exp()?;
        spelled(weights / weights.reduce_sum([self.axis], true))
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        let (y, dy) = (at.results[0], at.dy);
        flows([(y * (dy - (y * dy)?.reduce_sum([self.axis], true)))?])
    }
}

impl Operand<'_> {
    /// Every axis, for reducing them all.
    ///
    /// ```
    /// # use milane_graph::{Builder, Type};
    /// # let builder = Builder::new();
    /// let x = builder.input("x", Type::f32([2, 3]))?;
    /// assert_eq!(x.reduce_sum(x.axes(), false)?.rank(), 0);
    /// assert_eq!(x.reduce_sum([1], true)?.dims(), [2, 1]);
    /// # Ok::<(), milane_graph::Error>(())
    /// ```
    pub fn axes(self) -> std::ops::Range<usize> {
        0..self.rank()
    }

    /// The index of the first greatest element along `axis`, as `int32` or `int64`.
    pub fn arg_max(
        self,
        axis: usize,
        keep_dimensions: bool,
        output_type: DataType,
    ) -> Result<Self> {
        self.apply(
            ArgExtreme {
                greatest: true,
                axis,
                keep_dimensions,
                output_type,
            },
            [],
        )
    }

    /// The index of the first least element along `axis`, as `int32` or `int64`.
    pub fn arg_min(
        self,
        axis: usize,
        keep_dimensions: bool,
        output_type: DataType,
    ) -> Result<Self> {
        self.apply(
            ArgExtreme {
                greatest: false,
                axis,
                keep_dimensions,
                output_type,
            },
            [],
        )
    }

    /// Running sums along an axis.
    pub fn cumulative_sum(self, options: CumulativeSum) -> Result<Self> {
        self.apply(options, [])
    }

    /// Exponentials that sum to 1 along `axis`.
    pub fn softmax(self, axis: usize) -> Result<Self> {
        self.apply(Softmax { axis }, [])
    }

    /// Undoes a broadcast from `shape` by summing.
    pub(super) fn sum_to(self, shape: &[Dim]) -> Result<Self> {
        let dims = self.dims();
        let added = dims.len() - shape.len();
        let spread: Vec<_> = self
            .axes()
            .filter(|&axis| dims[axis] != 1 && (axis < added || shape[axis - added] == 1))
            .collect();
        if spread.is_empty() {
            self.reshape(shape)
        } else {
            self.reduce_sum(spread, false)?.reshape(shape)
        }
    }
}
