//! Convolution of each channel alone, in vectors across the channels.

use std::ops::Range;

use super::{ConvShape, sliding::Slide};
use crate::{
    MatrixMut, Pool,
    matmul::{Activation, Epilogue, Residual},
    reduce::TASK_ELEMENTS,
    simd::{self, Vector, dispatch},
    with_scratch,
};

/// Pixels that share each load of the filter.
const PIXELS: usize = 4;
/// Sums that wait for the epilogue together, in the first-level cache.
const SUMS: usize = 2048;
/// The channels in a part of an input that is made on the way: whole panels of any product.
const PART_CHANNELS: usize = 64;
/// The most values in such a part, which should stay in the second-level cache.
const PART_VALUES: usize = 48 << 10;

pub(super) struct Depthwise<'a> {
    pub shape: &'a ConvShape,
    /// `[height, width, channels]`
    pub filter: &'a [f32],
    pub epilogue: &'a Epilogue<'a>,
    pub out: MatrixMut<'a>,
}

/// Some channels of some rows of one input image, with no gaps.
struct Part<'a> {
    values: &'a [f32],
    image: usize,
    rows: Range<usize>,
    channels: Range<usize>,
}

impl Depthwise<'_> {
    pub fn run(&self, pool: &Pool, input: &[f32]) {
        let ConvShape {
            images,
            groups,
            windows: [down, across],
            ..
        } = *self.shape;
        let grain = 2 * TASK_ELEMENTS / (across.output * groups * self.shape.depth());
        pool.for_ranges(images * down.output, grain, |rows| {
            for row in rows {
                let (image, y) = (row / down.output, row % down.output);
                let values = &input[image * down.input * across.input * groups..];
                let part = Part {
                    values,
                    image,
                    rows: 0..down.input,
                    channels: 0..groups,
                };
                // SAFETY: each row of each image belongs to one task.
                unsafe { self.convolve(&part, y..y + 1) };
            }
        });
    }

    /// [`Self::run`] on an input that is never whole: `make(pixels, channels, values)` writes a part.
    pub fn run_on_parts(
        &self,
        pool: &Pool,
        make: impl Fn(Range<usize>, Range<usize>, &mut [f32]) + Sync,
    ) {
        let ConvShape {
            images,
            groups,
            windows: [down, across],
            ..
        } = *self.shape;
        let blocks = groups.div_ceil(PART_CHANNELS);
        // Neighbouring bands both make the rows between them, so bands are few and not too thin.
        let for_cache =
            (down.input * across.input * groups.min(PART_CHANNELS)).div_ceil(PART_VALUES);
        let for_threads = (2 * pool.threads())
            .div_ceil(images * blocks)
            .min(down.output / (2 * down.size));
        let bands = for_cache.max(for_threads).clamp(1, down.output);
        pool.run(images * bands * blocks, |task| {
            let (image, band, block) =
                (task / blocks / bands, task / blocks % bands, task % blocks);
            let outputs = band * down.output / bands..(band + 1) * down.output / bands;
            let [first, end] = [
                down.source(outputs.start, 0),
                down.source(outputs.end - 1, down.size - 1) + 1,
            ]
            .map(|row| row.clamp(0, down.input as isize) as usize);
            let channels = block * PART_CHANNELS..groups.min((block + 1) * PART_CHANNELS);
            let [start, stop] = [first, end].map(|row| (image * down.input + row) * across.input);
            with_scratch((stop - start) * channels.len(), |values: &mut [f32]| {
                make(start..stop, channels.clone(), values);
                // SAFETY: each band and block of each image belongs to one task.
                unsafe {
                    self.convolve(
                        &Part {
                            values,
                            image,
                            rows: first..end,
                            channels,
                        },
                        outputs,
                    )
                };
            });
        });
    }

    /// Computes the part's channels of some output rows, all of whose inputs it has.
    ///
    /// # Safety
    /// No other task may compute them.
    unsafe fn convolve(&self, part: &Part, outputs: Range<usize>) {
        let (channels, [down, across]) = (part.channels.len(), self.shape.windows);
        assert!(
            self.filter.len() >= self.shape.depth() * self.shape.groups
                && part.channels.end <= self.shape.groups
        );
        assert!(part.values.len() >= part.rows.len() * across.input * channels);
        if Slide::suits(self.shape.windows, channels) {
            // SAFETY: the caller's promise.
            return outputs.for_each(|y| unsafe { self.slide(part, y) });
        }
        let piece = (SUMS / channels).max(1).next_multiple_of(PIXELS);
        let interior = across.outputs(0).start..across.outputs(across.size - 1).end;
        with_scratch((piece + PIXELS) * channels, |sums: &mut [f32]| {
            for y in outputs {
                let row = Row {
                    of: self,
                    part,
                    y,
                    taps: down.taps(y),
                    interior: interior.clone(),
                };
                assert!(
                    row.taps
                        .clone()
                        .all(|tap| part.rows.contains(&(down.source(y, tap) as usize)))
                );
                let (first, mut x) = (row.first_pixel(), 0);
                while x < across.output {
                    let end = dispatch!(V => row.sum::<V>(x..across.output.min(x + piece), sums));
                    let pixels = first + x..first + end;
                    // SAFETY: the caller's promise.
                    let mut out = unsafe { self.out.share(pixels.clone(), part.channels.clone()) };
                    self.epilogue
                        .block(pixels, part.channels.clone())
                        .finish(sums, channels, &mut out);
                    x = end;
                }
            }
        });
    }

    /// [`Self::convolve`] for one row, if the filter [suits](Slide::suits).
    unsafe fn slide(&self, part: &Part, y: usize) {
        let (channels, [down, across]) = (part.channels.len(), self.shape.windows);
        let (taps, line) = (down.taps(y), across.input * channels);
        let row = |tap: usize| match taps.contains(&tap) {
            true => &part.values[(down.source(y, tap) as usize - part.rows.start) * line..][..line],
            false => &[],
        };
        let mut slide = Slide {
            across,
            rows: std::array::from_fn(row),
            filter: &self.filter[part.channels.start..],
            filter_stride: self.shape.groups,
            bias: None,
            clamp: [f32::NEG_INFINITY, f32::INFINITY],
        };
        let first = (part.image * down.output + y) * across.output;
        let pixels = first..first + across.output;
        let epilogue = self.epilogue.block(pixels.clone(), part.channels.clone());
        // SAFETY: the caller's promise.
        let mut out = unsafe { self.out.share(pixels, part.channels.clone()) };
        match (epilogue.residual, epilogue.activation) {
            (Residual::None, Activation::Identity) => {}
            (Residual::None, Activation::Clamp { min, max }) => slide.clamp = [min, max],
            _ => {
                return with_scratch(across.output * channels, |sums: &mut [f32]| {
                    slide.run(&mut MatrixMut::new(&mut *sums, across.output, channels));
                    epilogue.finish(sums, channels, &mut out);
                });
            }
        }
        slide.bias = epilogue.bias;
        slide.run(&mut out);
    }
}

/// One row of output.
struct Row<'a> {
    of: &'a Depthwise<'a>,
    part: &'a Part<'a>,
    y: usize,
    taps: Range<usize>,
    /// The pixels whose windows reach no padding at either side.
    interior: Range<usize>,
}

impl Row<'_> {
    #[inline(always)]
    fn first_pixel(&self) -> usize {
        let [down, across] = self.of.shape.windows;
        (self.part.image * down.output + self.y) * across.output
    }

    /// Sums `pixels`, and up to [`PIXELS`] more. Gives the first one left.
    #[inline(always)]
    fn sum<V: Vector>(&self, pixels: Range<usize>, sums: &mut [f32]) -> usize {
        let (channels, across) = (self.part.channels.len(), self.of.shape.windows[1]);
        let mut x = pixels.start;
        while x < pixels.end {
            let sums = &mut sums[(x - pixels.start) * channels..];
            let count = if x >= self.interior.start && x + PIXELS <= self.interior.end {
                self.sum_pixels::<V, PIXELS>(x, 0..across.size, sums);
                PIXELS
            } else {
                self.sum_pixels::<V, 1>(x, across.taps(x), sums);
                1
            };
            self.prefetch(x..x + count);
            x += count;
        }
        x
    }

    /// Asks for the outputs of these pixels in the next row.
    #[inline(always)]
    fn prefetch(&self, pixels: Range<usize>) {
        let (out, channels) = (&self.of.out, &self.part.channels);
        let ((start, size), below) = (
            out.raw(),
            self.first_pixel() + self.of.shape.windows[1].output,
        );
        for x in pixels {
            let at = (below + x) * out.stride + channels.start;
            simd::prefetch_bytes(start.wrapping_add(at * size), channels.len() * size);
        }
    }

    /// Sums `P` pixels, for all of which `taps` lie inside.
    #[inline(always)]
    fn sum_pixels<V: Vector, const P: usize>(
        &self,
        x: usize,
        taps: Range<usize>,
        sums: &mut [f32],
    ) {
        let (channels, mut channel) = (self.part.channels.len(), 0);
        while (V::REGISTERS == 32 || P == 1) && channel + 4 * V::LANES <= channels {
            self.sum_block::<V, P, 4, true>(x, taps.clone(), channel, sums);
            channel += 4 * V::LANES;
        }
        while channel + 2 * V::LANES <= channels {
            self.sum_block::<V, P, 2, true>(x, taps.clone(), channel, sums);
            channel += 2 * V::LANES;
        }
        while channel < channels {
            self.sum_block::<V, P, 1, false>(x, taps.clone(), channel, sums);
            channel += V::LANES;
        }
    }

    /// Sums `N` vectors of channels of `P` pixels.
    #[allow(clippy::needless_range_loop)] // Counted loops are what unrolls into registers.
    #[inline(always)]
    fn sum_block<V: Vector, const P: usize, const N: usize, const WHOLE: bool>(
        &self,
        x: usize,
        taps: Range<usize>,
        channel: usize,
        sums: &mut [f32],
    ) {
        let (
            Part {
                values,
                rows,
                channels,
                ..
            },
            shape,
        ) = (self.part, self.of.shape);
        let (first_channel, channels, [down, across]) =
            (channels.start, channels.len(), shape.windows);
        let (lanes, filter) = (V::LANES.min(channels - channel), self.of.filter);
        let mut block = [[V::zero(); N]; P];
        for tap_y in self.taps.clone() {
            let row = (down.source(self.y, tap_y) as usize - rows.start) * across.input;
            for tap_x in taps.clone() {
                let pixel = (row + across.source(x, tap_x) as usize) * channels + channel;
                let tap = (tap_y * across.size + tap_x) * shape.groups + first_channel + channel;
                for n in 0..N {
                    // SAFETY: the taps lie inside the part and the filter, whose sizes `convolve`
                    // has checked, and so do these channels of them.
                    unsafe {
                        let weight = load::<V, WHOLE>(filter, tap + n * V::LANES, lanes);
                        for p in 0..P {
                            let at = pixel + p * across.stride * channels + n * V::LANES;
                            block[p][n] =
                                load::<V, WHOLE>(values, at, lanes).mul_add(weight, block[p][n]);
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
