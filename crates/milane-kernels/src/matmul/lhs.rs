//! A product's left factor, and how micro-kernels find its rows.

use std::ops::Range;

use super::{
    integer,
    panels::PARALLEL_VALUES,
    tile::{Kernel, RowType},
    words::{self, Word},
};
use crate::{Disjoint, Floats, FloatsMut, Matrix, Pool, simd::MAX_LANES, with_scratch};

/// The left factor, `[m, k]`.
#[derive(Clone, Copy, Debug)]
pub enum Lhs<'a> {
    /// A plain matrix.
    Matrix(Matrix<'a>),
    /// A convolution's input.
    Patches(Patches<'a>),
}

/// A matrix whose rows are gathered from runs of values, as a convolution's are from a padded,
/// channels-last image: `a[i, t·run + j] = values[rows[i] + taps[t] + j]`.
///
/// Nothing is copied when the values are what the product multiplies: f32 for f32, or bf16 with
/// an even `run` for bf16.
#[derive(Clone, Copy, Debug)]
pub struct Patches<'a> {
    values: Floats<'a>,
    rows: &'a [u32],
    taps: &'a [u32],
    run: usize,
}

impl<'a> Patches<'a> {
    /// Checks that every run lies within `values`.
    pub fn new(values: Floats<'a>, rows: &'a [u32], taps: &'a [u32], run: usize) -> Self {
        let last = |offsets: &[u32]| offsets.iter().fold(0, |last, &at| last.max(at)) as usize;
        let is_empty = rows.is_empty() || taps.is_empty() || run == 0;
        assert!(is_empty || (last(rows) + last(taps)).saturating_add(run) <= values.len());
        Self {
            values,
            rows,
            taps,
            run,
        }
    }

    fn gather(&self, row: usize, depth: Range<usize>, mut out: FloatsMut) {
        let mut at = depth.start;
        while at < depth.end {
            let (tap, along) = (at / self.run, at % self.run);
            let len = (self.run - along).min(depth.end - at);
            let from = self.rows[row] as usize + self.taps[tap] as usize + along;
            let to = at - depth.start;
            match (self.values.slice(from..from + len), out.slice(to..to + len)) {
                (Floats::F32(from), FloatsMut::F32(to)) => to.copy_from_slice(from),
                (from, mut to) => to.copy_from(from),
            }
            at += len;
        }
    }
}

impl<'a> From<Matrix<'a>> for Lhs<'a> {
    fn from(matrix: Matrix<'a>) -> Self {
        Self::Matrix(matrix)
    }
}

impl<'a> From<Patches<'a>> for Lhs<'a> {
    fn from(patches: Patches<'a>) -> Self {
        Self::Patches(patches)
    }
}

/// Rows in the form that a kernel reads.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    start: *const u8,
    /// Each row's offset in units; when empty, rows are `stride` bytes apart.
    offsets: &'a [u32],
    stride: usize,
    pub taps: &'a [u32],
    pub unit: usize,
    /// Steps in each tap.
    pub steps: usize,
}

// SAFETY: it stands for a shared slice.
unsafe impl Sync for Rows<'_> {}

impl Rows<'_> {
    fn evenly_spaced(start: *const u8, stride: usize, steps: usize) -> Self {
        Self {
            start,
            offsets: &[],
            stride,
            taps: &[0],
            unit: 0,
            steps,
        }
    }

    #[inline(always)]
    pub fn row(&self, index: usize) -> *const u8 {
        let offset = self
            .offsets
            .get(index)
            .map_or(index * self.stride, |&at| at as usize * self.unit);
        self.start.wrapping_add(offset)
    }
}

impl Lhs<'_> {
    /// `(m, k)`.
    pub fn shape(&self) -> (usize, usize) {
        match self {
            Self::Matrix(matrix) => (matrix.rows, matrix.columns),
            Self::Patches(patches) => (patches.rows.len(), patches.taps.len() * patches.run),
        }
    }

    /// Whether `kernel` can read it where it lies.
    pub(super) fn suits(&self, kernel: &Kernel) -> bool {
        let (values, run) = match self {
            Self::Matrix(matrix) if matrix.transposed => return false,
            Self::Matrix(matrix) => (matrix.values, matrix.columns),
            Self::Patches(patches) => (patches.values, patches.run),
        };
        let same_type = matches!(
            (values, kernel.row_type),
            (Floats::F32(_), RowType::F32) | (Floats::Bf16(_), RowType::Bf16)
        );
        same_type && run > 0 && run.is_multiple_of(kernel.format.step())
    }

    /// Blocks of the depth start at multiples of this.
    pub(super) fn depth_grain(&self, kernel: &Kernel) -> usize {
        match self {
            Self::Patches(patches) if patches.taps.len() > 1 && self.suits(kernel) => patches.run,
            _ => integer::BLOCK * kernel.span,
        }
    }

    /// Lends `work` a rectangle of it in the form that `kernel` reads.
    pub(super) fn with_rows(
        &self,
        pool: &Pool,
        kernel: &Kernel,
        rows: Range<usize>,
        depth: Range<usize>,
        damping: &[f32],
        work: &mut dyn FnMut(Rows),
    ) {
        let steps = depth.len().div_ceil(kernel.format.step());
        if self.suits(kernel) {
            return work(self.in_place(kernel, rows, depth));
        }
        // An odd number of cache lines between rows spreads them over the cache's sets.
        let stride = ((steps * kernel.row_step()).div_ceil(4 * MAX_LANES) | 1) * MAX_LANES;
        with_scratch(rows.len() * stride, |scratch: &mut [f32]| {
            let shared = Disjoint::new(scratch);
            let grain = (PARALLEL_VALUES / depth.len().max(1))
                .max(1)
                .next_multiple_of(MAX_LANES);
            pool.for_ranges(rows.len(), grain, |part| {
                // SAFETY: the tasks' rows do not overlap.
                let out = unsafe { shared.slice(part.start * stride..part.end * stride) };
                self.convert(
                    kernel,
                    rows.start + part.start..rows.start + part.end,
                    depth.clone(),
                    damping,
                    out,
                    stride,
                );
            });
            work(Rows::evenly_spaced(
                shared.as_ptr().cast(),
                4 * stride,
                steps,
            ));
        });
    }

    fn in_place(&self, kernel: &Kernel, rows: Range<usize>, depth: Range<usize>) -> Rows<'_> {
        let step = kernel.format.step();
        match self {
            Self::Matrix(matrix) => {
                let (start, unit) = matrix.block(rows, depth.clone()).values.raw();
                Rows::evenly_spaced(start, matrix.stride * unit, depth.len() / step)
            }
            Self::Patches(patches) => {
                let (start, unit) = patches.values.raw();
                Rows {
                    start: start.wrapping_add(depth.start % patches.run * unit),
                    offsets: &patches.rows[rows],
                    stride: 0,
                    taps: &patches.taps[depth.start / patches.run..depth.end.div_ceil(patches.run)],
                    unit,
                    steps: depth.len().min(patches.run) / step,
                }
            }
        }
    }

    /// Writes a rectangle as rows of `stride` words, which is enough for whole vectors.
    fn convert(
        &self,
        kernel: &Kernel,
        rows: Range<usize>,
        depth: Range<usize>,
        damping: &[f32],
        out: &mut [f32],
        stride: usize,
    ) {
        let write = |block: Matrix, out: &mut [f32]| {
            let word = match kernel.row_type {
                RowType::F32 => Word::F32,
                RowType::RoundedF32 => Word::RoundedF32,
                RowType::Bf16 => Word::PairInRow,
                RowType::Int8 => {
                    return integer::write_rows(block, kernel.span, damping, out, stride);
                }
            };
            // An odd depth is padded with a zero by the vector that holds its last value.
            // SAFETY: `out` has the block's rows.
            unsafe { words::write(block, word, out.as_mut_ptr(), stride) };
        };
        match self {
            Self::Matrix(matrix) => write(matrix.block(rows, depth), out),
            Self::Patches(patches) => with_scratch(depth.len(), |line: &mut [f32]| {
                for (row, out) in rows.zip(out.chunks_exact_mut(stride)) {
                    patches.gather(row, depth.clone(), FloatsMut::F32(line));
                    write(Matrix::new(&*line, 1, depth.len()), out);
                }
            }),
        }
    }
}
