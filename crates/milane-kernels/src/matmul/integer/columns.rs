//! Rounds the columns of `b`, and reads them back.

use std::{mem::MaybeUninit, slice};

use half::bf16;

use super::{
    BIAS, BLOCK, LEVELS, LONG_SPAN, WORDS,
    block::{SIGNS, byte_scale, hadamard, to_bytes, to_nibbles},
};
use crate::{
    Matrix,
    matmul::{
        Format, Panels,
        words::{self, Word},
    },
    simd::{Vector, dispatch},
    with_scratch,
};

/// The most columns that [`choose_damping`] looks at.
const SAMPLE: usize = 256;
/// The least share of a value of `a` that damping leaves.
const LEAST_KEPT: f32 = 1.0 / 16.0;

/// For each row of `b`, the share to take off the values of `a` that multiply it. The row is
/// enlarged to make up for it.
///
/// Trained networks meet their largest activations with their smallest weights. Rounding in 4 bits
/// would drown those, so a row that is smaller than the median is brought up to it.
pub(in crate::matmul) fn choose_damping(b: Matrix, damping: &mut [f32]) {
    damping.fill(0.0);
    let (sizes, columns) = (
        &mut damping[..b.rows],
        (0..b.columns).step_by(b.columns.div_ceil(SAMPLE).max(1)),
    );
    with_scratch(b.rows, |line: &mut [f32]| {
        for column in columns {
            b.block(0..b.rows, column..column + 1).read_column(line);
            sizes
                .iter_mut()
                .zip(&*line)
                .for_each(|(size, x)| *size += x * x);
        }
        line.copy_from_slice(sizes);
        let Some(middle) = line.len().checked_sub(1).map(|last| last / 2) else {
            return;
        };
        let median = *line.select_nth_unstable_by(middle, f32::total_cmp).1;
        for size in sizes {
            *size = if *size < median {
                1.0 - (*size / median).sqrt().max(LEAST_KEPT)
            } else {
                0.0
            };
        }
    });
}

impl Matrix<'_> {
    fn read_column(&self, out: &mut [f32]) {
        if self.transposed {
            return crate::FloatsMut::F32(out).copy_from(self.line(0));
        }
        out.iter_mut()
            .enumerate()
            .for_each(|(row, x)| *x = self.line(row).get(0));
    }
}

/// Writes `source` as columns `first..` of a panel of `width`, whose steps begin at `out`.
///
/// # Safety
/// Those columns of those steps, in whole vectors, must be writable and nobody else's.
pub(in crate::matmul) unsafe fn write_columns(
    source: Matrix,
    layout: &Panels,
    damping: &[f32],
    out: *mut u8,
    first: usize,
    width: usize,
) {
    let (format, height) = (layout.format, layout.span * BLOCK);
    let step_bytes = width * format.step_bytes();
    dispatch!(V => {
        let mut blocks = MaybeUninit::<[[V; BLOCK]; LONG_SPAN]>::uninit();
        for top in (0..source.rows).step_by(height) {
            let rows = top..source.rows.min(top + height);
            for left in (0..source.columns).step_by(V::LANES) {
                let part = source.block(rows.clone(), left..source.columns.min(left + V::LANES));
                let (start, count) = (blocks.as_mut_ptr().cast::<V>(), rows.len().div_ceil(BLOCK));
                // SAFETY: `blocks` has a vector for each row of a span, and the first `count` are
                // written whole. The caller vouches for `out`.
                unsafe {
                    words::write(part, Word::F32, start.cast(), V::LANES);
                    start.add(rows.len()).write_bytes(0, count * BLOCK - rows.len());
                    let span = slice::from_raw_parts_mut(start.cast::<[V; BLOCK]>(), count);
                    turn(span, damping.get(top..).unwrap_or(&[]));
                    write_span(span, format, out.add(top / BLOCK * step_bytes), first + left, width);
                }
            }
        }
    });
}

/// Turns each block, after enlarging its rows to make up for their `damping`.
#[inline(always)]
fn turn<V: Vector>(span: &mut [[V; BLOCK]], damping: &[f32]) {
    for (x, damping) in span.as_flattened_mut().iter_mut().zip(damping) {
        *x = *x * V::splat(1.0 / (1.0 - damping));
    }
    for block in span {
        for (x, sign) in block.iter_mut().zip(SIGNS) {
            *x = *x * V::splat(sign);
        }
        hadamard(block);
    }
}

/// Rounds turned blocks into a vector of columns from `column` on, in steps of `width` at `out`.
#[inline(always)]
unsafe fn write_span<V: Vector>(
    span: &[[V; BLOCK]],
    format: Format,
    out: *mut u8,
    column: usize,
    width: usize,
) {
    let mut scale = byte_scale(if format == Format::Int8 { span } else { &[] });
    for (index, block) in span.iter().enumerate() {
        // SAFETY: the caller vouches for a vector of each word, and of scales, in each step.
        unsafe {
            let step = out.add(index * width * format.step_bytes());
            let first = step.cast::<f32>().add(column);
            if format == Format::Int4 {
                let words;
                (words, scale) = to_nibbles(block);
                for (index, word) in words.into_iter().enumerate() {
                    word.write(first.add(index * width));
                }
            } else {
                for (index, word) in to_bytes(block, scale).0.into_iter().enumerate() {
                    word.xor(V::splat_bits(u32::from_ne_bytes([BIAS; 4])))
                        .write(first.add(index * width));
                }
            }
            let scales = step.add(width * (format.step_bytes() - 2)).cast::<bf16>();
            scale.store_bf16(slice::from_raw_parts_mut(scales.add(column), V::LANES));
        }
    }
}

/// The values of `column` in one `step` of a panel.
pub(in crate::matmul) fn read_block(
    step: &[u8],
    format: Format,
    damping: &[f32],
    column: usize,
) -> [f32; BLOCK] {
    let width = step.len() / format.step_bytes();
    let scale: bf16 = bytemuck::pod_read_unaligned(&step[step.len() - 2 * (width - column)..][..2]);
    let byte = |word: usize, index: usize| step[4 * (word * width + column) + index / WORDS];
    let mut block = std::array::from_fn(|index| {
        f32::from(match (format, index % WORDS) {
            (Format::Int4, word) => {
                LEVELS[usize::from((byte(word % 8, index) >> (word / 8 * 4)) & 15)]
            }
            (_, word) => (byte(word, index) ^ BIAS) as i8,
        })
    });
    hadamard(&mut block);
    std::array::from_fn(|index| {
        block[index] * SIGNS[index] * scale.to_f32() * (1.0 - damping.get(index).unwrap_or(&0.0))
    })
}
