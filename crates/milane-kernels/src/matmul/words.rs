//! Rewrites a matrix as rows of the 32-bit words that micro-kernels read.
//!
//! `a` is wanted with its depth along each row of words, and `b` with its depth across the rows.
//! Either may be stored either way, so one loop makes words, and another may then transpose them.

use std::mem::MaybeUninit;

use super::tile::MAX_COLUMNS;
use crate::{
    Floats, Matrix,
    floats::{Stored, with_slice},
    simd::{self, MAX_LANES, Vector, dispatch},
};

/// How many stored lines ahead a copy asks for memory.
const LINES_AHEAD: usize = 32;
/// The words that are transposed at a time, in the nearest cache.
const BLOCK_ROWS: usize = 2 * MAX_LANES;
const BLOCK_COLUMNS: usize = 8 * MAX_LANES;
const BLOCK_STRIDE: usize = BLOCK_COLUMNS + MAX_LANES;

/// What a word of the result holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Word {
    F32,
    /// An f32 that bf16 can hold.
    RoundedF32,
    /// Two bf16 from one row and neighbouring columns.
    PairInRow,
    /// Two bf16 from one column and neighbouring rows.
    PairInColumn,
}

impl Word {
    fn transposed(self) -> Self {
        match self {
            Self::PairInRow => Self::PairInColumn,
            Self::PairInColumn => Self::PairInRow,
            same => same,
        }
    }

    /// The rows and columns of values in a word.
    #[inline(always)]
    fn shape(self) -> (usize, usize) {
        match self {
            Self::F32 | Self::RoundedF32 => (1, 1),
            Self::PairInRow => (1, 2),
            Self::PairInColumn => (2, 1),
        }
    }

    /// A vector of words, given a way to read the vector of values at a (row, column) from its corner.
    #[inline(always)]
    fn make<V: Vector>(self, is_bf16: bool, read: impl Fn(usize, usize) -> V) -> V {
        match self {
            Self::RoundedF32 if !is_bf16 => read(0, 0).round_to_bf16(),
            Self::F32 | Self::RoundedF32 => read(0, 0),
            Self::PairInRow => read(0, 0).concatenate_bf16(read(0, V::LANES)),
            Self::PairInColumn if is_bf16 => read(0, 0).shift_right(16).or(read(1, 0)),
            Self::PairInColumn => read(0, 0).interleave_bf16(read(1, 0)),
        }
    }
}

/// Writes `source` as rows of words, `stride` words apart, each padded with zeros to whole vectors.
///
/// # Safety
/// Those rows of `out` must be writable, and nobody else's.
pub(super) unsafe fn write(source: Matrix, word: Word, out: *mut f32, stride: usize) {
    // SAFETY: the caller vouches for `out`.
    unsafe {
        if source.transposed {
            return transpose(source.transposed(), word.transposed(), out, stride);
        }
        let lines = if source.rows >= LINES_AHEAD / 2 {
            LINES_AHEAD
        } else {
            0
        };
        copy(&source, word, lines * source.stride, out, stride);
    }
}

/// [`write`] for a matrix that is not transposed. It asks for the values `ahead` of those it reads.
#[inline(never)]
unsafe fn copy(source: &Matrix, word: Word, ahead: usize, out: *mut f32, stride: usize) {
    // Each arm is a loop of its own, with no test of the word or the type inside.
    // SAFETY: the caller vouches for `out`.
    dispatch!(bf16 V => with_slice!(source.values, values => unsafe {
        match word {
            Word::F32 => copy_whole::<V, _>(values, source, Word::F32, ahead, out, stride),
            Word::RoundedF32 => copy_whole::<V, _>(values, source, Word::RoundedF32, ahead, out, stride),
            Word::PairInRow => copy_whole::<V, _>(values, source, Word::PairInRow, ahead, out, stride),
            Word::PairInColumn => copy_whole::<V, _>(values, source, Word::PairInColumn, ahead, out, stride),
        }
    }));
    let (height, width) = word.shape();
    if source.rows & (height - 1) != 0 || source.columns & (width * MAX_LANES - 1) != 0 {
        // SAFETY: as above.
        dispatch!(bf16 V => unsafe { copy_edges::<V>(source, word, out, stride) });
    }
}

/// Writes the vectors that need no padding. `values` are those of `source`.
#[inline(always)]
unsafe fn copy_whole<V: Vector, T: Stored>(
    values: &[T],
    source: &Matrix,
    word: Word,
    ahead: usize,
    out: *mut f32,
    stride: usize,
) {
    let ((height, width), line) = (word.shape(), source.stride);
    let vectors = source.columns / (width * V::LANES);
    for row in 0..source.rows / height {
        for vector in 0..vectors {
            let at = row * height * line + vector * width * V::LANES;
            let later = values.as_ptr().wrapping_add(at + ahead);
            simd::prefetch::<false>(later.cast());
            if height * width == 2 {
                simd::prefetch::<false>(
                    later
                        .wrapping_add(if height == 2 { line } else { V::LANES })
                        .cast(),
                );
            }
            // SAFETY: these values lie inside the matrix, and the caller vouches for `out`.
            unsafe {
                let words = if T::IS_BF16 && word == Word::PairInRow {
                    V::read(values.as_ptr().add(at).cast())
                } else {
                    word.make(
                        T::IS_BF16,
                        #[inline(always)]
                        |down, across| T::read::<V>(values, at + down * line + across),
                    )
                };
                words.write(out.add(row * stride + vector * V::LANES));
            }
        }
    }
}

/// Writes the vectors that reach past the last row or the last column.
#[inline(always)]
unsafe fn copy_edges<V: Vector>(source: &Matrix, word: Word, out: *mut f32, stride: usize) {
    let (height, width) = word.shape();
    let (whole, all) = (
        source.columns / (width * V::LANES),
        source.columns.div_ceil(width * V::LANES),
    );
    for (row, top) in (0..source.rows).step_by(height).enumerate() {
        let (last, is_whole) = (top + height - 1, top + height <= source.rows);
        let lines = [
            source.line(top),
            if is_whole {
                source.line(last)
            } else {
                Floats::F32(&[])
            },
        ];
        for vector in if is_whole { whole } else { 0 }..all {
            let at = vector * width * V::LANES;
            let words = word.make(
                false,
                #[inline(always)]
                |down, across| lines[down].load::<V>(at + across),
            );
            // SAFETY: the caller vouches for `out`.
            unsafe { words.write(out.add(row * stride + vector * V::LANES)) };
        }
    }
}

#[repr(align(64))]
struct Block(MaybeUninit<[f32; BLOCK_ROWS * BLOCK_STRIDE]>);

/// Writes the transpose of the words of `source`, which is not transposed itself.
unsafe fn transpose(source: Matrix, word: Word, out: *mut f32, stride: usize) {
    // A panel's few lines are streams that the CPU follows by itself, and f32 needs no converting.
    if let (Floats::F32(values), Word::F32) = (source.values, word)
        && source.rows <= MAX_COLUMNS
        && (source.rows | source.columns).is_multiple_of(MAX_LANES)
    {
        let (rows, columns, line) = (source.rows, source.columns, source.stride);
        // SAFETY: the matrix is whole squares, and the caller vouches for `out`.
        return dispatch!(V => unsafe { turn::<V>(values.as_ptr(), line, rows, columns, out, stride) });
    }
    let (mut block, (height, width)) = (Block(MaybeUninit::uninit()), word.shape());
    let (block, tall, wide) = (
        block.0.as_mut_ptr().cast::<f32>(),
        BLOCK_ROWS * height,
        BLOCK_COLUMNS * width,
    );
    for (down, top) in (0..source.rows).step_by(tall).enumerate() {
        for (across, left) in (0..source.columns).step_by(wide).enumerate() {
            let part = source.block(
                top..source.rows.min(top + tall),
                left..source.columns.min(left + wide),
            );
            // What lies below a short part may not be in memory, and is slow to ask for.
            let ahead = if left + wide < source.columns {
                wide
            } else if part.rows == tall {
                (tall * source.stride).saturating_sub(left)
            } else {
                0
            };
            let (rows, columns) = (part.rows.div_ceil(height), part.columns.div_ceil(width));
            // SAFETY: `block` has room for the part's words, and the caller vouches for `out`.
            unsafe {
                copy(&part, word, ahead, block, BLOCK_STRIDE);
                for row in rows..rows.next_multiple_of(MAX_LANES) {
                    block
                        .add(row * BLOCK_STRIDE)
                        .write_bytes(0, columns.next_multiple_of(MAX_LANES));
                }
                let out = out.add(across * BLOCK_COLUMNS * stride + down * BLOCK_ROWS);
                dispatch!(V => turn::<V>(block, BLOCK_STRIDE, rows, columns, out, stride));
            }
        }
    }
}

/// Transposes `sums[rows, columns]`, whose rows are `line` apart, into rows that are `stride` apart.
/// Both have room for whole vectors each way.
pub(super) fn turn_sums(
    sums: &[f32],
    line: usize,
    [rows, columns]: [usize; 2],
    out: &mut [f32],
    stride: usize,
) {
    let [height, width] = [rows, columns].map(|len| len.next_multiple_of(MAX_LANES));
    assert!(
        height * line + width <= sums.len() + line
            && height <= stride
            && columns * stride <= out.len()
    );
    // SAFETY: the sizes have just been checked.
    dispatch!(V => unsafe { turn::<V>(sums.as_ptr(), line, rows, columns, out.as_mut_ptr(), stride) });
}

/// Transposes words that are readable in whole squares, in rows that are `line` apart.
#[allow(clippy::needless_range_loop)]
#[inline(always)]
unsafe fn turn<V: Vector>(
    block: *const f32,
    line: usize,
    rows: usize,
    columns: usize,
    out: *mut f32,
    stride: usize,
) {
    for column in (0..columns).step_by(V::LANES) {
        for row in (0..rows).step_by(V::LANES) {
            let mut square = [V::zero(); MAX_LANES];
            // SAFETY: the caller vouches for both.
            unsafe {
                for lane in 0..V::LANES {
                    square[lane] = V::read(block.add((row + lane) * line + column));
                }
                V::transpose(&mut square);
                for lane in 0..V::LANES {
                    if column + lane < columns {
                        square[lane].write(out.add((column + lane) * stride + row));
                    }
                }
            }
        }
    }
}
