use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;

use super::*;
use crate::{Element, Isa, Number, Pool, View};

fn binary<A: Number, B: Number>(op: Binary, a: &[A], b: &[A]) -> Vec<B> {
    let mut builder = ChainBuilder::new(&[a.len()]);
    let [x, y] = [0, 1].map(|slot| builder.input(slot, A::ELEMENT, View::dense(&[a.len()])));
    let result = builder.binary(op, x, y);
    let mut out = vec![B::zeroed(); a.len()];
    builder.finish(&[result]).run(
        Pool::serial(),
        &[cast_slice(a), cast_slice(b)],
        &mut [cast_slice_mut(&mut out)],
    );
    out
}

fn ulps(actual: f32, exact: f64) -> i64 {
    let rank = |x: f32| i64::from(x.abs().to_bits()) * if x < 0.0 { -1 } else { 1 };
    if actual.is_nan() && exact.is_nan() {
        0
    } else {
        (rank(actual) - rank(exact as f32)).abs()
    }
}

/// Samples of every exponent, a dense stretch near zero, and the special values.
fn samples() -> Vec<f32> {
    let everywhere = (0..u32::MAX).step_by(500_009).map(f32::from_bits);
    let near = (-4000..4000).map(|i| i as f32 * 0.003_1);
    everywhere
        .chain(near)
        .chain([-0.0, 1.0, -1.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN])
        .collect()
}

/// By a series of positive terms, which converges for every x.
fn erf(x: f64) -> f64 {
    let x = x.clamp(-6.0, 6.0);
    let terms = (1..200).scan(x, |term, n| {
        Some(std::mem::replace(
            term,
            *term * 2.0 * x * x / f64::from(2 * n + 1),
        ))
    });
    terms.sum::<f64>() * (-x * x).exp() * std::f64::consts::FRAC_2_SQRT_PI
}

#[test]
fn functions_are_within_a_few_ulps_everywhere() {
    type Exact = fn(f64) -> f64;
    let functions: [(Unary, Exact); 9] = [
        (Unary::Log, f64::ln),
        (Unary::Sin, f64::sin),
        (Unary::Cos, f64::cos),
        (Unary::Tan, f64::tan),
        (Unary::Tanh, f64::tanh),
        (Unary::Ceil, f64::ceil),
        (Unary::Erf, erf),
        (Unary::Elu { alpha: 1.0 }, |x| {
            if x < 0.0 { x.exp_m1() } else { x }
        }),
        (Unary::Softplus, |x| x.max(0.0) + (-x.abs()).exp().ln_1p()),
    ];
    let x = samples();
    let mut y = x.clone();
    for (isa, (op, exact)) in
        Isa::available().flat_map(|isa| functions.map(|function| (isa, function)))
    {
        isa.scope(|| loops::unary_f32(op, &x, &mut y));
        for (&x, &y) in x.iter().zip(&y) {
            assert!(
                ulps(y, exact(x.into())) <= 4,
                "{op:?}({x:e}) = {y:e} on {isa:?}"
            );
        }
    }
}

#[test]
fn gelu_follows_erf_and_keeps_its_limits() {
    let mut x: Vec<f32> = (-4000..6000).map(|step| step as f32 / 1000.0).collect();
    x.extend([f32::INFINITY, f32::NEG_INFINITY, f32::NAN]);
    let mut y = x.clone();
    for isa in Isa::available() {
        isa.scope(|| loops::unary_f32(Unary::Gelu, &x, &mut y));
        let (finite, limits) = y.split_at(x.len() - 3);
        for (&x, &y) in x.iter().zip(finite) {
            let exact = f64::from(x) * (1.0 + erf(f64::from(x) / std::f64::consts::SQRT_2)) / 2.0;
            assert!(
                (f64::from(y) - exact).abs() <= 3e-6 * exact.abs() + 1e-8,
                "gelu({x}) = {y} on {isa}"
            );
        }
        assert!(limits[..2] == [f32::INFINITY, 0.0] && limits[2].is_nan());
    }
}

#[test]
fn pow_follows_c() {
    let x = samples();
    let exponents = [
        0.0,
        0.5,
        1.0,
        -1.0,
        2.0,
        3.0,
        -5.0,
        30.0,
        7.3,
        -200.5,
        1e10,
        f32::INFINITY,
        f32::NAN,
    ];
    for (isa, y) in Isa::available().flat_map(|isa| exponents.map(|y| (isa, y))) {
        let powers: Vec<f32> = isa.scope(|| binary(Binary::Pow, &x, &vec![y; x.len()]));
        for (&x, &power) in x.iter().zip(&powers).filter(|(x, _)| !x.is_nan()) {
            assert!(
                ulps(power, f64::from(x).powf(y.into())) <= 1,
                "{x:e}^{y} = {power:e} on {isa:?}"
            );
        }
    }
}

#[test]
fn integers_wrap_and_never_trap() {
    assert_eq!(
        binary::<i32, i32>(Binary::Div, &[7, -7, 1, i32::MIN], &[2, 2, 0, -1]),
        [3, -3, 0, i32::MIN]
    );
    assert_eq!(binary::<u8, u8>(Binary::Sub, &[1], &[2]), [255]);
    assert_eq!(
        binary::<u32, u32>(Binary::Div, &[u32::MAX], &[2]),
        [u32::MAX / 2]
    );
    assert_eq!(
        binary::<i64, i64>(Binary::Pow, &[3, 2, -1, 0], &[39, -1, -3, 0]),
        [3_i64.pow(39), 0, -1, 1]
    );
    assert_eq!(
        binary::<u64, u8>(Binary::Greater, &[u64::MAX, 1], &[1, 1]),
        [1, 0]
    );
}

#[test]
fn a_chain_in_place_rounds_after_each_operation() {
    let mut builder = ChainBuilder::new(&[2]);
    let (x, large) = (
        builder.previous(0, Element::F16),
        builder.constant(f16::from_f32(2048.0)),
    );
    let sum = builder.binary(Binary::Add, x, large);
    let back = builder.binary(Binary::Sub, sum, large);
    let (mut data, mut copy) = ([1.0, 3.0].map(f16::from_f32), [f16::ZERO; 2]);
    builder.finish(&[back, x]).run(
        Pool::serial(),
        &[],
        &mut [cast_slice_mut(&mut data), cast_slice_mut(&mut copy)],
    );
    assert_eq!(
        (data.map(f16::to_f32), copy.map(f16::to_f32)),
        ([0.0, 4.0], [1.0, 3.0])
    );
}

#[test]
fn any_broadcast_matches_a_loop_over_indices() {
    let (mut rng, pool) = (fastrand::Rng::with_seed(2), Pool::new(3));
    for _ in 0..300 {
        let rank = rng.usize(..5);
        let shape: Vec<usize> = (0..rank)
            .map(|_| rng.usize(1..[1, 90_000, 400, 50, 14][rank]))
            .collect();
        let len = shape.iter().product();
        let views = [(); 3].map(|()| {
            let own: Vec<usize> = shape
                .iter()
                .map(|&size| if rng.bool() { size } else { 1 })
                .collect();
            View::broadcast(&own, &shape)
        });
        let data: Vec<f32> = (0..len).map(|_| rng.f32() - 0.5).collect();
        let mut builder = ChainBuilder::new(&shape);
        let [a, b, c] = views
            .clone()
            .map(|view| builder.input(0, Element::F32, view));
        let (less, product) = (
            builder.binary(Binary::Lesser, a, b),
            builder.binary(Binary::Mul, b, c),
        );
        let result = builder.select(less, product, a);
        let mut out = vec![f32::NAN; len];
        builder
            .finish(&[result])
            .run(&pool, &[cast_slice(&data)], &mut [cast_slice_mut(&mut out)]);
        let dense = View::dense(&shape).strides;
        for (flat, &actual) in out.iter().enumerate() {
            let index = |axis: usize| flat / dense[axis] as usize % shape[axis];
            let [a, b, c] = views.each_ref().map(|view| {
                data[(0..rank)
                    .map(|axis| index(axis) * view.strides[axis] as usize)
                    .sum::<usize>()]
            });
            assert_eq!(actual, if a < b { b * c } else { a }, "{shape:?} {views:?}");
        }
    }
}
