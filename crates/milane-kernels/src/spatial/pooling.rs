//! Pooling, first down the window's rows and then across its columns.

use bytemuck::{cast_slice, cast_slice_mut};

use super::Window;
use crate::{
    Element, Pool,
    arithmetic::{Arithmetic, dispatch_floats, with_arithmetic},
    reduce::TASK_ELEMENTS,
    with_scratch,
};

/// What pooling computes from a window. Padding takes no part, and a window of padding alone gives 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Statistic {
    /// The mean, of f32.
    Average,
    /// The Euclidean norm, of f32.
    L2,
    /// The maximum.
    Max,
}

/// Pooling of images `[images, height, width, channels]`. Planar images have one channel each.
#[derive(Clone, Copy, Debug)]
pub struct Pooling {
    /// What is computed.
    pub statistic: Statistic,
    /// `F32`, `I32`, `I64` or `U64`.
    pub element: Element,
    /// The size of the last axis.
    pub channels: usize,
    /// Down, then across.
    pub windows: [Window; 2],
}

impl Pooling {
    /// Pools as many images as `target` has. Slices are aligned.
    pub fn run(&self, pool: &Pool, source: &[u8], target: &mut [u8]) {
        assert_eq!(
            self.element,
            self.element.computed_as(),
            "pooling takes wide types"
        );
        let [down, across] = self.windows;
        let row = self.element.bytes(across.output * self.channels).max(1);
        let work = across.input * self.channels * down.size.min(down.input);
        pool.for_chunks(target, row * (TASK_ELEMENTS / work.max(1)).max(1), |start, target| match self.statistic {
            Statistic::Max => with_arithmetic!(self.element, T => self.max_rows::<T>(cast_slice(source), start / row, cast_slice_mut(target))),
            _ => self.sum_rows(cast_slice(source), start / row, cast_slice_mut(target)),
        });
    }

    fn max_rows<T: Arithmetic>(&self, source: &[T], first: usize, target: &mut [T]) {
        let [down, across] = self.windows;
        let empty: &dyn Fn(usize) -> bool = &|x| across.taps(x).is_empty();
        let has_empty = (0..across.output).any(empty);
        with_scratch(across.input * self.channels, |line: &mut [T]| {
            dispatch_floats!(
                T,
                for (row, out) in
                    (first..).zip(target.chunks_exact_mut(across.output * self.channels))
                {
                    if down.taps(row % down.output).is_empty() {
                        out.fill(T::ZERO);
                        continue;
                    }
                    self.fold_down(source, row, line, |x| x, T::larger);
                    self.fold_across(line, out, T::LOWEST, T::larger);
                    if has_empty {
                        (0..across.output)
                            .filter(|&x| empty(x))
                            .for_each(|x| out[x * self.channels..][..self.channels].fill(T::ZERO));
                    }
                }
            )
        });
    }

    fn sum_rows(&self, source: &[f32], first: usize, target: &mut [f32]) {
        let ([down, across], squares) = (self.windows, self.statistic == Statistic::L2);
        let row_len = across.output * self.channels;
        with_scratch(
            row_len + across.input * self.channels,
            |scratch: &mut [f32]| {
                let (widths, line) = scratch.split_at_mut(row_len);
                widths
                    .chunks_exact_mut(self.channels)
                    .enumerate()
                    .for_each(|(x, pixel)| pixel.fill(across.taps(x).len().max(1) as f32));
                dispatch_floats!(
                    f32,
                    for (row, out) in (first..).zip(target.chunks_exact_mut(row_len)) {
                        let height = down.taps(row % down.output).len() as f32;
                        if height == 0.0 {
                            out.fill(0.0);
                            continue;
                        }
                        self.fold_down(
                            source,
                            row,
                            line,
                            |x| if squares { x * x } else { x },
                            f32::plus,
                        );
                        self.fold_across(line, out, 0.0, f32::plus);
                        if squares {
                            out.iter_mut().for_each(|sum| *sum = sum.sqrt());
                        } else {
                            out.iter_mut()
                                .zip(&*widths)
                                .for_each(|(sum, width)| *sum /= width * height);
                        }
                    }
                )
            },
        );
    }

    /// Folds the input rows that output row `row`, counted through all images, sees. There are some.
    #[inline(always)]
    fn fold_down<T: Copy>(
        &self,
        source: &[T],
        row: usize,
        line: &mut [T],
        term: impl Fn(T) -> T,
        op: impl Fn(T, T) -> T,
    ) {
        let down = self.windows[0];
        let (image, y, len) = (row / down.output, row % down.output, line.len());
        let input =
            |tap| &source[(image * down.input + down.source(y, tap) as usize) * len..][..len];
        let taps = down.taps(y);
        line.iter_mut()
            .zip(input(taps.start))
            .for_each(|(total, &x)| *total = term(x));
        for tap in taps.skip(1) {
            line.iter_mut()
                .zip(input(tap))
                .for_each(|(total, &x)| *total = op(*total, term(x)));
        }
    }

    /// Folds each window of `line`, with the longest contiguous inner loop that the layout allows.
    #[inline(always)]
    fn fold_across<T: Copy>(
        &self,
        line: &[T],
        out: &mut [T],
        identity: T,
        op: impl Fn(T, T) -> T + Copy,
    ) {
        let (across, channels) = (self.windows[1], self.channels);
        let inputs = |x, tap| &line[across.source(x, tap) as usize * channels..];
        out.fill(identity);
        if across.size > across.input.min(across.output.max(4))
            || (channels > 1 && across.stride > 1)
        {
            for (x, pixel) in out.chunks_exact_mut(channels).enumerate() {
                for tap in across.taps(x) {
                    combine(pixel, inputs(x, tap), 1, op);
                }
            }
            return;
        }
        for tap in 0..across.size {
            let outputs = across.outputs(tap);
            if !outputs.is_empty() {
                let (inputs, totals) = (
                    inputs(outputs.start, tap),
                    &mut out[outputs.start * channels..outputs.end * channels],
                );
                match across.stride {
                    1 => combine(totals, inputs, 1, op),
                    2 => combine(totals, inputs, 2, op),
                    stride => combine(totals, inputs, stride, op),
                }
            }
        }
    }
}

/// `totals[i] = op(totals[i], values[i * stride])`.
#[inline(always)]
fn combine<T: Copy>(totals: &mut [T], values: &[T], stride: usize, op: impl Fn(T, T) -> T) {
    let whole = totals.len().min(values.len() / stride);
    for (total, group) in totals.iter_mut().zip(values.chunks_exact(stride)) {
        *total = op(*total, group[0]);
    }
    if let Some(last) = totals.get_mut(whole) {
        *last = op(*last, values[whole * stride]);
    }
}
