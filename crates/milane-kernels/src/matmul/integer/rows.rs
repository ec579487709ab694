//! Rounds the rows of `a`.

use super::{
    BIAS, BLOCK, ROW_WORDS, WORDS,
    block::{SIGNS, hadamard, to_bytes},
};
use crate::{
    Floats, Matrix,
    matmul::words::{self, Word},
    simd::{MAX_LANES, Vector, dispatch},
    with_scratch,
};

/// Writes each row of `source` as its steps, in rows of `stride` words. `damping` is that of `b`.
pub(in crate::matmul) fn write_rows(
    source: Matrix,
    damping: &[f32],
    out: &mut [f32],
    stride: usize,
) {
    if source.transposed {
        let (rows, columns) = (source.rows, source.columns);
        let line = columns.next_multiple_of(MAX_LANES);
        return with_scratch(rows * line, |copy: &mut [f32]| {
            // SAFETY: `copy` has these rows, in whole vectors.
            unsafe { words::write(source, Word::F32, copy.as_mut_ptr(), line) };
            write_rows(
                Matrix::strided((&*copy).into(), rows, columns, line),
                damping,
                out,
                stride,
            );
        });
    }
    dispatch!(V => write_blocks::<V>(&source, damping, out, stride));
}

/// Lanes take blocks in the order of memory, so that one row fills them as well as many do.
#[inline(always)]
fn write_blocks<V: Vector>(source: &Matrix, damping: &[f32], out: &mut [f32], stride: usize) {
    let steps = source.columns.div_ceil(BLOCK);
    let (mut row, mut step) = (0, 0);
    let (mut block, mut starts) = ([V::zero(); BLOCK], [0; MAX_LANES]);
    while row < source.rows && steps > 0 {
        let mut count = 0;
        while count < V::LANES && row < source.rows {
            let (line, first) = (source.line(row), step * BLOCK);
            let damping = damping
                .get(first..)
                .and_then(<[f32]>::first_chunk)
                .unwrap_or(&[0.0; BLOCK]);
            // The first two arms compile to loads with no tests between them.
            match line.slice(first..line.len().min(first + BLOCK)) {
                values @ Floats::F32(whole) if whole.len() == BLOCK => {
                    load(values, damping, &mut block, count)
                }
                values @ Floats::Bf16(whole) if whole.len() == BLOCK => {
                    load(values, damping, &mut block, count)
                }
                values => load(values, damping, &mut block, count),
            }
            starts[count] = row * stride + step * ROW_WORDS;
            count += 1;
            (row, step) = if step + 1 < steps {
                (row, step + 1)
            } else {
                (row + 1, 0)
            };
        }
        transpose_squares(&mut block);
        hadamard(&mut block);
        let (mut words, scale, sum) = to_bytes(&block);
        transpose_squares(&mut words);
        let (mut scales, mut sums) = ([0.0; MAX_LANES], [0.0; MAX_LANES]);
        scale.store(&mut scales);
        sum.store(&mut sums);
        for lane in 0..count {
            let out = &mut out[starts[lane]..][..ROW_WORDS];
            for at in (0..WORDS).step_by(V::LANES) {
                words[at + lane].store(&mut out[at..]);
            }
            out[WORDS] = scales[lane];
            out[WORDS + 1] = f32::from_bits(
                sums[lane]
                    .to_bits()
                    .wrapping_mul(BIAS.into())
                    .wrapping_neg(),
            );
        }
    }
}

/// Puts one block where transposing takes it to `lane`.
#[inline(always)]
fn load<V: Vector>(values: Floats, damping: &[f32; BLOCK], block: &mut [V; BLOCK], lane: usize) {
    for square in 0..BLOCK / V::LANES {
        let at = square * V::LANES;
        let x = values.load::<V>(at) * V::load(&SIGNS[at..]);
        block[at + lane] = x.mul_add(-V::load(&damping[at..]), x);
    }
}

#[inline(always)]
fn transpose_squares<V: Vector>(vectors: &mut [V]) {
    for vectors in vectors.chunks_exact_mut(V::LANES) {
        let mut square = [V::zero(); MAX_LANES];
        square[..V::LANES].copy_from_slice(vectors);
        V::transpose(&mut square);
        vectors.copy_from_slice(&square[..V::LANES]);
    }
}
