//! Convolution as a matrix product whose rows are read straight from the image.
//!
//! An image that needs padding, or another type, is first copied, a band at a time.

use std::ops::Range;

use half::bf16;

use super::{
    ConvShape, Window,
    filter::{Strip, Strips},
};
use crate::{
    Disjoint, Element, Floats, FloatsMut, Matrix, MatrixMut, Pool,
    matmul::{Epilogue, Lhs, Panels, Patches, Precision, Product},
    reduce::TASK_ELEMENTS,
    with_scratch,
};

/// The most values in a band, if one row of output needs no more.
const BAND_VALUES: usize = 1 << 20;
/// The pixels in one task of a grouped convolution.
const GROUPED_PIXELS: usize = 96;

/// One axis of the image that the product reads.
#[derive(Clone, Copy, Debug)]
struct Side {
    window: Window,
    /// Whether each window has its own copy of its taps, which is shorter if they lie far apart.
    unrolled: bool,
}

impl Side {
    fn copied(window: Window) -> Self {
        let spread = Self {
            window,
            unrolled: false,
        }
        .len(window.output);
        Self {
            window,
            unrolled: window.output * window.size < spread,
        }
    }

    fn stride(&self) -> usize {
        if self.unrolled {
            self.window.size
        } else {
            self.window.stride
        }
    }

    fn dilation(&self) -> usize {
        if self.unrolled {
            1
        } else {
            self.window.dilation
        }
    }

    /// The positions that `outputs` neighbouring windows span.
    fn len(&self, outputs: usize) -> usize {
        (outputs - 1) * self.stride() + (self.window.size - 1) * self.dilation() + 1
    }

    /// The input that a position of the copy holds, or `None` for padding.
    fn source(&self, position: usize) -> Option<usize> {
        let Window {
            size, pad, input, ..
        } = self.window;
        let source = if self.unrolled {
            self.window.source(position / size, position % size)
        } else {
            position as isize - pad
        };
        usize::try_from(source)
            .ok()
            .filter(|&source| source < input)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Direct {
    shape: ConvShape,
    pub input: Element,
    pub precision: Precision,
    pub panels: Panels,
    copy: Option<BandCopy>,
    /// A band has up to this many images, and this many output rows of each.
    band: [usize; 2],
    /// Where each pixel's window starts in a band, and where each of its runs of `run` values does.
    pixels: Vec<u32>,
    taps: Vec<u32>,
    run: usize,
}

/// How bands are copied.
#[derive(Clone, Debug)]
struct BandCopy {
    down: Side,
    /// Rows in the copy of one image, and values in each.
    height: usize,
    line: usize,
    /// The values of a row, in pieces, and where each starts in the input's row unless it is padding.
    pieces: Vec<(Range<usize>, Option<usize>)>,
}

impl Direct {
    pub fn new(shape: ConvShape, input: Element, precision: Precision) -> Option<Self> {
        let ConvShape {
            images,
            groups,
            inputs,
            outputs,
            windows,
        } = shape;
        let (channels, lying) = (
            groups * inputs,
            windows.map(|window| Side {
                window,
                unrolled: false,
            }),
        );
        let is_inside = lying
            .iter()
            .all(|side| side.window.pad == 0 && side.len(side.window.output) <= side.window.input);
        let multiplied = if precision == Precision::Bf16 {
            Element::Bf16
        } else {
            Element::F32
        };
        // A product converts each of its rows, which repeats the work where windows overlap.
        let in_place = is_inside && (input == multiplied || shape.depth() == inputs);
        let [down, across] = if in_place {
            lying
        } else {
            windows.map(Side::copied)
        };
        let width = if in_place {
            across.window.input
        } else {
            across.len(across.window.output)
        };
        let joined = if groups == 1 && across.dilation() == 1 {
            across.window.size
        } else {
            1
        };
        // bf16 is multiplied in pairs, so an odd run takes the next value too, with a weight of 0.
        let spare = usize::from(
            precision == Precision::Bf16 && !in_place && groups == 1 && joined * inputs % 2 == 1,
        );
        let line = width
            .checked_mul(channels)
            .and_then(|line| line.checked_add(spare))
            .filter(|line| line.saturating_mul(down.len(1)) <= 1 << 31)?;

        let (band, height) = if in_place {
            ([images, down.window.output], down.window.input)
        } else {
            band_size(images, &down, line)
        };
        let copy = (!in_place).then(|| BandCopy {
            down,
            height,
            line,
            pieces: row_pieces(&across, channels, line),
        });
        let rows = (0..band[0]).flat_map(|image| {
            (0..band[1]).map(move |y| (image * height + y * down.stride()) * line)
        });
        let pixels = rows.flat_map(|row| {
            (0..across.window.output).map(move |x| (row + x * across.stride() * channels) as u32)
        });
        let rows = (0..down.window.size).map(|y| y * down.dilation() * line);
        let taps = rows.flat_map(|row| {
            (0..across.window.size / joined)
                .map(move |x| (row + x * across.dilation() * channels) as u32)
        });
        let (taps, run): (Vec<_>, _) = (taps.collect(), joined * inputs + spare);
        let panels = Panels::new(precision.format(), taps.len() * run, outputs);
        Some(Self {
            shape,
            input,
            precision,
            panels,
            copy,
            band,
            pixels: pixels.collect(),
            taps,
            run,
        })
    }

    pub fn prepared_bytes(&self) -> usize {
        self.shape.groups * self.panels.bytes()
    }

    pub fn prepare(&self, pool: &Pool, strips: &Strips, filter: &[f32], prepared: &mut [u8]) {
        let (depth, bytes) = (self.taps.len() * self.run, self.panels.bytes());
        let prepared = Disjoint::new(prepared);
        strips.for_each(
            pool,
            filter,
            |Strip {
                 group,
                 outputs,
                 values,
             }| {
                let pack = |values: &[f32]| {
                    let block = Matrix::new(values, outputs.len(), depth).transposed();
                    // SAFETY: each group's panels have the layout's size, and each strip has its own columns.
                    unsafe {
                        let panels = prepared.part(group * bytes..(group + 1) * bytes);
                        self.panels.pack_block(block, 0, outputs.start, &panels);
                    }
                };
                if depth == self.shape.depth() {
                    return pack(values);
                }
                with_scratch(outputs.len() * depth, |evened: &mut [f32]| {
                    evened.fill(0.0);
                    for (even, odd) in evened.chunks_mut(self.run).zip(values.chunks(self.run - 1))
                    {
                        even[..odd.len()].copy_from_slice(odd);
                    }
                    pack(evened);
                });
            },
        );
    }

    pub fn run(
        &self,
        pool: &Pool,
        input: Floats,
        prepared: &[u8],
        epilogue: &Epilogue,
        mut out: MatrixMut,
    ) {
        let Some(copy) = &self.copy else {
            return self.multiply(pool, input, prepared, epilogue, out);
        };
        let (
            ConvShape {
                images,
                windows: [down, across],
                ..
            },
            channels,
        ) = (self.shape, out.columns);
        with_scratch(
            self.band[0] * copy.height * copy.line,
            |scratch: &mut [f32]| {
                for image in (0..images).step_by(self.band[0]) {
                    for y in (0..down.output).step_by(self.band[1]) {
                        let (count, rows) = (
                            self.band[0].min(images - image),
                            self.band[1].min(down.output - y),
                        );
                        let mut band = match self.precision {
                            Precision::F32 => FloatsMut::F32(scratch),
                            Precision::Bf16 => {
                                FloatsMut::Bf16(bytemuck::cast_slice_mut::<f32, bf16>(scratch))
                            }
                        };
                        let lines = MatrixMut::new(
                            band.slice(0..count * copy.height * copy.line),
                            count * copy.height,
                            copy.line,
                        );
                        self.copy_band(pool, copy, input, [image, y], lines);
                        let first = (image * down.output + y) * across.output;
                        let pixels = first..first + count * rows * across.output;
                        self.multiply(
                            pool,
                            band.as_floats(),
                            prepared,
                            &epilogue.block(pixels.clone(), 0..channels),
                            out.block(pixels, 0..channels),
                        );
                    }
                }
            },
        );
    }

    /// Copies the band that starts at output row `y` of `image`.
    fn copy_band(
        &self,
        pool: &Pool,
        copy: &BandCopy,
        input: Floats,
        [image, y]: [usize; 2],
        lines: MatrixMut,
    ) {
        let ConvShape {
            groups,
            inputs,
            windows: [down, across],
            ..
        } = self.shape;
        pool.for_ranges(lines.rows, TASK_ELEMENTS / 2 / copy.line, |rows| {
            // SAFETY: the tasks' rows do not overlap.
            let mut lines = unsafe { lines.share(rows.clone(), 0..copy.line) };
            for (index, row) in rows.enumerate() {
                let source = copy.down.source(y * copy.down.stride() + row % copy.height);
                let start = source.map(|source| {
                    ((image + row / copy.height) * down.input + source)
                        * across.input
                        * groups
                        * inputs
                });
                let mut line = lines.row(index);
                for (piece, offset) in &copy.pieces {
                    match start.zip(*offset) {
                        Some((start, offset)) => line
                            .slice(piece.clone())
                            .copy_from(input.slice(start + offset..start + offset + piece.len())),
                        None => line.slice(piece.clone()).clear(),
                    }
                }
            }
        });
    }

    /// Computes the pixels of `out` from the band or image that `values` starts with.
    fn multiply(
        &self,
        pool: &Pool,
        values: Floats,
        prepared: &[u8],
        epilogue: &Epilogue,
        out: MatrixMut,
    ) {
        let (
            ConvShape {
                groups,
                inputs,
                outputs,
                ..
            },
            pixels,
        ) = (self.shape, &self.pixels[..out.rows]);
        // Pixels lie in order, so if the last is in its dense place, all are.
        let is_matrix = self.taps.len() * self.run == inputs
            && pixels[out.rows - 1] as usize == (out.rows - 1) * groups * inputs;
        let run = |pool: &Pool, rows: Range<usize>, group: usize| {
            let (values, columns) = (
                values.slice(group * inputs..values.len()),
                group * outputs..(group + 1) * outputs,
            );
            let a: Lhs = match is_matrix {
                true => Matrix::strided(values, out.rows, inputs, groups * inputs)
                    .block(rows.clone(), 0..inputs)
                    .into(),
                false => Patches::new(values, &pixels[rows.clone()], &self.taps, self.run).into(),
            };
            let product = Product::new(
                a,
                self.panels.view(&prepared[group * self.panels.bytes()..]),
                self.precision,
            );
            // SAFETY: each group is run once for each pixel, and has its own columns.
            let out = unsafe { out.share(rows.clone(), columns.clone()) };
            product.with(epilogue.block(rows, columns)).run(pool, out);
        };
        // Groups share cache lines, so a task takes all of them, for pixels that stay in its cache.
        let tasks = out.rows.div_ceil(GROUPED_PIXELS);
        if groups > 1 && tasks >= 2 * pool.threads() {
            pool.run(tasks, |task| {
                let rows = task * GROUPED_PIXELS..out.rows.min((task + 1) * GROUPED_PIXELS);
                (0..groups).for_each(|group| run(Pool::serial(), rows.clone(), group));
            });
        } else if groups >= 2 * pool.threads() {
            pool.run(groups, |group| run(Pool::serial(), 0..out.rows, group));
        } else {
            (0..groups).for_each(|group| run(pool, 0..out.rows, group));
        }
    }
}

/// The images and output rows in a band, and the rows in its copy of each image.
fn band_size(images: usize, down: &Side, line: usize) -> ([usize; 2], usize) {
    let (most, all) = (BAND_VALUES / line, down.window.output);
    let rows = all.min(most.saturating_sub(down.len(1)) / down.stride() + 1);
    let images = if rows == all {
        (most / down.len(all)).clamp(1, images)
    } else {
        1
    };
    ([images, rows], down.len(rows))
}

fn row_pieces(across: &Side, channels: usize, line: usize) -> Vec<(Range<usize>, Option<usize>)> {
    let mut pieces: Vec<(Range<usize>, Option<usize>)> = Vec::new();
    for position in 0..across.len(across.window.output) {
        let source = across.source(position).map(|x| x * channels);
        match pieces.last_mut() {
            Some((piece, start)) if start.map(|start| start + piece.len()) == source => {
                piece.end += channels
            }
            _ => pieces.push((position * channels..(position + 1) * channels, source)),
        }
    }
    let end = across.len(across.window.output) * channels;
    pieces.extend((end < line).then_some((end..line, None)));
    pieces
}
