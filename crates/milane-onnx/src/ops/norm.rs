//! Normalizations.

use milane_graph::ops::{BatchNorm, InstanceNorm, LayerNorm, PadMode, PoolOptions};
use milane_graph::{DataType, Dim, Operand, Result};

use super::Converter::{Many, One};
use super::Family;
use super::support::Shaping;
use crate::node::{Node, distinct_axes};
use crate::tensor::data_type;

pub(super) const OPS: Family = &[
    ("LayerNormalization", Many(layer)),
    ("BatchNormalization", Many(batch)),
    ("InstanceNormalization", One(instance)),
    ("GroupNormalization", One(group)),
    ("RMSNormalization", One(root_mean_square)),
    ("MeanVarianceNormalization", One(mean_variance)),
    ("LpNormalization", One(unit_length)),
    ("LRN", One(local_response)),
];

fn epsilon(n: &Node<'_, '_>) -> Result<f64> {
    n.float("epsilon", 1e-5)
}

/// The mean and the variance, in float32.
fn moments<'b>(x: Operand<'b>, axes: &[usize], keep_dimensions: bool) -> Result<[Operand<'b>; 2]> {
    let x = x.to(DataType::F32)?;
    let mean = |x: Operand<'b>, keeps| x.reduce_mean(axes.iter().copied(), keeps);
    let centered = (x - mean(x, true))?;
    Ok([
        mean(x, keep_dimensions)?,
        mean((centered * centered)?, keep_dimensions)?,
    ])
}

fn layer<'b>(n: &Node<'_, 'b>) -> Result<Vec<Operand<'b>>> {
    let (x, scale, bias, epsilon) = (n.x()?, n.input(1)?, n.optional(2), epsilon(n)?);
    let (first, stash) = (n.axis(-1, x.rank())?, data_type(n.int("stash_type", 1)?)?);
    let axes: Vec<_> = (first..x.rank()).collect();
    let options = LayerNorm {
        axes: Some(axes.clone()),
        epsilon,
    };
    let fits = |parameter: Operand<'b>| parameter.dims() == x.dims()[first..];
    let y = if fits(scale) && bias.is_none_or(fits) {
        x.layer_normalization(Some(scale), bias, options)?
    } else {
        let scaled = (x.layer_normalization(None, None, options)? * scale)?;
        bias.map_or(Ok(scaled), |bias| scaled + bias)?
    };
    if !n.wants(1) && !n.wants(2) {
        return Ok(vec![y]);
    }
    let [mean, variance] = moments(x, &axes, true)?;
    Ok(vec![
        y,
        mean.to(stash)?,
        (variance + epsilon)?.sqrt()?.reciprocal()?.to(stash)?,
    ])
}

fn batch<'b>(n: &Node<'_, 'b>) -> Result<Vec<Operand<'b>>> {
    let (x, momentum) = (n.x()?, n.float("momentum", 0.9)?);
    require!(n.flag("spatial", true)?, "spatial = 0 is not supported");
    let options = BatchNorm {
        axis: 1,
        epsilon: epsilon(n)?,
    };
    let normalized = |[mean, variance]: [Operand<'b>; 2]| {
        let all = [x, mean, variance, n.input(1)?, n.input(2)?];
        let dtype = if all.iter().all(|it| it.dtype() == x.dtype()) {
            x.dtype()
        } else {
            DataType::F32
        };
        let [y, mean, variance, scale, bias] = all.map(|it| it.to(dtype));
        y?.batch_normalization(mean?, variance?, Some(scale?), Some(bias?), options)?
            .to(x.dtype())
    };
    let running = [n.input(3)?, n.input(4)?];
    if !n.flag("training_mode", false)? {
        return Ok(vec![normalized(running)?]);
    }
    let current = moments(
        x,
        &x.axes().filter(|&axis| axis != 1).collect::<Vec<_>>(),
        false,
    )?;
    let updated =
        |at: usize| running[at].in_f32(|old| (old * momentum)? + current[at] * (1.0 - momentum));
    Ok(vec![normalized(current)?, updated(0)?, updated(1)?])
}

fn instance<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let (x, options) = (
        n.x()?,
        InstanceNorm {
            epsilon: epsilon(n)?,
            ..InstanceNorm::default()
        },
    );
    let dims = x.dims_from(3)?;
    let image = if dims.len() == 4 {
        x
    } else {
        x.regroup(2..dims.len(), [1.into(), Dim::product(&dims[2..])])?
    };
    image
        .instance_normalization(Some(n.input(1)?), Some(n.input(2)?), options)?
        .reshape(dims)
}

fn group<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    n.ignore(&["stash_type"]);
    let (x, groups) = (n.x()?, Dim::from(n.count("num_groups", None)?));
    let dims = x.dims_from(2)?;
    let grouped = x
        .regroup(1..2, [groups.clone(), &dims[1] / groups])?
        .merge(2..dims.len() + 1)?;
    let y = grouped.layer_normalization(
        None,
        None,
        LayerNorm {
            axes: Some(vec![2]),
            epsilon: epsilon(n)?,
        },
    )?;
    // Before opset 21, the scale and the bias have one value for each group.
    let y = if n.opset < 21 { y } else { y.reshape(&dims)? };
    let parameter = |slot| n.input(slot)?.lying_along(1, y.rank());
    (y * parameter(1)? + parameter(2)?)?.reshape(dims)
}

fn root_mean_square<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    n.ignore(&["stash_type"]);
    let (x, scale) = (n.x()?, n.input(1)?);
    let axes = n.axis(-1, x.rank())?..x.rank();
    let rows = x.merge(axes.clone())?;
    if scale.dims() == x.dims()[axes.clone()] && scale.dtype() == x.dtype() {
        return rows
            .rms_norm(scale.merge(scale.axes())?, epsilon(n)?)?
            .reshape(x.dims());
    }
    let ones = x.scalar(1)?.expand([&rows.dims()[axes.start]])?;
    rows.rms_norm(ones, epsilon(n)?)?
        .reshape(x.dims())?
        .to(scale.dtype())?
        * scale
}

fn mean_variance<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let x = n.x()?;
    let axes: Vec<_> = n
        .ints("axes")?
        .unwrap_or(&[0, 2, 3])
        .iter()
        .map(Dim::from)
        .collect();
    let axes = if axes.is_empty() {
        x.axes().collect()
    } else {
        distinct_axes(&axes, x.rank())?
    };
    let ([mean, variance], epsilon) = (moments(x, &axes, true)?, n.float("epsilon", 1e-9)?);
    x.in_f32(|x| (x - mean)? / (variance.sqrt()? + epsilon))
}

fn unit_length<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let (axis, p) = (n.axis(-1, n.x()?.rank())?, n.int("p", 2)?);
    require!(p == 1 || p == 2, "p must be 1 or 2, not {p}");
    n.x()?.in_f32(|x| {
        let norm = if p == 1 {
            x.reduce_l1([axis], true)?
        } else {
            x.reduce_l2([axis], true)?
        };
        norm.equal(x.scalar(0)?)?.select(x, (x / norm)?)
    })
}

fn local_response<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let size = n.count("size", None)?;
    let (alpha, beta, bias) = (
        n.float("alpha", 1e-4)?,
        n.float("beta", 0.75)?,
        n.float("bias", 1.0)?,
    );
    n.x()?.in_f32(|x| {
        let dims = x.dims_from(2)?;
        let squares = (x * x)?.merge(2..dims.len())?.regroup(1..1, [1])?;
        let padded = squares.pad_axis(2, (size - 1) / 2, size / 2, PadMode::default())?;
        let mean = padded.average_pool2d(PoolOptions {
            window: Some([size, 1]),
            ..PoolOptions::default()
        })?;
        x / mean
            .reshape(dims)?
            .linear(alpha, bias)?
            .pow(x.scalar(beta)?)
    })
}
