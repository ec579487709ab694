//! Products of blocks that are already in a near cache, straight on the micro-kernels.
//!
//! Attention makes thousands of them, and writes some of their factors itself. Both factors are
//! plain tables of words, so any rectangle can be multiplied and a mask can skip the rest.

use std::ops::Range;

use super::{
    Format, Precision,
    tile::{self, Kernel, ROWS, Tile},
    words::{self, Word},
};
use crate::{Isa, Matrix, simd::MAX_LANES};

/// A table of 32-bit words. As a left factor a line is a row; as a right factor, a column.
#[derive(Clone, Copy)]
pub(crate) struct Words<'a> {
    words: &'a [f32],
    line_stride: usize,
    step_stride: usize,
}

impl<'a> Words<'a> {
    /// Lines that start `stride` words apart. Only a left factor may lie this way.
    pub fn by_line(words: &'a [f32], stride: usize) -> Self {
        Self {
            words,
            line_stride: stride,
            step_stride: 1,
        }
    }

    /// Steps that start `stride` words apart.
    pub fn by_step(words: &'a [f32], stride: usize) -> Self {
        Self {
            words,
            line_stride: 1,
            step_stride: stride,
        }
    }

    /// The part that starts at this line and this step.
    #[inline(always)]
    pub fn from(self, line: usize, step: usize) -> Self {
        let words = &self.words[line * self.line_stride + step * self.step_stride..];
        Self { words, ..self }
    }

    #[inline(always)]
    fn holds(&self, lines: usize, steps: usize) -> bool {
        steps == 0
            || (lines - 1) * self.line_stride + (steps - 1) * self.step_stride < self.words.len()
    }
}

/// The words between lines of `len`: an odd number of cache lines, to use all of a cache's sets.
pub(crate) fn stride(len: usize) -> usize {
    (len.div_ceil(MAX_LANES) | 1) * MAX_LANES
}

/// The micro-kernel for one precision.
#[derive(Clone, Copy)]
pub(crate) struct Direct {
    kernel: Kernel,
    lanes: usize,
    width: usize,
}

impl Direct {
    /// The rows that are best multiplied together.
    pub const ROWS: usize = ROWS;

    /// Factors are rounded only where that is faster.
    pub fn new(precision: Precision) -> Self {
        let isa = Isa::current();
        let precision = if isa.has_bf16() {
            precision
        } else {
            Precision::F32
        };
        let (lanes, width) = tile::lanes_and_columns(isa);
        Self {
            kernel: Kernel::new(precision.format(), precision),
            lanes,
            width,
        }
    }

    /// Whether a word holds two bf16 of neighbouring depths, and not one f32.
    #[inline(always)]
    pub fn has_pairs(&self) -> bool {
        self.kernel.format == Format::Bf16
    }

    /// The steps that hold `depth` values.
    #[inline(always)]
    pub fn steps(&self, depth: usize) -> usize {
        if self.has_pairs() {
            depth.div_ceil(2)
        } else {
            depth
        }
    }

    /// The f32 lanes of a vector.
    pub fn lanes(&self) -> usize {
        self.lanes
    }

    /// The words that [`Direct::left`] needs.
    pub fn left_len(&self, rows: usize, depth: usize) -> usize {
        rows * stride(self.steps(depth))
    }

    /// The words that [`Direct::right`] needs.
    pub fn right_len(&self, depth: usize, columns: usize) -> usize {
        self.steps(depth) * stride(columns)
    }

    /// Writes `a[m, k]` to `out` as a left factor.
    pub fn left<'a>(&self, a: Matrix, out: &'a mut [f32]) -> Words<'a> {
        let (out, stride) = (
            &mut out[..self.left_len(a.rows, a.columns)],
            stride(self.steps(a.columns)),
        );
        let word = if self.has_pairs() {
            Word::PairInRow
        } else {
            Word::F32
        };
        // SAFETY: `out` has a line of whole vectors for each row.
        unsafe { words::write(a, word, out.as_mut_ptr(), stride) };
        Words::by_line(out, stride)
    }

    /// Writes `b[k, n]` to `out` as a right factor, with zeros after it up to a whole vector.
    pub fn right<'a>(&self, b: Matrix, out: &'a mut [f32]) -> Words<'a> {
        let (out, stride) = (
            &mut out[..self.right_len(b.rows, b.columns)],
            stride(b.columns),
        );
        let word = if self.has_pairs() {
            Word::PairInColumn
        } else {
            Word::F32
        };
        // SAFETY: `out` has a line of whole vectors for each step.
        unsafe { words::write(b, word, out.as_mut_ptr(), stride) };
        Words::by_step(out, stride)
    }

    /// The product of `rows` lines of `a` and `columns` lines of `b`, over a range of the depth
    /// that starts on a step.
    #[inline(always)]
    pub fn product<'a>(
        &self,
        a: Words<'a>,
        b: Words<'a>,
        rows: usize,
        depth: Range<usize>,
        columns: usize,
    ) -> Block<'a> {
        let first = self.steps(depth.start);
        Block {
            direct: *self,
            a: a.from(0, first),
            b: b.from(0, first),
            rows,
            steps: self.steps(depth.end) - first,
            columns: (columns + self.lanes - 1) & !(self.lanes - 1),
            scale: 1.0,
        }
    }
}

/// A small product, ready to run. It writes whole vectors.
pub(crate) struct Block<'a> {
    direct: Direct,
    a: Words<'a>,
    b: Words<'a>,
    rows: usize,
    steps: usize,
    columns: usize,
    scale: f32,
}

impl Block<'_> {
    /// The same product times `scale`.
    #[inline(always)]
    pub fn scaled(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Writes it to rows that start `stride` apart, or adds it to them.
    pub fn run(&self, out: &mut [f32], stride: usize, accumulate: bool) {
        let Self {
            direct,
            a,
            b,
            rows,
            steps,
            columns,
            scale,
        } = *self;
        if rows == 0 || columns == 0 {
            return;
        }
        assert!(a.holds(rows, steps) && b.holds(columns, steps) && b.line_stride == 1);
        assert!(columns <= stride && (rows - 1) * stride + columns <= out.len());
        let (out, a_start) = (out.as_mut_ptr(), a.words.as_ptr());
        let mut tile = Tile {
            b_step: 4 * b.step_stride,
            scale,
            addend_stride: if accumulate { stride } else { 0 },
            out_stride: stride,
            ..Tile::new(steps, 4 * a.step_stride)
        };
        let mut row = 0;
        while row < rows {
            tile.rows = ROWS.min(rows - row);
            tile.a = std::array::from_fn(|index| {
                a_start.wrapping_add((row + index) * a.line_stride).cast()
            });
            let mut column = 0;
            while column < columns {
                tile.vectors = direct.width.min(columns - column) >> direct.lanes.trailing_zeros();
                tile.b = b.words[column.min(b.words.len())..].as_ptr().cast();
                tile.out = out.wrapping_add(row * stride + column);
                if accumulate {
                    tile.addend = tile.out;
                }
                // SAFETY: the sizes of both factors and of the output were checked above.
                unsafe { (direct.kernel.run)(&tile) };
                column += direct.width;
            }
            row += ROWS;
        }
    }
}
