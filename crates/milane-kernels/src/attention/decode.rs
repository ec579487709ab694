//! The forward pass for a few queries, which cannot repay packing the keys.
//!
//! Keys and values are read where they lie. Each task takes one block of them for all the queries
//! that share a key head, and the blocks' softmaxes are joined afterwards, so that a long cache
//! keeps every thread busy.

use std::ops::Range;

use super::{
    Attention, Shape,
    mask::{Query, Sight, span},
    piece,
    softmax::{Results, exponentiate},
};
use crate::{
    Disjoint, Matrix, Pool,
    aligned::with_scratches,
    floats::{Stored, with_slice},
    simd::{self, MAX_LANES, Vector, dispatch, greatest},
    with_scratch,
};

/// The most queries for one key head.
const MOST_QUERIES: usize = 8;
/// Blocks have a multiple of this many keys.
const KEYS: usize = 64;
const MOST_BLOCKS: usize = 32;

pub(super) fn suits(attention: &Attention) -> bool {
    let Shape {
        tokens,
        width,
        value_width,
        ..
    } = attention.shape;
    let is_few = tokens == 1 || tokens * attention.shape.group() <= MOST_QUERIES;
    is_few && width.is_multiple_of(MAX_LANES) && value_width.is_multiple_of(MAX_LANES)
}

pub(super) fn run(attention: &Attention, sights: &[Sight], pool: &Pool, results: &Results) {
    let (shape, group) = (&attention.shape, attention.shape.group());
    let keys = span(sights, &(0..shape.keys)).map_or(1, |seen| seen.end);
    let size = keys.div_ceil(MOST_BLOCKS).next_multiple_of(KEYS);
    let (blocks, lines) = (keys.div_ceil(size), shape.batch * shape.kv_heads);
    // A part is one query's mixed values over one block, and then their maximum and sum.
    let part_len = shape.value_width + MAX_LANES;
    let task_len = group * shape.tokens * part_len;
    let query = |line: usize, index: usize| Query {
        batch: line / shape.kv_heads,
        head: line % shape.kv_heads * group + index / shape.tokens,
        token: index % shape.tokens,
    };
    with_scratch(blocks * lines * task_len, |parts: &mut [f32]| {
        let shared = Disjoint::new(parts);
        // Neighbouring tasks take the same keys' other heads, which lie beside them.
        pool.run(blocks * lines, |task| {
            let (block, line) = (piece(keys, size, task / lines), task % lines);
            // SAFETY: each task has its own parts.
            let parts = unsafe { shared.slice(task * task_len..(task + 1) * task_len) };
            with_scratches([shape.width, size, size], |mut scratch| {
                for (index, part) in parts.chunks_mut(part_len).enumerate() {
                    let query = query(line, index);
                    let sight = &sights[query.batch * shape.tokens + query.token];
                    dispatch!(V => attend::<V>(attention, query, sight, block.clone(), &mut scratch, part));
                }
            });
        });
        let (first, rest) = parts.split_at_mut(lines * task_len);
        dispatch!(V => for (index, total) in first.chunks_mut(part_len).enumerate() {
            for block in rest.chunks(lines * task_len) {
                join::<V>(total, &block[index * part_len..][..part_len]);
            }
            let (mixed, rest) = total.split_at(shape.value_width);
            let query = query(index * part_len / task_len, index % (task_len / part_len));
            // SAFETY: only this thread writes results.
            unsafe { results.finish::<V>(query, mixed, rest[0], rest[1]) };
        });
    });
}

/// Takes another block's part into `total`.
#[inline(always)]
fn join<V: Vector>(total: &mut [f32], part: &[f32]) {
    let width = total.len() - MAX_LANES;
    let max = total[width].max(part[width]);
    let [old, new] =
        [total[width], part[width]].map(|own| if own == max { 1.0 } else { (own - max).exp() });
    (total[width], total[width + 1]) = (max, total[width + 1] * old + part[width + 1] * new);
    for (total, part) in total[..width]
        .chunks_exact_mut(V::LANES)
        .zip(part.chunks_exact(V::LANES))
    {
        V::load(part)
            .mul_add(V::splat(new), V::load(total) * V::splat(old))
            .store(total);
    }
}

#[inline(always)]
fn attend<V: Vector>(
    attention: &Attention,
    query: Query,
    sight: &Sight,
    block: Range<usize>,
    [q, scores, weights]: &mut [&mut [f32]; 3],
    part: &mut [f32],
) {
    let Attention {
        shape, scale, mask, ..
    } = attention;
    let (Query { batch, head, token }, kv_head) = (query, query.head / shape.group());
    let stored = attention
        .q
        .rows(batch, token..token + 1, head, shape.width)
        .values;
    for at in (0..shape.width).step_by(V::LANES) {
        (stored.load::<V>(at) * V::splat(*scale)).store(&mut q[at..]);
    }
    let keys = attention.k.rows(batch, block.clone(), kv_head, shape.width);
    let values = attention
        .v
        .rows(batch, block.clone(), kv_head, shape.value_width);
    let scores = &mut scores[..block.len().next_multiple_of(2 * V::LANES)];
    with_slice!(keys.values, slice => score::<V, _>(q, slice, &keys, &values, scores));
    mask.apply::<V>(shape, query, sight, block.start, scores);
    let max = greatest::<V>(scores);
    let sum = exponentiate::<V>(scores, max, false, weights);
    let (mixed, rest) = part.split_at_mut(shape.value_width);
    (rest[0], rest[1]) = (max, sum);
    let weights = &weights[..block.len()];
    with_slice!(values.values, slice => mix::<V, _>(weights, slice, values.stride, mixed));
}

/// The dot product of `q` with each row of `keys`, which `slice` holds. It asks for the values too.
#[inline(always)]
fn score<V: Vector, T: Stored>(
    q: &[f32],
    slice: &[T],
    keys: &Matrix,
    values: &Matrix,
    scores: &mut [f32],
) {
    let (last, stride) = (keys.rows - 1, keys.stride);
    assert!(q.len().is_multiple_of(V::LANES) && last * stride + q.len() <= slice.len());
    let (values_start, size) = values.values.raw();
    for first in (0..keys.rows).step_by(V::LANES) {
        let mut sums = [V::zero(); MAX_LANES];
        for at in (0..q.len()).step_by(V::LANES) {
            let q = V::load(&q[at..]);
            for (lane, sum) in sums[..V::LANES].iter_mut().enumerate() {
                // SAFETY: the last row's end was checked.
                *sum = q.mul_add(
                    unsafe { T::read(slice, last.min(first + lane) * stride + at) },
                    *sum,
                );
            }
        }
        V::sum_each(sums).store(&mut scores[first..]);
        for row in first..keys.rows.min(first + V::LANES) {
            simd::prefetch_bytes(
                values_start.wrapping_add(row * values.stride * size),
                values.columns * size,
            );
        }
    }
}

/// The sum of the rows in `slice`, each times its weight.
#[inline(always)]
fn mix<V: Vector, T: Stored>(weights: &[f32], slice: &[T], stride: usize, mixed: &mut [f32]) {
    let mut at = 0;
    while mixed.len() - at >= 4 * V::LANES {
        mix_columns::<V, T, 4>(weights, &slice[at..], stride, &mut mixed[at..]);
        at += 4 * V::LANES;
    }
    while at < mixed.len() {
        mix_columns::<V, T, 1>(weights, &slice[at..], stride, &mut mixed[at..]);
        at += V::LANES;
    }
}

/// [`mix`] for `N` vectors of columns. Even and odd rows have sums of their own, to hide latency.
#[inline(always)]
fn mix_columns<V: Vector, T: Stored, const N: usize>(
    weights: &[f32],
    slice: &[T],
    stride: usize,
    mixed: &mut [f32],
) {
    let last = weights.len() - 1;
    assert!(last * stride + N * V::LANES <= slice.len());
    let mut sums = [[V::zero(); N]; 2];
    for first in (0..weights.len()).step_by(2) {
        for (parity, sums) in sums.iter_mut().enumerate() {
            let weight = V::splat(weights.get(first + parity).copied().unwrap_or(0.0));
            let row = last.min(first + parity) * stride;
            for (index, sum) in sums.iter_mut().enumerate() {
                // SAFETY: the last row's end was checked.
                *sum = weight.mul_add(unsafe { T::read(slice, row + index * V::LANES) }, *sum);
            }
        }
    }
    for index in 0..N {
        (sums[0][index] + sums[1][index]).store(&mut mixed[index * V::LANES..]);
    }
}
