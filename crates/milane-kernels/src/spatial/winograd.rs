//! 3×3 convolution with a quarter of the multiplications: F(4×4, 3×3) of Lavin and Gray (2016).
//!
//! Each 6×6 tile of input and each filter become 36 numbers per channel. For each of the 36, one
//! matrix product sums over the channels, and each tile's 36 sums become 4×4 outputs.

use std::ops::Range;

use super::{
    ConvShape,
    filter::{STRIP, Strips},
};
use crate::{
    Disjoint, Matrix, MatrixMut, Pool,
    matmul::{Epilogue, Format, Panels, Precision, Product},
    simd::{MAX_LANES, Vector, dispatch},
    with_scratch,
};

const POINTS: usize = 36;
/// A filter up to this size stays in a core's cache.
const CACHED_FILTER_BYTES: usize = 640 << 10;
/// The fewest and the most tiles that a thread takes through all three stages alone: with a filter
/// that stays in its cache, and with one that each task has to fetch.
const TILES_PER_TASK: [(usize, usize); 2] = [(12, 18), (24, 48)];
/// The most transformed values of a block that the threads share.
const SHARED_VALUES: usize = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub(super) struct Winograd {
    shape: ConvShape,
    panels: Panels,
}

/// Bᵀ·d.
#[inline(always)]
fn spread<V: Vector>([a, b, c, d, e, f]: [V; 6]) -> [V; 6] {
    let (two, four, minus_four, minus_five) =
        (V::splat(2.0), V::splat(4.0), V::splat(-4.0), V::splat(-5.0));
    let (even, odd) = (c.mul_add(minus_four, e), b.mul_add(minus_four, d));
    let (far_even, far_odd) = (e - c, (d - b) * two);
    [
        a.mul_add(four, c.mul_add(minus_five, e)),
        even + odd,
        even - odd,
        far_even + far_odd,
        far_even - far_odd,
        b.mul_add(four, d.mul_add(minus_five, f)),
    ]
}

/// G·g.
#[inline(always)]
fn weigh<V: Vector>([a, b, c]: [V; 3]) -> [V; 6] {
    let (sixth, last) = (V::splat(-1.0 / 6.0), V::splat(1.0 / 24.0));
    let (even, far_even, far_odd) = (a + c, c.mul_add(V::splat(4.0), a), b + b);
    [
        a * V::splat(0.25),
        (even + b) * sixth,
        (even - b) * sixth,
        (far_even + far_odd) * last,
        (far_even - far_odd) * last,
        c,
    ]
}

/// Aᵀ·m.
#[inline(always)]
fn collect<V: Vector>([a, b, c, d, e, f]: [V; 6]) -> [V; 4] {
    let (even, odd, far_even, far_odd) = (b + c, b - c, d + e, d - e);
    [
        a + even + far_even,
        far_odd.mul_add(V::splat(2.0), odd),
        far_even.mul_add(V::splat(4.0), even),
        far_odd.mul_add(V::splat(8.0), odd) + f,
    ]
}

/// Applies `line` to the columns and then the rows of an `N`×`N` square, numbered row-major.
#[allow(clippy::needless_range_loop)] // Counted loops are what unrolls into registers.
#[inline(always)]
fn transform<V: Vector, const N: usize, const M: usize>(
    load: impl Fn(usize) -> V,
    line: impl Fn([V; N]) -> [V; M],
    mut store: impl FnMut(usize, V),
) {
    let mut half = [[V::zero(); N]; M];
    for x in 0..N {
        let mut column = [V::zero(); N];
        for y in 0..N {
            column[y] = load(y * N + x);
        }
        let column = line(column);
        for y in 0..M {
            half[y][x] = column[y];
        }
    }
    for y in 0..M {
        let row = line(half[y]);
        for x in 0..M {
            store(y * M + x, row[x]);
        }
    }
}

/// The distance between the planes of `[POINTS, rows, columns]`: an odd number of cache lines, which
/// spreads a tile's points over the cache's sets.
fn plane(rows: usize, columns: usize) -> usize {
    (rows * columns) | MAX_LANES
}

#[allow(clippy::redundant_closure)] // Only a closure can be marked to be inlined.
impl Winograd {
    /// Whether the method applies, and has enough channels and tiles to pay for its transforms
    /// and for a filter of four times the size.
    pub fn suits(shape: &ConvShape) -> bool {
        let is_plain = shape
            .windows
            .iter()
            .all(|window| (window.size, window.stride, window.dilation) == (3, 1, 1));
        let is_wide = [shape.inputs, shape.outputs]
            .iter()
            .all(|&channels| channels >= 32 && channels.is_multiple_of(MAX_LANES));
        let tiles = Self::tiles(shape);
        is_plain && is_wide && shape.groups == 1 && tiles >= 12 && 8 * tiles <= shape.pixels()
    }

    fn tiles(shape: &ConvShape) -> usize {
        shape.images * shape.windows[0].output.div_ceil(4) * shape.windows[1].output.div_ceil(4)
    }

    pub fn new(shape: ConvShape) -> Self {
        Self {
            shape,
            panels: Panels::new(Format::F32, shape.inputs, shape.outputs),
        }
    }

    pub fn prepared_bytes(&self) -> usize {
        POINTS * self.panels.bytes()
    }

    pub fn prepare(&self, pool: &Pool, strips: &Strips, filter: &[f32], prepared: &mut [u8]) {
        let inputs = self.shape.inputs;
        let (plane, bytes) = (plane(STRIP, inputs), self.panels.bytes());
        let prepared = Disjoint::new(prepared);
        strips.for_each(pool, filter, |strip| {
            with_scratch(POINTS * plane, |points: &mut [f32]| {
                dispatch!(V => for (output, filter) in strip.values.chunks(9 * inputs).enumerate() {
                    for channel in (0..inputs).step_by(V::LANES) {
                        transform(
                            #[inline(always)] |tap| V::load(&filter[tap * inputs + channel..]),
                            #[inline(always)] |line| weigh(line),
                            #[inline(always)] |point, value: V| value.store(&mut points[point * plane + output * inputs + channel..]),
                        );
                    }
                });
                for (point, values) in points.chunks(plane).enumerate() {
                    let block = Matrix::new(values, strip.outputs.len(), inputs).transposed();
                    // SAFETY: each point's panels have the layout's size, and each strip has its own columns.
                    unsafe { self.panels.pack_block(block, 0, strip.outputs.start, &prepared.part(point * bytes..(point + 1) * bytes)) };
                }
            });
        });
    }

    pub fn run(
        &self,
        pool: &Pool,
        input: &[f32],
        prepared: &[u8],
        epilogue: &Epilogue,
        out: MatrixMut,
    ) {
        let tiles = Self::tiles(&self.shape);
        let job = Job {
            winograd: self,
            input,
            prepared,
            epilogue,
            out,
        };
        let is_cached = self.prepared_bytes() <= CACHED_FILTER_BYTES;
        let (fewest, most) = TILES_PER_TASK[usize::from(!is_cached)];
        if tiles >= fewest * pool.threads() {
            let tasks = tiles.div_ceil(most).next_multiple_of(pool.threads());
            return pool.run(tasks, |task| {
                job.run(
                    Pool::serial(),
                    task * tiles / tasks..(task + 1) * tiles / tasks,
                )
            });
        }
        let blocks = tiles
            .div_ceil((SHARED_VALUES / POINTS / (self.shape.inputs + self.shape.outputs)).max(48));
        (0..blocks)
            .for_each(|block| job.run(pool, block * tiles / blocks..(block + 1) * tiles / blocks));
    }
}

struct Job<'a> {
    winograd: &'a Winograd,
    input: &'a [f32],
    prepared: &'a [u8],
    epilogue: &'a Epilogue<'a>,
    out: MatrixMut<'a>,
}

#[allow(clippy::redundant_closure)] // As above.
impl Job<'_> {
    /// Computes some tiles, which no other call has.
    fn run(&self, pool: &Pool, tiles: Range<usize>) {
        let (
            Winograd {
                shape: ConvShape {
                    inputs, outputs, ..
                },
                panels,
            },
            count,
        ) = (*self.winograd, tiles.len());
        let planes = [plane(count, inputs), plane(count, outputs)];
        with_scratch(POINTS * (planes[0] + planes[1]), |scratch: &mut [f32]| {
            let (points, sums) = scratch.split_at_mut(POINTS * planes[0]);
            let shared = Disjoint::new(points);
            pool.for_ranges(count, 1, |rows| {
                self.spread_tiles(tiles.start, rows, &shared, planes[0])
            });
            pool.for_chunks(sums, planes[1], |start, sums| {
                for (point, sums) in (start / planes[1]..).zip(sums.chunks_mut(planes[1])) {
                    let (a, b) = (
                        Matrix::new(&points[point * planes[0]..], count, inputs),
                        panels.view(&self.prepared[point * panels.bytes()..]),
                    );
                    Product::new(a, b, Precision::F32)
                        .run(Pool::serial(), MatrixMut::new(sums, count, outputs));
                }
            });
            pool.for_ranges(count, 1, |rows| {
                self.collect_tiles(tiles.start, rows, sums, planes[1])
            });
        });
    }

    /// The image of a tile, and its first output row and column.
    fn corner(&self, tile: usize) -> [usize; 3] {
        let [down, across] = self
            .winograd
            .shape
            .windows
            .map(|window| window.output.div_ceil(4));
        [
            tile / across / down,
            tile / across % down * 4,
            tile % across * 4,
        ]
    }

    /// Transforms the tiles `first + rows` into `rows` of each plane.
    fn spread_tiles(&self, first: usize, rows: Range<usize>, points: &Disjoint<f32>, plane: usize) {
        let ConvShape {
            inputs,
            windows: [down, across],
            ..
        } = self.winograd.shape;
        with_scratch(inputs, |zeros: &mut [f32]| {
            zeros.fill(0.0);
            for row in rows {
                let [image, y, x] = self.corner(first + row);
                let pixels: [&[f32]; POINTS] = std::array::from_fn(|point| {
                    let (y, x) = (
                        down.source(y, point / 6) as usize,
                        across.source(x, point % 6) as usize,
                    );
                    let is_inside = y < down.input && x < across.input;
                    if is_inside {
                        &self.input[((image * down.input + y) * across.input + x) * inputs..]
                            [..inputs]
                    } else {
                        &*zeros
                    }
                });
                dispatch!(V => for channel in (0..inputs).step_by(V::LANES) {
                    transform(
                        // SAFETY: each pixel has `inputs` values, which are whole vectors.
                        #[inline(always)] |point| unsafe { V::read(pixels[point].as_ptr().add(channel)) },
                        #[inline(always)] |line| spread(line),
                        // SAFETY: each plane has this row, and it is this task's alone.
                        #[inline(always)] |point, value: V| unsafe { value.write(points.as_ptr().add(point * plane + row * inputs + channel)) },
                    );
                });
            }
        });
    }

    /// Finishes the tiles `first + rows` from `rows` of each plane.
    fn collect_tiles(&self, first: usize, rows: Range<usize>, sums: &[f32], plane: usize) {
        let ConvShape {
            outputs,
            windows: [down, across],
            ..
        } = self.winograd.shape;
        with_scratch(16 * outputs, |tile: &mut [f32]| {
            for row in rows {
                dispatch!(V => for channel in (0..outputs).step_by(V::LANES) {
                    transform(
                        // SAFETY: each plane has this row, which is whole vectors.
                        #[inline(always)] |point| unsafe { V::read(sums.as_ptr().add(point * plane + row * outputs + channel)) },
                        #[inline(always)] |line| collect(line),
                        #[inline(always)] |pixel, value: V| value.store(&mut tile[pixel * outputs + channel..]),
                    );
                });
                let [image, y, x] = self.corner(first + row);
                for (y, sums) in (y..down.output).zip(tile.chunks(4 * outputs)) {
                    let line = (image * down.output + y) * across.output;
                    let pixels = line + x..line + across.output.min(x + 4);
                    // SAFETY: each tile is finished once, and has its own pixels.
                    let mut out = unsafe { self.out.share(pixels.clone(), 0..outputs) };
                    self.epilogue
                        .block(pixels, 0..outputs)
                        .finish(sums, outputs, &mut out);
                }
            }
        });
    }
}
