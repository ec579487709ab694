//! Elementary functions on vectors. NaN gives NaN, and infinities give the limits.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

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

/// e^x for the terms of a softmax: twice as fast as [`exp`], and within `2e-7 · (1 + |x|)` of the
/// result. It is 0 below -69, so that no product with it is subnormal. `x` must be under 88.
#[inline(always)]
pub(crate) fn exp_of_score<V: Vector>(x: V) -> V {
    // The minimax fit of 2^r for |r| ≤ 1/2.
    const FIT: [f32; 6] = [
        0.001_326_472_7,
        0.009_671_513,
        0.055_507_336,
        0.240_222_42,
        LN_2 - 1.8e-7,
        1.0,
    ];
    let power = x * V::splat(LOG2_E);
    let whole = power.round();
    let result = polynomial(power - whole, FIT).scale_by_power_of_two(whole);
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

/// 1 - erf(x) for x ≥ 0, with a small relative error even in the tail.
#[inline(always)]
pub(crate) fn erfc_of_positive<V: Vector>(x: V) -> V {
    // The Chebyshev fit of Press et al., Numerical Recipes, section 6.2: relative error 1.2e-7.
    const FIT: [f32; 10] = [
        0.170_872_77,
        -0.822_152_23,
        1.488_515_9,
        -1.135_204,
        0.278_868_07,
        -0.186_288_06,
        0.096_784_18,
        0.374_091_96,
        1.000_023_7,
        -1.265_512_2,
    ];
    let t = V::splat(1.0) / x.mul_add(V::splat(0.5), V::splat(1.0));
    t * exp((-x).mul_add(x, polynomial(t, FIT)))
}

/// x · Φ(x), the exact form of GELU.
#[inline(always)]
pub fn gelu<V: Vector>(x: V) -> V {
    let tail = erfc_of_positive(x.abs() * V::splat(FRAC_1_SQRT_2)) * V::splat(0.5);
    x * V::select(x.lt(V::zero()), tail, V::splat(1.0) - tail)
}
