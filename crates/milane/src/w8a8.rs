//! Rewrites linear layers to int8 weights and int8 activations.
//!
//! A language model's activations have a few channels far larger than the rest, which would take
//! all of int8's steps. The largest stay in floats, as in LLM.int8 (Dettmers et al., 2022), and the
//! others share their range with the weight, as in SmoothQuant (Xiao et al., 2023). Each row is
//! then scaled by its own maximum, so a sample that missed some value clips nothing.

use std::collections::HashMap;

use milane_graph::ops::MatMul;
use milane_graph::{Node, Site};

use crate::{Array, Builder, Context, DataType, Graph, Op, Operand, Result, Value};

/// Smaller layers, such as an adapter's, gain nothing.
const LEAST_WIDTH: usize = 32;
/// A channel is an outlier if it is this many times the median, after smoothing.
const OUTLIER_RATIO: f32 = 2.5;
/// At most one channel in this many is.
const OUTLIER_SHARE: usize = 32;
/// The least maximum that counts, which float16 can still divide by.
const TINY: f32 = 1.0 / 4096.0;
/// The most that a sum of products of steps may reach, with room below float16's limit.
const LARGEST_SUM: f32 = 8192.0;

/// The int8 forms of a model's linear layers.
///
/// A layer is a product with a constant matrix, and is known by that matrix's memory. So one
/// calibration serves every graph that is built from the same arrays.
///
/// ```
/// use milane::{Array, Builder, Context, Device, Difference, Type, W8a8};
///
/// let wave = |count: usize| (0..count).map(|at| (at as f32).sin()).collect::<Vec<_>>();
/// let builder = Builder::new();
/// let weight = builder.constant(Array::new(&[48, 64], wave(48 * 64))?)?;
/// let y = builder.input("x", Type::f32([8, 64]))?.matmul_transposed(weight)?;
/// let graph = builder.build([("y", y)])?;
///
/// let (cpu, x) = (Context::new(Device::Cpu)?, Array::new(&[8, 64], wave(8 * 64))?);
/// let int8 = W8a8::calibrate(&cpu, &graph, &[&[("x", &x)]])?.rewrite(&graph)?;
/// let [before, after] = [graph, int8].map(|it| cpu.build(&it)?.compute(&[("x", &x)]));
/// assert!(Difference::between(&after?[0], &before?[0]).relative < 0.01);
/// # Ok::<(), milane::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct W8a8 {
    layers: HashMap<Key, Layer>,
}

/// The address of a weight, its inputs, and whether it holds `[outputs, inputs]`.
type Key = (usize, usize, bool);

#[derive(Clone, Debug)]
struct Layer {
    /// Keeps the address in use.
    _weight: Array,
    /// `[inputs]`: what each channel is multiplied by, which is 0 for an outlier.
    smoothing: Array,
    /// `int8[outputs, inputs]`, with each row's largest at 127.
    steps: Array,
    /// `[outputs]`: the value of 127 steps.
    peaks: Array,
    /// `[outliers, inputs]`, which picks them, and their weights `[outputs, outliers]`.
    outliers: Option<[Array; 2]>,
}

/// The key and the weight of a linear layer.
fn linear<'g>(graph: &'g Graph, node: &Node) -> Option<(Key, &'g Array)> {
    let Op::MatMul(MatMul {
        transpose_a: false,
        transpose_b,
    }) = node.op
    else {
        return None;
    };
    let weight = graph.constant(node.input(1))?;
    let sizes = weight.ty().sizes();
    let is_large = sizes.len() == 2 && sizes.iter().all(|&size| size >= LEAST_WIDTH);
    is_large.then(|| {
        (
            (
                weight.bytes().as_ptr().addr(),
                sizes[usize::from(transpose_b)],
                transpose_b,
            ),
            weight,
        )
    })
}

impl W8a8 {
    /// Runs a graph with no state on each of `samples`, and quantizes the layers that it has.
    pub fn calibrate(
        context: &Context,
        graph: &Graph,
        samples: &[&[(&str, &Array)]],
    ) -> Result<Self> {
        let layers: Vec<_> = graph
            .nodes()
            .iter()
            .filter_map(|node| Some((linear(graph, node)?, node.input(0))))
            .collect();
        if layers.is_empty() {
            return Ok(Self::default());
        }
        let observer =
            context.build_exact(&observer(graph, layers.iter().map(|layer| layer.1))?)?;
        let mut ranges = HashMap::<Key, Vec<f32>>::new();
        for sample in samples {
            for (((key, _), _), seen) in layers.iter().zip(observer.compute(sample)?) {
                let range = ranges.entry(*key).or_insert_with(|| vec![TINY; key.1]);
                range
                    .iter_mut()
                    .zip(seen.values::<f32>()?)
                    .for_each(|(range, &seen)| *range = range.max(seen));
            }
        }
        drop(observer);
        let mut quantized = Self::default();
        for ((key, weight), _) in layers {
            if let Some(range) = ranges.remove(&key) {
                quantized
                    .layers
                    .insert(key, Layer::new(context, weight, key.2, &range)?);
            }
        }
        Ok(quantized)
    }

    /// `graph` with each calibrated layer in int8. The others stay as they are.
    pub fn rewrite(&self, graph: &Graph) -> Result<Graph> {
        graph.rewrite(|site| {
            let layer = linear(graph, site.node).and_then(|(key, _)| self.layers.get(&key));
            layer.map(|layer| Ok(vec![layer.apply(site)?])).transpose()
        })
    }
}

/// A graph whose outputs are the largest magnitude in each channel of `values`.
fn observer(graph: &Graph, values: impl Iterator<Item = Value>) -> Result<Graph> {
    let builder = Builder::allowing_empty_tensors();
    let copies = crate::copy::copy_nodes(&builder, graph, graph.nodes().len())?;
    let range = |(index, value): (usize, Value)| {
        let x = copies[&value].cast(DataType::F32)?;
        Ok((
            index.to_string(),
            x.abs()?.reduce_max(0..x.rank() - 1, false)?,
        ))
    };
    builder.build(values.enumerate().map(range).collect::<Result<Vec<_>>>()?)
}

/// Computes `outputs` of a weight, which it is given as `float32[outputs, inputs]`.
fn of_weight(
    context: &Context,
    weight: &Array,
    is_transposed: bool,
    outputs: impl for<'b> Fn(Operand<'b>) -> Result<Vec<Operand<'b>>>,
) -> Result<Vec<Array>> {
    let builder = Builder::new();
    let matrix = builder
        .input("weight", weight.ty().clone())?
        .cast(DataType::F32)?;
    let results = outputs(if is_transposed {
        matrix
    } else {
        matrix.transpose([1, 0])?
    })?;
    let graph = builder.build(
        results
            .into_iter()
            .enumerate()
            .map(|(index, result)| (index.to_string(), result)),
    )?;
    context.build_exact(&graph)?.compute(&[("weight", weight)])
}

impl Layer {
    /// `range` has the largest magnitude seen in each input channel.
    fn new(context: &Context, weight: &Array, is_transposed: bool, range: &[f32]) -> Result<Self> {
        let columns = of_weight(context, weight, is_transposed, |matrix| {
            Ok(vec![matrix.abs()?.reduce_max([0], false)?])
        })?;
        let columns = columns[0]
            .values::<f32>()?
            .iter()
            .map(|column| column.max(TINY));
        // With `x / s` and `W * s`, a channel's maximum is the same on both sides.
        let (mut shares, smoothed): (Vec<f32>, Vec<f32>) = range
            .iter()
            .zip(columns)
            .map(|(x, w)| ((x / w).sqrt(), (x * w).sqrt()))
            .unzip();
        let inputs = range.len();
        let mut order: Vec<usize> = (0..inputs).collect();
        order.sort_by(|&a, &b| smoothed[b].total_cmp(&smoothed[a]));
        let limit = OUTLIER_RATIO * smoothed[order[inputs / 2]];
        let outliers: Vec<usize> = order
            .into_iter()
            .take(inputs / OUTLIER_SHARE)
            .take_while(|&channel| smoothed[channel] > limit)
            .collect();
        outliers.iter().for_each(|&channel| shares[channel] = 0.0);
        let smoothing = shares
            .iter()
            .map(|&share| if share == 0.0 { 0.0 } else { share.recip() });
        let smoothing = Array::new(&[inputs], smoothing.collect())?;

        let count = outliers.len();
        let picks = (0..count * inputs).map(|at| f32::from(outliers[at / inputs] == at % inputs));
        let picks = Array::new(&[count, inputs], picks.collect())?;
        let ids = Array::new(
            &[count],
            outliers.iter().map(|&channel| channel as i32).collect(),
        )?;
        let shares = Array::new(&[inputs], shares)?;
        let mut arrays = of_weight(context, weight, is_transposed, |matrix| {
            let builder = matrix.builder();
            let scaled = (matrix * builder.constant(shares.clone())?)?;
            let peaks = scaled
                .abs()?
                .reduce_max([1], true)?
                .max(matrix.scalar(TINY)?)?;
            let steps = (scaled * (127.0 / peaks)?)?
                .round_even()?
                .cast(DataType::I8)?;
            let kept = (count > 0)
                .then(|| matrix.gather(builder.constant(ids.clone())?, 1))
                .transpose()?;
            Ok([steps, peaks.reshape([&matrix.dims()[0]])?]
                .into_iter()
                .chain(kept)
                .collect())
        })?;
        let outliers = arrays.drain(2..).next().map(|kept| [picks, kept]);
        Ok(Self {
            _weight: weight.clone(),
            smoothing,
            steps: arrays[0].clone(),
            peaks: arrays[1].clone(),
            outliers,
        })
    }

    fn apply<'b>(&self, site: &Site<'_, 'b>) -> Result<Operand<'b>> {
        let (builder, x) = (site.builder, site.input(0));
        let constant = |data: &Array| builder.constant(data.clone())?.cast(x.dtype());
        let uniform = |rank: usize, scale: f32| -> Result<_> {
            let one = |value: Array| builder.constant(value.reshape(&vec![1; rank])?);
            Ok((
                one(Array::scalar(x.dtype(), scale))?,
                one(Array::scalar(DataType::I8, 0))?,
            ))
        };
        // Steps are a power of two, as large as lets no sum overflow, so that no product underflows.
        let inputs = self.smoothing.ty().count() as f32;
        let step = ((LARGEST_SUM / inputs).log2().floor().exp2() / 128.0).min(0.125);

        let smooth = (x * constant(&self.smoothing)?)?;
        let unit = (smooth
            .abs()?
            .reduce_max([x.rank() - 1], true)?
            .max(x.scalar(8.0 * TINY)?)?
            / f64::from(127.0 * step))?;
        let (scale, zero) = uniform(x.rank(), step)?;
        let rows = (smooth / unit)?
            .quantize_linear(scale, zero)?
            .dequantize_linear(scale, zero)?;
        let (scale, zero) = uniform(2, 1.0 / 128.0)?;
        let weight = builder
            .constant(self.steps.clone())?
            .dequantize_linear(scale, zero)?;
        let y =
            (rows.matmul_transposed(weight)? * (constant(&self.peaks)? * (128.0 / 127.0))? * unit)?;
        match &self.outliers {
            Some([picks, kept]) => {
                y + x
                    .matmul_transposed(constant(picks)?)?
                    .matmul_transposed(constant(kept)?)
            }
            None => Ok(y),
        }
    }
}
