//! Rounds the rows of `a`.

use super::{
    BIAS, BLOCK, LONG_SPAN, ROW_WORDS, WORDS,
    block::{SIGNS, byte_scale, hadamard, to_bytes},
};
use crate::{
    Floats, Matrix,
    matmul::words::{self, Word},
    simd::{self, MAX_LANES, Vector, dispatch},
    with_scratch,
};

/// Writes each row of `source` as its steps, in rows of `stride` words. `span` and `damping` are `b`'s.
pub(in crate::matmul) fn write_rows(
    source: Matrix,
    span: usize,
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
                span,
                damping,
                out,
                stride,
            );
        });
    }
    dispatch!(V => match span {
        LONG_SPAN => write_spans::<V, LONG_SPAN>(&source, damping, out, stride),
        _ => write_spans::<V, 1>(&source, damping, out, stride),
    });
}

/// Each lane takes a span. Short of rows, lanes take the later spans of the same rows, so that one
/// row fills them as well as many do.
#[inline(always)]
fn write_spans<V: Vector, const SPAN: usize>(
    source: &Matrix,
    damping: &[f32],
    out: &mut [f32],
    stride: usize,
) {
    let steps = source.columns.div_ceil(BLOCK);
    let mut blocks = [[V::zero(); BLOCK]; SPAN];
    // Each lane's row, and its first step.
    let mut places = [(0, 0); MAX_LANES];
    for top in (0..source.rows).step_by(V::LANES) {
        let bottom = source.rows.min(top + V::LANES);
        let (mut row, mut step) = (top, 0);
        while step < steps {
            let (blocks, mut count) = (&mut blocks[..SPAN.min(steps - step)], 0);
            while count < V::LANES && step < steps {
                places[count] = (row, step);
                load_span(source, row, step * BLOCK, damping, blocks, count);
                count += 1;
                (row, step) = if row + 1 < bottom {
                    (row + 1, step)
                } else {
                    (top, step + SPAN)
                };
            }
            round_spans(blocks, &places[..count], steps, out, stride);
        }
    }
}

/// Turns and rounds the loaded spans, and writes each to its place in rows of `steps`.
#[inline(always)]
fn round_spans<V: Vector>(
    blocks: &mut [[V; BLOCK]],
    places: &[(usize, usize)],
    steps: usize,
    out: &mut [f32],
    stride: usize,
) {
    for block in &mut *blocks {
        transpose_squares(block);
        hadamard(block);
    }
    let (scale, mut total) = (byte_scale(blocks), V::zero());
    let (mut scales, mut totals) = ([0.0; MAX_LANES], [0.0; MAX_LANES]);
    scale.store(&mut scales);
    // The kernel reads the total from a span's first step, which is thus written last.
    for (index, block) in blocks.iter().enumerate().rev() {
        let (mut words, sum) = to_bytes(block, scale);
        transpose_squares(&mut words);
        total = total.add_bits(sum);
        total.store(&mut totals);
        for (lane, &(row, first)) in places.iter().enumerate() {
            if first + index >= steps {
                break;
            }
            let out = &mut out[row * stride + (first + index) * ROW_WORDS..][..ROW_WORDS];
            for at in (0..WORDS).step_by(V::LANES) {
                words[at + lane].store(&mut out[at..]);
            }
            let bias = totals[lane].to_bits().wrapping_mul(BIAS.into());
            (out[WORDS], out[WORDS + 1]) = (scales[lane], f32::from_bits(bias.wrapping_neg()));
        }
    }
}

/// Loads the blocks of a row from column `first` on. Those past its end are zeros.
#[inline(always)]
fn load_span<V: Vector>(
    source: &Matrix,
    row: usize,
    first: usize,
    damping: &[f32],
    blocks: &mut [[V; BLOCK]],
    lane: usize,
) {
    let line = source.line(row);
    let ahead = if row + V::LANES < source.rows {
        V::LANES * source.stride
    } else {
        0
    };
    for (block, first) in blocks.iter_mut().zip((first..).step_by(BLOCK)) {
        let damping = damping
            .get(first..)
            .and_then(<[f32]>::first_chunk)
            .unwrap_or(&[0.0; BLOCK]);
        // The first two arms compile to loads with no tests between them.
        match line.slice(line.len().min(first)..line.len().min(first + BLOCK)) {
            values @ Floats::F32(whole) if whole.len() == BLOCK => {
                load(values, ahead, damping, block, lane)
            }
            values @ Floats::Bf16(whole) if whole.len() == BLOCK => {
                load(values, ahead, damping, block, lane)
            }
            values => load(values, ahead, damping, block, lane),
        }
    }
}

/// Puts one block where transposing takes it to `lane`.
#[inline(always)]
fn load<V: Vector>(
    values: Floats,
    ahead: usize,
    damping: &[f32; BLOCK],
    block: &mut [V; BLOCK],
    lane: usize,
) {
    // The rows that the lanes take next are asked for meanwhile.
    let (start, size) = values.raw();
    simd::prefetch_bytes(start.wrapping_add(ahead * size), BLOCK * size);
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
