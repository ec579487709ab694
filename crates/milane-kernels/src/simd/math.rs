//! Elementary functions on vectors. NaN gives NaN, and infinities give the limits.

use std::f32::consts::{LN_2, LOG2_E};

use super::Vector;

/// The polynomial with these coefficients, highest power first, at `x`.
#[inline(always)]
pub fn polynomial<V: Vector, const N: usize>(x: V, coefficients: [f32; N]) -> V {
    let mut sum = V::splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, V::splat(coefficient));
    }
    sum
}

/// e^x, within 2 units in the last place.
#[inline(always)]
pub fn exp<V: Vector>(x: V) -> V {
    // x = n·ln 2 + r with |r| ≤ ln 2 / 2; ln 2 is split so that its first part times n is exact.
    const LN_2_HIGH: f32 = 0.693_145_75;
    const LN_2_LOW: f32 = 1.428_606_8e-6;
    const TAYLOR: [f32; 8] = [
        1.0 / 5040.0,
        1.0 / 720.0,
        1.0 / 120.0,
        1.0 / 24.0,
        1.0 / 6.0,
        0.5,
        1.0,
        1.0,
    ];
    let x = V::splat(89.0).min(x);
    // Results that round to zero are selected, since computing them is slow on many CPUs.
    let vanishes = x.lt(V::splat(-104.0));
    let x = V::select(vanishes, V::zero(), x);
    let n = (x * V::splat(LOG2_E)).round();
    let r = n.mul_add(V::splat(-LN_2_LOW), n.mul_add(V::splat(-LN_2_HIGH), x));
    V::select(
        vanishes,
        V::zero(),
        polynomial(r, TAYLOR).scale_by_power_of_two(n),
    )
}

/// 2^r for |r| ≤ 1/2: a minimax fit, to 2e-7.
#[inline(always)]
pub(crate) fn power_of_two<V: Vector>(r: V) -> V {
    polynomial(
        r,
        [
            0.001_326_472_7,
            0.009_671_513,
            0.055_507_336,
            0.240_222_42,
            LN_2 - 1.8e-7,
            1.0,
        ],
    )
}

/// e^x for the terms of a softmax: twice as fast as [`exp`], and within `2e-7 · (1 + |x|)` of the
/// result. It is 0 below -69, so that no product with it is subnormal. `x` must be under 88.
#[inline(always)]
pub(crate) fn exp_of_score<V: Vector>(x: V) -> V {
    let power = x * V::splat(LOG2_E);
    let whole = power.round();
    let result = power_of_two(power - whole).scale_by_normal_power(whole);
    V::select(power.lt(V::splat(-100.0)), V::zero(), result)
}

/// 1 / (1 + e^-x).
#[inline(always)]
pub fn sigmoid<V: Vector>(x: V) -> V {
    V::splat(1.0) / (V::splat(1.0) + exp(-x))
}

/// x · sigmoid(x).
#[inline(always)]
pub fn silu<V: Vector>(x: V) -> V {
    x / (V::splat(1.0) + exp(-x))
}

/// x · Φ(x), the exact form of GELU, as max(x, 0) - |x| · Φ(-|x|).
#[inline(always)]
pub fn gelu<V: Vector>(x: V) -> V {
    // Φ(-a) = t · RATIO(t) · e^(-a²/2) with t = 1 / (1 + 11a/32): a minimax fit, to 2e-7.
    // The ratio and the power are independent chains, which a core overlaps.
    const RATIO: [f32; 7] = [
        0.044_829_752,
        -0.194_837_05,
        0.244_347_4,
        -0.015_633_684,
        0.151_411_49,
        0.132_453_88,
        0.137_428_14,
    ];
    // Beyond 13 the tail is subnormal, and counts as 0.
    let a = V::select(x.abs().lt(V::splat(13.0)), x.abs(), V::zero());
    let t = V::splat(1.0) / a.mul_add(V::splat(11.0 / 32.0), V::splat(1.0));
    let slope = a * V::splat(-0.5 * LOG2_E);
    let whole = (slope * a).round();
    let power = power_of_two(slope.mul_add(a, -whole));
    V::zero().max(x) - (polynomial(t, RATIO) * (a * t * power)).scale_by_normal_power(whole)
}

/// x · clamp(x + 3, 0, 6) / 6.
#[inline(always)]
pub(crate) fn hard_swish<V: Vector>(x: V) -> V {
    x * V::zero().max(V::splat(6.0).min(x + V::splat(3.0))) / V::splat(6.0)
}
