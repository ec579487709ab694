//! The packed form of a product's right factor.
//!
//! Columns are cut into panels as wide as a tile; the last is as narrow as whole vectors allow.
//! A panel holds its columns' words step after step, so a micro-kernel reads it as one stream.

use std::ops::Range;

use super::{
    tile,
    words::{self, Word},
};
use crate::{Disjoint, FloatsMut, Isa, Matrix, Pool};

/// Values under which packing is not worth waking other threads for.
pub(super) const PARALLEL_VALUES: usize = 1 << 15;

/// How packed values are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    /// Exactly.
    F32,
    /// Rounded to bf16.
    Bf16,
}

impl Format {
    /// The depth that a micro-kernel takes at a time.
    pub(super) fn step(self) -> usize {
        match self {
            Self::F32 => 1,
            Self::Bf16 => 2,
        }
    }

    /// The bytes of one column in one step.
    pub(super) fn step_bytes(self) -> usize {
        4
    }
}

/// The layout of a packed `[k, n]` factor, for the instruction set that was current when it was
/// made. It owns no memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Panels {
    pub(super) format: Format,
    depth: usize,
    columns: usize,
    lanes: usize,
    /// The columns of a full panel.
    pub(super) width: usize,
}

impl Panels {
    /// The layout for `depth` rows of `columns`.
    pub fn new(format: Format, depth: usize, columns: usize) -> Self {
        let layout = Self::tiled(format, depth, columns);
        #[cfg(target_vendor = "apple")]
        if format == Format::F32 && super::accelerate::takes_weight(depth, columns) {
            return layout.row_major();
        }
        layout
    }

    /// The layout that the micro-kernels read fastest.
    pub(crate) fn tiled(format: Format, depth: usize, columns: usize) -> Self {
        let (lanes, width) = tile::lanes_and_columns(Isa::current());
        Self {
            format,
            depth,
            columns,
            lanes,
            width,
        }
    }

    /// One panel of all the columns, which Accelerate can read too.
    #[cfg(any(target_vendor = "apple", test))]
    pub(super) fn row_major(self) -> Self {
        Self {
            width: self.columns.next_multiple_of(self.width),
            ..self
        }
    }

    /// The size of the packed data: a multiple of 64.
    pub fn bytes(&self) -> usize {
        let columns = self.columns.next_multiple_of(self.lanes);
        (columns * self.steps() * self.format.step_bytes()).next_multiple_of(64)
    }

    /// Packs `source[k, n]` into `out`, which is best aligned to 64 bytes.
    pub fn pack(&self, pool: &Pool, source: Matrix, out: &mut [u8]) {
        assert_eq!((source.rows, source.columns), (self.depth, self.columns));
        let out = Disjoint::new(&mut out[..self.bytes()]);
        // Each task reads whole stored lines.
        if source.transposed {
            let grain = (PARALLEL_VALUES / self.depth.max(1)).max(1);
            pool.for_ranges(
                self.columns,
                grain.next_multiple_of(tile::MAX_COLUMNS),
                |columns| {
                    // SAFETY: the tasks' columns do not overlap.
                    unsafe {
                        self.pack_block(
                            source.block(0..self.depth, columns.clone()),
                            0,
                            columns.start,
                            &out,
                        )
                    };
                },
            );
        } else {
            const STRIP: usize = 32;
            let grain = (PARALLEL_VALUES / self.columns.max(1)).max(1);
            pool.for_ranges(self.depth, grain.next_multiple_of(STRIP), |rows| {
                for row in rows.clone().step_by(STRIP) {
                    let strip = source.block(row..rows.end.min(row + STRIP), 0..self.columns);
                    // SAFETY: the tasks' rows do not overlap.
                    unsafe { self.pack_block(strip, row, 0, &out) };
                }
            });
        }
    }

    /// The factor that [`Panels::pack`] wrote to `bytes`.
    pub fn view<'a>(&self, bytes: &'a [u8]) -> Packed<'a> {
        let Self { depth, columns, .. } = *self;
        Packed {
            layout: *self,
            bytes: &bytes[..self.bytes()],
            first_row: 0,
            first_column: 0,
            depth,
            columns,
        }
    }

    /// Packs the rectangle whose corner is at (`row`, `column`). Its edges fall between steps and
    /// between vectors, or are the matrix's own.
    ///
    /// # Safety
    /// `out` has this layout's size, and no other thread touches the rectangle.
    pub(crate) unsafe fn pack_block(
        &self,
        block: Matrix,
        row: usize,
        column: usize,
        out: &Disjoint<u8>,
    ) {
        self.check_isa();
        assert!(row + block.rows <= self.depth && column + block.columns <= self.columns);
        assert!(row.is_multiple_of(self.format.step()) && column.is_multiple_of(self.lanes));
        let word = match self.format {
            Format::F32 => Word::F32,
            Format::Bf16 => Word::PairInColumn,
        };
        let mut done = 0;
        while done < block.columns {
            let end = block
                .columns
                .min(done + self.width - (column + done) % self.width);
            let (offset, width) = self.locate(row, column + done);
            // SAFETY: these columns lie in one panel, whose steps are `width` words apart.
            unsafe {
                words::write(
                    block.block(0..block.rows, done..end),
                    word,
                    out.as_ptr().add(offset).cast(),
                    width,
                )
            };
            done = end;
        }
    }

    fn steps(&self) -> usize {
        self.depth.div_ceil(self.format.step())
    }

    /// The byte offset of the step that holds (`row`, `column`), and its panel's width.
    #[inline(always)]
    fn locate(&self, row: usize, column: usize) -> (usize, usize) {
        let first = column - column % self.width;
        let width = self
            .width
            .min((self.columns - first).next_multiple_of(self.lanes));
        let steps = first * self.steps() + row / self.format.step() * width;
        (
            steps * self.format.step_bytes() + (column - first) * 4,
            width,
        )
    }

    pub(super) fn check_isa(&self) {
        let (lanes, width) = tile::lanes_and_columns(Isa::current());
        assert!(
            lanes == self.lanes && self.width.is_multiple_of(width),
            "packed for another instruction set"
        );
    }
}

/// A packed right factor, or a rectangle of one.
#[derive(Clone, Copy, Debug)]
pub struct Packed<'a> {
    pub(super) layout: Panels,
    bytes: &'a [u8],
    first_row: usize,
    first_column: usize,
    pub(super) depth: usize,
    pub(super) columns: usize,
}

impl Packed<'_> {
    /// A rectangle whose first row is a multiple of the format's step, and whose first column is
    /// a multiple of a tile's width; multiples of 64 are always both.
    pub fn block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.depth && columns.end <= self.columns);
        let width = tile::lanes_and_columns(Isa::current()).1;
        assert!(
            rows.start.is_multiple_of(self.layout.format.step())
                && columns.start.is_multiple_of(width)
        );
        Self {
            first_row: self.first_row + rows.start,
            first_column: self.first_column + columns.start,
            depth: rows.len(),
            columns: columns.len(),
            ..self
        }
    }

    /// The address of `column`'s first step, and the bytes from one step to the next.
    #[inline(always)]
    pub(super) fn panel(&self, column: usize) -> (*const u8, usize) {
        let (offset, width) = self
            .layout
            .locate(self.first_row, self.first_column + column);
        (
            self.bytes.as_ptr().wrapping_add(offset),
            width * self.layout.format.step_bytes(),
        )
    }

    /// Reads one column back.
    pub fn read_column(&self, column: usize, mut out: FloatsMut) {
        assert!(column < self.columns && out.as_floats().len() == self.depth);
        let format = self.layout.format;
        let mut values = [0.0; 256];
        for first in (0..self.depth).step_by(values.len()) {
            let count = values.len().min(self.depth - first);
            let (offset, width) = self
                .layout
                .locate(self.first_row + first, self.first_column + column);
            let steps = self.bytes[offset..].chunks(width * format.step_bytes());
            for (values, step) in values[..count.next_multiple_of(format.step())]
                .chunks_mut(format.step())
                .zip(steps)
            {
                let word: u32 = bytemuck::pod_read_unaligned(&step[..4]);
                match format {
                    Format::F32 => values[0] = f32::from_bits(word),
                    Format::Bf16 => {
                        values[0] = f32::from_bits(word << 16);
                        values[1] = f32::from_bits(word & 0xffff_0000);
                    }
                }
            }
            out.slice(first..first + count)
                .copy_from(values[..count].into());
        }
    }
}
