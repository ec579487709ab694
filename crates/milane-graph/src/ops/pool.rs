//! Pooling.

use serde::{Deserialize, Serialize};

use super::rules::*;
use super::{Args, Definition, ImageLayout, Sliding, Spelling, spelled};
use crate::error::require;
use crate::{Array, Dim, MAX_ELEMENTS, Operand, Result, Type};

/// How a window's elements are combined. Padding is left out of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Pooling {
    Average,
    L2,
    Max,
}

/// Whether the last window may overhang the padded image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Rounding {
    #[default]
    Floor,
    Ceil,
}

/// The windows of a pooling op.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolOptions {
    /// The window's height and width; the whole image if absent.
    pub window: Option<[usize; 2]>,
    /// Padding, strides and dilations.
    pub sliding: Sliding,
    /// The layout of the input and the result.
    pub layout: ImageLayout,
    /// How the result's height and width are rounded.
    pub rounding: Rounding,
    /// The result's height and width, in place of `rounding`.
    pub output_sizes: Option<[usize; 2]>,
}

/// Combines the elements of each window. One that holds only padding gives 0.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pool2d {
    /// How they are combined.
    pub kind: Pooling,
    /// The windows.
    pub options: PoolOptions,
}

impl PoolOptions {
    fn window_size(&self, axis: usize, input: &Dim) -> Dim {
        self.window
            .map_or_else(|| input.clone(), |window| window[axis].into())
    }

    /// The result's height and width, for an input's.
    fn result_sizes(&self, input: [&Dim; 2]) -> Result<[Dim; 2]> {
        let positions = |overhang| {
            let along = |axis: usize| {
                self.sliding.positions(
                    axis,
                    input[axis],
                    &self.window_size(axis, input[axis]),
                    overhang,
                )
            };
            Ok([along(0)?, along(1)?])
        };
        let Some(sizes) = self.output_sizes else {
            return positions(self.rounding == Rounding::Ceil);
        };
        let fits = [false, true]
            .into_iter()
            .any(|overhang| positions(overhang).is_ok_and(|counts| counts == sizes));
        require!(
            fits,
            "the output sizes {sizes:?} follow from neither way of rounding"
        );
        Ok(sizes.map(Dim::from))
    }

    /// For each window along an axis and each tap, the input position; it may be outside.
    fn taps(&self, axis: usize, input: [&Dim; 2]) -> Result<(Vec<i64>, [usize; 2])> {
        let counts = [
            known(&self.result_sizes(input)?[axis])?,
            known(&self.window_size(axis, input[axis]))?,
        ];
        Type::i32(counts).validate()?;
        let Sliding {
            padding,
            strides,
            dilations,
        } = self.sliding;
        let position = |window, tap| {
            (window * strides[axis] + tap * dilations[axis]) as i64 - padding[2 * axis] as i64
        };
        Ok((
            (0..counts[0])
                .flat_map(|window| (0..counts[1]).map(move |tap| position(window, tap)))
                .collect(),
            counts,
        ))
    }
}

impl Definition for Pool2d {
    fn name(&self) -> &'static str {
        match self.kind {
            Pooling::Average => "averagePool2d",
            Pooling::L2 => "l2Pool2d",
            Pooling::Max => "maxPool2d",
        }
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let ([x], options) = (given.exactly()?, &self.options);
        check_dtype(
            "the input",
            x,
            if self.kind == Pooling::Max {
                NUMBERS
            } else {
                FLOATS
            },
        )?;
        let [batch, channels, height, width] = options.layout.dims(x)?;
        options.sliding.validate()?;
        let area = options
            .window
            .map_or(1, |[rows, columns]| rows.saturating_mul(columns));
        require!(
            (1..=MAX_ELEMENTS).contains(&area),
            "a window must have 1 to {MAX_ELEMENTS} elements"
        );
        let [height, width] = options.result_sizes([height, width])?;
        let nchw = [batch.clone(), channels.clone(), height, width];
        Ok(vec![x.with_shape(options.layout.shape(nchw))])
    }

    /// All three are separable: pool the rows, then the columns.
    fn decompose<'b>(&self, args: Args<'_, 'b>) -> Spelling<'b> {
        let [x] = args.first();
        let (builder, zero, ty) = (x.builder(), x.scalar(0)?, x.ty());
        let [.., height, width] = self.options.layout.dims(&ty)?;
        let mut pooled = x;
        for (spatial, &axis) in self.options.layout.axes()[2..].iter().enumerate() {
            let length = known(&x.dims()[axis])? as i64;
            let (taps, counts) = self.options.taps(spatial, [height, width])?;
            let mut shape = [1; 5];
            shape[axis..axis + 2].copy_from_slice(&counts);
            let inside = taps
                .iter()
                .map(|tap| u8::from((0..length).contains(tap)))
                .collect();
            let inside = builder.constant(Array::new(&shape, inside)?)?;
            let taps = taps
                .iter()
                .map(|&tap| tap.min(length - 1).max(0) as i32)
                .collect();
            let windows = pooled.gather(builder.constant(Array::new(&counts, taps)?)?, axis)?;
            let filled = inside.select(windows, zero)?;
            pooled = match self.kind {
                Pooling::L2 => filled.reduce_l2([axis + 1], false),
                Pooling::Average => {
                    filled.reduce_sum([axis + 1], false)
                        / inside
                            .cast(x.dtype())?
                            .reduce_sum([axis + 1], false)?
                            .max(x.scalar(1)?)?
                }
                Pooling::Max => {
                    let greatest = inside
                        .select(windows, x.scalar(f64::NEG_INFINITY)?)?
                        .reduce_max([axis + 1], false)?;
                    inside.reduce_max([axis + 1], false)?.select(greatest, zero)
                }
            }?;
        }
        spelled(Ok(pooled))
    }
}

impl Operand<'_> {
    /// The mean of each window.
    ///
    /// ```
    /// # use milane_graph::{Builder, Type, ops::*};
    /// # let builder = Builder::new();
    /// let features = builder.input("features", Type::f32([1, 64, 7, 7]))?;
    /// assert_eq!(features.average_pool2d(PoolOptions::default())?.dims(), [1, 64, 1, 1]);
    /// let window = PoolOptions { window: Some([3, 3]), ..PoolOptions::default() };
    /// assert_eq!(features.average_pool2d(window)?.dims(), [1, 64, 5, 5]);
    /// # Ok::<(), milane_graph::Error>(())
    /// ```
    pub fn average_pool2d(self, options: PoolOptions) -> Result<Self> {
        self.apply(
            Pool2d {
                kind: Pooling::Average,
                options,
            },
            [],
        )
    }

    /// The Euclidean norm of each window.
    pub fn l2_pool2d(self, options: PoolOptions) -> Result<Self> {
        self.apply(
            Pool2d {
                kind: Pooling::L2,
                options,
            },
            [],
        )
    }

    /// The greatest element of each window.
    pub fn max_pool2d(self, options: PoolOptions) -> Result<Self> {
        self.apply(
            Pool2d {
                kind: Pooling::Max,
                options,
            },
            [],
        )
    }
}
