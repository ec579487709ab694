//! The forward pass for many queries. A task packs each block of keys once, for all its queries.

use std::ops::Range;

use super::{
    Attention, Shape,
    mask::{Query, Sight, span},
    piece,
    softmax::{Results, exponentiate},
};
use crate::{
    Pool,
    aligned::with_scratches,
    matmul::direct::{Direct, Words, stride},
    simd::{self, Vector, dispatch, greatest},
};

/// The keys in a block.
const KEYS: usize = 256;
/// The most queries in a task, whose sums should stay in the second-level cache.
const MOST_QUERIES: usize = 768;
/// The fewest queries that repay packing the keys.
const FEWEST_QUERIES: usize = 48;
const TASKS_PER_THREAD: usize = 3;

pub(super) fn run(attention: &Attention, sights: &[Sight], pool: &Pool, results: &Results) {
    let (
        Shape {
            batch,
            tokens,
            kv_heads,
            ..
        },
        group,
    ) = (attention.shape, attention.shape.group());
    let wanted = if pool.threads() == 1 {
        1
    } else {
        TASKS_PER_THREAD * pool.threads()
    };
    let parts = wanted
        .div_ceil(batch * kv_heads)
        .min(group * tokens / FEWEST_QUERIES);
    let parts = parts.max((group * tokens).div_ceil(MOST_QUERIES));
    let size = tokens.div_ceil(parts).next_multiple_of(Direct::ROWS);
    let (parts, direct) = (tokens.div_ceil(size), Direct::new(attention.precision));
    pool.run(batch * kv_heads * parts, |index| {
        let (batch, kv_head) = (index / parts / kv_heads, index / parts % kv_heads);
        // Later queries see more keys, so they go first.
        let part = piece(tokens, size, parts - 1 - index % parts);
        let sights = &sights[batch * tokens..][part.clone()];
        Task {
            attention,
            direct,
            batch,
            kv_head,
            tokens: part,
            sights,
        }
        .run(results);
    });
}

/// Some tokens of all the heads that share a key head.
struct Task<'a> {
    attention: &'a Attention<'a>,
    direct: Direct,
    batch: usize,
    kv_head: usize,
    tokens: Range<usize>,
    sights: &'a [Sight],
}

/// For each query, the softmax so far.
struct Running<'a> {
    /// The values, weighted by `exp(score - max)`.
    mixed: &'a mut [f32],
    mixed_stride: usize,
    maxima: &'a mut [f32],
    sums: &'a mut [f32],
}

impl Task<'_> {
    fn run(&self, results: &Results) {
        let Self {
            direct,
            batch,
            kv_head,
            ..
        } = *self;
        let Attention { shape, q, k, v, .. } = *self.attention;
        let (len, group) = (self.tokens.len(), shape.group());
        let (head_len, mixed_stride) =
            (direct.left_len(len, shape.width), stride(shape.value_width));
        let sizes = [
            group * head_len,
            direct.right_len(shape.width, KEYS),
            direct.right_len(KEYS, shape.value_width),
            2 * Direct::ROWS * stride(KEYS),
            group * len * mixed_stride,
            group * len,
            group * len,
        ];
        with_scratches(
            sizes,
            |[queries, keys, values, scores, mixed, maxima, sums]| {
                for (member, out) in queries.chunks_mut(head_len).enumerate() {
                    direct.left(
                        q.rows(
                            batch,
                            self.tokens.clone(),
                            kv_head * group + member,
                            shape.width,
                        ),
                        out,
                    );
                }
                let queries = Words::by_line(queries, head_len / len);
                mixed.fill(0.0);
                maxima.fill(f32::NEG_INFINITY);
                sums.fill(0.0);
                let mut running = Running {
                    mixed,
                    mixed_stride,
                    maxima,
                    sums,
                };
                for block in
                    (0..shape.keys.div_ceil(KEYS)).map(|index| piece(shape.keys, KEYS, index))
                {
                    let Some(seen) = span(self.sights, &block) else {
                        continue;
                    };
                    let block = block.start + self.align(seen.start)..block.start + seen.end;
                    let keys = direct.right(
                        k.rows(batch, block.clone(), kv_head, shape.width)
                            .transposed(),
                        keys,
                    );
                    let values = direct.right(
                        v.rows(batch, block.clone(), kv_head, shape.value_width),
                        values,
                    );
                    dispatch!(bf16 V => self.attend::<V>([queries, keys, values], &block, scores, &mut running, results));
                }
                dispatch!(bf16 V => for member in 0..group {
                    for index in 0..len {
                        let (query, row) = (self.query(member, index), member * len + index);
                        let mixed = &running.mixed[row * mixed_stride..];
                        // SAFETY: each query belongs to one task.
                        unsafe { results.finish::<V>(query, mixed, running.maxima[row], running.sums[row]) };
                    }
                });
            },
        );
    }

    /// Rounds a key down to the start of a pair of vectors.
    #[inline(always)]
    fn align(&self, key: usize) -> usize {
        key & !(2 * self.direct.lanes() - 1)
    }

    #[inline(always)]
    fn query(&self, member: usize, index: usize) -> Query {
        let head = self.kv_head * self.attention.shape.group() + member;
        Query {
            batch: self.batch,
            head,
            token: self.tokens.start + index,
        }
    }

    /// Asks for a query's result, and for its token in the next key head, which the next task
    /// packs: a head's rows lie too far apart for the CPU to guess them.
    #[inline(always)]
    fn prefetch(&self, Query { batch, head, token }: Query, with_key: bool, results: &Results) {
        let Attention { shape, q, k, v, .. } = self.attention;
        results.out.prefetch(batch, token, head);
        q.prefetch([batch, token, head + shape.group()], shape.width);
        if with_key {
            k.prefetch([batch, token, self.kv_head + 1], shape.width);
            v.prefetch([batch, token, self.kv_head + 1], shape.value_width);
        }
    }

    /// Takes one block of keys into the softmax of every query, a tile of queries at a time.
    #[inline(always)]
    fn attend<V: Vector>(
        &self,
        [queries, keys, values]: [Words; 3],
        block: &Range<usize>,
        scratch: &mut [f32],
        running: &mut Running,
        results: &Results,
    ) {
        let (
            direct,
            Attention {
                shape, scale, mask, ..
            },
        ) = (&self.direct, self.attention);
        let (line, len) = (stride(KEYS), self.tokens.len());
        let (scores, weights) = scratch.split_at_mut(Direct::ROWS * line);
        for (tile, sights) in self.sights.chunks(Direct::ROWS).enumerate() {
            let Some(seen) = span(sights, block) else {
                continue;
            };
            let (start, rows) = (self.align(seen.start), sights.len());
            let (count, padded) = (
                seen.end - start,
                (seen.end - start).next_multiple_of(2 * V::LANES),
            );
            for member in 0..shape.group() {
                let first = member * len + tile * Direct::ROWS;
                let product = direct.product(
                    queries.from(first, 0),
                    keys.from(start, 0),
                    rows,
                    0..shape.width,
                    count,
                );
                product.scaled(*scale).run(scores, line, false);
                // Two loops, so that no row's exponentials wait for its maximum.
                let mut maxima = [0.0; Direct::ROWS];
                let mut query = self.query(member, tile * Direct::ROWS);
                for (row, sight) in sights.iter().enumerate() {
                    let scores = &mut scores[row * line..][..padded];
                    mask.apply::<V>(shape, query, sight, block.start + start, scores);
                    if block.contains(&query.token) {
                        self.prefetch(query, member == 0, results);
                    }
                    maxima[row] = greatest::<V>(scores);
                    query.token += 1;
                }
                for (row, &max) in maxima[..rows].iter().enumerate() {
                    let max = running.raise::<V>(first + row, max);
                    let (scores, weights) =
                        (&scores[row * line..][..padded], &mut weights[row * line..]);
                    running.sums[first + row] +=
                        exponentiate::<V>(scores, max, direct.has_pairs(), weights);
                }
                let (weights, values) = (
                    Words::by_line(weights, line),
                    values.from(0, direct.steps(start)),
                );
                let mixed = &mut running.mixed[first * running.mixed_stride..];
                direct
                    .product(weights, values, rows, 0..count, shape.value_width)
                    .run(mixed, running.mixed_stride, true);
            }
        }
    }
}

impl Running<'_> {
    /// Lets a query's maximum rise to `max`, and gives the new one.
    #[inline(always)]
    fn raise<V: Vector>(&mut self, query: usize, max: f32) -> f32 {
        let old = self.maxima[query];
        if max > old {
            self.maxima[query] = max;
            if old > f32::NEG_INFINITY {
                let factor = (old - max).exp();
                self.sums[query] *= factor;
                let mixed = &mut self.mixed[query * self.mixed_stride..][..self.mixed_stride];
                simd::map_in_place(
                    mixed,
                    #[inline(always)]
                    |x: V| x * V::splat(factor),
                );
            }
        }
        self.maxima[query]
    }
}
