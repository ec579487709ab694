//! The memory that a micro-kernel asks for while it multiplies.
//!
//! Requests stay within the operands. One for a page that is not in memory does no harm, but walks
//! the page tables each time, which in a virtual machine takes as long as a dozen steps.

use super::tile::{MAX_COLUMNS, ROWS};
use crate::simd::{self, Vector};

static ZEROS: [f32; MAX_COLUMNS] = [0.0; MAX_COLUMNS];

/// Where evenly spaced rows of values lie.
#[derive(Clone, Copy)]
pub(super) struct Lines {
    pub start: *const u8,
    /// The bytes from one row to the next, and from one value to the next.
    pub stride: usize,
    size: usize,
}

impl Lines {
    /// A tile of zeros, wherever it is taken from.
    pub const ZEROS: Self = Self {
        start: ZEROS.as_ptr().cast(),
        stride: 0,
        size: 0,
    };

    #[inline(always)]
    pub fn new((start, size): (*const u8, usize), stride: usize) -> Self {
        Self {
            start,
            stride: stride * size,
            size,
        }
    }

    /// Whether the values are narrower than f32.
    #[inline(always)]
    pub fn is_narrow(self) -> bool {
        self.size == 2
    }

    #[inline(always)]
    pub fn from(self, row: usize, column: usize) -> Self {
        Self {
            start: self
                .start
                .wrapping_add(row * self.stride + column * self.size),
            ..self
        }
    }
}

/// Memory that a tile asks for between its steps. In one burst, the requests would stall it.
pub(super) struct Fetch {
    /// The steps from one turn to the next; 0 for no turns.
    pub period: usize,
    /// The rows of `a` that come next.
    pub a: [*const u8; ROWS],
    /// The tile's part of the output and of the residual. Each turn takes one row.
    pub lines: [Lines; 2],
}

impl Fetch {
    /// A turn for each cache line of a row of `a`, and for each row of the output. It is even
    /// wherever steps are taken in pairs, so that fetching does not change a sum's order.
    pub fn period(steps: usize, a_step: usize) -> usize {
        (64 / a_step)
            .min((steps / ROWS).max(1).next_multiple_of(2))
            .max(1)
    }

    /// How many bytes behind the kernel the next rows are asked for, if each has `row_bytes`. Long
    /// rows often lie a power of two apart, and would push those in use out of their cache set.
    pub fn lag(row_bytes: usize) -> usize {
        if row_bytes >= 1 << 10 { 128 } else { 0 }
    }

    /// Takes turn number `turn`, when the kernel is `along` bytes into its rows.
    #[inline(always)]
    pub fn ask<V: Vector, const N: usize>(&self, turn: usize, along: usize) {
        for row in self.a {
            simd::prefetch::<false>(row.wrapping_add(along));
        }
        if turn < ROWS {
            for lines in self.lines {
                for line in 0..(N * V::LANES).div_ceil(16) {
                    simd::prefetch::<true>(lines.from(turn, 16 * line).start);
                }
            }
        }
    }
}
