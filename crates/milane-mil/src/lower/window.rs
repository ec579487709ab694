//! Convolutions and pools, which MIL has only for NCHW images.

use milane_graph::ops::{
    Conv2d, ConvTranspose2d, ImageLayout, Pool2d, Pooling, Sliding, Transpose,
};

use super::movement::sliced;
use super::site::{Site, converted};
use crate::{Op, Pool, Reduce, Result, Var, Window};

/// The kernel and the window with which MIL's pools take `op` from the graph's shape `input` to
/// `result`. `None` if they cannot: they have no dilation, and no window of padding alone.
pub fn pool_window(op: &Pool2d, input: &[usize], result: &[usize]) -> Option<([usize; 2], Window)> {
    let Sliding {
        mut padding,
        strides,
        dilations,
    } = op.options.sliding;
    let [image, result] =
        [input, result].map(|shape| [2, 3].map(|axis| shape[op.options.layout.axes()[axis]]));
    let kernel = op.options.window.unwrap_or(image);
    // MIL's own `ceil_mode` drops a last window, so rounding up is more padding at the end.
    for axis in 0..2 {
        let reach = (result[axis] - 1) * strides[axis] + kernel[axis];
        padding[2 * axis + 1] = reach.saturating_sub(image[axis] + padding[2 * axis]);
    }
    let touches_image = (0..4).all(|side| padding[side] < kernel[side / 2]);
    let window = Window {
        strides,
        pad: padding,
        ..Window::default()
    };
    (touches_image && dilations == [1; 2]).then_some((kernel, window))
}

impl Site<'_> {
    /// What MIL's pools cannot do is gathered tap by tap, by the op's decomposition.
    pub fn pool(&mut self, op: &Pool2d) -> Result<Option<Var>> {
        let (shape, layout) = (self.shape(0), op.options.layout);
        let x = self.var(0);
        let is_native = self.b.dtype(x).is_float() && !(op.kind == Pooling::L2 && self.widens(x));
        let Some((kernel, window)) = pool_window(op, &shape, &self.result()).filter(|_| is_native)
        else {
            return Ok(None);
        };
        let (pool, reduce) = match op.kind {
            Pooling::Average => (Pool::Average, Reduce::Mean),
            Pooling::L2 => (Pool::L2, Reduce::L2),
            Pooling::Max => (Pool::Max, Reduce::Max),
        };
        let axes = &layout.axes()[2..];
        if window.pad == [0; 4] && kernel == [shape[axes[0]], shape[axes[1]]] {
            return self.reduced(reduce, x, &shape, axes).map(Some);
        }
        let mut image = self.image(layout)?;
        if let Some(Op::Pad { .. }) = self.b.value(image).op() {
            // Core ML would fuse the two, and lose the border's value.
            image = self.b.mul(image, 1.0)?;
        }
        let pooled = self.b.pool(pool, image, kernel, window)?;
        self.in_layout(pooled, layout).map(Some)
    }

    pub fn conv(&mut self, op: Conv2d) -> Result<Var> {
        let Sliding {
            padding: pad,
            strides,
            dilations,
        } = op.sliding;
        let window = Window {
            strides,
            pad,
            dilations,
            groups: op.groups,
        };
        let image = self.image(op.input_layout)?;
        let filter = self.transpose(self.var(1), &self.shape(1), &op.filter_layout.axes())?;
        let is_fixed = self.b.is_constant(self.var(1));
        // Core ML miscompiles a bias that is not constant.
        let bias = self.optional(2).filter(|&bias| self.b.is_constant(bias));
        let y = if is_fixed || dilations == [1; 2] {
            self.b.conv(image, filter, bias, window)?
        } else {
            let y = self.conv_by_taps(image, filter, window)?;
            self.plus_bias(y, bias)?
        };
        let y = self.plus_bias(y, self.optional(2).filter(|_| bias.is_none()))?;
        self.in_layout(y, op.input_layout)
    }

    /// MIL dilates only a constant filter. Any other is a sum of 1 × 1 convolutions.
    fn conv_by_taps(&mut self, image: Var, filter: Var, window: Window) -> Result<Var> {
        let [image, filter] = [image, filter].map(|x| self.widened(x));
        let (b, image, filter) = (&mut *self.b, image?, filter?);
        let [top, bottom, left, right] = window.pad;
        let image = b.pad(image, &[(0, 0), (0, 0), (top, bottom), (left, right)], 0.0)?;
        let (shape, taps) = (b.shape(image).to_vec(), b.shape(filter).to_vec());
        let range = |axis: usize, tap: usize| {
            let step = window.dilations[axis];
            (
                tap * step,
                shape[2 + axis] - (taps[2 + axis] - 1) * step,
                window.strides[axis],
            )
        };
        let pointwise = Window {
            groups: window.groups,
            ..Window::default()
        };
        let mut sum = None;
        for (row, column) in (0..taps[2] * taps[3]).map(|tap| (tap / taps[3], tap % taps[3])) {
            let ranges = [
                (0, shape[0], 1),
                (0, shape[1], 1),
                range(0, row),
                range(1, column),
            ];
            let seen = sliced(b, image, &ranges)?;
            let weight = b.slice(filter, &[0, 0, row, column], &[taps[0], taps[1], 1, 1])?;
            let term = b.conv(seen, weight, None, pointwise)?;
            sum = Some(sum.map_or(Ok(term), |sum| b.add(sum, term))?);
        }
        Ok(sum.expect("a filter has a tap"))
    }

    /// Core ML gets padding, `output_shape` and the bias wrong on one device or another, so the
    /// whole result is computed, and then cut to size.
    pub fn conv_transpose(&mut self, op: &ConvTranspose2d) -> Result<Var> {
        let Sliding {
            padding,
            strides,
            dilations,
        } = op.sliding;
        let window = Window {
            strides,
            dilations,
            groups: op.groups,
            ..Window::default()
        };
        let [outputs, inputs, rows, columns] = op.filter_layout.axes();
        let image = self.image(op.input_layout)?;
        let filter = self.transpose(
            self.var(1),
            &self.shape(1),
            &[inputs, outputs, rows, columns],
        )?;
        let whole = self.b.conv_transpose(image, filter, window)?;

        let begin = [0, 0, padding[0], padding[2]];
        let size = op.input_layout.axes().map(|axis| self.result()[axis]);
        let lacking =
            |axis: usize| (begin[axis] + size[axis]).saturating_sub(self.b.shape(whole)[axis]);
        let sides = [0, 1, 2, 3].map(|axis| (0, lacking(axis)));
        let y = self.b.pad(whole, &sides, 0.0)?;
        let y = self.b.slice(y, &begin, &size)?;
        let y = self.plus_bias(y, self.optional(2))?;
        self.in_layout(y, op.input_layout)
    }

    /// The result of a convolution that sees only padding.
    pub fn bias_alone(&mut self, layout: ImageLayout) -> Result<Var> {
        let zeros = self.filled(0.0, &layout.axes().map(|axis| self.result()[axis]))?;
        let y = self.plus_bias(zeros, self.optional(2))?;
        self.in_layout(y, layout)
    }

    fn plus_bias(&mut self, image: Var, bias: Option<Var>) -> Result<Var> {
        let Some(bias) = bias else { return Ok(image) };
        let bias = converted(self.b, bias, self.b.dtype(image))?;
        let bias = self.b.reshape(bias, &[self.b.shape(image)[1], 1, 1])?;
        self.b.add(image, bias)
    }

    /// The first operand, as NCHW.
    fn image(&mut self, layout: ImageLayout) -> Result<Var> {
        self.transpose(self.var(0), &self.shape(0), &layout.axes())
    }

    fn in_layout(&mut self, image: Var, layout: ImageLayout) -> Result<Var> {
        let shape = self.b.shape(image).to_vec();
        self.transpose(image, &shape, &Transpose(layout.axes().into()).inverse().0)
    }
}
