//! A weight matrix, stored ready for the products that use it.

use std::ops::Range;

use super::{Format, Packed, Panels, panels::PARALLEL_VALUES, tile};
use crate::{Disjoint, FloatsMut, Matrix, MatrixMut, Pool, pool::TASKS_PER_THREAD};

/// The values in a task of staging: few enough that threads share an adapter's narrow weight.
const STRIP_VALUES: usize = 1 << 12;

/// The layout of a weight `W[rows, columns]`: panels for `x·Wᵀ`, then, if wanted, panels for
/// `dy·W`. It owns no memory. All-zero bytes are a weight of zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WeightLayout {
    rows: usize,
    columns: usize,
    forward: Panels,
    backward: Option<Panels>,
}

impl WeightLayout {
    /// The layout for the current instruction set.
    pub fn new(format: Format, rows: usize, columns: usize, transposed_too: bool) -> Self {
        let mut forward = Panels::new(format, columns, rows);
        let backward = transposed_too.then(|| Panels::new(format, rows, columns).for_training());
        if transposed_too {
            forward = forward.for_training();
        }
        Self {
            rows,
            columns,
            forward,
            backward,
        }
    }

    /// `(rows, columns)`.
    pub fn shape(&self) -> (usize, usize) {
        (self.rows, self.columns)
    }

    /// Whether it has panels for `dy·W`.
    pub fn has_backward(&self) -> bool {
        self.backward.is_some()
    }

    /// The size of the stored weight.
    pub fn bytes(&self) -> usize {
        self.forward.bytes() + self.backward.map_or(0, |panels| panels.bytes())
    }

    /// Writes `weight` to `out`, which is best aligned to 64 bytes.
    pub fn stage(&self, pool: &Pool, weight: Matrix, out: &mut [u8]) {
        assert_eq!((weight.rows, weight.columns), self.shape());
        self.forward.prepare(weight.transposed(), out);
        if let Some(panels) = &self.backward {
            panels.prepare(weight, &mut out[self.forward.bytes()..]);
        }
        let staging = self.staging(out);
        self.for_blocks(pool, |rows, columns| {
            // SAFETY: the blocks do not overlap.
            unsafe {
                staging.write(
                    weight.block(rows.clone(), columns.clone()),
                    rows.start,
                    columns.start,
                )
            };
        });
    }

    /// `Wᵀ`, the right factor of a linear layer.
    pub fn forward<'a>(&self, bytes: &'a [u8]) -> Packed<'a> {
        self.forward.view(bytes)
    }

    /// `W`, the right factor of its input's gradient, if that is stored too.
    pub fn backward<'a>(&self, bytes: &'a [u8]) -> Option<Packed<'a>> {
        Some(self.backward?.view(&bytes[self.forward.bytes()..]))
    }

    /// Reads the whole weight back.
    pub fn read(&self, pool: &Pool, bytes: &[u8], out: FloatsMut) {
        assert_eq!(out.as_floats().len(), self.rows * self.columns);
        self.gather_rows(pool, bytes, &|row| row, out);
    }

    /// Fills row `i` of `out[_, columns]` with row `source(i)` of the weight: an embedding lookup.
    pub fn gather_rows(
        &self,
        pool: &Pool,
        bytes: &[u8],
        source: &(dyn Fn(usize) -> usize + Sync),
        out: FloatsMut,
    ) {
        let Some(count) = out.as_floats().len().checked_div(self.columns) else {
            return;
        };
        let (packed, out) = (
            self.forward(bytes),
            MatrixMut::new(out, count, self.columns),
        );
        pool.for_ranges(
            count,
            (PARALLEL_VALUES / 8 / self.columns).next_power_of_two(),
            |rows| {
                // SAFETY: the tasks' rows do not overlap.
                let mut out = unsafe { out.share(rows.clone(), 0..self.columns) };
                for (index, row) in rows.enumerate() {
                    packed.read_column(source(row), out.row(index));
                }
            },
        );
    }

    /// Calls `body` in parallel on the rows and columns of blocks that [`Staging::write`] takes.
    /// They are whole rows, unless the threads need more of them.
    pub(crate) fn for_blocks(&self, pool: &Pool, body: impl Fn(Range<usize>, Range<usize>) + Sync) {
        let grain = self.forward.height().max(tile::MAX_COLUMNS);
        let height = (STRIP_VALUES / self.columns.max(1))
            .max(1)
            .next_multiple_of(grain);
        let strips = self.rows.div_ceil(height);
        let parts = (TASKS_PER_THREAD * pool.threads())
            .div_ceil(strips.max(1))
            .min(height.min(self.rows) * self.columns * 2 / PARALLEL_VALUES);
        let width = self
            .columns
            .div_ceil(parts.max(1))
            .max(1)
            .next_multiple_of(grain);
        let parts = self.columns.div_ceil(width);
        pool.run(strips * parts, |task| {
            let (top, left) = (task / parts * height, task % parts * width);
            body(
                top..self.rows.min(top + height),
                left..self.columns.min(left + width),
            );
        });
    }

    pub(crate) fn staging<'a>(&self, out: &'a mut [u8]) -> Staging<'a> {
        let (forward, backward) = out[..self.bytes()].split_at_mut(self.forward.bytes());
        Staging {
            layout: *self,
            forward: Disjoint::new(forward),
            backward: Disjoint::new(backward),
        }
    }
}

/// A stored weight that several tasks are writing.
pub(crate) struct Staging<'a> {
    layout: WeightLayout,
    forward: Disjoint<'a, u8>,
    backward: Disjoint<'a, u8>,
}

impl Staging<'_> {
    /// Writes the block whose corner is at (`row`, `column`), while it is still in cache.
    ///
    /// # Safety
    /// No other thread may write the same block.
    pub unsafe fn write(&self, block: Matrix, row: usize, column: usize) {
        // SAFETY: `WeightLayout::staging` sized both parts, and the caller owns the block.
        unsafe {
            self.layout
                .forward
                .pack_block(block.transposed(), column, row, &self.forward);
            if let Some(panels) = &self.layout.backward {
                panels.pack_block(block, row, column, &self.backward);
            }
        }
    }
}
