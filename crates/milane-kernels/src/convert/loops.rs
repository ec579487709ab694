//! The loops between each type and the three through which conversions pass. Slices are aligned.

use std::cmp::Ordering;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};

use super::Element::{self, *};
use crate::simd::{MAX_LANES, Vector, dispatch};

#[inline(always)]
fn load<A: Pod, B>(source: &[u8], out: &mut [B], f: impl Fn(A) -> B) {
    out.iter_mut()
        .zip(cast_slice(source))
        .for_each(|(y, &x)| *y = f(x));
}

#[inline(always)]
fn store<A: Copy, B: Pod>(values: &[A], target: &mut [u8], f: impl Fn(A) -> B) {
    cast_slice_mut(target)
        .iter_mut()
        .zip(values)
        .for_each(|(y, &x)| *y = f(x));
}

#[inline(always)]
fn load_nibbles<B>(from: Element, source: &[u8], out: &mut [B], f: impl Fn(i8) -> B) {
    let sign = if from == I4 { 8 } else { 0 };
    let value = |nibble: u8| f((nibble as i8 ^ sign) - sign);
    let (pairs, last) = out.as_chunks_mut();
    if let [last] = last {
        *last = value(source[pairs.len()] & 15);
    }
    for (pair, byte) in pairs.iter_mut().zip(source) {
        *pair = [value(byte & 15), value(byte >> 4)];
    }
}

fn store_nibbles(values: &[i64], target: &mut [u8]) {
    let (pairs, last) = values.as_chunks();
    store(pairs, target, |[low, high]| {
        (low as u8 & 15) | (high as u8) << 4
    });
    if let [last] = *last {
        target[pairs.len()] = last as u8 & 15;
    }
}

/// Calls `step` on each `V::LANES` elements, and on a padded copy of those that are left.
#[inline(always)]
fn by_vectors<V: Vector, A: Pod, B: Pod>(
    source: &[A],
    out: &mut [B],
    step: impl Fn(&[A], &mut [B]),
) {
    let whole = out.len() - out.len() % V::LANES;
    let (out, rest) = out.split_at_mut(whole);
    for (x, y) in source
        .chunks_exact(V::LANES)
        .zip(out.chunks_exact_mut(V::LANES))
    {
        step(x, y);
    }
    if !rest.is_empty() {
        let (mut x, mut y) = ([A::zeroed(); MAX_LANES], [B::zeroed(); MAX_LANES]);
        x[..rest.len()].copy_from_slice(&source[whole..][..rest.len()]);
        step(&x, &mut y);
        rest.copy_from_slice(&y[..rest.len()]);
    }
}

pub(super) fn to_f32(from: Element, source: &[u8], out: &mut [f32]) {
    match from {
        F64 => load(source, out, |x: f64| x as f32),
        F32 => out.copy_from_slice(cast_slice(source)),
        F16 => {
            dispatch!(V => by_vectors::<V, _, _>(cast_slice(source), out, #[inline(always)] |x, y| V::load_f16(x).store(y)))
        }
        Bf16 => dispatch!(load(source, out, |x: u16| f32::from_bits(
            u32::from(x) << 16
        ))),
        I64 => load(source, out, |x: i64| x as f32),
        U64 => load(source, out, |x: u64| x as f32),
        I32 => load(source, out, |x: i32| x as f32),
        U32 => load(source, out, |x: u32| x as f32),
        I8 => dispatch!(load::<i8, _>(source, out, f32::from)),
        U8 => dispatch!(load::<u8, _>(source, out, f32::from)),
        I4 | U4 => dispatch!(load_nibbles(from, source, out, f32::from)),
    }
}

/// Truncates `x` into `low..=high`, both of which are in i32's range. NaN gives 0.
/// Unlike `as`, this vectorizes.
#[inline(always)]
pub(crate) fn truncate(x: f32, low: f32, high: f32) -> i32 {
    let x = if x.is_nan() { 0.0 } else { x };
    // SAFETY: the value is finite and in range.
    unsafe { x.max(low).min(high).to_int_unchecked() }
}

pub(super) fn from_f32(values: &[f32], to: Element, target: &mut [u8]) {
    const I32_END: f32 = 2_147_483_648.0;
    match to {
        F64 => store(values, target, f64::from),
        F32 => target.copy_from_slice(cast_slice(values)),
        F16 => {
            dispatch!(V => by_vectors::<V, _, _>(values, cast_slice_mut(target), #[inline(always)] |x, y| V::load(x).store_f16(y)))
        }
        Bf16 => {
            dispatch!(V => by_vectors::<V, _, _>(values, cast_slice_mut(target), #[inline(always)] |x, y| V::load(x).store_bf16(y)))
        }
        I64 => store(values, target, |x| x as i64),
        U64 => store(values, target, |x| x as u64),
        I32 => dispatch!(store(values, target, |x| {
            let truncated = truncate(x, -I32_END, I32_END.next_down());
            if x >= I32_END { i32::MAX } else { truncated }
        })),
        U32 => store(values, target, |x| x as u32),
        I8 => dispatch!(store(values, target, |x| truncate(x, -128.0, 127.0) as i8)),
        U8 => dispatch!(store(values, target, |x| truncate(x, 0.0, 255.0) as u8)),
        I4 | U4 => unreachable!("nibbles are packed from integers"),
    }
}

/// Rounds inexact values to the neighbour whose last bit is set. Rounding that again, to a
/// narrower type, equals rounding once (Boldo and Melquiond, 2008).
pub(super) fn to_f32_odd(from: Element, source: &[u8], out: &mut [f32]) {
    let odd = |nearest: f32, exact: Option<Ordering>| match exact {
        Some(Ordering::Less) if nearest.to_bits() & 1 == 0 => nearest.next_down(),
        Some(Ordering::Greater) if nearest.to_bits() & 1 == 0 => nearest.next_up(),
        _ => nearest,
    };
    let float = |x: f64| odd(x as f32, x.partial_cmp(&f64::from(x as f32)));
    let integer = |x: i128| odd(x as f32, Some(x.cmp(&(x as f32 as i128))));
    match from {
        F64 => load(source, out, float),
        I64 => load(source, out, |x: i64| integer(x.into())),
        U64 => load(source, out, |x: u64| integer(x.into())),
        I32 => load(source, out, |x: i32| float(x.into())),
        U32 => load(source, out, |x: u32| float(x.into())),
        _ => to_f32(from, source, out),
    }
}

pub(super) fn to_f64(from: Element, source: &[u8], out: &mut [f64]) {
    match from {
        F64 => out.copy_from_slice(cast_slice(source)),
        F32 => load::<f32, _>(source, out, f64::from),
        F16 => load(source, out, f16::to_f64),
        Bf16 => load(source, out, bf16::to_f64),
        U64 => load(source, out, |x: u64| x as f64),
        _ => {
            to_i64(from, source, cast_slice_mut(out));
            out.iter_mut().for_each(|x| *x = x.to_bits() as i64 as f64);
        }
    }
}

/// Replaces the bits of each f64 by its value, truncated into the range of the integer type `to`.
pub(super) fn saturate_f64_bits(values: &mut [i64], to: Element) {
    let low = if matches!(to, I64 | I32 | I8 | I4) {
        -1_i128 << (to.bits() - 1)
    } else {
        0
    };
    let high = low + (1 << to.bits()) - 1;
    for value in values {
        let x = f64::from_bits(*value as u64);
        *value = match to {
            U64 => x as u64 as i64,
            _ => (x as i64).clamp(low as i64, high as i64),
        };
    }
}

pub(super) fn to_i64(from: Element, source: &[u8], out: &mut [i64]) {
    dispatch!(match from {
        I32 => load::<i32, _>(source, out, i64::from),
        U32 => load::<u32, _>(source, out, i64::from),
        I8 => load::<i8, _>(source, out, i64::from),
        U8 => load::<u8, _>(source, out, i64::from),
        I4 | U4 => load_nibbles(from, source, out, i64::from),
        _ => out.copy_from_slice(cast_slice(source)),
    })
}

pub(super) fn from_i64(values: &[i64], to: Element, target: &mut [u8]) {
    dispatch!(match to.bits() {
        4 => store_nibbles(values, target),
        8 => store(values, target, |x| x as u8),
        32 => store(values, target, |x| x as u32),
        _ => target.copy_from_slice(cast_slice(values)),
    })
}
