//! The packed form of a product's right factor.
//!
//! Columns are cut into panels as wide as a tile; the last is as narrow as whole vectors allow.
//! A panel holds its columns' words step after step, so a micro-kernel reads it as one stream.

use std::ops::Range;

use super::{
    integer, tile,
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
    /// In 8 bits, with a scale for each 64 along the depth, or 256 in a weight that is trained
    /// through. Products round `a` in the same way.
    Int8,
    /// In 4 bits, with a scale for each 64 along the depth. Products round `a` to 8 bits.
    Int4,
}

impl Format {
    /// The depth that a micro-kernel takes at a time.
    pub(super) fn step(self) -> usize {
        match self {
            Self::F32 => 1,
            Self::Bf16 => 2,
            Self::Int8 | Self::Int4 => integer::BLOCK,
        }
    }

    /// The bytes of one column in one step.
    pub(super) fn step_bytes(self) -> usize {
        match self {
            Self::F32 | Self::Bf16 => 4,
            Self::Int8 => integer::BLOCK + 2,
            Self::Int4 => integer::BLOCK / 2 + 2,
        }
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
    /// The steps that share their scales, in integers.
    pub(super) span: usize,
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
            span: 1,
        }
    }

    /// The same for a weight that is trained through: 8-bit blocks share scales, for speed.
    pub(super) fn for_training(self) -> Self {
        let is_bytes = self.format == Format::Int8;
        Self {
            span: if is_bytes { integer::LONG_SPAN } else { 1 },
            ..self
        }
    }

    /// The rows that are rounded together.
    pub(super) fn height(&self) -> usize {
        self.format.step() * self.span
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
        self.damping_bytes().end
    }

    /// After the panels, 4-bit ones have an f32 for each row: see [`integer::choose_damping`].
    fn damping_bytes(&self) -> Range<usize> {
        let columns = self.columns.next_multiple_of(self.lanes);
        let start = (columns * self.steps() * self.format.step_bytes()).next_multiple_of(64);
        let rows = if self.format == Format::Int4 {
            self.steps() * integer::BLOCK
        } else {
            0
        };
        start..start + 4 * rows
    }

    /// Writes the part of `out` that depends on the whole of `source`, before any block is packed.
    pub(super) fn prepare(&self, source: Matrix, out: &mut [u8]) {
        if let damping @ [_, ..] = &mut out[self.damping_bytes()] {
            integer::choose_damping(source, bytemuck::cast_slice_mut(damping));
        }
    }

    /// Packs `source[k, n]` into `out`, which is best aligned to 64 bytes.
    pub fn pack(&self, pool: &Pool, source: Matrix, out: &mut [u8]) {
        assert_eq!((source.rows, source.columns), (self.depth, self.columns));
        self.prepare(source, out);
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
            let height = self.height().max(32);
            let grain = (PARALLEL_VALUES / self.columns.max(1)).max(1);
            pool.for_ranges(self.depth, grain.next_multiple_of(height), |rows| {
                for row in rows.clone().step_by(height) {
                    let strip = source.block(row..rows.end.min(row + height), 0..self.columns);
                    // SAFETY: the tasks' rows do not overlap.
                    unsafe { self.pack_block(strip, row, 0, &out) };
                }
            });
        }
    }

    /// The factor that [`Panels::pack`] wrote to the start of `bytes`. Products fetch what follows
    /// it there, as the next factor.
    pub fn view<'a>(&self, bytes: &'a [u8]) -> Packed<'a> {
        let Self { depth, columns, .. } = *self;
        assert!(self.bytes() <= bytes.len());
        Packed {
            layout: *self,
            bytes,
            first_row: 0,
            first_column: 0,
            depth,
            columns,
        }
    }

    /// Packs the rectangle whose corner is at (`row`, `column`). Its edges fall between spans and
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
        assert!(row.is_multiple_of(self.height()) && column.is_multiple_of(self.lanes));
        // SAFETY: it is written only before the blocks are.
        let damping = damping_from(unsafe { out.view(self.damping_bytes()) }, row);
        let mut done = 0;
        while done < block.columns {
            let end = block
                .columns
                .min(done + self.width - (column + done) % self.width);
            let (offset, width) = self.locate(row, column + done);
            let (part, first) = (
                block.block(0..block.rows, done..end),
                (column + done) % self.width,
            );
            // SAFETY: these columns lie in one panel, which is `width` wide.
            unsafe {
                let start = out.as_ptr().add(offset);
                match self.format {
                    Format::F32 => words::write(part, Word::F32, start.cast(), width),
                    Format::Bf16 => words::write(part, Word::PairInColumn, start.cast(), width),
                    _ => integer::write_columns(
                        part,
                        self,
                        damping,
                        start.sub(4 * first),
                        first,
                        width,
                    ),
                }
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

/// The damping of the rows from `row` on, in a format that has any.
fn damping_from(bytes: &[u8], row: usize) -> &[f32] {
    bytes
        .get(4 * row..)
        .filter(|rest| !rest.is_empty())
        .map_or(&[], bytemuck::cast_slice)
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
    /// A rectangle whose first row begins a span, and whose first column begins a tile.
    /// Multiples of 256 and of 64 always do.
    pub fn block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.depth && columns.end <= self.columns);
        let width = tile::lanes_and_columns(Isa::current()).1;
        assert!(
            rows.start.is_multiple_of(self.layout.height()) && columns.start.is_multiple_of(width)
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

    /// Where the memory that it was given ends.
    pub(super) fn end(&self) -> *const u8 {
        self.bytes.as_ptr_range().end
    }

    /// The bytes from one tile of `width` columns to the next.
    pub(super) fn panel_bytes(&self, width: usize) -> usize {
        let layout = &self.layout;
        let steps = if layout.width == width {
            layout.steps()
        } else {
            1
        };
        steps * width * layout.format.step_bytes()
    }

    /// The share to take off each column of `a`, in a format that asks for that.
    pub(super) fn damping(&self) -> &[f32] {
        damping_from(&self.bytes[self.layout.damping_bytes()], self.first_row)
    }

    /// Reads one column back.
    pub fn read_column(&self, column: usize, mut out: FloatsMut) {
        assert!(column < self.columns && out.as_floats().len() == self.depth);
        let (format, column) = (self.layout.format, self.first_column + column);
        let within = column % self.layout.width;
        let mut values = [0.0; 256];
        for first in (0..self.depth).step_by(values.len()) {
            let count = values.len().min(self.depth - first);
            let (offset, width) = self.layout.locate(self.first_row + first, column - within);
            let steps = self.bytes[offset..].chunks(width * format.step_bytes());
            let parts = values[..count.next_multiple_of(format.step())].chunks_mut(format.step());
            for (index, (values, step)) in parts.zip(steps).enumerate() {
                let word: u32 = bytemuck::pod_read_unaligned(&step[4 * within..][..4]);
                match format {
                    Format::F32 => values[0] = f32::from_bits(word),
                    Format::Bf16 => {
                        values[0] = f32::from_bits(word << 16);
                        values[1] = f32::from_bits(word & 0xffff_0000);
                    }
                    Format::Int8 | Format::Int4 => {
                        let damping = self.damping().get(first + index * integer::BLOCK..);
                        values.copy_from_slice(&integer::read_block(
                            step,
                            format,
                            damping.unwrap_or(&[]),
                            within,
                        ));
                    }
                }
            }
            out.slice(first..first + count)
                .copy_from(values[..count].into());
        }
    }
}
