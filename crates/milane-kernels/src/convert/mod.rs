//! Numeric conversion, by the rules of WebNN's `cast`.
//!
//! | From | To | Result |
//! | --- | --- | --- |
//! | any | the same | The same bits, NaN payloads too |
//! | any | float | Rounded once, ties to even; subnormals and signed zero are kept |
//! | float | integer | Truncated and saturated; NaN gives 0 |
//! | integer | integer | The lowest bits |

mod element;
mod loops;
mod rows;
#[cfg(test)]
mod tests;

use bytemuck::{cast_slice, cast_slice_mut};

pub use element::{Element, Number};
pub(crate) use loops::truncate;
pub use rows::{Rows, convert_rows, convert_rows_measured};

use crate::with_scratch;

/// Elements that pass through an intermediate type at a time. Even, so that nibbles stay paired.
const BLOCK: usize = 1024;

/// Converts `count` elements. Neither slice need be aligned, and both may be longer than needed.
pub fn convert(count: usize, from: Element, source: &[u8], to: Element, target: &mut [u8]) {
    let (source, target) = (&source[..from.bytes(count)], &mut target[..to.bytes(count)]);
    if from == to || count == 0 {
        target.copy_from_slice(source);
    } else if !is_aligned(from, source) || !is_aligned(to, target) {
        convert_unaligned(count, from, source, to, target);
    } else if to == Element::F32 && from.bits() >= 8 {
        loops::to_f32(from, source, cast_slice_mut(target));
    } else if from == Element::F32 && to.bits() >= 8 {
        loops::from_f32(cast_slice(source), to, target);
    } else {
        with_scratch(count.min(BLOCK), |block: &mut [i64]| {
            for (count, source, target) in blocks(count, from, source, to, target) {
                convert_through(&mut block[..count], from, source, to, target);
            }
        });
    }
}

/// [`convert`] for typed slices of one length.
pub fn convert_slice<A: Number, B: Number>(source: &[A], target: &mut [B]) {
    assert_eq!(source.len(), target.len());
    convert(
        source.len(),
        A::ELEMENT,
        cast_slice(source),
        B::ELEMENT,
        cast_slice_mut(target),
    );
}

fn is_aligned(element: Element, bytes: &[u8]) -> bool {
    bytes.as_ptr().addr() & (element.bytes(1) - 1) == 0
}

/// Matching pieces of both slices, each with its number of elements.
fn blocks<'a>(
    count: usize,
    from: Element,
    source: &'a [u8],
    to: Element,
    target: &'a mut [u8],
) -> impl Iterator<Item = (usize, &'a [u8], &'a mut [u8])> {
    let pieces = source
        .chunks(from.bytes(BLOCK))
        .zip(target.chunks_mut(to.bytes(BLOCK)));
    let starts = (0..count).step_by(BLOCK);
    starts
        .zip(pieces)
        .map(move |(start, (source, target))| (BLOCK.min(count - start), source, target))
}

fn convert_unaligned(count: usize, from: Element, source: &[u8], to: Element, target: &mut [u8]) {
    with_scratch(2 * BLOCK * size_of::<u64>(), |scratch: &mut [u8]| {
        let (before, after) = scratch.split_at_mut(BLOCK * size_of::<u64>());
        for (count, source, target) in blocks(count, from, source, to, target) {
            before[..source.len()].copy_from_slice(source);
            convert(count, from, before, to, after);
            target.copy_from_slice(&after[..target.len()]);
        }
    });
}

/// Converts by way of i64 or f32, whichever leaves the result as if converted directly.
fn convert_through(
    block: &mut [i64],
    from: Element,
    source: &[u8],
    to: Element,
    target: &mut [u8],
) {
    use Element::*;
    let count = block.len();
    let floats = &mut cast_slice_mut::<i64, f32>(block)[..count];
    match (from, to) {
        (_, F64) => loops::to_f64(from, source, cast_slice_mut(target)),
        // Integers that f32 must round are infinite in f16 either way.
        (F64, F16 | Bf16) | (I64 | U64 | I32 | U32, Bf16) => {
            loops::to_f32_odd(from, source, floats);
            loops::from_f32(floats, to, target);
        }
        (_, F32 | F16 | Bf16) | (F16 | Bf16, I64 | U64 | I32 | U32 | I8 | U8) => {
            loops::to_f32(from, source, floats);
            loops::from_f32(floats, to, target);
        }
        (F64 | F32 | F16 | Bf16, _) => {
            loops::to_f64(from, source, cast_slice_mut(block));
            loops::saturate_f64_bits(block, to);
            loops::from_i64(block, to, target);
        }
        _ => {
            loops::to_i64(from, source, block);
            loops::from_i64(block, to, target);
        }
    }
}
