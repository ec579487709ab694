//! Convolution of each channel alone, in vectors across the channels.

use std::ops::Range;

use super::ConvShape;
use crate::{
    MatrixMut, Pool,
    matmul::Epilogue,
    reduce::TASK_ELEMENTS,
    simd::{Vector, dispatch},
    with_scratch,
};

/// Pixels that share each load of the filter.
const PIXELS: usize = 4;
/// Sums that wait for the epilogue together, in the first-level cache.
const SUMS: usize = 2048;

/// `filter` is `[height, width, channels]`.
pub(super) fn run(
    shape: &ConvShape,
    pool: &Pool,
    input: &[f32],
    filter: &[f32],
    epilogue: &Epilogue,
    out: MatrixMut,
) {
    let (channels, [down, across]) = (shape.groups, shape.windows);
    assert!(
        filter.len() >= shape.depth() * channels
            && input.len() >= shape.images * down.input * across.input * channels
    );
    let piece = (SUMS / channels).max(1).next_multiple_of(PIXELS);
    let interior = across.outputs(0).start..across.outputs(across.size - 1).end;
    pool.for_ranges(
        shape.images * down.output,
        2 * TASK_ELEMENTS / (across.output * channels * shape.depth()),
        |rows| {
            with_scratch((piece + PIXELS) * channels, |sums: &mut [f32]| {
                for index in rows {
                    let (image, y) = (index / down.output, index % down.output);
                    let row = Row {
                        shape,
                        image: &input[image * down.input * across.input * channels..],
                        filter,
                        y,
                        taps: down.taps(y),
                        interior: interior.clone(),
                    };
                    let mut x = 0;
                    while x < across.output {
                        let end =
                            dispatch!(V => row.sum::<V>(x..across.output.min(x + piece), sums));
                        let pixels = index * across.output + x..index * across.output + end;
                        // SAFETY: each row of the image belongs to one task.
                        let mut out = unsafe { out.share(pixels.clone(), 0..channels) };
                        epilogue
                            .block(pixels, 0..channels)
                            .finish(sums, channels, &mut out);
                        x = end;
                    }
                }
            });
        },
    );
}

/// One row of output.
struct Row<'a> {
    shape: &'a ConvShape,
    image: &'a [f32],
    filter: &'a [f32],
    y: usize,
    taps: Range<usize>,
    /// The pixels whose windows reach no padding at either side.
    interior: Range<usize>,
}

impl Row<'_> {
    /// Sums `pixels`, and up to [`PIXELS`] more. Gives the first one left.
    #[inline(always)]
    fn sum<V: Vector>(&self, pixels: Range<usize>, sums: &mut [f32]) -> usize {
        let (channels, across) = (self.shape.groups, self.shape.windows[1]);
        let mut x = pixels.start;
        while x < pixels.end {
            let sums = &mut sums[(x - pixels.start) * channels..];
            if x >= self.interior.start && x + PIXELS <= self.interior.end {
                self.sum_pixels::<V, PIXELS, 2>(x, 0..across.size, sums);
                x += PIXELS;
            } else {
                self.sum_pixels::<V, 1, 4>(x, across.taps(x), sums);
                x += 1;
            }
        }
        x
    }

    /// Sums `P` pixels, for all of which `taps` lie inside, `N` vectors of channels at a time.
    #[inline(always)]
    fn sum_pixels<V: Vector, const P: usize, const N: usize>(
        &self,
        x: usize,
        taps: Range<usize>,
        sums: &mut [f32],
    ) {
        let channels = self.shape.groups;
        let mut channel = 0;
        while channel + N * V::LANES <= channels {
            self.sum_block::<V, P, N, true>(x, taps.clone(), channel, sums);
            channel += N * V::LANES;
        }
        while channel < channels {
            self.sum_block::<V, P, 1, false>(x, taps.clone(), channel, sums);
            channel += V::LANES;
        }
    }

    #[allow(clippy::needless_range_loop)] // Counted loops are what unrolls into registers.
    #[inline(always)]
    fn sum_block<V: Vector, const P: usize, const N: usize, const WHOLE: bool>(
        &self,
        x: usize,
        taps: Range<usize>,
        channel: usize,
        sums: &mut [f32],
    ) {
        let (channels, [down, across]) = (self.shape.groups, self.shape.windows);
        let lanes = V::LANES.min(channels - channel);
        let mut block = [[V::zero(); N]; P];
        for tap_y in self.taps.clone() {
            let row = down.source(self.y, tap_y) as usize * across.input;
            for tap_x in taps.clone() {
                let pixel = (row + across.source(x, tap_x) as usize) * channels + channel;
                let tap = (tap_y * across.size + tap_x) * channels + channel;
                for n in 0..N {
                    // SAFETY: the taps lie inside the image and the filter, whose sizes `run` has
                    // checked, and so do these channels of them.
                    unsafe {
                        let weight = load::<V, WHOLE>(self.filter, tap + n * V::LANES, lanes);
                        for p in 0..P {
                            let at = pixel + p * across.stride * channels + n * V::LANES;
                            block[p][n] = load::<V, WHOLE>(self.image, at, lanes)
                                .mul_add(weight, block[p][n]);
                        }
                    }
                }
            }
        }
        for p in 0..P {
            for n in 0..N {
                let sums = &mut sums[p * channels + channel + n * V::LANES..];
                if WHOLE {
                    block[p][n].store(sums)
                } else {
                    block[p][n].store_some(&mut sums[..lanes])
                }
            }
        }
    }
}

/// A vector from `at` on; unless it is `WHOLE`, only its first `lanes`.
///
/// # Safety
/// Those values must lie inside `values`.
#[inline(always)]
unsafe fn load<V: Vector, const WHOLE: bool>(values: &[f32], at: usize, lanes: usize) -> V {
    // SAFETY: the caller vouches for the range.
    unsafe {
        if WHOLE {
            V::read(values.as_ptr().add(at))
        } else {
            V::load_or(values.get_unchecked(at..at + lanes), 0.0)
        }
    }
}
