//! Threaded conversion of rows that lie apart, as in a padded surface.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bytemuck::{cast_slice, cast_slice_mut};

use super::{BLOCK, Element, convert};
use crate::{Disjoint, Pool, simd::dispatch, with_scratch};

/// The most elements of one row that a task takes at a time.
const PIECE: usize = 16 * BLOCK;

/// `count` rows of `len` elements. Bytes between the target's rows are left alone.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    /// How many rows.
    pub count: usize,
    /// Elements in a row.
    pub len: usize,
    /// Bytes from one row of the source to the next. Rows may overlap.
    pub source_stride: usize,
    /// Bytes from one row of the target to the next.
    pub target_stride: usize,
}

impl Rows {
    /// A single row: `len` elements with no gaps.
    pub fn one(len: usize) -> Self {
        Self {
            count: 1,
            len,
            source_stride: 0,
            target_stride: 0,
        }
    }

    /// One row if neither side has gaps.
    fn joined(self, from: Element, to: Element) -> Self {
        let dense = |element: Element, stride: usize| element.bits() * self.len == 8 * stride;
        if dense(from, self.source_stride) && dense(to, self.target_stride) {
            return Self::one(self.count * self.len);
        }
        self
    }
}

/// [`convert`] for each row, on the pool's threads.
pub fn convert_rows(
    pool: &Pool,
    rows: Rows,
    from: Element,
    source: &[u8],
    to: Element,
    target: &mut [u8],
) {
    for_pieces(
        pool,
        rows,
        (from, source),
        (to, target),
        &|count, source, target| {
            convert(count, from, source, to, target);
        },
    );
}

/// [`convert_rows`] that also returns the source's largest magnitude, or NaN if it holds one.
pub fn convert_rows_measured(
    pool: &Pool,
    rows: Rows,
    from: Element,
    source: &[u8],
    to: Element,
    target: &mut [u8],
) -> f32 {
    let largest = AtomicU32::new(0);
    for_pieces(
        pool,
        rows,
        (from, source),
        (to, target),
        &|count, source, target| {
            convert(count, from, source, to, target);
            let bits = largest_bits(count, from, source);
            if bits > largest.load(Relaxed) {
                largest.fetch_max(bits, Relaxed);
            }
        },
    );
    f32::from_bits(largest.into_inner())
}

/// The f32 bits of the largest magnitude. Magnitudes order as their bits do, with NaN last.
fn largest_bits(count: usize, element: Element, values: &[u8]) -> u32 {
    let largest = |bits: &[u32]| {
        dispatch!(
            bits.iter()
                .fold(0, |largest, x| (x & 0x7fff_ffff).max(largest))
        )
    };
    let values = &values[..element.bytes(count)];
    if element == Element::F32 && super::is_aligned(element, values) {
        return largest(cast_slice(values));
    }
    with_scratch(count, |bits: &mut [u32]| {
        convert(count, element, values, Element::F32, cast_slice_mut(bits));
        largest(bits)
    })
}

type Piece<'a> = dyn Fn(usize, &[u8], &mut [u8]) + Sync + 'a;

fn for_pieces(
    pool: &Pool,
    rows: Rows,
    (from, source): (Element, &[u8]),
    (to, target): (Element, &mut [u8]),
    piece: &Piece,
) {
    let rows = rows.joined(from, to);
    assert!(
        rows.count < 2 || rows.target_stride >= to.bytes(rows.len),
        "the target's rows overlap"
    );
    let per_row = rows.len.div_ceil(PIECE);
    let target = Disjoint::new(target);
    pool.for_ranges(
        rows.count * per_row,
        2 * PIECE / rows.len.clamp(1, PIECE),
        |pieces| {
            for index in pieces {
                let (row, start) = (index / per_row, index % per_row * PIECE);
                let count = PIECE.min(rows.len - start);
                let at = row * rows.target_stride + to.bytes(start);
                // SAFETY: rows do not overlap, pieces start on whole bytes, and each is visited once.
                let target = unsafe { target.slice(at..at + to.bytes(count)) };
                piece(
                    count,
                    &source[row * rows.source_stride + from.bytes(start)..],
                    target,
                );
            }
        },
    );
}
