//! Moves constant factors and offsets of each channel into the convolution before them.

use std::collections::HashSet;

use crate::ops::{BatchNorm, Binary, Conv2d};
use crate::{DataType, Graph, Node, Op, Operand, Result, Site, Value};

impl Graph {
    /// Folds batch normalization, products and sums into the constant filter and bias of a float32
    /// convolution that nothing else reads. Constant folding then does the arithmetic.
    pub(super) fn fold_scaling(self) -> Result<Self> {
        let has_constant_rest = |node: &Node, first: Value| {
            node.inputs()
                .all(|value| value == first || self.constant(value).is_some())
        };
        let is_foldable = |node: &Node| {
            matches!(node.op, Op::Conv2d(_))
                && self.ty(node.output()).dtype == DataType::F32
                && has_constant_rest(node, node.input(0))
                && self.state_of(node.input(0)).is_none()
        };
        let mut convolved: HashSet<Value> = self
            .nodes
            .iter()
            .filter(|node| is_foldable(node))
            .map(Node::output)
            .collect();
        if convolved.is_empty() {
            return Ok(self);
        }
        let readers = self.readers();
        let is_private = |value: Value| {
            readers[value.index()].len() == 1 && self.outputs.iter().all(|port| port.value != value)
        };
        self.rewrite(|site| {
            let between = site.node.inputs().find(|value| convolved.contains(value));
            let folded = between
                .filter(|&between| is_private(between) && has_constant_rest(site.node, between))
                .and_then(|between| {
                    Convolution::of(site.copy_of(between))?
                        .followed_by(site, between)
                        .transpose()
                })
                .transpose()?;
            convolved.extend(folded.map(|_| site.node.output()));
            Ok(folded.map(|result| vec![result]))
        })
    }
}

struct Convolution<'b> {
    options: Conv2d,
    input: Operand<'b>,
    filter: Operand<'b>,
    bias: Operand<'b>,
}

impl<'b> Convolution<'b> {
    fn of(result: Operand<'b>) -> Option<Self> {
        let node = result.producer().clone();
        let Op::Conv2d(options) = node.op else {
            return None;
        };
        let operand = |slot| {
            node.optional(slot)
                .map(|value| result.builder().operand(value))
        };
        let channels = result
            .ty()
            .with_shape([&result.dims()[options.input_layout.axes()[1]]]);
        let bias = operand(2).or_else(|| result.builder().full(&channels, 0).ok())?;
        Some(Self {
            options,
            input: operand(0)?,
            filter: operand(1)?,
            bias,
        })
    }

    /// One convolution for this one and the node that reads its result `between`, if that can be.
    fn followed_by(self, site: &Site<'_, 'b>, between: Value) -> Result<Option<Operand<'b>>> {
        let Self {
            options,
            input,
            filter,
            bias,
        } = self;
        let (channel, output) = (
            options.input_layout.axes()[1],
            options.filter_layout.axes()[0],
        );
        let other = site
            .node
            .inputs()
            .find(|&value| value != between)
            .map(|value| site.copy_of(value));
        let (filter, bias) = match (
            &site.node.op,
            other.and_then(|other| as_channels(other, channel)),
        ) {
            (&Op::BatchNorm(norm), _) if norm.axis == channel => {
                let (mean, variance, slots) = (site.input(1), site.input(2), site.slots());
                let [scale, offset] = [3, 4].map(|slot| slots.get(slot).copied().flatten());
                let along = |axis| BatchNorm { axis, ..norm };
                (
                    filter.batch_normalization(
                        mean.zeros_like()?,
                        variance,
                        scale,
                        None,
                        along(output),
                    )?,
                    bias.batch_normalization(mean, variance, scale, offset, along(0))?,
                )
            }
            (Op::Binary(op), Some(values))
                if [&bias.dims()[0], &1.into()].contains(&&values.dims()[0]) =>
            {
                match op {
                    Binary::Add => (filter, (bias + values)?),
                    Binary::Mul => ((filter * values.along(output, 4))?, (bias * values)?),
                    _ => return Ok(None),
                }
            }
            _ => return Ok(None),
        };
        input.conv2d(filter, Some(bias), options).map(Some)
    }
}

/// As a vector, an operand that broadcasts over all of an image but its `channel` axis.
fn as_channels(operand: Operand<'_>, channel: usize) -> Option<Operand<'_>> {
    let (dims, missing) = (operand.dims(), 4usize.checked_sub(operand.rank())?);
    let fits = (missing..)
        .zip(&dims)
        .all(|(axis, dim)| axis == channel || *dim == 1);
    fits.then(|| operand.along(0, 1).ok())?
}
