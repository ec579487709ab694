use bytemuck::{cast_slice, cast_slice_mut};
use fastrand::Rng;

use super::*;
use crate::{
    Aligned, Element, Isa, Matrix, Pool, View,
    matmul::{Activation, Epilogue, Precision, Residual},
};

/// Small integers, whose sums every precision computes exactly.
fn integers(rng: &mut Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| rng.i8(-3..=3).into()).collect()
}

fn random_window(rng: &mut Rng) -> Window {
    let (size, stride, dilation) = (
        rng.usize(1..5),
        [1, 1, 2, 5][rng.usize(..4)],
        [1, 1, 1, 3][rng.usize(..4)],
    );
    let (input, pad) = (rng.usize(1..20), [0, 0, 1, 4, -1][rng.usize(..5)]);
    Window {
        input,
        output: rng.usize(1..input / stride + 3),
        size,
        stride,
        dilation,
        pad,
    }
}

/// For each output pixel, the numbers of its taps that lie inside, with their input pixels.
fn windows(
    images: usize,
    [down, across]: [Window; 2],
) -> impl Iterator<Item = Vec<(usize, usize)>> {
    let inside = |window: Window, at: usize, tap: usize| {
        let source = (at * window.stride + tap * window.dilation).checked_add_signed(-window.pad);
        source.filter(|&source| source < window.input)
    };
    (0..images * down.output * across.output).map(move |pixel| {
        let (image, y, x) = (
            pixel / across.output / down.output,
            pixel / across.output % down.output,
            pixel % across.output,
        );
        let tap = |tap: usize| {
            let (y, x) = (
                inside(down, y, tap / across.size)?,
                inside(across, x, tap % across.size)?,
            );
            Some((tap, (image * down.input + y) * across.input + x))
        };
        (0..down.size * across.size).filter_map(tap).collect()
    })
}

/// Checks one convolution against plain loops, and gives its method.
fn check_convolution(
    rng: &mut Rng,
    pool: &Pool,
    shape: ConvShape,
    precision: Precision,
) -> &'static str {
    let ConvShape {
        images,
        groups,
        inputs,
        outputs,
        windows: [down, across],
    } = shape;
    let (channels, taps) = (groups * outputs, down.size * across.size);
    let x = integers(rng, images * down.input * across.input * groups * inputs);
    let (filter, bias, mut residual) = (
        integers(rng, channels * inputs * taps),
        integers(rng, channels),
        integers(rng, shape.pixels() * channels),
    );
    let oihw =
        View::dense(&[groups, outputs, inputs, down.size, across.size]).permuted(&[0, 1, 3, 4, 2]);
    let view = match rng.usize(..4) {
        0 => View::dense(&[groups, outputs, down.size, across.size, inputs]),
        1 => oihw.sliced(1, outputs - 1, -1),
        _ => oihw,
    };
    let weight = |channel: usize, tap: usize, input: usize| {
        let index = [
            channel / outputs,
            channel % outputs,
            tap / across.size,
            tap % across.size,
            input,
        ];
        let steps = index.iter().zip(&view.strides);
        filter[steps.fold(view.offset, |at, (&index, stride)| {
            at.wrapping_add_signed(index as isize * stride)
        })]
    };
    let convolution = Convolution::new(shape, Element::F32, &view, precision, true).unwrap();
    let (mut prepared, mut out) = (
        Aligned::zeroed(convolution.prepared_bytes()),
        vec![f32::NAN; residual.len()],
    );
    convolution.prepare(pool, &filter, &mut prepared);
    let adds = rng.bool();
    if !adds {
        residual.fill(0.0);
    }
    let epilogue = Epilogue {
        bias: Some(&bias),
        residual: match adds {
            true => Residual::Matrix(Matrix::new(&residual[..], shape.pixels(), channels)),
            false => Residual::None,
        },
        activation: Activation::Clamp {
            min: -20.0,
            max: f32::INFINITY,
        },
        ..Epilogue::default()
    };
    convolution.run(
        pool,
        x[..].into(),
        &prepared,
        &epilogue,
        (&mut out[..]).into(),
    );

    let tolerance = if convolution.method() == "Winograd" {
        2e-3
    } else {
        0.0
    };
    for (pixel, window) in windows(images, shape.windows).enumerate() {
        for channel in 0..channels {
            let mut sum = bias[channel] + residual[pixel * channels + channel];
            for (&(tap, source), input) in window
                .iter()
                .flat_map(|tap| (0..inputs).map(move |input| (tap, input)))
            {
                sum += x[(source * groups + channel / outputs) * inputs + input]
                    * weight(channel, tap, input);
            }
            let actual = out[pixel * channels + channel];
            assert!(
                (actual - sum.max(-20.0)).abs() <= tolerance,
                "{actual} is not {sum} at {pixel}, {channel}: {shape:?} {precision:?}"
            );
        }
    }
    convolution.method()
}

#[test]
fn convolutions_match_plain_loops() {
    let (mut rng, pool) = (Rng::with_seed(6), Pool::new(3));
    for isa in Isa::available().flat_map(|isa| [isa; 120]) {
        let [groups, inputs, outputs] = match rng.usize(..3) {
            0 => [rng.usize(1..90), 1, 1],
            1 => [rng.usize(2..8), rng.usize(1..5), rng.usize(1..5)],
            _ => [1, rng.usize(1..20), rng.usize(1..70)],
        };
        let shape = ConvShape {
            images: rng.usize(1..3),
            groups,
            inputs,
            outputs,
            windows: [(); 2].map(|()| random_window(&mut rng)),
        };
        let precision = if rng.bool() {
            Precision::F32
        } else {
            Precision::Bf16
        };
        isa.scope(|| check_convolution(&mut rng, &pool, shape, precision));
    }
}

#[test]
fn square_depthwise_filters_match_plain_loops() {
    let (mut rng, pool) = (Rng::with_seed(7), Pool::new(3));
    for isa in Isa::available().flat_map(|isa| [isa; 40]) {
        let (size, stride) = ([3, 5, 7][rng.usize(..3)], rng.usize(1..3));
        let window = |rng: &mut Rng| Window {
            size,
            stride,
            ..random_window(rng)
        };
        let shape = ConvShape {
            images: rng.usize(1..3),
            groups: 16 * rng.usize(1..4),
            inputs: 1,
            outputs: 1,
            windows: [
                window(&mut rng),
                Window {
                    dilation: 1,
                    ..window(&mut rng)
                },
            ],
        };
        isa.scope(|| check_convolution(&mut rng, &pool, shape, Precision::F32));
    }
}

fn same(input: usize) -> Window {
    Window {
        input,
        output: input,
        size: 3,
        stride: 1,
        dilation: 1,
        pad: 1,
    }
}

#[test]
fn winograd_matches_plain_loops() {
    let (mut rng, pool) = (Rng::with_seed(7), Pool::new(2));
    for (isa, (images, side)) in Isa::available().flat_map(|isa| [(isa, (1, 14)), (isa, (2, 23))]) {
        let shape = ConvShape {
            images,
            groups: 1,
            inputs: 32,
            outputs: 48,
            windows: [same(side), same(side + 1)],
        };
        assert_eq!(
            isa.scope(|| check_convolution(&mut rng, &pool, shape, Precision::F32)),
            "Winograd"
        );
    }
}

#[test]
fn large_images_and_vast_padding_go_in_bounded_bands() {
    let (mut rng, pool) = (Rng::with_seed(8), Pool::new(2));
    let vast = Window {
        input: 2,
        output: 3,
        size: 2,
        stride: 1 << 30,
        dilation: 1,
        pad: 1 << 30,
    };
    for (images, windows) in [
        (2, [same(300), same(250)]),
        (9, [same(90), same(90)]),
        (1, [vast; 2]),
    ] {
        check_convolution(
            &mut rng,
            &pool,
            ConvShape {
                images,
                groups: 1,
                inputs: 16,
                outputs: 2,
                windows,
            },
            Precision::F32,
        );
    }
}

#[test]
fn pooling_matches_plain_loops() {
    let (mut rng, pool) = (Rng::with_seed(9), Pool::new(3));
    for isa in Isa::available().flat_map(|isa| [isa; 150]) {
        let statistic = [Statistic::Average, Statistic::L2, Statistic::Max][rng.usize(..3)];
        let (channels, sides) = (
            [1, 1, 3, 40][rng.usize(..4)],
            [(); 2].map(|()| random_window(&mut rng)),
        );
        let pooling = Pooling {
            statistic,
            element: Element::F32,
            channels,
            windows: sides,
        };
        let x = integers(&mut rng, 2 * sides[0].input * sides[1].input * channels);
        let mut out = vec![f32::NAN; 2 * sides[0].output * sides[1].output * channels];
        isa.scope(|| pooling.run(&pool, cast_slice(&x), cast_slice_mut(&mut out)));
        for (window, pixel) in windows(2, sides).zip(out.chunks(channels)) {
            for (channel, &actual) in pixel.iter().enumerate() {
                let values = window
                    .iter()
                    .map(|(_, source)| x[source * channels + channel]);
                let expected = match statistic {
                    Statistic::Average => values.sum::<f32>() / window.len().max(1) as f32,
                    Statistic::L2 => values.map(|x| x * x).sum::<f32>().sqrt(),
                    Statistic::Max => values.reduce(f32::max).unwrap_or(0.0),
                };
                assert_eq!(actual, expected, "{pooling:?}");
            }
        }
    }
}
