//! Padding, and the triangles of matrices.

use super::StridedCopy;
use crate::{Pool, View, reduce::TASK_ELEMENTS};

/// What fills the border of a padded tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Border {
    /// The element with these bytes.
    Constant(Vec<u8>),
    /// The nearest element.
    Edge,
    /// The mirror image, without the edge itself. The border must be smaller than its axis.
    Reflection,
}

/// Planned padding: one copy for the inside, and one for each part of the border.
#[derive(Clone, Debug)]
pub struct Pad {
    copies: Vec<StridedCopy>,
    fills: Vec<StridedCopy>,
    constant: Vec<u8>,
}

/// A box of the output, and what it is copied from.
#[derive(Clone)]
struct Region {
    shape: Vec<usize>,
    from: View,
    to: View,
}

impl Region {
    /// The `len` positions of the output's `axis` from `at` on, taken from `start` on in steps of `step`.
    fn part(&self, axis: usize, at: usize, len: usize, (start, step): (usize, isize)) -> Self {
        let mut shape = self.shape.clone();
        shape[axis] = len;
        Self {
            shape,
            from: self.from.clone().sliced(axis, start, step),
            to: self.to.clone().sliced(axis, at, 1),
        }
    }
}

impl Pad {
    /// Plans to copy a row-major tensor of `shape` into one that has `before` and `after`
    /// more elements, of `width` bytes, on each axis.
    pub fn new(
        width: usize,
        shape: &[usize],

        before: &[usize],
        after: &[usize],
        border: Border,
    ) -> Self {
        let padded: Vec<usize> = (0..shape.len())
            .map(|axis| before[axis] + shape[axis] + after[axis])
            .collect();
        let mut copies = vec![Region {
            to: View::dense(&padded),
            shape: padded,
            from: View::dense(shape),
        }];
        let mut fills = Vec::new();
        for (axis, &size) in shape.iter().enumerate() {
            let (before, after) = (before[axis], after[axis]);
            let (start, end) = match border {
                Border::Reflection => ((before, -1), (size.saturating_sub(2), -1)),
                _ => ((0, 0), (size.saturating_sub(1), 0)),
            };
            for region in std::mem::take(&mut copies) {
                copies.push(region.part(axis, before, size, (0, 1)));
                let sides = [
                    region.part(axis, 0, before, start),
                    region.part(axis, before + size, after, end),
                ];
                let regions = if matches!(border, Border::Constant(_)) {
                    &mut fills
                } else {
                    &mut copies
                };
                regions.extend(sides.into_iter().filter(|side| side.shape[axis] > 0));
            }
        }
        let copies = copies
            .iter()
            .map(|region| StridedCopy::new(width, &region.shape, &region.from, &region.to));
        let fill = |region: &Region| {
            StridedCopy::new(
                width,
                &region.shape,
                &View::broadcast(&[], &region.shape),
                &region.to,
            )
        };
        let constant = if let Border::Constant(bytes) = border {
            bytes
        } else {
            Vec::new()
        };
        Self {
            copies: copies.collect(),
            fills: fills.iter().map(fill).collect(),
            constant,
        }
    }

    /// Pads `source` into `target`.
    pub fn run(&self, pool: &Pool, source: &[u8], target: &mut [u8]) {
        self.copies
            .iter()
            .for_each(|copy| copy.run(pool, source, target));
        self.fills
            .iter()
            .for_each(|fill| fill.run(pool, &self.constant, target));
    }
}

/// Keeps one triangle of each matrix, and sets the rest to zero.
#[derive(Clone, Copy, Debug)]
pub struct Triangular {
    /// The bytes of one element.
    pub width: usize,
    /// Rows in a matrix.
    pub rows: usize,
    /// Columns in a matrix.
    pub columns: usize,
    /// Whether the part on and above the diagonal is kept, or that on and below it.
    pub upper: bool,
    /// How far the diagonal lies above the main one.
    pub diagonal: i64,
}

impl Triangular {
    /// Masks as many matrices as `target` has.
    pub fn run(&self, pool: &Pool, source: &[u8], target: &mut [u8]) {
        let row_bytes = (self.columns * self.width).max(1);
        pool.for_chunks(
            target,
            (4 * TASK_ELEMENTS).next_multiple_of(row_bytes),
            |start, target| {
                let rows = source[start..]
                    .chunks_exact(row_bytes)
                    .zip(target.chunks_exact_mut(row_bytes));
                for (index, (source, target)) in (start / row_bytes..).zip(rows) {
                    let edge = self
                        .diagonal
                        .saturating_add((index % self.rows + usize::from(!self.upper)) as i64);
                    let edge = edge.clamp(0, self.columns as i64) as usize * self.width;
                    let (kept, cleared) = if self.upper {
                        (edge..row_bytes, 0..edge)
                    } else {
                        (0..edge, edge..row_bytes)
                    };
                    target[kept.clone()].copy_from_slice(&source[kept]);
                    target[cleared].fill(0);
                }
            },
        );
    }
}
