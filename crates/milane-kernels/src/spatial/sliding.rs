//! Depthwise convolution with a small square filter, one row of output at a time.
//!
//! A vector of channels slides along the row. Each input is loaded once, and added to all the sums
//! that are open, so the row's ends cost no more than its middle.

use super::Window;
use crate::{
    MatrixMut,
    simd::{self, MAX_LANES, Vector, dispatch},
};

/// The side of the largest filter.
const MOST_TAPS: usize = 7;

/// `out[pixel, channel] = clamp(sum + bias)`, for one row.
pub(super) struct Slide<'a> {
    pub across: Window,
    /// The rows under the filter, each `[pixels, channels]`. One in the padding is empty.
    pub rows: [&'a [f32]; MOST_TAPS],
    /// From the first of the channels on, with `filter_stride` values from one tap to the next.
    pub filter: &'a [f32],
    pub filter_stride: usize,
    pub bias: Option<&'a [f32]>,
    pub clamp: [f32; 2],
}

impl Slide<'_> {
    pub fn suits([down, across]: [Window; 2], channels: usize) -> bool {
        matches!((across.size, across.stride), (3 | 5, 1 | 2) | (7, 1))
            && (down.size, across.dilation) == (across.size, 1)
            && channels.is_multiple_of(MAX_LANES)
    }

    pub fn run(&self, out: &mut MatrixMut) {
        let values = self.across.input * out.columns;
        assert!(out.rows == self.across.output && out.columns.is_multiple_of(MAX_LANES));
        assert!(self.rows.iter().all(|row| [0, values].contains(&row.len())));
        // SAFETY: the sizes have just been checked.
        dispatch!(bf16 V => unsafe {
            match (self.across.size, self.across.stride) {
                (3, 1) => self.slide::<V, 3, 1>(out),
                (3, 2) => self.slide::<V, 3, 2>(out),
                (5, 1) => self.slide::<V, 5, 1>(out),
                (5, 2) => self.slide::<V, 5, 2>(out),
                _ => self.slide::<V, 7, 1>(out),
            }
        });
    }

    /// # Safety
    /// Each row is empty, or has all the channels of `out`, in whole vectors, for each input pixel.
    #[allow(clippy::needless_range_loop)] // Counted loops are what unrolls into registers.
    #[inline(always)]
    unsafe fn slide<V: Vector, const SIZE: usize, const STRIDE: usize>(&self, out: &mut MatrixMut) {
        static PADDING: [f32; MAX_LANES] = [0.0; MAX_LANES];
        let (across, channels, open) = (self.across, out.columns, SIZE.div_ceil(STRIDE));
        let [min, max] = [V::splat(self.clamp[0]), V::splat(self.clamp[1])];
        let (start, size) = out.raw();
        let (below, pixel_bytes) = (
            start.wrapping_add(out.rows * out.stride * size),
            out.stride * size,
        );
        for channel in (0..channels).step_by(V::LANES) {
            let (mut weights, mut rows) =
                ([[V::zero(); SIZE]; SIZE], [(PADDING.as_ptr(), 0); SIZE]);
            for y in 0..SIZE {
                for x in 0..SIZE {
                    weights[y][x] =
                        V::load(&self.filter[(y * SIZE + x) * self.filter_stride + channel..]);
                }
                if !self.rows[y].is_empty() {
                    rows[y] = (self.rows[y][channel..].as_ptr(), channels);
                }
            }
            let bias = match self.bias {
                Some(bias) => V::load(&bias[channel..]),
                None => V::zero(),
            };
            // At each step, `sums[age]` belongs to the pixel whose window began that many steps ago.
            let mut sums = [bias; SIZE];
            for step in 0..across.output + open - 1 {
                for phase in 0..STRIDE {
                    let column = (step * STRIDE + phase).wrapping_sub(across.pad as usize);
                    if column >= across.input {
                        continue;
                    }
                    for y in 0..SIZE {
                        // SAFETY: the column lies inside the row, or the row is the padding.
                        let input = unsafe { V::read(rows[y].0.add(column * rows[y].1)) };
                        for age in 0..SIZE {
                            if let Some(&weight) = weights[y].get(age * STRIDE + phase) {
                                sums[age] = input.mul_add(weight, sums[age]);
                            }
                        }
                    }
                }
                if let Some(pixel) = step.checked_sub(open - 1) {
                    simd::prefetch::<false>(
                        below.wrapping_add(pixel * pixel_bytes + channel * size),
                    );
                    // SAFETY: the pixel has these channels.
                    unsafe {
                        out.row(pixel)
                            .write(channel, max.min(min.max(sums[open - 1])))
                    };
                }
                let mut younger = bias;
                for age in 0..SIZE {
                    (sums[age], younger) = (younger, sums[age]);
                }
            }
        }
    }
}
