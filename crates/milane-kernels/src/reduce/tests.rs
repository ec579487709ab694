use bytemuck::{cast_slice, cast_slice_mut};

use super::*;
use crate::{Element, Isa, Pool, convert};

fn random_shape(rng: &mut fastrand::Rng, rank: usize) -> Vec<usize> {
    let mut shape: Vec<usize> = (0..rank).map(|_| rng.usize(1..6)).collect();
    if rank > 0 {
        shape[rng.usize(..rank)] = [7, 70, 2100, 40_000][rng.usize(..if rank < 3 { 4 } else { 3 })];
    }
    shape
}

/// The inputs of each output of a reduction, in order.
fn groups(values: &[f32], shape: &[usize], axes: &[usize]) -> Vec<Vec<f64>> {
    let kept = |axis: &usize| !axes.contains(axis);
    let mut groups = vec![
        Vec::new();
        (0..shape.len())
            .filter(kept)
            .map(|axis| shape[axis])
            .product()
    ];
    for (flat, &x) in values.iter().enumerate() {
        let index = |axis: usize| flat / Along::new(shape, axis).inner % shape[axis];
        groups[(0..shape.len())
            .filter(kept)
            .fold(0, |at, axis| at * shape[axis] + index(axis))]
        .push(x.into());
    }
    groups
}

/// Runs a kernel on `values` stored as `element`, and gives `count` results stored as `result`.
fn through(
    values: &[f32],
    element: Element,
    count: usize,
    result: Element,
    kernel: impl Fn(&[u8], &mut [u8]),
) -> Vec<f32> {
    let (mut source, mut target, mut out) = (
        vec![0_u64; values.len()],
        vec![7_u64; count],
        vec![0.0; count],
    );
    convert(
        values.len(),
        Element::F32,
        cast_slice(values),
        element,
        cast_slice_mut(&mut source),
    );
    kernel(cast_slice(&source), cast_slice_mut(&mut target));
    convert(
        count,
        result,
        cast_slice(&target),
        Element::F32,
        cast_slice_mut(&mut out),
    );
    out
}

fn assert_close(
    actual: &[f32],
    expected: impl Iterator<Item = f64>,
    context: impl std::fmt::Debug,
) {
    for (&actual, expected) in actual.iter().zip(expected) {
        assert!(
            (f64::from(actual) - expected).abs() <= 2e-5 * expected.abs().max(1.0),
            "{actual} is not {expected}: {context:?}"
        );
    }
}

#[test]
fn the_extremes_of_long_rows_pass_nan_on() {
    for (isa, place) in Isa::available().flat_map(|isa| [0, 77, 199].map(|place| (isa, place))) {
        let mut x = [1f32; 600];
        (x[place], x[200 + place], x[400 + place]) = (f32::NAN, 5.0, f32::NEG_INFINITY);
        for (op, expected) in [
            (Reduction::Max, [5.0, 1.0]),
            (Reduction::Min, [1.0, f32::NEG_INFINITY]),
        ] {
            let (reduce, mut y) = (Reduce::new(op, Element::F32, &[3, 200], &[1]), [0f32; 3]);
            isa.scope(|| reduce.run(Pool::serial(), cast_slice(&x), cast_slice_mut(&mut y)));
            assert!(y[0].is_nan() && y[1..] == expected, "{y:?} on {isa}");
        }
    }
}

#[test]
fn a_row_whose_sum_is_nan_keeps_its_extremes() {
    let mut x = [1f32; 200];
    (x[7], x[100]) = (f32::NEG_INFINITY, f32::INFINITY);
    for isa in Isa::available() {
        for (op, expected) in [(Reduction::Max, x[100]), (Reduction::Min, x[7])] {
            let (reduce, mut y) = (Reduce::new(op, Element::F32, &[1, 200], &[1]), [0f32]);
            isa.scope(|| reduce.run(Pool::serial(), cast_slice(&x), cast_slice_mut(&mut y)));
            assert_eq!(y, [expected], "on {isa}");
        }
    }
}

#[test]
fn reductions_over_any_axes_match_f64() {
    type Exact = fn(&[f64]) -> f64;
    let cases: [(Reduction, Element, Exact); 6] = [
        (Reduction::Mean, Element::F32, |x| {
            x.iter().sum::<f64>() / x.len() as f64
        }),
        (Reduction::L2, Element::F32, |x| {
            x.iter().map(|x| x * x).sum::<f64>().sqrt()
        }),
        (Reduction::LogSumExp, Element::F32, |x| {
            x.iter().map(|x| x.exp()).sum::<f64>().ln()
        }),
        (Reduction::Max, Element::F16, |x| {
            x.iter().copied().fold(f64::MIN, f64::max)
        }),
        (Reduction::Min, Element::I8, |x| {
            x.iter().copied().fold(f64::MAX, f64::min)
        }),
        (Reduction::L1, Element::I64, |x| {
            x.iter().map(|x| x.abs()).sum()
        }),
    ];
    let (mut rng, pool) = (fastrand::Rng::with_seed(3), Pool::new(3));
    for (isa, round) in Isa::available().flat_map(|isa| (0..40).map(move |round| (isa, round))) {
        let shape = random_shape(&mut rng, round % 5);
        let axes: Vec<usize> = (0..shape.len()).filter(|_| rng.bool()).collect();
        let values: Vec<f32> = (0..shape.iter().product())
            .map(|_| rng.i8(-100..120).into())
            .collect();
        let groups = groups(&values, &shape, &axes);
        for (op, element, exact) in cases {
            let reduce = Reduce::new(op, element, &shape, &axes);
            let actual = through(&values, element, groups.len(), element, |x, y| {
                isa.scope(|| reduce.run(&pool, x, y))
            });
            assert_close(
                &actual,
                groups.iter().map(|group| exact(group)),
                (op, &shape, &axes),
            );
        }
    }
}

#[test]
fn kernels_along_one_axis_match_f64() {
    let (mut rng, pool) = (fastrand::Rng::with_seed(4), Pool::new(3));
    for (isa, round) in Isa::available().flat_map(|isa| (0..24).map(move |round| (isa, round))) {
        let shape = random_shape(&mut rng, 1 + round % 3);
        let (axis, element) = (
            rng.usize(..shape.len()),
            [Element::F32, Element::I64][round % 2],
        );
        let along = Along::new(&shape, axis);
        let values: Vec<f32> = (0..along.count()).map(|_| rng.i8(-9..9).into()).collect();
        let lines = groups(&values, &shape, &[axis]);

        let arg_max = ArgExtreme::new(Reduction::Max, element, along, Element::I64);
        let found = through(&values, element, lines.len(), Element::I64, |x, y| {
            isa.scope(|| arg_max.run(&pool, x, y))
        });
        let first_max = |line: &Vec<f64>| {
            (0..line.len())
                .rev()
                .max_by(|&a, &b| line[a].total_cmp(&line[b]))
                .unwrap() as f64
        };
        assert_close(&found, lines.iter().map(first_max), along);

        let scan = CumulativeSum {
            element,
            along,
            exclusive: rng.bool(),
            reversed: rng.bool(),
        };
        let sums = through(&values, element, values.len(), element, |x, y| {
            scan.run(&pool, x, y)
        });
        let mut shares = values.clone();
        isa.scope(|| softmax(&pool, along, &values, &mut shares));
        for ((line, sums), shares) in
            lines
                .iter()
                .zip(groups(&sums, &shape, &[axis]))
                .zip(groups(&shares, &shape, &[axis]))
        {
            let (mut sum, total) = (0.0, line.iter().map(|x| x.exp()).sum::<f64>());
            for step in 0..line.len() {
                let at = if scan.reversed {
                    line.len() - 1 - step
                } else {
                    step
                };
                sum += line[at];
                assert_eq!(
                    sums[at],
                    if scan.exclusive { sum - line[at] } else { sum },
                    "{scan:?}"
                );
                assert!(
                    (shares[at] * total / line[at].exp() - 1.0).abs() < 1e-3,
                    "{along:?}"
                );
            }
        }
    }
}

#[test]
fn empty_and_special_inputs_give_identities_and_nan() {
    let reduce = |op, values: &[f32]| {
        let reduce = Reduce::new(op, Element::F32, &[values.len()], &[0]);
        through(values, Element::F32, 1, Element::F32, |x, y| {
            reduce.run(Pool::serial(), x, y)
        })[0]
    };
    assert_eq!(
        [Reduction::Sum, Reduction::Product].map(|op| reduce(op, &[])),
        [0.0, 1.0]
    );
    assert_eq!(
        reduce(Reduction::LogSumExp, &[f32::NEG_INFINITY; 2]),
        f32::NEG_INFINITY
    );
    assert!(
        reduce(
            Reduction::Max,
            &[[1.0; 40], [f32::NAN; 40], [2.0; 40]].concat()
        )
        .is_nan()
    );
}

#[test]
fn layer_norm_survives_a_large_mean() {
    let x: Vec<f32> = (0..70).map(|i| 10_000.0 + (i % 2) as f32).collect();
    let (scale, bias, mut y) = ([2.0; 70], [1.0; 70], [0.0; 70]);
    for isa in Isa::available() {
        let norm = LayerNorm {
            len: 70,
            by_row: false,
            epsilon: 0.0,
            scale: Some(&scale),
            bias: Some(&bias),
        };
        isa.scope(|| norm.run(Pool::serial(), &x, y.as_mut_slice().into()));
        assert_close(&y, [-1.0, 3.0].into_iter().cycle(), isa);
    }
}
