//! Rounds the columns of `b`, and reads them back.

use half::bf16;

use super::{
    BIAS, BLOCK, LEVELS, WORDS,
    block::{SIGNS, hadamard, to_bytes, to_nibbles},
};
use crate::{
    Matrix,
    matmul::{
        Format,
        words::{self, Word},
    },
    simd::{MAX_LANES, Vector, dispatch},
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
    format: Format,
    damping: &[f32],
    out: *mut u8,
    first: usize,
    width: usize,
) {
    for (step, top) in (0..source.rows).step_by(BLOCK).enumerate() {
        let rows = top..source.rows.min(top + BLOCK);
        let mut factors = SIGNS;
        for (factor, damping) in factors.iter_mut().zip(damping.iter().skip(top)) {
            *factor /= 1.0 - damping;
        }
        let out = out.wrapping_add(step * width * format.step_bytes());
        let (words, scales) = (
            out.cast::<f32>(),
            out.wrapping_add(width * (format.step_bytes() - 2))
                .cast::<bf16>(),
        );
        dispatch!(V => {
            let mut block = [V::zero(); BLOCK];
            for left in (0..source.columns).step_by(V::LANES) {
                let part = source.block(rows.clone(), left..source.columns.min(left + V::LANES));
                block[rows.len()..].fill(V::zero());
                // SAFETY: `block` is 64 rows of one vector, and the caller vouches for `out`.
                unsafe {
                    words::write(part, Word::F32, block.as_mut_ptr().cast(), V::LANES);
                    write_block(&mut block, &factors, format, words.add(first + left), width, scales.add(first + left));
                }
            }
        });
    }
}

#[inline(always)]
unsafe fn write_block<V: Vector>(
    block: &mut [V; BLOCK],
    factors: &[f32; BLOCK],
    format: Format,
    out: *mut f32,
    width: usize,
    scales: *mut bf16,
) {
    for (x, &factor) in block.iter_mut().zip(factors) {
        *x = *x * V::splat(factor);
    }
    hadamard(block);
    let mut halves = [bf16::ZERO; MAX_LANES];
    // SAFETY: the caller vouches for a vector of each word, and of scales.
    unsafe {
        if format == Format::Int4 {
            let (words, scale) = to_nibbles(block);
            scale.store_bf16(&mut halves);
            for (index, word) in words.into_iter().enumerate() {
                word.write(out.add(index * width));
            }
        } else {
            let (words, scale, _) = to_bytes(block);
            scale.store_upper_halves(&mut halves);
            for (index, word) in words.into_iter().enumerate() {
                word.xor(V::splat_bits(u32::from_ne_bytes([BIAS; 4])))
                    .write(out.add(index * width));
            }
        }
        scales
            .cast::<u8>()
            .copy_from_nonoverlapping(halves.as_ptr().cast(), 2 * V::LANES);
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
