//! WebNN's normalizations.

use serde::{Deserialize, Serialize};

use super::rules::*;
use super::{Args, Definition, ImageLayout, Spelling, Transpose, spelled};
use crate::{Dim, Operand, Result, Type};

const DEFAULT_EPSILON: f64 = 1e-5;

/// Checks operands that hold one value for each position along `axes`.
fn check_parameters(
    x: &Type,
    axes: &[usize],
    epsilon: f64,
    parameters: &[(&str, Option<&Type>)],
) -> Result<Vec<Type>> {
    check_dtype("the input", x, FLOATS)?;
    check_axes(axes, x.rank())?;
    check_finite("epsilon", &[epsilon])?;
    let wanted = x.with_shape(axes.iter().map(|&axis| &x.shape[axis]));
    parameters
        .iter()
        .try_for_each(|(what, given)| check_type(what, *given, &wanted))?;
    Ok(vec![x.clone()])
}

/// Shapes a parameter whose axes are `axes` of `x`, in that order, so that it broadcasts.
fn spread<'b>(parameter: Operand<'b>, x: Operand<'b>, axes: &[usize]) -> Result<Operand<'b>> {
    let length = |(axis, dim)| {
        if axes.contains(&axis) {
            dim
        } else {
            Dim::from(1)
        }
    };
    parameter
        .transpose(Transpose(axes.to_vec()).inverse().0)?
        .reshape(x.dims().into_iter().enumerate().map(length))
}

fn standardize<'b>(x: Operand<'b>, axes: &[usize], epsilon: f64) -> Result<Operand<'b>> {
    let centred = (x - x.reduce_mean(axes.iter().copied(), true))?;
    centred / ((centred * centred)?.reduce_mean(axes.iter().copied(), true)? + epsilon)?.sqrt()
}

/// Applies the optional scale in `slot`, and the optional bias after it.
fn affine<'b>(mut y: Operand<'b>, args: Args<'_, 'b>, slot: usize, axes: &[usize]) -> Spelling<'b> {
    if let Some(scale) = args.optional(slot) {
        y = (y * spread(scale, y, axes))?;
    }
    spelled(
        args.optional(slot + 1)
            .map_or(Ok(y), |bias| y + spread(bias, y, axes)),
    )
}

/// Normalizes by given statistics. Operands: input, mean, variance, optional scale and bias.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct BatchNorm {
    /// The axis that the other operands run along.
    pub axis: usize,
    /// Added to the variance.
    pub epsilon: f64,
}

impl Default for BatchNorm {
    fn default() -> Self {
        Self {
            axis: 1,
            epsilon: DEFAULT_EPSILON,
        }
    }
}

impl Definition for BatchNorm {
    fn name(&self) -> &'static str {
        "batchNormalization"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let ([x, mean, variance], [scale, bias]) = given.with_optional()?;
        let parameters = [
            ("the mean", Some(mean)),
            ("the variance", Some(variance)),
            ("the scale", scale),
            ("the bias", bias),
        ];
        check_parameters(x, &[self.axis], self.epsilon, &parameters)
    }

    fn decompose<'b>(&self, args: Args<'_, 'b>) -> Spelling<'b> {
        let ([x, mean, variance], axes) = (args.first(), [self.axis]);
        let deviation = spread((variance + self.epsilon)?.sqrt()?, x, &axes)?;
        affine(((x - spread(mean, x, &axes)) / deviation)?, args, 3, &axes)
    }
}

/// Normalizes each channel of each image. Operands: input, optional scale and bias.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct InstanceNorm {
    /// The layout of the input.
    pub layout: ImageLayout,
    /// Added to the variance.
    pub epsilon: f64,
}

impl Default for InstanceNorm {
    fn default() -> Self {
        Self {
            layout: ImageLayout::Nchw,
            epsilon: DEFAULT_EPSILON,
        }
    }
}

impl Definition for InstanceNorm {
    fn name(&self) -> &'static str {
        "instanceNormalization"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let ([x], [scale, bias]) = given.with_optional()?;
        self.layout.dims(x)?;
        check_parameters(
            x,
            &self.layout.axes()[1..2],
            self.epsilon,
            &[("the scale", scale), ("the bias", bias)],
        )
    }

    fn decompose<'b>(&self, args: Args<'_, 'b>) -> Spelling<'b> {
        let ([x], axes) = (args.first(), self.layout.axes());
        affine(
            standardize(x, &axes[2..], self.epsilon)?,
            args,
            1,
            &axes[1..2],
        )
    }
}

/// Normalizes over some axes. Operands: input, optional scale and bias.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LayerNorm {
    /// The axes, in the order that the scale and bias have them; all but the first if absent.
    pub axes: Option<Vec<usize>>,
    /// Added to the variance.
    pub epsilon: f64,
}

impl Default for LayerNorm {
    fn default() -> Self {
        Self {
            axes: None,
            epsilon: DEFAULT_EPSILON,
        }
    }
}

impl LayerNorm {
    /// The axes, for an input of `rank`.
    pub fn axes(&self, rank: usize) -> Vec<usize> {
        self.axes.clone().unwrap_or_else(|| (1..rank).collect())
    }
}

impl Definition for LayerNorm {
    fn name(&self) -> &'static str {
        "layerNormalization"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let ([x], [scale, bias]) = given.with_optional()?;
        check_parameters(
            x,
            &self.axes(x.rank()),
            self.epsilon,
            &[("the scale", scale), ("the bias", bias)],
        )
    }

    fn decompose<'b>(&self, args: Args<'_, 'b>) -> Spelling<'b> {
        let [x] = args.first();
        let axes = self.axes(x.rank());
        affine(standardize(x, &axes, self.epsilon)?, args, 1, &axes)
    }
}

impl Operand<'_> {
    /// Normalizes by a given mean and variance.
    pub fn batch_normalization(
        self,
        mean: Self,
        variance: Self,
        scale: Option<Self>,
        bias: Option<Self>,
        options: BatchNorm,
    ) -> Result<Self> {
        self.apply_optional(options, [Some(mean), Some(variance), scale, bias])
    }

    /// Normalizes each channel of each image.
    pub fn instance_normalization(
        self,
        scale: Option<Self>,
        bias: Option<Self>,
        options: InstanceNorm,
    ) -> Result<Self> {
        self.apply_optional(options, [scale, bias])
    }

    /// Normalizes over some axes.
    ///
    /// ```
    /// # use milane_graph::{Builder, Type, ops::*};
    /// # let builder = Builder::new();
    /// let x = builder.input("x", Type::f32([2, 16, 384]))?;
    /// let scale = builder.input("scale", Type::f32([384]))?;
    /// let last_axis = LayerNorm { axes: Some(vec![2]), ..LayerNorm::default() };
    /// assert_eq!(x.layer_normalization(Some(scale), None, last_axis)?.ty(), x.ty());
    /// # Ok::<(), milane_graph::Error>(())
    /// ```
    pub fn layer_normalization(
        self,
        scale: Option<Self>,
        bias: Option<Self>,
        options: LayerNorm,
    ) -> Result<Self> {
        self.apply_optional(options, [scale, bias])
    }
}
