//! The probes. Each departs from the safe forms in one way only.

use milane_mil::{
    Binary, Bounded, Builder, DType, Guarded, Op, Reduce, Tensor, Type, Unary, Var, Window,
};

use super::{
    Basic, Failure,
    trial::{Array, Shape, Trial, load},
    windows,
};
use crate::ane::{Feature, driver::Driver};

type Verdict = Result<(), Failure>;
type Built = milane_mil::Result<Var>;
pub(super) type Run = fn(&dyn Driver) -> Verdict;

/// The narrowest port that is safe everywhere.
const WIDTH: usize = 64;
const SMALL: Shape = [32, 1, WIDTH];

pub(super) const BASICS: [(Basic, Run); 4] = [
    (Basic::BlobConstant, blob_constant),
    (Basic::RowLayout, |d| transposed(d, [3, 96, WIDTH])),
    (Basic::PackedProduct, |d| {
        product(d, Array::noise([2, WIDTH, WIDTH], -1.0, 1.0))
    }),
    (Basic::CoreOps, core_ops),
];

pub(super) const FEATURES: [(Feature, Run); 33] = [
    (Feature::AnyWidth, |d| {
        transposed(d, [3, 17, 33]).and_then(|()| transposed(d, [5, 1, 32]))
    }),
    (Feature::SmallSurfaces, small_surfaces),
    (Feature::SeparateInputs, |d| three_inputs(d, true)),
    (Feature::UnequalInputs, |d| three_inputs(d, false)),
    (Feature::SeveralOutputs, |d| three_outputs(d, true)),
    (Feature::UnequalOutputs, |d| three_outputs(d, false)),
    (Feature::ConcatChannels, |d| concat(d, 1)),
    (Feature::ConcatHeight, |d| concat(d, 2)),
    (Feature::Procedures, procedures),
    (Feature::Rsqrt, |d| {
        positive(
            d,
            |b, x| b.guarded(Guarded::Rsqrt, x, 0.0),
            |x| x.powf(-0.5),
        )
    }),
    (Feature::Log, |d| {
        positive(d, |b, x| b.guarded(Guarded::Log, x, 0.0), f32::ln)
    }),
    (Feature::Inverse, |d| {
        positive(d, |b, x| b.guarded(Guarded::Inverse, x, 0.0), f32::recip)
    }),
    (Feature::Exp, |d| {
        signed(d, |b, x| b.unary(Unary::Exp, x), f32::exp)
    }),
    (Feature::Sqrt, |d| {
        positive(d, |b, x| b.unary(Unary::Sqrt, x), f32::sqrt)
    }),
    (Feature::Abs, |d| {
        signed(d, |b, x| b.unary(Unary::Abs, x), f32::abs)
    }),
    (Feature::Relu, |d| {
        signed(d, |b, x| b.unary(Unary::Relu, x), |x| x.max(0.0))
    }),
    (Feature::Silu, silu),
    (Feature::Gelu, |d| signed(d, Builder::gelu, gelu)),
    (Feature::Clip, |d| {
        signed(
            d,
            |b, x| b.bounded(Bounded::Clip, x, -0.5, 1.0),
            |x| x.clamp(-0.5, 1.0),
        )
    }),
    (Feature::Select, select),
    (Feature::ReduceMean, reduce_mean),
    (Feature::Tile, tile),
    (Feature::Pad, windows::pad),
    (Feature::Convolution, windows::convolution),
    (Feature::Pool, windows::pool),
    (Feature::Quantized, quantized),
    (Feature::AffineWeights, |d| int8_weights(d, false)),
    (Feature::BlockwiseWeights, |d| int8_weights(d, true)),
    (Feature::AnySoftmaxLength, softmax_of_96),
    (Feature::LongContraction, long_contraction),
    (Feature::LongAxes, |d| {
        elementwise(
            d,
            Array::noise([1, 1, 65536], -2.0, 2.0),
            |b, x| b.mul(x, 2.0),
            |x| 2.0 * x,
        )
    }),
    (Feature::SubnormalProducts, |d| {
        uniform_product(d, 2f32.powi(-8), 2f32.powi(-10))
    }),
    (Feature::OverflowIsInfinite, |d| {
        uniform_product(d, 64.0, f32::INFINITY)
    }),
];

fn elementwise(
    driver: &dyn Driver,
    x: Array,
    body: fn(&mut Builder, Var) -> Built,
    answer: fn(f32) -> f32,
) -> Verdict {
    let y = x.map(answer);
    Trial::new(x, y).run(driver, body)
}

fn signed(
    driver: &dyn Driver,
    body: fn(&mut Builder, Var) -> Built,
    answer: fn(f32) -> f32,
) -> Verdict {
    elementwise(driver, Array::noise(SMALL, -2.0, 2.0), body, answer)
}

fn positive(
    driver: &dyn Driver,
    body: fn(&mut Builder, Var) -> Built,
    answer: fn(f32) -> f32,
) -> Verdict {
    elementwise(driver, Array::noise(SMALL, 0.25, 8.0), body, answer)
}

/// The `tanh` form, which is within 0.0005 of the exact one.
fn gelu(x: f32) -> f32 {
    0.5 * x * (1.0 + (0.797_884_6 * (x + 0.044_715 * x.powi(3))).tanh())
}

/// Tight, so that an engine with a coarse sigmoid table keeps the `tanh` form.
fn silu(driver: &dyn Driver) -> Verdict {
    let x = Array::noise(SMALL, -1.0, 1.0);
    let y = x.map(|x| x / (1.0 + (-x).exp()));
    Trial {
        tolerance: 0.002,
        ..Trial::new(x, y)
    }
    .run(driver, |b, x| b.unary(Unary::Silu, x))
}

fn select(driver: &dyn Driver) -> Verdict {
    let body = |b: &mut Builder, x| {
        let (is_large, negated) = (b.binary(Binary::Greater, x, 0.5)?, b.mul(x, -1.0)?);
        b.select(is_large, x, negated)
    };
    signed(driver, body, |x| if x > 0.5 { x } else { -x })
}

fn small_surfaces(driver: &dyn Driver) -> Verdict {
    let x = Array::noise(SMALL, -2.0, 2.0);
    let y = x.map(|x| x + 1.0);
    Trial {
        min_bytes: 0,
        ..Trial::new(x, y)
    }
    .run(driver, |b, x| b.add(x, 1.0))
}

/// Swapping height and width fails under any wrong idea of the layout, even a consistent one.
fn transposed(driver: &dyn Driver, shape @ [channels, height, width]: Shape) -> Verdict {
    let x = Array::noise(shape, -2.0, 2.0);
    let y = Array::from_fn([channels, width, height], |[c, h, w]| x.at([c, w, h]));
    Trial::new(x, y).run(driver, |b, x| b.transpose(x, &[0, 1, 3, 2]))
}

/// A 1x1 convolution of [`SMALL`], with a weight that `constant` must give the values of `weight`.
fn convolution(
    driver: &dyn Driver,
    weight: &Array,
    constant: impl FnOnce(&mut Builder) -> Built,
) -> Verdict {
    let x = Array::noise(SMALL, -1.0, 1.0);
    let y = Array::from_fn(SMALL, |[o, _, w]| {
        (0..32)
            .map(|i| weight.at([0, o, i]) * x.at([i, 0, w]))
            .sum()
    });
    Trial::new(x, y).run(driver, |b, x| {
        let weight = constant(b)?;
        b.conv(x, weight, None, Window::default())
    })
}

fn blob_constant(driver: &dyn Driver) -> Verdict {
    let weight = Array::noise([1, 32, 32], -1.0, 1.0);
    convolution(driver, &weight, |b| {
        Ok(b.constant(Tensor::f16_from_f32([32, 32, 1, 1], &weight.values)?))
    })
}

fn int8_weights(driver: &dyn Driver, blockwise: bool) -> Verdict {
    let steps = Array::noise([1, 32, 32], -127.0, 127.0).map(f32::round);
    let scales: Vec<f32> = (0..32).map(|o| (32 + o) as f32 / 4096.0).collect();
    let weight = Array::from_fn([1, 32, 32], |place| steps.at(place) * scales[place[1]]);
    convolution(driver, &weight, |b| {
        let values = steps.values.iter().map(|&step| step.into());
        let data = Tensor::from_values(Type::new(DType::I8, [32, 32, 1, 1]), values)?;
        if blockwise {
            let scale = Tensor::f16_from_f32([32, 1, 1, 1], &scales)?;
            b.push(Op::BlockwiseShiftScale {
                data,
                scale,
                offset: None,
            })
        } else {
            b.affine_dequantize(data, Tensor::f16_from_f32([32], &scales)?, 0)
        }
    })
}

/// Two convolutions with int8 between them. The sums are whole steps, so that no rounding is in doubt.
fn quantized(driver: &dyn Driver) -> Verdict {
    let x = Array::noise(SMALL, -100.0, 100.0).map(|steps| steps.round() / 32.0);
    let y = x.map(|x| (2.0 * x).clamp(-4.0, 127.0 / 32.0) * 2.0);
    let doubling = Array::from_fn([1, 32, 32], |[_, o, i]| if o == i { 2.0 } else { 0.0 });
    Trial::new(x, y).run(driver, |b, x| {
        let weight = b.constant(Tensor::f16_from_f32([32, 32, 1, 1], &doubling.values)?);
        let doubled = b.conv(x, weight, None, Window::default())?;
        let steps = b.quantize(doubled, 1.0 / 32.0)?;
        let clamped = b.dequantize(steps, 1.0 / 32.0)?;
        b.conv(clamped, weight, None, Window::default())
    })
}

/// The first channel of `x` times the transpose of the second.
fn packed_product(b: &mut Builder, x: Var) -> Built {
    let (left, right) = (b.slice_axis(x, 1, 0, 1)?, b.slice_axis(x, 1, 1, 1)?);
    b.matmul(left, right, false, true)
}

fn product(driver: &dyn Driver, x: Array) -> Verdict {
    let entry = |[_, m, n]: Shape| (0..WIDTH).map(|k| x.at([0, m, k]) * x.at([1, n, k])).sum();
    let y = Array::from_fn([1, WIDTH, WIDTH], entry);
    Trial::new(x, y).run(driver, packed_product)
}

fn uniform_product(driver: &dyn Driver, value: f32, sum: f32) -> Verdict {
    let x = Array::from_fn([2, WIDTH, WIDTH], |_| value);
    Trial::new(x, Array::from_fn([1, WIDTH, WIDTH], |_| sum)).run(driver, packed_product)
}

/// A constant row times a tall input.
fn long_contraction(driver: &dyn Driver) -> Verdict {
    const TERMS: usize = 4096 + 1024;
    let (row, x) = (
        Array::noise([1, 1, TERMS], -1.0, 1.0),
        Array::noise([1, TERMS, WIDTH], -1.0, 1.0),
    );
    let entry = |[_, _, w]: Shape| (0..TERMS).map(|k| row.values[k] * x.at([0, k, w])).sum();
    let y = Array::from_fn([1, 1, WIDTH], entry);
    Trial::new(x, y).run(driver, |b, x| {
        let row = b.constant(Tensor::f16_from_f32([1, 1, 1, TERMS], &row.values)?);
        b.matmul(row, x, false, false)
    })
}

fn softmax_rows(x: &Array, shape @ [_, _, width]: Shape) -> Array {
    let sum = |c, h| (0..width).map(|w| x.at([c, h, w]).exp()).sum::<f32>();
    let sums = Array::from_fn([shape[0], shape[1], 1], |[c, h, _]| sum(c, h));
    Array::from_fn(shape, |[c, h, w]| {
        x.at([c, h, w]).exp() / sums.at([c, h, 0])
    })
}

fn softmax_of_96(driver: &dyn Driver) -> Verdict {
    let x = Array::noise([2, 8, 96], -2.0, 2.0);
    let y = softmax_rows(&x, [2, 8, 96]);
    Trial::new(x, y).run(driver, |b, x| b.softmax(x, 3))
}

/// `softmax(tanh(x) / sqrt(the sum of x * x over channels) * 8)`.
fn core_ops(driver: &dyn Driver) -> Verdict {
    let x = Array::noise(SMALL, -2.0, 2.0);
    let norms = Array::from_fn([1, 1, WIDTH], |[_, _, w]| {
        (0..32).map(|c| x.at([c, 0, w]).powi(2)).sum::<f32>().sqrt()
    });
    let scores = Array::from_fn(SMALL, |place| {
        8.0 * x.at(place).tanh() / norms.values[place[2]]
    });
    let trial = Trial {
        tolerance: 0.03,
        ..Trial::new(x, softmax_rows(&scores, SMALL))
    };
    trial.run(driver, |b, x| {
        let squares = b.mul(x, x)?;
        let sums = b.reduce(Reduce::Sum, squares, &[1], true)?;
        let (scale, squashed) = (b.binary(Binary::Pow, sums, -0.5)?, b.unary(Unary::Tanh, x)?);
        let scaled = b.mul(squashed, scale)?;
        let scores = b.mul(scaled, 8.0)?;
        b.softmax(scores, 3)
    })
}

fn reduce_mean(driver: &dyn Driver) -> Verdict {
    let x = Array::noise(SMALL, -1.0, 2.0);
    let y = Array::from_fn([1, 1, WIDTH], |[_, _, w]| {
        (0..32).map(|c| x.at([c, 0, w]) / 32.0).sum()
    });
    Trial::new(x, y).run(driver, |b, x| b.reduce(Reduce::Mean, x, &[1], true))
}

fn tile(driver: &dyn Driver) -> Verdict {
    let x = Array::noise(SMALL, -2.0, 2.0);
    let y = Array::from_fn([64, 3, WIDTH], |[c, _, w]| x.at([c % 32, 0, w]));
    Trial::new(x, y).run(driver, |b, x| b.tile(x, &[1, 2, 3, 1]))
}

/// `x` followed by `-x`, along the MIL axis `axis`.
fn concat(driver: &dyn Driver, axis: usize) -> Verdict {
    let (x, mut joined) = (Array::noise([8, 8, WIDTH], -2.0, 2.0), [8, 8, WIDTH]);
    joined[axis - 1] = 16;
    let y = Array::from_fn(joined, |[c, h, w]| {
        x.at([c % 8, h % 8, w]) * if c.max(h) < 8 { 1.0 } else { -1.0 }
    });
    Trial::new(x, y).run(driver, |b, x| {
        let negated = b.mul(x, -1.0)?;
        b.concat(&[x, negated], axis)
    })
}

/// Channel counts whose surfaces differ in size, in neither rising nor falling order.
const UNEQUAL: [usize; 3] = [640, 768, 512];

/// Weighs the last channels of each input differently, so that a swap or a short read shows.
fn three_inputs(driver: &dyn Driver, equal_sizes: bool) -> Verdict {
    let weights = [1.0, -2.0, 4.0];
    let inputs = UNEQUAL.map(|channels| Array::noise([channels, 1, WIDTH], -1.0, 1.0));
    let term = |i: usize, c, w| weights[i] * inputs[i].at([UNEQUAL[i] - 32 + c, 0, w]);
    let y = Array::from_fn(SMALL, |[c, _, w]| (0..3).map(|i| term(i, c, w)).sum());
    Trial {
        equal_sizes,
        ..Trial::several(inputs.into(), vec![y])
    }
    .run_several(driver, |b, inputs| {
        let mut term = |i: usize| {
            let tail = b.slice_axis(inputs[i], 1, UNEQUAL[i] - 32, 32)?;
            b.mul(tail, weights[i])
        };
        let terms = [term(0)?, term(1)?, term(2)?];
        let sum = b.add(terms[0], terms[1])?;
        Ok(vec![b.add(sum, terms[2])?])
    })
}

fn three_outputs(driver: &dyn Driver, equal_sizes: bool) -> Verdict {
    let x = Array::noise([768, 1, WIDTH], -1.0, 1.0);
    let outputs = || UNEQUAL.into_iter().zip([1.0, 2.0, 3.0]);
    let expected = outputs()
        .map(|(channels, shift)| Array::from_fn([channels, 1, WIDTH], |place| x.at(place) + shift));
    let expected = expected.collect();
    Trial {
        equal_sizes,
        ..Trial::several(vec![x], expected)
    }
    .run_several(driver, |b, inputs| {
        let output = |(channels, shift)| {
            let head = b.slice_axis(inputs[0], 1, 0, channels)?;
            b.add(head, shift)
        };
        outputs().map(output).collect()
    })
}

fn procedures(driver: &dyn Driver) -> Verdict {
    let x = Array::noise(SMALL, -2.0, 2.0);
    let [doubled, tripled] = [2.0, 3.0].map(|factor| Trial::new(x.clone(), x.map(|x| x * factor)));
    let functions = vec![
        doubled.function("main", 0, |b, x| Ok(vec![b.mul(x[0], 2.0)?]))?,
        tripled.function("second", 1, |b, x| Ok(vec![b.mul(x[0], 3.0)?]))?,
    ];
    let program = load(driver, functions)?;
    tripled.check(&*program, "second", 1)?;
    doubled.check(&*program, "main", 0)
}
