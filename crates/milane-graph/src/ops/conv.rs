//! Convolutions, and the sliding window that they share with pooling.

use serde::{Deserialize, Serialize};

use super::rules::*;
use super::{Backward, Definition, Gradients, Transpose, flows};
use crate::error::require;
use crate::{Dim, Error, Graph, Node, Operand, Result, Type};

/// The order of an image's axes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum ImageLayout {
    #[default]
    Nchw,
    Nhwc,
}

impl ImageLayout {
    /// Where the batch, channel, height and width axes are: the permutation to `nchw`.
    pub fn axes(self) -> [usize; 4] {
        match self {
            Self::Nchw => [0, 1, 2, 3],
            Self::Nhwc => [0, 3, 1, 2],
        }
    }

    pub(super) fn dims(self, image: &Type) -> Result<[&Dim; 4]> {
        let dims = dims_of::<4>("the input", image)?;
        Ok(self.axes().map(|axis| dims[axis]))
    }

    pub(super) fn shape(self, nchw: [Dim; 4]) -> Vec<Dim> {
        Transpose(self.axes().into())
            .inverse()
            .0
            .iter()
            .map(|&axis| nchw[axis].clone())
            .collect()
    }
}

/// The order of a filter's output-channel, input-channel, height and width axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum FilterLayout {
    Oihw,
    Hwio,
    Ohwi,
    Ihwo,
    Iohw,
    Hwoi,
}

impl FilterLayout {
    /// Where the output, input, height and width axes are: the permutation to `oihw`.
    pub fn axes(self) -> [usize; 4] {
        match self {
            Self::Oihw => [0, 1, 2, 3],
            Self::Hwio => [3, 2, 0, 1],
            Self::Ohwi => [0, 3, 1, 2],
            Self::Ihwo => [3, 0, 1, 2],
            Self::Iohw => [1, 0, 2, 3],
            Self::Hwoi => [2, 3, 0, 1],
        }
    }
}

/// How a window moves over an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sliding {
    /// Top, bottom, left, right.
    pub padding: [usize; 4],
    /// The step between windows, down and across.
    pub strides: [usize; 2],
    /// The step inside a window, down and across.
    pub dilations: [usize; 2],
}

impl Default for Sliding {
    fn default() -> Self {
        Self {
            padding: [0; 4],
            strides: [1; 2],
            dilations: [1; 2],
        }
    }
}

impl Sliding {
    pub(super) fn validate(&self) -> Result<()> {
        require!(
            !self.strides.contains(&0) && !self.dilations.contains(&0),
            "strides and dilations must be at least 1"
        );
        let all = self
            .padding
            .iter()
            .chain(&self.strides)
            .chain(&self.dilations);
        require!(
            all.max() <= Some(&crate::MAX_ELEMENTS),
            "the padding, a stride or a dilation is too large"
        );
        Ok(())
    }

    fn extent(&self, axis: usize, window: &Dim) -> Dim {
        (window - 1) * self.dilations[axis] + 1
    }

    fn total_padding(&self, axis: usize) -> usize {
        self.padding[2 * axis] + self.padding[2 * axis + 1]
    }

    /// How many windows fit along the height (0) or width (1), if the last may overhang or not.
    pub(super) fn positions(
        &self,
        axis: usize,
        input: &Dim,
        window: &Dim,
        overhang: bool,
    ) -> Result<Dim> {
        let slack = input + self.total_padding(axis) - self.extent(axis, window);
        let steps = if overhang {
            slack.div_ceil(self.strides[axis])
        } else {
            slack / self.strides[axis]
        };
        require!(
            steps.range().1 >= 0,
            "a window of {window} does not fit an axis of {input}"
        );
        Ok(steps + 1)
    }
}

/// A convolution. Operands: input, filter, optional bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Conv2d {
    /// Padding, strides and dilations.
    pub sliding: Sliding,
    /// How many independent groups the channels form. The filter holds one group's inputs.
    pub groups: usize,
    /// The layout of the input and the result.
    pub input_layout: ImageLayout,
    /// The layout of the filter.
    pub filter_layout: FilterLayout,
}

impl Default for Conv2d {
    fn default() -> Self {
        Self {
            sliding: Sliding::default(),
            groups: 1,
            input_layout: ImageLayout::Nchw,
            filter_layout: FilterLayout::Oihw,
        }
    }
}

/// The filter's output channels, input channels, height and width.
fn filter_dims<'a>(
    x: &Type,
    filter: &'a Type,
    layout: FilterLayout,
    groups: usize,
) -> Result<[&'a Dim; 4]> {
    check_dtype("the input", x, FLOATS)?;
    check_same_dtype(x, filter)?;
    require!(groups > 0, "groups must be at least 1");
    require!(
        filter.is_static() && filter.count() > 0,
        "the filter must have a fixed shape that is not empty"
    );
    let dims = dims_of::<4>("the filter", filter)?;
    Ok(layout.axes().map(|axis| dims[axis]))
}

impl Definition for Conv2d {
    fn name(&self) -> &'static str {
        "conv2d"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let ([x, filter], [bias]) = given.with_optional()?;
        let [batch, channels, height, width] = self.input_layout.dims(x)?;
        let [outputs, inputs, rows, columns] =
            filter_dims(x, filter, self.filter_layout, self.groups)?;
        self.sliding.validate()?;
        require!(
            inputs * self.groups == *channels,
            "{} groups of {inputs} channels do not make {channels}",
            self.groups
        );
        require!(
            outputs.bound().is_multiple_of(self.groups),
            "{outputs} output channels do not form {} groups",
            self.groups
        );
        check_type("the bias", bias, &x.with_shape([outputs]))?;
        let [down, across] = [0, 1].map(|axis| self.sliding.total_padding(axis));
        x.with_shape([batch, channels, &(height + down), &(width + across)])
            .validate()
            .map_err(|cause| Error::Type(format!("with its padding, {cause}")))?;
        let (height, width) = (
            self.sliding.positions(0, height, rows, false)?,
            self.sliding.positions(1, width, columns, false)?,
        );
        Ok(vec![x.with_shape(self.input_layout.shape([
            batch.clone(),
            outputs.clone(),
            height,
            width,
        ]))])
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        let [x, filter] = at.args.first();
        let (image_axes, filter_axes) = (self.input_layout.axes(), self.filter_layout.axes());
        let (x_nchw, dy, oihw) = (
            x.transpose(image_axes)?,
            at.dy.transpose(image_axes)?,
            filter.transpose(filter_axes)?,
        );
        let sizes = x_nchw.dims();
        let output_sizes = Some([sizes[2].clone(), sizes[3].clone()]);
        let adjoint = ConvTranspose2d {
            sliding: self.sliding,
            groups: self.groups,
            output_sizes,
            ..Default::default()
        };
        let dx = dy.conv_transpose2d(oihw, None, adjoint)?;
        let dfilter = filter_gradient(x_nchw, dy, &oihw.dims(), self.sliding, self.groups)?;
        flows([
            dx.untranspose(image_axes)?,
            dfilter.untranspose(filter_axes)?,
            dy.reduce_sum([0, 2, 3], false)?,
        ])
    }
}

/// The gradient of an `oihw` filter, as a convolution in which the batch is what is summed.
fn filter_gradient<'b>(
    x: Operand<'b>,
    dy: Operand<'b>,
    filter: &[Dim],
    sliding: Sliding,
    groups: usize,
) -> Result<Operand<'b>> {
    let (dims, inputs) = (x.dims(), &filter[1]);
    let (batch, height, width) = (&dims[0], &dims[2], &dims[3]);
    let images = x
        .reshape([batch, &groups.into(), inputs, height, width])?
        .transpose([2, 1, 0, 3, 4])?;
    let images = images.reshape([inputs, &(batch * groups), height, width])?;
    let sliding = Sliding {
        strides: sliding.dilations,
        dilations: sliding.strides,
        ..sliding
    };
    let options = Conv2d {
        sliding,
        groups,
        filter_layout: FilterLayout::Iohw,
        ..Conv2d::default()
    };
    images
        .conv2d(dy, None, options)?
        .transpose([1, 0, 2, 3])?
        .slice([0; 4], filter)
}

/// The adjoint of [`Conv2d`]. Operands: input, filter, optional bias.
///
/// Along each axis, input `i` and tap `k` add to result `i * stride + k * dilation - padding`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConvTranspose2d {
    /// Padding, strides and dilations.
    pub sliding: Sliding,
    /// Extra rows and columns at the end of the result, each less than the stride.
    pub output_padding: [usize; 2],
    /// The result's height and width, in place of `output_padding`.
    pub output_sizes: Option<[Dim; 2]>,
    /// How many independent groups the channels form. The filter holds one group's outputs.
    pub groups: usize,
    /// The layout of the input and the result.
    pub input_layout: ImageLayout,
    /// The layout of the filter.
    pub filter_layout: FilterLayout,
}

impl Default for ConvTranspose2d {
    fn default() -> Self {
        let Conv2d {
            sliding,
            groups,
            input_layout,
            ..
        } = Conv2d::default();
        Self {
            sliding,
            output_padding: [0; 2],
            output_sizes: None,
            groups,
            input_layout,
            filter_layout: FilterLayout::Iohw,
        }
    }
}

impl ConvTranspose2d {
    fn output_size(&self, axis: usize, input: &Dim, window: &Dim) -> Result<Dim> {
        let stride = self.sliding.strides[axis];
        let least = (input - 1) * stride + self.sliding.extent(axis, window)
            - self.sliding.total_padding(axis);
        let Some(sizes) = &self.output_sizes else {
            require!(
                self.output_padding[axis] < stride,
                "the output padding must be less than the stride"
            );
            return Ok(least + self.output_padding[axis]);
        };
        let (size, most) = (&sizes[axis], &least + (stride - 1));
        require!(
            least.may_be_at_most(size) && size.may_be_at_most(&most),
            "the output size {size} is outside {least}..={most}"
        );
        Ok(size.clone())
    }
}

impl Definition for ConvTranspose2d {
    fn name(&self) -> &'static str {
        "convTranspose2d"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let ([x, filter], [bias]) = given.with_optional()?;
        let [batch, channels, height, width] = self.input_layout.dims(x)?;
        let [outputs, inputs, rows, columns] =
            filter_dims(x, filter, self.filter_layout, self.groups)?;
        self.sliding.validate()?;
        require!(
            inputs == channels,
            "the filter takes {inputs} channels, not {channels}"
        );
        let outputs = outputs * self.groups;
        check_type("the bias", bias, &x.with_shape([&outputs]))?;
        let (height, width) = (
            self.output_size(0, height, rows)?,
            self.output_size(1, width, columns)?,
        );
        Ok(vec![x.with_shape(self.input_layout.shape([
            batch.clone(),
            outputs,
            height,
            width,
        ]))])
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        let [x, filter] = at.args.first();
        let (image_axes, [o, i, h, w]) = (self.input_layout.axes(), self.filter_layout.axes());
        let (x_nchw, dy, iohw) = (
            x.transpose(image_axes)?,
            at.dy.transpose(image_axes)?,
            filter.transpose([i, o, h, w])?,
        );
        let dx = dy.conv2d(
            iohw,
            None,
            Conv2d {
                sliding: self.sliding,
                groups: self.groups,
                ..Conv2d::default()
            },
        )?;
        let dfilter = filter_gradient(dy, x_nchw, &iohw.dims(), self.sliding, self.groups)?;
        flows([
            dx.untranspose(image_axes)?,
            dfilter.untranspose([i, o, h, w])?,
            dy.reduce_sum([0, 2, 3], false)?,
        ])
    }

    fn check_computable(&self, graph: &Graph, node: &Node) -> Result<()> {
        let channels = graph.ty(node.input(1)).sizes()[self.filter_layout.axes()[1]];
        require!(
            channels.is_multiple_of(self.groups),
            "build: {node}: {channels} channels do not form {} groups",
            self.groups
        );
        Ok(())
    }

    fn dims_mut(&mut self) -> Vec<&mut Dim> {
        self.output_sizes.iter_mut().flatten().collect()
    }
}

impl Operand<'_> {
    /// A two-dimensional convolution.
    ///
    /// ```
    /// # use milane_graph::{Builder, Type, ops::*};
    /// # let builder = Builder::new();
    /// let image = builder.input("image", Type::f32([1, 3, 224, 224]))?;
    /// let filter = builder.input("filter", Type::f32([64, 3, 7, 7]))?;
    /// let sliding = Sliding { padding: [3; 4], strides: [2, 2], ..Sliding::default() };
    /// let features = image.conv2d(filter, None, Conv2d { sliding, ..Conv2d::default() })?;
    /// assert_eq!(features.dims(), [1, 64, 112, 112]);
    /// # Ok::<(), milane_graph::Error>(())
    /// ```
    pub fn conv2d(self, filter: Self, bias: Option<Self>, options: Conv2d) -> Result<Self> {
        self.apply_optional(options, [Some(filter), bias])
    }

    /// A transposed two-dimensional convolution.
    pub fn conv_transpose2d(
        self,
        filter: Self,
        bias: Option<Self>,
        options: ConvTranspose2d,
    ) -> Result<Self> {
        self.apply_optional(options, [Some(filter), bias])
    }

    pub(super) fn untranspose(self, permutation: [usize; 4]) -> Result<Self> {
        self.transpose(Transpose(permutation.into()).inverse().0)
    }
}
