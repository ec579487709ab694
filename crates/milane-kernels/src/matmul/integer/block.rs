//! Turns and rounds blocks. Each lane holds a block of its own, so nothing crosses lanes.

use std::ops::{Add, Sub};

use super::{BLOCK, WORDS};
use crate::simd::Vector;

/// Adding it rounds a small float to an integer, and leaves that in the lowest bits.
const ROUNDER: f32 = 12_582_912.0;

/// Makes the Hadamard matrix orthonormal. The signs keep a block of equal values from becoming one
/// large value.
pub(super) const SIGNS: [f32; BLOCK] = {
    let (mut signs, mut index) = ([0.125; BLOCK], 0);
    while index < BLOCK {
        if (index & (index >> 3)).count_ones() % 2 == 1 {
            signs[index] = -0.125;
        }
        index += 1;
    }
    signs
};

/// Multiplies by the Hadamard matrix of order 64, in two passes that each fit the registers.
#[inline(always)]
pub(super) fn hadamard<T: Copy + Add<Output = T> + Sub<Output = T>>(block: &mut [T; BLOCK]) {
    for (between, within) in [(8, 1), (1, 8)] {
        for group in 0..8 {
            let mut x = [block[0]; 8];
            for i in 0..8 {
                x[i] = block[group * between + i * within];
            }
            for _ in 0..3 {
                let [a, b, c, d, e, f, g, h] = x;
                x = [a + b, c + d, e + f, g + h, a - b, c - d, e - f, g - h];
            }
            for i in 0..8 {
                block[group * between + i * within] = x[i];
            }
        }
    }
}

/// The least and the greatest value. A NaN has reached every value of a turned block, so it is kept.
#[inline(always)]
fn range<V: Vector>(block: &[V; BLOCK]) -> (V, V) {
    let (mut least, mut greatest) = (block[0], block[0]);
    for x in block.as_chunks::<4>().0 {
        least = least.min(x[0].min(x[1]).min(x[2].min(x[3])));
        greatest = greatest.max(x[0].max(x[1]).max(x[2].max(x[3])));
    }
    (least, greatest)
}

/// The scale of a span of turned blocks in 8 bits, which bf16 holds.
#[inline(always)]
pub(super) fn byte_scale<V: Vector>(span: &[[V; BLOCK]]) -> V {
    let mut peak = V::zero();
    for block in span {
        let (least, greatest) = range(block);
        let size = greatest.max(-least);
        // A maximum alone would drop the NaN of an earlier block.
        peak = peak.mul_add(V::zero(), peak.max(size));
    }
    // The margin keeps the largest value at 127 when the scale is rounded down.
    (peak * V::splat(1.0 / 126.9)).round_to_bf16()
}

/// A turned block in 8 bits: its words of signed bytes, and their sum.
#[inline(always)]
pub(super) fn to_bytes<V: Vector>(block: &[V; BLOCK], scale: V) -> ([V; WORDS], V) {
    let inverse = V::splat(1.0) / scale.max(V::splat(f32::MIN_POSITIVE));
    let (mut words, mut sum) = ([V::zero(); WORDS], V::zero());
    for (index, word) in words.iter_mut().enumerate() {
        for byte in 0..4 {
            let rounded = block[index + byte * WORDS].mul_add(inverse, V::splat(ROUNDER));
            *word = word.shift_right(8).or(rounded.shift_left(24));
            sum = sum.add_bits(rounded);
        }
    }
    // The sum counts the rounder's bits 64 times.
    let rounders = ROUNDER.to_bits().wrapping_mul(BLOCK as u32);
    (words, sum.add_bits(V::splat_bits(rounders.wrapping_neg())))
}

/// The position, from -8 to 7, of the level nearest to `127 x`.
#[inline(always)]
fn position<V: Vector>(x: V) -> V {
    // Fitted to the midpoints between the levels.
    let square = x * x;
    let slope = square
        .mul_add(V::splat(2.4296), V::splat(-5.252))
        .mul_add(square, V::splat(10.962));
    (x * slope).max(V::splat(-8.0)).min(V::splat(7.0)).round()
}

/// [`LEVELS`](super::LEVELS), by position.
#[inline(always)]
fn level<V: Vector>(position: V) -> V {
    (position * (position * position).mul_add(V::splat(0.072), V::splat(11.25))).round()
}

/// A turned block in 4 bits: its words of codes, and its scale. Of a few ways to lay the levels
/// over the values, it takes the one with the least squared error.
#[inline(always)]
pub(super) fn to_nibbles<V: Vector>(block: &[V; BLOCK]) -> ([V; WORDS / 2], V) {
    // The levels reach further below zero, so the value of the largest size goes there.
    let (least, greatest) = range(block);
    let peak = V::select(greatest.lt(-least), least, greatest);
    let unit = V::select(
        V::splat(f32::MIN_POSITIVE).le(peak.abs()),
        V::splat(-1.0) / peak,
        V::zero(),
    );
    let (mut best_fit, mut best_inverse, mut best_ratio) = (V::zero(), V::zero(), V::zero());
    for stretch in [0.91, 0.97, 1.03, 1.09] {
        let inverse = unit * V::splat(stretch);
        let (mut cross, mut square) = (V::zero(), V::zero());
        for &value in block {
            let x = value * inverse;
            let level = level(position(x));
            (cross, square) = (level.mul_add(x, cross), level.mul_add(level, square));
        }
        let ratio = cross / (square * V::splat(stretch));
        let fit = ratio * ratio * square;
        let is_better = best_fit.lt(fit);
        best_fit = V::select(is_better, fit, best_fit);
        best_inverse = V::select(is_better, inverse, best_inverse);
        best_ratio = V::select(is_better, ratio, best_ratio);
    }
    let mut words = [V::zero(); WORDS / 2];
    for (index, word) in words.iter_mut().enumerate() {
        for nibble in 0..8 {
            let value = block[index + nibble * WORDS / 2];
            let code = position(value * best_inverse) + V::splat(ROUNDER + 8.0);
            *word = word.shift_right(4).or(code.shift_left(28));
        }
    }
    (words, -peak * best_ratio)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{matmul::integer::LEVELS, simd::Scalar};

    #[test]
    fn the_formulas_agree_with_the_table() {
        for (code, expected) in LEVELS.map(f32::from).into_iter().enumerate() {
            let position = position(Scalar::splat(expected / 127.0));
            assert_eq!(
                (position.0[0], level(position).0[0]),
                (code as f32 - 8.0, expected)
            );
        }
    }
}
