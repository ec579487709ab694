//! The pass over a task's queries: the softmax again, the scores' gradient, and `dq`.

use std::ops::Range;

use super::{
    BLOCK,
    task::{Keys, Spans, Task, prefetch_rows},
};
use crate::{
    Floats, MatrixMut,
    attention::{mask::Query, softmax::store_in_row},
    matmul::direct::{Direct, Words, stride},
    simd::{Vector, math::exp_of_score},
};

/// Working memory. All but `dq_tile` have lines of `stride(BLOCK)`.
pub(super) struct Tables<'a> {
    /// A tile of scores, and of the gradients of their softmax.
    pub scores: &'a mut [f32],
    pub dweights: &'a mut [f32],
    /// A tile of the scores' gradient, as a left factor.
    pub dscore_rows: &'a mut [f32],
    /// The softmax and the scores' gradient, by step of queries, which read as their transposes.
    pub weights: &'a mut [f32],
    pub dscores: &'a mut [f32],
    pub dq_tile: &'a mut [f32],
}

/// What is subtracted from one query's row.
#[derive(Clone, Copy, Default)]
struct Offsets {
    /// From its scores.
    log_sum: f32,
    /// From the gradients of its softmax: their mean under that softmax.
    mean: f32,
}

impl Task<'_> {
    /// Fills `weights` and `dscores` for one head, and writes its `dq`.
    #[inline(always)]
    pub fn by_query<V: Vector>(
        &self,
        head: usize,
        [q, dout]: [Words; 2],
        keys: &Keys,
        spans: &Spans,
        tables: &mut Tables,
        mut dq: MatrixMut,
    ) {
        let (direct, shape, line) = (&self.direct, &self.attention.shape, stride(BLOCK));
        let [dout_rows, out_rows] = [self.saved.dout, self.saved.out]
            .map(|it| it.rows(self.batch, self.queries.clone(), head, shape.value_width));
        let log_sums = &self.saved.log_sums[(self.batch * shape.heads + head) * shape.tokens..];
        for (tile, sights) in self.sights.chunks(Direct::ROWS).enumerate() {
            let (first, rows) = (tile * Direct::ROWS, sights.len());
            let seen = spans[tile].clone().unwrap_or(0..0);
            let start = seen.start - seen.start % (2 * V::LANES);
            let count = seen.end - start;
            let padded = count.next_multiple_of(2 * V::LANES);
            let mut dq = dq.block(first..first + rows, 0..shape.width);
            prefetch_rows(dq.raw(), dq.stride, rows, shape.width);
            prefetch_rows(
                out_rows.line(first).raw(),
                out_rows.stride,
                rows,
                shape.value_width,
            );

            let (k, v) = (
                keys.k_transposed.from(start, 0),
                keys.v_transposed.from(start, 0),
            );
            let scores = direct.product(q.from(first, 0), k, rows, 0..shape.width, count);
            scores
                .scaled(self.attention.scale)
                .run(tables.scores, line, false);
            let dweights =
                direct.product(dout.from(first, 0), v, rows, 0..shape.value_width, count);
            dweights.run(tables.dweights, line, false);

            let mut offsets = [Offsets::default(); Direct::ROWS];
            for (row, sight) in sights.iter().enumerate() {
                let (token, first_key) =
                    (self.queries.start + first + row, self.keys.start + start);
                let query = Query {
                    batch: self.batch,
                    head,
                    token,
                };
                let scores = &mut tables.scores[row * line..][..padded];
                self.attention
                    .mask
                    .apply::<V>(shape, query, sight, first_key, scores);
                let dweights = &mut tables.dweights[row * line..][..padded];
                // The last pair of vectors may be half unwritten.
                clear::<V>(&mut dweights[count.next_multiple_of(V::LANES)..]);
                // With one key the gradient is exactly 0, and rounding should not make it more.
                let mean = match sight.only_key().filter(|key| self.keys.contains(key)) {
                    Some(key) => dweights[key - first_key],
                    None => dot::<V>(dout_rows.line(first + row), out_rows.line(first + row)),
                };
                offsets[row] = Offsets {
                    log_sum: log_sums[token],
                    mean,
                };
            }
            if rows % 2 == 1 {
                tables.scores[rows * line..][..padded].fill(f32::NEG_INFINITY);
                tables.dweights[rows * line..][..padded].fill(0.0);
            }
            for row in (0..rows).step_by(2) {
                self.two_queries::<V>(
                    first,
                    row,
                    [offsets[row], offsets[row + 1]],
                    start..start + padded,
                    tables,
                );
            }

            let (dscores, k) = (
                Words::by_line(tables.dscore_rows, line),
                keys.k.from(0, direct.steps(start)),
            );
            direct.product(dscores, k, rows, 0..count, shape.width).run(
                tables.dq_tile,
                stride(shape.width),
                false,
            );
            self.deliver(tables.dq_tile, &mut dq);
        }
    }

    /// Takes `row` and the next of the tile that starts at query `first`. They hold whole pairs of
    /// vectors for `keys`, and the other keys get zeros.
    #[inline(always)]
    fn two_queries<V: Vector>(
        &self,
        first: usize,
        row: usize,
        offsets: [Offsets; 2],
        keys: Range<usize>,
        tables: &mut Tables,
    ) {
        let (line, as_pairs, scale) = (
            stride(BLOCK),
            self.direct.has_pairs(),
            V::splat(self.attention.scale),
        );
        let step = self.direct.steps(first + row) * line;
        let lines = if as_pairs {
            1
        } else {
            2.min(self.queries.len() - first - row)
        };
        let weights = &mut tables.weights[step..][..lines * line];
        let dscores = &mut tables.dscores[step..][..lines * line];
        for index in 0..keys.len() / (2 * V::LANES) {
            // By query, then by vector.
            let mut p = [[V::zero(); 2]; 2];
            let mut ds = p;
            for (query, Offsets { log_sum, mean }) in offsets.into_iter().enumerate() {
                let at = (row + query) * line + 2 * index * V::LANES;
                let scores = &tables.scores[at..][..2 * V::LANES];
                let dweights = &tables.dweights[at..][..2 * V::LANES];
                for half in 0..2 {
                    let weight =
                        exp_of_score(V::load(&scores[half * V::LANES..]) - V::splat(log_sum));
                    let change = V::load(&dweights[half * V::LANES..]) - V::splat(mean);
                    (p[query][half], ds[query][half]) = (weight, weight * (change * scale));
                }
                store_in_row(
                    ds[query],
                    index,
                    as_pairs,
                    &mut tables.dscore_rows[(row + query) * line..],
                );
            }
            let at = keys.start + 2 * index * V::LANES;
            store_in_steps(p, as_pairs, &mut weights[at..], line);
            store_in_steps(ds, as_pairs, &mut dscores[at..], line);
        }
        let all_keys = self.keys.len().next_multiple_of(2 * V::LANES);
        for steps in [weights, dscores] {
            for index in 0..lines {
                let step = &mut steps[index * line..][..all_keys];
                clear::<V>(&mut step[..keys.start]);
                clear::<V>(&mut step[keys.end..]);
            }
        }
    }
}

/// Zeroes whole vectors. Mostly there is one or none, which is not worth a call.
#[inline(always)]
fn clear<V: Vector>(values: &mut [f32]) {
    if values.len() == V::LANES {
        V::zero().store(values);
    } else if !values.is_empty() {
        values.fill(0.0);
    }
}

#[inline(always)]
fn dot<V: Vector>(a: Floats, b: Floats) -> f32 {
    let mut sum = V::zero();
    for at in (0..a.len()).step_by(V::LANES) {
        sum = a.load::<V>(at).mul_add(b.load(at), sum);
    }
    sum.sum()
}

/// Writes a pair of vectors for each of two queries: to one step of pairs, or else to as many
/// steps as `steps` reaches.
#[inline(always)]
fn store_in_steps<V: Vector>(
    [even, odd]: [[V; 2]; 2],
    as_pairs: bool,
    steps: &mut [f32],
    stride: usize,
) {
    for half in 0..2 {
        let at = half * V::LANES;
        if as_pairs {
            even[half]
                .interleave_bf16(odd[half])
                .store(&mut steps[at..]);
        } else {
            even[half].store(&mut steps[at..]);
            if steps.len() > stride {
                odd[half].store(&mut steps[stride + at..]);
            }
        }
    }
}
