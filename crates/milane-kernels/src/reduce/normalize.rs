//! Softmax and layer normalization, in f32.

use std::ops::Range;

use super::{Along, TASK_ELEMENTS};
use crate::{
    Disjoint, FloatsMut, MatrixMut, Pool,
    simd::{self, Vector, dispatch, math::exp},
    with_scratch,
};

/// Columns whose softmax is taken together.
const STRIP: usize = 256;
/// Elements of the rows whose softmax is taken together, so that short rows fill whole vectors.
const BLOCK: usize = 1024;

/// Rows whose own vectors keep the CPU busy, and which one running sum still adds up well.
const LONG_ROWS: Range<usize> = 256..4 * BLOCK;

/// Softmax along an axis.
pub fn softmax(pool: &Pool, along: Along, source: &[f32], target: &mut [f32]) {
    let Along { len, inner, .. } = along;
    let target = &mut target[..along.count()];
    if inner == 1 {
        return for_rows(pool, len, source, target, &|source, target| {
            let block = (BLOCK / len).max(1) * len;
            dispatch!(V => for (x, y) in source.chunks(block).zip(target.chunks_mut(block)) {
                if LONG_ROWS.contains(&len) {
                    for (x, y) in x.chunks(len).zip(y.chunks_mut(len)) {
                        softmax_row::<V>(x, y);
                    }
                } else {
                    softmax_rows::<V>(len, x, y);
                }
            })
        });
    }
    let target = Disjoint::new(target);
    along.for_strips(pool, STRIP, &|outer, columns| {
        let rows = (outer * len..(outer + 1) * len)
            .map(|row| row * inner + columns.start..row * inner + columns.end);
        // SAFETY: the columns are this strip's alone, and it holds one row at a time.
        let rows = rows.map(|range| (&source[range.clone()], unsafe { target.slice(range) }));
        with_scratch(
            2 * STRIP,
            |scratch| dispatch!(V => softmax_columns::<V>(rows, scratch)),
        );
    });
}

/// Shares out whole rows of `len` elements.
fn for_rows(
    pool: &Pool,
    len: usize,
    source: &[f32],
    target: &mut [f32],
    work: &(dyn Fn(&[f32], &mut [f32]) + Sync),
) {
    let grain = (TASK_ELEMENTS / 4).next_multiple_of(len.max(1));
    pool.for_chunks(target, grain, |start, target| {
        work(&source[start..][..target.len()], target)
    });
}

/// Folds `term` of each vector of `row`, in four independent chains. Lanes past the end hold `fill`.
#[inline(always)]
fn fold<V: Vector>(
    row: &[f32],
    fill: f32,
    identity: V,
    term: impl Fn(V) -> V,
    op: impl Fn(V, V) -> V,
) -> V {
    let mut totals = [identity; 4];
    let groups = row.chunks_exact(4 * V::LANES);
    for x in groups.remainder().chunks(V::LANES) {
        totals[0] = op(totals[0], term(V::load_or(x, fill)));
    }
    for group in groups {
        for (index, total) in totals.iter_mut().enumerate() {
            *total = op(*total, term(V::load(&group[index * V::LANES..])));
        }
    }
    op(op(totals[0], totals[1]), op(totals[2], totals[3]))
}

#[inline(always)]
fn sum<V: Vector>(row: &[f32], fill: f32, term: impl Fn(V) -> V) -> f32 {
    fold(
        row,
        fill,
        V::zero(),
        term,
        #[inline(always)]
        |a, b| a + b,
    )
    .sum()
}

/// It may miss a NaN, which the sum of the powers then keeps.
#[allow(clippy::redundant_closure)] // Only a closure can be marked to be inlined.
#[inline(always)]
fn maximum<V: Vector>(row: &[f32]) -> V {
    let lowest = f32::NEG_INFINITY;
    let maxima = fold(
        row,
        lowest,
        V::splat(lowest),
        #[inline(always)]
        |x| x,
        #[inline(always)]
        |a: V, b| a.max(b),
    );
    V::splat(maxima.max_lane())
}

/// The memory of the next row arrives while this one's powers are computed.
#[inline(always)]
fn softmax_row<V: Vector>(x: &[f32], y: &mut [f32]) {
    let max = maximum::<V>(x);
    let next = [x.as_ptr_range().end, y.as_ptr_range().end];
    let (whole, mut total) = (x.len() - x.len() % V::LANES, V::zero());
    let vectors = x.chunks_exact(V::LANES).zip(y.chunks_exact_mut(V::LANES));
    for (index, (x, y)) in vectors.enumerate() {
        for next in next {
            simd::prefetch::<true>(next.wrapping_add(index * V::LANES).cast());
        }
        let power = exp(V::load(x) - max);
        power.store(y);
        total = total + power;
    }
    if whole < x.len() {
        let power = exp(V::load_or(&x[whole..], f32::NEG_INFINITY) - max);
        power.store_some(&mut y[whole..]);
        total = total + power;
    }
    let scale = V::splat(total.sum().recip());
    simd::map_in_place(
        y,
        #[inline(always)]
        |power: V| power * scale,
    );
}

#[allow(clippy::redundant_closure)] // Only a closure can be marked to be inlined.
#[inline(always)]
fn softmax_rows<V: Vector>(len: usize, x: &[f32], y: &mut [f32]) {
    for (x, y) in x.chunks_exact(len).zip(y.chunks_exact_mut(len)) {
        let max = maximum::<V>(x);
        simd::map(
            x,
            y,
            #[inline(always)]
            |x: V| x - max,
        );
    }
    with_scratch(
        y.len(),
        #[inline(always)]
        |powers: &mut [f32]| {
            simd::prefetch_bytes(x.as_ptr_range().end.cast(), 4 * x.len().min(BLOCK));
            simd::map(
                y,
                powers,
                #[inline(always)]
                |x: V| exp(x),
            );
            for (powers, y) in powers.chunks_exact(len).zip(y.chunks_exact_mut(len)) {
                let scale = V::splat(
                    sum(
                        powers,
                        0.0,
                        #[inline(always)]
                        |x: V| x,
                    )
                    .recip(),
                );
                simd::map(
                    powers,
                    y,
                    #[inline(always)]
                    |power: V| power * scale,
                );
            }
        },
    );
}

#[inline(always)]
fn softmax_columns<'a, V: Vector>(
    rows: impl Iterator<Item = (&'a [f32], &'a mut [f32])> + Clone,
    scratch: &mut [f32],
) {
    let (maxima, totals) = scratch.split_at_mut(STRIP);
    maxima.fill(f32::NEG_INFINITY);
    totals.fill(0.0);
    for (x, _) in rows.clone() {
        for at in (0..x.len()).step_by(V::LANES) {
            V::load_or(&x[at..], 0.0)
                .max(V::load(&maxima[at..]))
                .store(&mut maxima[at..]);
        }
    }
    for (x, y) in rows.clone() {
        for at in (0..x.len()).step_by(V::LANES) {
            let e = exp(V::load_or(&x[at..], 0.0) - V::load(&maxima[at..]));
            e.store_some(&mut y[at..]);
            (V::load(&totals[at..]) + e).store(&mut totals[at..]);
        }
    }
    totals.iter_mut().for_each(|total| *total = total.recip());
    for (_, y) in rows {
        y.iter_mut()
            .zip(&*totals)
            .for_each(|(y, scale)| *y *= scale);
    }
}

/// Layer normalization of rows: `(x - mean) / sqrt(variance + epsilon) * scale + bias`.
#[derive(Clone, Copy, Debug)]
pub struct LayerNorm<'a> {
    /// Elements in a row.
    pub len: usize,
    /// Added to the variance.
    pub epsilon: f32,
    /// Whether the scale and the bias have one value for each row in turn, as instance
    /// normalization's have for each channel.
    pub by_row: bool,
    /// One factor for each element of a row.
    pub scale: Option<&'a [f32]>,
    /// One addend for each element of a row.
    pub bias: Option<&'a [f32]>,
}

impl LayerNorm<'_> {
    /// Normalizes each row of `source`.
    pub fn run(&self, pool: &Pool, source: &[f32], target: FloatsMut) {
        let len = self.len;
        let target = MatrixMut::new(target, source.len() / len.max(1), len);
        pool.for_ranges(target.rows, TASK_ELEMENTS / 4 / len.max(1), |rows| {
            // SAFETY: the tasks' rows do not overlap.
            let mut target = unsafe { target.share(rows.clone(), 0..len) };
            dispatch!(bf16 V => for (index, row) in rows.enumerate() {
                self.row::<V>(row, &source[row * len..][..len], target.row(index));
            })
        });
    }

    #[inline(always)]
    fn row<V: Vector>(&self, row: usize, x: &[f32], mut y: FloatsMut) {
        // The variance is taken about the mean, since the mean of squares cancels badly.
        let mean = sum(
            x,
            0.0,
            #[inline(always)]
            |x: V| x,
        ) / self.len as f32;
        let center = V::splat(mean);
        let variance = sum(
            x,
            mean,
            #[inline(always)]
            |x: V| (x - center) * (x - center),
        ) / self.len as f32;
        let factor = V::splat((variance + self.epsilon).sqrt().recip());
        let [(scale, row_scale), (bias, row_bias)] =
            [(self.scale, 1.0), (self.bias, 0.0)].map(|(values, neutral)| match values {
                Some(values) if self.by_row => (None, values[row % values.len()]),
                _ => (values, neutral),
            });
        for at in (0..x.len()).step_by(V::LANES) {
            let scale = match scale {
                Some(scale) => V::load_or(&scale[at..], 0.0),
                None => V::splat(row_scale),
            };
            let bias = match bias {
                Some(bias) => V::load_or(&bias[at..], 0.0),
                None => V::splat(row_bias),
            };
            y.store(
                at,
                ((V::load_or(&x[at..], 0.0) - center) * factor).mul_add(scale, bias),
            );
        }
    }
}
