//! The innermost two loops of a strided copy.

use std::{ptr, slice};

use half::bf16;

use crate::{
    simd::{MAX_LANES, Vector, dispatch},
    view::Axis,
};

/// The sizes of item, in bytes, that have loops of their own.
pub(super) const ITEMS: [usize; 5] = [1, 2, 4, 8, 16];

/// A rectangle of items. Strides are in bytes: the source's, then the target's.
#[derive(Clone, Copy)]
pub(super) struct Plane {
    pub source: *const u8,
    pub target: *mut u8,
    pub rows: Axis<2>,
    pub columns: Axis<2>,
}

impl Plane {
    /// Copies each item, whose size is one of [`ITEMS`].
    ///
    /// # Safety
    /// Every item of the source must be readable, and every item of the target the caller's alone.
    pub unsafe fn copy(mut self, item: usize) {
        let step = item as isize;
        let transposed = self.rows.strides[0] == step && self.columns.strides[1] == step;
        let side = self.rows.size.min(self.columns.size);
        let in_vectors = transposed && side >= MAX_LANES;
        if self.columns.size < 8
            && self.rows.size > self.columns.size
            && self.columns.strides != [1; 2]
        {
            // Short inner loops cost more than scattered writes do.
            (self.rows, self.columns) = (self.columns, self.rows);
        }
        // SAFETY: the caller's promise is each function's.
        unsafe {
            match item {
                1 if self.columns.strides == [1; 2] => self.copy_rows(),
                1 => self.copy_items::<1>(),
                2 if in_vectors && self.is_even() => dispatch!(V => self.transpose::<V, 2>()),
                2 => self.copy_items::<2>(),
                4 if in_vectors => dispatch!(V => self.transpose::<V, 4>()),
                4 if transposed && side >= 8 => dispatch!(short V => self.transpose::<V, 4>()),
                4 if self.interleaves::<3>() => dispatch!(self.interleave::<3>()),
                4 => dispatch!(self.copy_items::<4>()),
                8 => self.copy_items::<8>(),
                _ => self.copy_items::<16>(),
            }
        }
    }

    /// Whether every item has an even address.
    fn is_even(&self) -> bool {
        let strides = self.rows.strides[1] | self.columns.strides[0];
        (self.source.addr() | self.target.addr() | strides as usize) & 1 == 0
    }

    /// Whether it makes pixels of `R` 4-byte items, such as an image's colours, out of `R` rows.
    fn interleaves<const R: usize>(&self) -> bool {
        (self.rows.size, self.rows.strides[1]) == (R, 4)
            && self.columns.strides == [4, 4 * R as isize]
    }

    /// With the count a constant, the compiler shuffles whole vectors.
    #[inline(always)]
    unsafe fn interleave<const R: usize>(&self) {
        let (source, target) = (self.source.cast::<u32>(), self.target.cast::<u32>());
        for column in 0..self.columns.size {
            for row in 0..R {
                // SAFETY: this is item (row, column).
                unsafe {
                    let from = source.byte_offset(row as isize * self.rows.strides[0]);
                    target
                        .add(column * R + row)
                        .write_unaligned(from.add(column).read_unaligned());
                }
            }
        }
    }

    #[inline(always)]
    fn at(&self, row: usize, column: usize) -> (*const u8, *mut u8) {
        let [from, to] = self.columns.advance(self.rows.advance([0; 2], row), column);
        (
            self.source.wrapping_offset(from),
            self.target.wrapping_offset(to),
        )
    }

    unsafe fn copy_rows(&self) {
        for row in 0..self.rows.size {
            let (from, to) = self.at(row, 0);
            // SAFETY: the row is contiguous on both sides.
            unsafe { ptr::copy_nonoverlapping(from, to, self.columns.size) };
        }
    }

    #[inline(always)]
    unsafe fn copy_items<const N: usize>(&self) {
        let item = N as isize;
        // SAFETY: each call passes the columns' own strides; constants let the loop vectorize.
        unsafe {
            match self.columns.strides {
                [0, to] if to == item => self.fill_rows::<N>(),
                strides if strides == [-item, item] => self.copy_with_strides::<N>([-item, item]),
                strides if strides == [2 * item, item] => {
                    self.copy_with_strides::<N>([2 * item, item])
                }
                strides => self.copy_with_strides::<N>(strides),
            }
        }
    }

    #[inline(always)]
    unsafe fn fill_rows<const N: usize>(&self) {
        for row in 0..self.rows.size {
            let (from, to) = self.at(row, 0);
            // SAFETY: the row is one item of the source, and contiguous in the target.
            unsafe {
                slice::from_raw_parts_mut(to.cast(), self.columns.size)
                    .fill(from.cast::<[u8; N]>().read())
            };
        }
    }

    #[inline(always)]
    unsafe fn copy_with_strides<const N: usize>(&self, strides: [isize; 2]) {
        for row in 0..self.rows.size {
            let (from, to) = self.at(row, 0);
            for column in 0..self.columns.size as isize {
                // SAFETY: this is item (row, column).
                unsafe {
                    ptr::copy_nonoverlapping(
                        from.offset(column * strides[0]),
                        to.offset(column * strides[1]),
                        N,
                    )
                };
            }
        }
    }

    /// Transposes squares in registers. The last square of each side overlaps the one before.
    #[inline(always)]
    unsafe fn transpose<V: Vector, const N: usize>(&self) {
        let starts = |size: usize| {
            (0..size)
                .step_by(V::LANES)
                .map(move |start| start.min(size - V::LANES))
        };
        for row in starts(self.rows.size) {
            for column in starts(self.columns.size) {
                let mut square = [V::zero(); MAX_LANES];
                for (index, vector) in square[..V::LANES].iter_mut().enumerate() {
                    let from = self.at(row, column + index).0;
                    // SAFETY: the source is contiguous down a column, and 2-byte items are aligned.
                    *vector = unsafe {
                        match N {
                            2 => V::load_bf16(slice::from_raw_parts(from.cast::<bf16>(), V::LANES)),
                            _ => V::read(from.cast()),
                        }
                    };
                }
                V::transpose(&mut square);
                for (index, vector) in square[..V::LANES].iter().enumerate() {
                    let to = self.at(row + index, column).1;
                    // SAFETY: the target is contiguous along a row, and 2-byte items are aligned.
                    unsafe {
                        match N {
                            2 => vector
                                .store_upper_halves(slice::from_raw_parts_mut(to.cast(), V::LANES)),
                            _ => vector.write(to.cast()),
                        }
                    }
                }
            }
        }
    }
}
