//! The elementary functions that only element-wise operations need, each within a few units in the
//! last place. Those that need f64 inside are branch-free scalar code, for the compiler to vectorize.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

use crate::simd::{
    Vector,
    math::{exp, polynomial, power_of_two},
};

/// The largest argument of [`sin`], [`cos`] and [`tan`].
pub(super) const REDUCIBLE: f32 = 1e6;
/// Adding this to a small f64 rounds it to an integer, which the sum's lowest bits then hold.
const ROUNDER: f64 = 1.5 * (1_u64 << 52) as f64;

#[inline(always)]
fn with_sign_of<V: Vector>(magnitude: V, sign: V) -> V {
    magnitude.abs().or(sign.and(V::splat(-0.0)))
}

/// ln(1 + u) for u from -0.3 to 1, as 2·atanh(u / (2 + u)).
#[inline(always)]
fn log_1p<V: Vector>(u: V) -> V {
    const SERIES: [f32; 7] = [
        2.0 / 15.0,
        2.0 / 13.0,
        2.0 / 11.0,
        2.0 / 9.0,
        2.0 / 7.0,
        0.4,
        2.0 / 3.0,
    ];
    let s = u / (u + V::splat(2.0));
    // 2s = u - u·s, which leaves the leading term exact.
    (s * s).mul_add(polynomial(s * s, SERIES), -u).mul_add(s, u)
}

#[inline(always)]
pub(crate) fn log<V: Vector>(x: V) -> V {
    let subnormal = x.lt(V::splat(f32::MIN_POSITIVE));
    let normal = x * V::select(subnormal, V::splat(16_777_216.0), V::splat(1.0));
    // normal = mantissa · 2^exponent, with the mantissa from √½ to √2.
    let shifted = normal.add_bits(V::splat_bits(1.0_f32.to_bits() - FRAC_1_SQRT_2.to_bits()));
    let mantissa = shifted
        .and(V::splat_bits(0x007f_ffff))
        .add_bits(V::splat(FRAC_1_SQRT_2));
    let bias = V::select(subnormal, V::splat(127.0 + 24.0), V::splat(127.0));
    let exponent = shifted.shift_right(23).int_to_float() - bias;
    let finite = exponent.mul_add(V::splat(LN_2), log_1p(mantissa - V::splat(1.0)));
    let at_most_zero = V::select(
        x.eq(V::zero()),
        V::splat(f32::NEG_INFINITY),
        V::splat(f32::NAN),
    );
    V::select(
        V::zero().lt(x),
        V::select(x.lt(V::splat(f32::INFINITY)), finite, x),
        at_most_zero,
    )
}

/// e^x - 1.
#[inline(always)]
pub(super) fn exp_m1<V: Vector>(x: V) -> V {
    const TAYLOR: [f32; 7] = [
        1.0 / 40320.0,
        1.0 / 5040.0,
        1.0 / 720.0,
        1.0 / 120.0,
        1.0 / 24.0,
        1.0 / 6.0,
        0.5,
    ];
    let near_zero = (x * polynomial(x, TAYLOR)).mul_add(x, x);
    V::select(x.abs().lt(V::splat(0.5)), near_zero, exp(x) - V::splat(1.0))
}

/// 2^x for |x| ≤ 126, to 2e-7, for a result that is then damped.
#[inline(always)]
fn exp2<V: Vector>(x: V) -> V {
    power_of_two(x - x.round()).scale_by_normal_power(x.round())
}

#[inline(always)]
pub(super) fn tanh<V: Vector>(x: V) -> V {
    // A minimax fit of (tanh(x) / x - 1) / x² in x², up to 0.625.
    const NEAR: [f32; 5] = [
        -0.005_716_867,
        0.020_650_437,
        -0.053_743_456,
        0.133_314_91,
        -0.333_332_84,
    ];
    let (one, square) = (V::splat(1.0), x * x);
    let near_zero = (polynomial(square, NEAR) * square).mul_add(x, x);
    let far =
        one - V::splat(2.0) / (exp2(x.abs().min(V::splat(10.0)) * V::splat(2.0 * LOG2_E)) + one);
    with_sign_of(V::select(V::splat(0.625).le(x.abs()), far, near_zero), x)
}

#[inline(always)]
pub(super) fn softplus<V: Vector>(x: V) -> V {
    V::zero().max(x) + log_1p(exp(-x.abs()))
}

#[inline(always)]
pub(super) fn erf<V: Vector>(x: V) -> V {
    // Minimax fits of erf(x) / x - 1 in x², up to 0.93, and of log2(1 - erf(x)) from there to 4.
    const NEAR: [f32; 6] = [
        -0.000_597_673_64,
        0.004_990_949_8,
        -0.026_765_546,
        0.112_818_025,
        -0.376_124_95,
        0.128_379_15,
    ];
    const FAR: [f32; 7] = [
        0.000_253_696,
        -0.004_124_100_3,
        0.031_070_5,
        -0.147_999_06,
        -0.921_344_34,
        -1.625_723_5,
        -0.000_549_876_5,
    ];
    let near_zero = polynomial(x * x, NEAR).mul_add(x, x);
    let far = V::splat(1.0) - exp2(polynomial(x.abs().min(V::splat(4.0)), FAR));
    V::select(V::splat(0.93).le(x.abs()), with_sign_of(far, x), near_zero)
}

#[inline(always)]
fn horner<T: Copy + std::ops::Mul<Output = T> + std::ops::Add<Output = T>, const N: usize>(
    x: T,
    coefficients: [T; N],
) -> T {
    let mut sum = coefficients[0];
    for &coefficient in &coefficients[1..] {
        sum = sum * x + coefficient;
    }
    sum
}

/// For x = k·π/2 + r with |r| ≤ π/4: the lowest bits of k, sin r and cos r.
#[inline(always)]
fn quarter_turns(x: f32) -> (u32, f32, f32) {
    // π/2 in two parts, the first so short that its product with k is exact.
    const HIGH: f64 = f64::from_bits(std::f64::consts::FRAC_PI_2.to_bits() >> 22 << 22);
    const LOW: f64 = (std::f64::consts::FRAC_PI_2 - HIGH) + 6.123_233_995_736_766e-17;
    let rounded = f64::from(x) * std::f64::consts::FRAC_2_PI + ROUNDER;
    let k = rounded - ROUNDER;
    let r = (f64::from(x) - k * HIGH - k * LOW) as f32;
    let sin = r * horner(
        r * r,
        [1.0 / 362_880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0, 1.0],
    );
    let cos = horner(
        r * r,
        [
            -1.0 / 3_628_800.0,
            1.0 / 40320.0,
            -1.0 / 720.0,
            1.0 / 24.0,
            -0.5,
            1.0,
        ],
    );
    (rounded.to_bits() as u32, sin, cos)
}

/// sin(k·π/2 + r).
#[inline(always)]
fn turned(k: u32, sin: f32, cos: f32) -> f32 {
    f32::from_bits((if k & 1 == 0 { sin } else { cos }).to_bits() ^ (k >> 1 << 31))
}

#[inline(always)]
pub(super) fn sin(x: f32) -> f32 {
    let (k, sin, cos) = quarter_turns(x);
    turned(k, sin, cos)
}

#[inline(always)]
pub(super) fn cos(x: f32) -> f32 {
    let (k, sin, cos) = quarter_turns(x);
    turned(k.wrapping_add(1), sin, cos)
}

#[inline(always)]
pub(super) fn tan(x: f32) -> f32 {
    let (k, sin, cos) = quarter_turns(x);
    turned(k, sin, cos) / turned(k.wrapping_add(1), sin, cos)
}

/// ln x for x ≥ 0, to 1e-11.
#[inline(always)]
fn log_f64(x: f64) -> f64 {
    const ROOT_HALF: u64 = std::f64::consts::FRAC_1_SQRT_2.to_bits();
    let shifted = x.to_bits().wrapping_add(1.0_f64.to_bits() - ROOT_HALF);
    let mantissa = f64::from_bits((shifted & ((1 << 52) - 1)) + ROOT_HALF);
    let exponent = f64::from_bits(ROUNDER.to_bits() + (shifted >> 52)) - (ROUNDER + 1023.0);
    let s = (mantissa - 1.0) / (mantissa + 1.0);
    let series = horner(
        s * s,
        [
            2.0 / 13.0,
            2.0 / 11.0,
            2.0 / 9.0,
            2.0 / 7.0,
            0.4,
            2.0 / 3.0,
            2.0,
        ],
    );
    let finite = exponent * std::f64::consts::LN_2 + s * series;
    let special = if x == 0.0 { f64::NEG_INFINITY } else { x };
    if (x > 0.0) & (x < f64::INFINITY) {
        finite
    } else {
        special
    }
}

/// e^x to 1e-8, for results that f32 can hold.
#[inline(always)]
fn exp_f64(x: f64) -> f64 {
    let x = x.clamp(-200.0, 200.0);
    let rounded = x * std::f64::consts::LOG2_E + ROUNDER;
    let r = x - (rounded - ROUNDER) * std::f64::consts::LN_2;
    let series = horner(
        r,
        [
            1.0 / 5040.0,
            1.0 / 720.0,
            1.0 / 120.0,
            1.0 / 24.0,
            1.0 / 6.0,
            0.5,
            1.0,
            1.0,
        ],
    );
    series * f64::from_bits(rounded.to_bits().wrapping_add(1023) << 52)
}

/// x^y, with the special cases of C's `powf`.
#[inline(always)]
pub(super) fn pow(x: f32, y: f32) -> f32 {
    // An f32 of 2^24 or more is an even integer.
    let small = f64::from(y).clamp(-16_777_216.0, 16_777_216.0);
    let whole = (small + ROUNDER) - ROUNDER == small;
    let odd = whole & ((small + ROUNDER).to_bits() & 1 == 1);
    let magnitude = exp_f64(f64::from(y) * log_f64(x.abs().into())) as f32;
    let magnitude = if (y == 0.0) | (x == 1.0) | ((x == -1.0) & whole) {
        1.0
    } else {
        magnitude
    };
    let power = if odd {
        magnitude.copysign(x)
    } else {
        magnitude
    };
    if (x < 0.0) & (x > f32::NEG_INFINITY) & !whole {
        f32::NAN
    } else {
        power
    }
}
