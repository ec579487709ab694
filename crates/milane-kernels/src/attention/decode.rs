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
const KEYS: usize = 32;
const FEWEST_KEYS: usize = 4 * KEYS;
const MOST_BLOCKS: usize = 16;
/// The most queries that share one reading of a block.
const TOGETHER: usize = 4;
/// The values of keys under which other threads cost more than they save.
const PARALLEL_VALUES: usize = 1 << 14;
/// How many rows ahead the keys are asked for.
const ROWS_AHEAD: usize = 32;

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
    let size = keys
        .div_ceil((keys / FEWEST_KEYS).clamp(1, MOST_BLOCKS))
        .next_multiple_of(KEYS);
    let (blocks, lines) = (keys.div_ceil(size), shape.batch * shape.kv_heads);
    let pool = if keys * lines * shape.width < PARALLEL_VALUES {
        Pool::serial()
    } else {
        pool
    };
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
            let lens = [TOGETHER * shape.width, TOGETHER * size, TOGETHER * size];
            with_scratches(lens, |mut scratch| {
                for (index, parts) in parts.chunks_mut(TOGETHER * part_len).enumerate() {
                    let queries = std::array::from_fn(|at| query(line, index * TOGETHER + at));
                    let task = Task {
                        attention,
                        sights,
                        queries,
                        block: block.clone(),
                    };
                    dispatch!(V => match parts.len() / part_len {
                        1 => task.attend::<V, 1>(&mut scratch, parts),
                        2 => task.attend::<V, 2>(&mut scratch, parts),
                        3 => task.attend::<V, 3>(&mut scratch, parts),
                        _ => task.attend::<V, TOGETHER>(&mut scratch, parts),
                    });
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

/// Some queries of one key head, and one block of its keys.
struct Task<'a> {
    attention: &'a Attention<'a>,
    sights: &'a [Sight],
    queries: [Query; TOGETHER],
    block: Range<usize>,
}

impl Task<'_> {
    /// Writes the parts of the first `Q` queries.
    #[inline(always)]
    fn attend<V: Vector, const Q: usize>(
        &self,
        [q, scores, weights]: &mut [&mut [f32]; 3],
        parts: &mut [f32],
    ) {
        let Attention {
            shape, scale, mask, ..
        } = self.attention;
        for (query, q) in self.queries[..Q]
            .iter()
            .zip(q.chunks_exact_mut(shape.width))
        {
            let stored = self
                .attention
                .q
                .rows(
                    query.batch,
                    query.token..query.token + 1,
                    query.head,
                    shape.width,
                )
                .values;
            for at in (0..shape.width).step_by(V::LANES) {
                (stored.load::<V>(at) * V::splat(*scale)).store(&mut q[at..]);
            }
        }
        let (batch, kv_head) = (self.queries[0].batch, self.queries[0].head / shape.group());
        let keys = self
            .attention
            .k
            .rows(batch, self.block.clone(), kv_head, shape.width);
        let values = self
            .attention
            .v
            .rows(batch, self.block.clone(), kv_head, shape.value_width);
        let (len, part_len) = (
            self.block.len().next_multiple_of(2 * V::LANES),
            parts.len() / Q,
        );
        let (scores, weights) = (&mut scores[..Q * len], &mut weights[..Q * len]);
        with_slice!(keys.values, slice => score::<V, _, Q>(q, slice, &keys, [Ahead::of(&keys, ROWS_AHEAD * keys.stride), Ahead::of(&values, 0)], scores));
        for (index, &query) in self.queries[..Q].iter().enumerate() {
            let (scores, sight) = (
                &mut scores[index * len..][..len],
                &self.sights[batch * shape.tokens + query.token],
            );
            mask.apply::<V>(shape, query, sight, self.block.start, scores);
            let max = greatest::<V>(scores);
            let sum = exponentiate::<V>(scores, max, false, &mut weights[index * len..]);
            parts[index * part_len + shape.value_width..][..2].copy_from_slice(&[max, sum]);
        }
        // The next task's keys lie beside these.
        let next = Ahead::of(&keys, shape.width);
        with_slice!(values.values, slice => {
            let mut at = 0;
            while const { V::REGISTERS >= 32 } && values.columns - at >= 4 * V::LANES {
                mix::<V, _, Q, 4>(weights, slice, &values, at, next, parts);
                at += 4 * V::LANES;
            }
            while values.columns - at >= 2 * V::LANES {
                mix::<V, _, Q, 2>(weights, slice, &values, at, next, parts);
                at += 2 * V::LANES;
            }
            if at < values.columns {
                mix::<V, _, Q, 1>(weights, slice, &values, at, next, parts);
            }
        });
    }
}

/// Rows that will soon be read. They need not exist.
#[derive(Clone, Copy)]
struct Ahead {
    start: *const u8,
    stride: usize,
    size: usize,
}

impl Ahead {
    /// The rows of `matrix`, moved by `offset` values.
    #[inline(always)]
    fn of(matrix: &Matrix, offset: usize) -> Self {
        let (start, size) = matrix.values.raw();
        Self {
            start: start.wrapping_add(offset * size),
            stride: matrix.stride * size,
            size,
        }
    }

    #[inline(always)]
    fn ask(self, row: usize, column: usize) {
        simd::prefetch::<false>(
            self.start
                .wrapping_add(row * self.stride + column * self.size),
        );
    }
}

/// The dot product of each of `Q` queries with each row of `keys`, which `slice` holds.
#[allow(clippy::needless_range_loop)]
#[inline(always)]
fn score<V: Vector, T: Stored, const Q: usize>(
    q: &[f32],
    slice: &[T],
    keys: &Matrix,
    ahead: [Ahead; 2],
    scores: &mut [f32],
) {
    const ROWS: usize = 2;
    let (last, width, stride, len) = (keys.rows - 1, keys.columns, keys.stride, scores.len() / Q);
    assert!(
        width.is_multiple_of(V::LANES)
            && Q * width <= q.len()
            && last * stride + width <= slice.len()
    );
    let mut lanes = [[V::zero(); MAX_LANES]; Q];
    for first in (0..keys.rows).step_by(V::LANES) {
        for pair in 0..V::LANES / ROWS {
            let rows: [usize; ROWS] =
                std::array::from_fn(|row| last.min(first + pair * ROWS + row));
            let (mut sums, mut at) = ([[V::zero(); ROWS]; Q], 0);
            while at < width {
                for row in 0..ROWS {
                    if (at * size_of::<T>()).is_multiple_of(64) {
                        ahead.iter().for_each(|ahead| ahead.ask(rows[row], at));
                    }
                    // SAFETY: the ends of the last row and of the last query were checked.
                    unsafe {
                        let key: V = T::read(slice, rows[row] * stride + at);
                        for query in 0..Q {
                            sums[query][row] = V::read(q.as_ptr().add(query * width + at))
                                .mul_add(key, sums[query][row]);
                        }
                    }
                }
                at += V::LANES;
            }
            for query in 0..Q {
                lanes[query][pair * ROWS..][..ROWS].copy_from_slice(&sums[query]);
            }
        }
        for query in 0..Q {
            V::sum_each(lanes[query]).store(&mut scores[query * len + first..]);
        }
    }
}

/// For each of `Q` queries and `N` vectors of columns from `first` on, the sum of the rows of
/// `values`, which `slice` holds, each times its weight.
#[allow(clippy::needless_range_loop)]
#[inline(always)]
fn mix<V: Vector, T: Stored, const Q: usize, const N: usize>(
    weights: &[f32],
    slice: &[T],
    values: &Matrix,
    first: usize,
    next: Ahead,
    parts: &mut [f32],
) {
    let (len, part_len) = (weights.len() / Q, parts.len() / Q);
    assert!(
        values.rows <= len
            && (values.rows - 1) * values.stride + first + N * V::LANES <= slice.len()
    );
    let mut sums = [[V::zero(); N]; Q];
    for row in 0..values.rows {
        for n in 0..N {
            let column = first + n * V::LANES;
            if (n * V::LANES * size_of::<T>()).is_multiple_of(64) {
                next.ask(row, column);
            }
            // SAFETY: the ends of the last row and of the weights were checked.
            unsafe {
                let value: V = T::read(slice, row * values.stride + column);
                for query in 0..Q {
                    sums[query][n] = V::splat(*weights.get_unchecked(query * len + row))
                        .mul_add(value, sums[query][n]);
                }
            }
        }
    }
    for query in 0..Q {
        for n in 0..N {
            sums[query][n].store(&mut parts[query * part_len + first + n * V::LANES..]);
        }
    }
}
