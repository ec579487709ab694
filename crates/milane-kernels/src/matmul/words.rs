//! Rewrites a matrix as rows of the 32-bit words that micro-kernels read.
//!
//! `a` is wanted with its depth along each row of words, and `b` with its depth across the rows.
//! Either may be stored either way, so there is one copying loop and one transposing loop.

use crate::{
    Floats, Matrix,
    simd::{MAX_LANES, Vector, dispatch},
};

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
}

/// Writes `source` as rows of words, `stride` words apart, each padded with zeros to whole vectors.
///
/// # Safety
/// Those rows of `out` must be writable, and nobody else's.
pub(super) unsafe fn write(source: Matrix, word: Word, out: *mut f32, stride: usize) {
    let (stored, word) = if source.transposed {
        (source.transposed(), word.transposed())
    } else {
        (source, word)
    };
    let target = Target {
        out,
        stride,
        transposing: source.transposed,
    };
    // SAFETY: the caller vouches for `out`.
    dispatch!(bf16 V => unsafe {
        match word {
            Word::F32 => target.fill::<V, Singles<false>>(&stored),
            Word::RoundedF32 => target.fill::<V, Singles<true>>(&stored),
            Word::PairInRow => target.fill::<V, PairsInRow>(&stored),
            Word::PairInColumn => target.fill::<V, PairsInColumn>(&stored),
        }
    });
}

/// Reads a matrix that is not transposed as a matrix of words.
trait Reader {
    /// The rows and columns of values in a word.
    const SHAPE: (usize, usize);

    /// The words from column `at` on, made of one or two lines of values; zeros past the end.
    fn load<V: Vector>(lines: [Floats; 2], at: usize) -> V;

    #[inline(always)]
    fn lines<'a>(source: &Matrix<'a>, row: usize) -> [Floats<'a>; 2] {
        let first = source.line(row * Self::SHAPE.0);
        let paired = Self::SHAPE.0 == 2 && 2 * row + 1 < source.rows;
        [
            first,
            if paired {
                source.line(2 * row + 1)
            } else {
                first.slice(0..0)
            },
        ]
    }
}

struct Singles<const ROUNDED: bool>;
struct PairsInRow;
struct PairsInColumn;

impl<const ROUNDED: bool> Reader for Singles<ROUNDED> {
    const SHAPE: (usize, usize) = (1, 1);

    #[inline(always)]
    fn load<V: Vector>([line, _]: [Floats; 2], at: usize) -> V {
        let values = line.load::<V>(at);
        if ROUNDED {
            values.round_to_bf16()
        } else {
            values
        }
    }
}

impl Reader for PairsInRow {
    const SHAPE: (usize, usize) = (1, 2);

    #[inline(always)]
    fn load<V: Vector>([line, _]: [Floats; 2], at: usize) -> V {
        if let Floats::Bf16(values) = line
            && let Some(pairs) = values.get(2 * at..2 * (at + V::LANES))
        {
            // SAFETY: the slice is as long as a vector.
            return unsafe { V::read(pairs.as_ptr().cast()) };
        }
        line.load::<V>(2 * at)
            .concatenate_bf16(line.load(2 * at + V::LANES))
    }
}

impl Reader for PairsInColumn {
    const SHAPE: (usize, usize) = (2, 1);

    #[inline(always)]
    fn load<V: Vector>([even, odd]: [Floats; 2], at: usize) -> V {
        even.load::<V>(at).interleave_bf16(odd.load(at))
    }
}

struct Target {
    out: *mut f32,
    stride: usize,
    transposing: bool,
}

impl Target {
    #[inline(always)]
    unsafe fn fill<V: Vector, R: Reader>(&self, source: &Matrix) {
        let (rows, columns) = (
            source.rows.div_ceil(R::SHAPE.0),
            source.columns.div_ceil(R::SHAPE.1),
        );
        // SAFETY: the caller vouches for the rows of words, in whole vectors.
        unsafe {
            if self.transposing {
                self.transpose::<V, R>(source, rows, columns);
            } else {
                self.copy::<V, R>(source, rows, columns);
            }
        }
    }

    #[inline(always)]
    unsafe fn copy<V: Vector, R: Reader>(&self, source: &Matrix, rows: usize, columns: usize) {
        let Self { out, stride, .. } = *self;
        for row in 0..rows {
            let lines = R::lines(source, row);
            for at in (0..columns).step_by(V::LANES) {
                // SAFETY: see `fill`.
                unsafe { R::load::<V>(lines, at).write(out.add(row * stride + at)) };
            }
        }
    }

    /// Copies a strip of `LANES` rows at a time into the nearest cache, then transposes its squares.
    #[inline(always)]
    unsafe fn transpose<V: Vector, R: Reader>(&self, source: &Matrix, rows: usize, columns: usize) {
        const SQUARES: usize = 8;
        let Self { out, stride, .. } = *self;
        let mut strip = [[V::zero(); MAX_LANES]; SQUARES];
        for first_row in (0..rows).step_by(V::LANES) {
            for first in (0..columns).step_by(SQUARES * V::LANES) {
                let squares = &mut strip[..(columns - first).div_ceil(V::LANES).min(SQUARES)];
                for lane in 0..V::LANES {
                    let row = first_row + lane;
                    let lines = if row < rows {
                        R::lines(source, row)
                    } else {
                        [Floats::F32(&[]); 2]
                    };
                    for (index, square) in squares.iter_mut().enumerate() {
                        square[lane] = R::load(lines, first + index * V::LANES);
                    }
                }
                for (index, square) in squares.iter().enumerate() {
                    let (column, mut square) = (first + index * V::LANES, *square);
                    V::transpose(&mut square);
                    for (lane, words) in square[..V::LANES].iter().enumerate() {
                        if column + lane < columns {
                            // SAFETY: see `fill`.
                            unsafe { words.write(out.add((column + lane) * stride + first_row)) };
                        }
                    }
                }
            }
        }
    }
}
