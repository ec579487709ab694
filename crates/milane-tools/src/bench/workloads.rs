//! Graphs whose answers are known. The data is dense but repeats, so that plain loops give every
//! element of the answer quickly.

use milane::ops::Conv2d;
use milane::{Array, Builder, DataType, Format, Graph, Operand, Precision, Role, Type, bf16};

use super::Result;

/// Primes, so that a wrong stride shows.
const INPUT_PERIOD: usize = 7;
const WEIGHT_PERIOD: usize = 13;

pub(super) struct Workload {
    pub graph: Graph,
    /// For the graph's ports, in order.
    pub inputs: Vec<Array>,
    pub expected: Vec<f32>,
    /// How many times in a row values are rounded, which the tolerance grows with.
    pub depth: usize,
    pub is_int8: bool,
    pub work: Work,
}

/// What one run does, for the rate that it is measured by.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Work {
    pub flops: Option<u64>,
    pub bytes: Option<u64>,
    pub tokens: Option<usize>,
    pub working_set: Option<u64>,
}

pub(super) fn format(precision: Precision) -> Format {
    match precision {
        Precision::F32 => Format::F32,
        Precision::Bf16 => Format::Bf16,
        Precision::F16 => Format::F16,
        Precision::Int8 => Format::Int8,
    }
}

/// Numbers within ±1 that every float type holds exactly.
fn random(seed: u64, count: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..count)
        .map(|_| f32::from(rng.i8(-64..=64)) / 64.0)
        .collect()
}

/// A matrix whose rows go through those of `pattern` again and again.
fn repeating(pattern: &[f32], [rows, columns]: [usize; 2]) -> Result<Array> {
    let pattern: Vec<bf16> = pattern.iter().map(|&it| bf16::from_f32(it)).collect();
    let mut values = pattern.repeat((rows * columns).div_ceil(pattern.len()));
    values.truncate(rows * columns);
    Ok(Array::new(&[rows, columns], values)?)
}

impl Workload {
    /// `x[m, k] · w[n, k]ᵀ`, with the weight as an input, as in training.
    pub fn product([m, k, n]: [usize; 3], format: Format) -> Result<Self> {
        let builder = Builder::new();
        let x = builder.input_as("x", Type::f32([m, k]), Role::Activation)?;
        let w = builder.input_as(
            "w",
            Type::f32([n, k]),
            Role::Weight {
                format,
                transposed_too: false,
            },
        )?;
        let graph = builder.build_as([("y", x.matmul_transposed(w)?, Role::Activation)])?;

        let (x, w) = (random(1, INPUT_PERIOD * k), random(2, WEIGHT_PERIOD * k));
        let answer = |x: &[f32]| {
            let dots: Vec<f32> = w
                .chunks(k)
                .map(|w| x.iter().zip(w).map(|(a, b)| a * b).sum())
                .collect();
            dots.into_iter().cycle().take(n)
        };
        let mut expected = x
            .chunks(k)
            .take(m)
            .flat_map(answer)
            .collect::<Vec<_>>()
            .repeat(m.div_ceil(INPUT_PERIOD));
        expected.truncate(m * n);
        Ok(Self {
            graph,
            inputs: vec![repeating(&x, [m, k])?, repeating(&w, [n, k])?],
            expected,
            depth: 1,
            is_int8: format == Format::Int8,
            work: Work {
                flops: Some(2 * (m * k * n) as u64),
                ..Work::default()
            },
        })
    }

    /// A product of few rows, whose time is that of reading a weight of nearly `bytes`. The
    /// Neural Engine reads slowly when each core's share is whole mebibytes.
    pub fn streaming(rows: usize, bytes: usize, format: Format) -> Result<Self> {
        let size = match format {
            Format::F32 => 4,
            Format::Bf16 | Format::F16 => 2,
            Format::Int8 | Format::Int4 => 1,
        };
        // As near square as it can be, since no axis may be very long.
        let k = 1 << ((bytes / size).ilog2() / 2).min(if rows > 1 { 12 } else { 11 });
        let n = bytes / size / k / 16 * 15;
        let bytes = Some((k * n * size) as u64);
        let work = Work {
            bytes,
            working_set: bytes,
            ..Work::default()
        };
        Ok(Self {
            work,
            ..Self::product([rows, k, n], format)?
        })
    }

    /// 1×1 convolutions with constant weights. Each is a Hadamard matrix with random signs, which
    /// keeps the activations' size however deep the chain is. `channels` is a power of two.
    pub fn chain(
        layers: usize,
        channels: usize,
        side: usize,
        int8: bool,
        seed: u64,
    ) -> Result<Self> {
        let scale = bf16::from_f32((channels as f32).sqrt().recip()).to_f32();
        let (shape, pixels) = ([1, channels, side, side], side * side);
        let mut samples = random(3, INPUT_PERIOD * channels);
        let image = |samples: &[f32]| -> Vec<f32> {
            let plane = |channel| {
                (0..pixels).map(move |at| samples[at % INPUT_PERIOD * channels + channel])
            };
            (0..channels).flat_map(plane).collect()
        };
        let input = Array::new(&shape, image(&samples))?;

        let (builder, mut rng) = (Builder::new(), fastrand::Rng::with_seed(seed));
        let mut x = builder.input_as("x", Type::f32(shape), Role::Activation)?;
        for _ in 0..layers {
            let signs: Vec<i8> = (0..channels)
                .map(|_| if rng.bool() { 1 } else { -1 })
                .collect();
            let weight = hadamard(&signs);
            let filter_shape = [channels, channels, 1, 1];
            let filter = if int8 {
                // Activations stay within four deviations, and the input's is 0.58.
                x = dequantize(
                    &builder,
                    x.quantize_linear(
                        spread(&builder, DataType::F32, STEP)?,
                        spread(&builder, DataType::I8, 0.0)?,
                    )?,
                    STEP,
                )?;
                dequantize(
                    &builder,
                    builder.constant(Array::new(&filter_shape, weight)?)?,
                    scale,
                )?
            } else {
                builder.constant(Array::new(
                    &filter_shape,
                    weight.into_iter().map(|it| f32::from(it) * scale).collect(),
                )?)?
            };
            x = x.conv2d(filter, None, Conv2d::default())?;
            samples
                .chunks_mut(channels)
                .for_each(|it| transform(it, &signs, scale));
        }
        Ok(Self {
            graph: builder.build_as([("y", x, Role::Activation)])?,
            inputs: vec![input],
            expected: image(&samples),
            depth: layers,
            is_int8: int8,
            work: Work {
                flops: Some(2 * (layers * channels * channels * pixels) as u64),
                working_set: Some(2 * (channels * pixels) as u64),
                ..Work::default()
            },
        })
    }
}

/// The distance between two int8 activations.
const STEP: f32 = 5.0 / 256.0;

/// One value for a whole image.
fn spread(builder: &Builder, dtype: DataType, value: f32) -> milane::Result<Operand<'_>> {
    builder.constant(Array::scalar(dtype, f64::from(value)).reshape(&[1; 4])?)
}

fn dequantize<'a>(
    builder: &'a Builder,
    integers: Operand<'a>,
    scale: f32,
) -> milane::Result<Operand<'a>> {
    integers.dequantize_linear(
        spread(builder, DataType::F32, scale)?,
        spread(builder, DataType::I8, 0.0)?,
    )
}

/// Sylvester's matrix, with each column multiplied by its sign.
fn hadamard(signs: &[i8]) -> Vec<i8> {
    let size = signs.len();
    let mut matrix = signs.to_vec();
    for bit in (0..size.ilog2()).map(|it| 1 << it) {
        let start = matrix.len();
        matrix.extend_from_within(..);
        for run in matrix[start..].chunks_mut(bit).skip(1).step_by(2) {
            run.iter_mut().for_each(|it| *it = -*it);
        }
    }
    matrix
}

/// Multiplies by that matrix and by `scale`, with the fast Walsh-Hadamard transform.
fn transform(values: &mut [f32], signs: &[i8], scale: f32) {
    values
        .iter_mut()
        .zip(signs)
        .for_each(|(it, &sign)| *it *= f32::from(sign) * scale);
    for half in (0..values.len().ilog2()).map(|it| 1 << it) {
        for block in values.chunks_mut(2 * half) {
            let (low, high) = block.split_at_mut(half);
            low.iter_mut()
                .zip(high)
                .for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
    }
}

#[cfg(test)]
mod tests {
    use milane::{Context, Device, Options};

    use super::*;

    #[test]
    #[ignore = "compiles the full sizes"]
    fn slow_the_neural_engine_takes_all_of_the_largest_workloads() {
        let context = Context::new(Options {
            precision: Precision::F16,
            ..Device::AneSim.into()
        })
        .unwrap();
        for workload in [
            Workload::product([2048; 3], Format::F16),
            Workload::streaming(64, 1 << 27, Format::F16),
            Workload::chain(128, 512, 64, false, 0),
            Workload::chain(64, 512, 64, true, 0),
            Workload::chain(8, 512, 192, false, 0),
        ] {
            let explanation = context
                .build(&workload.unwrap().graph)
                .unwrap()
                .explain(&[])
                .unwrap();
            assert!(
                explanation.is_all_on_device() && explanation.pieces.len() == 1,
                "{explanation}"
            );
        }
    }
}
