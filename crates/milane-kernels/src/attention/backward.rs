//! The gradient of attention.
//!
//! A task takes one block of queries against one block of keys. Longer sequences go in rounds, in
//! each of which no two tasks share a block, so gradients are summed in a fixed order with no lock.

use std::ops::Range;

use super::{
    Attention, Heads, HeadsMut, Shape,
    mask::{Query, Sight, span},
    piece,
    softmax::store_in_row,
};
use crate::{
    Floats, FloatsMut, Matrix, MatrixMut, Pool,
    aligned::with_scratches,
    matmul::{
        Epilogue,
        direct::{Direct, Words, stride},
    },
    simd::{Vector, dispatch, math::exp_of_score},
    with_scratch,
};

/// The queries, and the keys, in a block.
const BLOCK: usize = 256;
const TILES: usize = BLOCK.div_ceil(Direct::ROWS);
/// Keys whose gradients are summed over the same range of queries.
const KEY_STRIP: usize = 2 * Direct::ROWS;

/// What the gradient reads besides the operands.
#[derive(Clone, Copy, Debug)]
pub struct Saved<'a> {
    /// The gradient of the output.
    pub dout: Heads<'a>,
    /// The output.
    pub out: Heads<'a>,
    /// `[batch, heads, tokens]`.
    pub log_sums: &'a [f32],
}

pub(super) fn run(
    attention: &Attention,
    saved: Saved,
    sights: &[Sight],
    pool: &Pool,
    [dq, dk, dv]: [FloatsMut; 3],
) {
    let Shape {
        batch,
        tokens,
        keys,
        heads,
        kv_heads,
        width,
        value_width,
    } = attention.shape;
    let (group, rounds) = (attention.shape.group(), tokens.max(keys).div_ceil(BLOCK));
    // With few key heads, each query head is a task, and has sums of its own for the keys.
    let (lines, threads) = (batch * kv_heads, pool.threads());
    let plenty = lines >= 4 * threads || lines.is_multiple_of(threads);
    let members = if rounds == 1 && plenty { group } else { 1 };
    let (teams, direct) = (heads / members, Direct::new(attention.precision));
    let run_rounds = |gradients: [&HeadsMut; 3]| {
        let blocks = tokens.div_ceil(BLOCK);
        for round in 0..rounds {
            pool.run(batch * teams * blocks, |index| {
                let (batch, team, block) = (
                    index / blocks / teams,
                    index / blocks % teams,
                    index % blocks,
                );
                let queries = piece(tokens, BLOCK, block);
                let task = Task {
                    attention,
                    saved,
                    direct,
                    batch,
                    team,
                    heads: team * members..(team + 1) * members,
                    sights: &sights[batch * tokens..][queries.clone()],
                    queries,
                    keys: piece(keys, BLOCK, (block + rounds - round) % rounds),
                    accumulates: round > 0,
                };
                // Every block of each gradient is first written in round 0, if it has a task then.
                if !task.keys.is_empty() && (round == 0 || span(task.sights, &task.keys).is_some())
                {
                    task.run(gradients);
                }
            });
        }
    };
    let (copies, is_square) = (
        group / members,
        tokens.div_ceil(BLOCK) == keys.div_ceil(BLOCK),
    );
    let sums = |copies| Sums {
        pool,
        copies,
        is_repeated: rounds > 1,
        needs_zeros: !is_square,
    };
    sums(1).fill(dq, [batch, tokens, heads, width], |dq| {
        sums(copies).fill(dk, [batch, keys, kv_heads, width], |dk| {
            sums(copies).fill(dv, [batch, keys, kv_heads, value_width], |dv| {
                run_rounds([dq, dk, dv])
            });
        });
    });
}

/// How the tasks' parts of a gradient come together.
struct Sums<'a> {
    pool: &'a Pool,
    /// The neighbouring heads that tasks write for each head of the gradient.
    copies: usize,
    /// Whether tasks add to what others wrote, which must not be rounded in between.
    is_repeated: bool,
    needs_zeros: bool,
}

impl Sums<'_> {
    fn fill(
        &self,
        mut gradient: FloatsMut,
        [batch, tokens, heads, width]: [usize; 4],
        work: impl FnOnce(&HeadsMut),
    ) {
        let (rows, copies) = (batch * tokens * heads, self.copies);
        let run = |mut sums: FloatsMut| {
            if self.needs_zeros {
                sums.clear();
            }
            work(&HeadsMut::new(sums, [batch, tokens, heads * copies, width]));
        };
        if copies == 1 && (!self.is_repeated || matches!(gradient, FloatsMut::F32(_))) {
            return run(gradient);
        }
        with_scratch(rows * copies * width, |sums: &mut [f32]| {
            run(FloatsMut::F32(sums));
            let gradient = MatrixMut::new(gradient.slice(0..rows * width), rows, width);
            self.pool.for_ranges(rows, BLOCK, |rows| {
                // SAFETY: the tasks' rows do not overlap.
                let mut out = unsafe { gradient.share(rows.clone(), 0..width) };
                let parts = sums[rows.start * copies * width..].chunks(copies * width);
                dispatch!(bf16 V => for (row, parts) in (0..rows.len()).zip(parts) {
                    for at in (0..width).step_by(V::LANES) {
                        let mut sum = V::zero();
                        for copy in 0..copies {
                            sum = sum + Floats::F32(&parts[copy * width..][..width]).load(at);
                        }
                        out.row(row).store(at, sum);
                    }
                });
            });
        });
    }
}

struct Task<'a> {
    attention: &'a Attention<'a>,
    saved: Saved<'a>,
    direct: Direct,
    batch: usize,
    /// The head of `dk` and `dv` that it writes.
    team: usize,
    /// Query heads that share a key head.
    heads: Range<usize>,
    queries: Range<usize>,
    keys: Range<usize>,
    sights: &'a [Sight],
    accumulates: bool,
}

/// One head's operands, as factors.
struct Factors<'a> {
    q: Words<'a>,
    dout: Words<'a>,
    k: Words<'a>,
    k_transposed: Words<'a>,
    v_transposed: Words<'a>,
}

/// Where the pass over one head's queries writes.
struct Tables<'a> {
    /// A tile of scores, of the weights' gradients, and of the scores' gradients as a left factor.
    tiles: [&'a mut [f32]; 3],
    /// The softmax and the scores' gradient, by step of queries, which read as their transposes.
    weights: &'a mut [f32],
    dscores: &'a mut [f32],
    dq: &'a mut [f32],
}

impl Task<'_> {
    fn run(&self, [dq_out, dk_out, dv_out]: [&HeadsMut; 3]) {
        let Self {
            direct,
            batch,
            saved,
            ..
        } = *self;
        let Attention { shape, q, k, v, .. } = *self.attention;
        let (
            Shape {
                width, value_width, ..
            },
            kv_head,
        ) = (shape, self.heads.start / shape.group());
        let (rows, keys, line) = (self.queries.len(), self.keys.len(), stride(BLOCK));
        let (tile_len, table_len) = (Direct::ROWS * line, direct.steps(rows) * line);
        let mut spans = [const { None }; TILES];
        for (slot, sights) in spans.iter_mut().zip(self.sights.chunks(Direct::ROWS)) {
            *slot = span(sights, &self.keys);
        }
        let factor_lens = [
            direct.right_len(keys, width),
            direct.right_len(width, keys),
            direct.right_len(value_width, keys),
            direct
                .left_len(rows, width)
                .max(direct.right_len(rows, width)),
            direct
                .left_len(rows, value_width)
                .max(direct.right_len(rows, value_width)),
        ];
        let sum_lens = [
            rows * stride(width),
            keys * stride(width),
            keys * stride(value_width),
        ];
        with_scratches(
            factor_lens,
            |[k_words, k_transposed, v_transposed, q_words, dout_words]| {
                let k = k.rows(batch, self.keys.clone(), kv_head, width);
                let v = v.rows(batch, self.keys.clone(), kv_head, value_width);
                let (k, k_transposed) = (
                    direct.right(k, k_words),
                    direct.right(k.transposed(), k_transposed),
                );
                let v_transposed = direct.right(v.transposed(), v_transposed);
                let [dq_len, dk_len, dv_len] = sum_lens;
                let lens = [
                    tile_len, tile_len, tile_len, table_len, table_len, dq_len, dk_len, dv_len,
                ];
                with_scratches(
                    lens,
                    |[scores, dweights, dscore_rows, weights, dscores, dq, dk, dv]| {
                        let mut tables = Tables {
                            tiles: [scores, dweights, dscore_rows],
                            weights,
                            dscores,
                            dq,
                        };
                        for head in self.heads.clone() {
                            let q = q.rows(batch, self.queries.clone(), head, width);
                            let dout =
                                saved
                                    .dout
                                    .rows(batch, self.queries.clone(), head, value_width);
                            let factors = Factors {
                                q: direct.left(q, q_words),
                                dout: direct.left(dout, dout_words),
                                k,
                                k_transposed,
                                v_transposed,
                            };
                            dispatch!(bf16 V => self.by_query::<V>(head, &factors, &spans, &mut tables));
                            // SAFETY: no other task of this round has these queries.
                            self.deliver(tables.dq, unsafe {
                                dq_out.rows(batch, self.queries.clone(), head)
                            });
                            let adds = head > self.heads.start;
                            self.by_key(tables.weights, dout, dout_words, &spans, dv, adds);
                            self.by_key(tables.dscores, q, q_words, &spans, dk, adds);
                        }
                        for (sums, out) in [(dk, dk_out), (dv, dv_out)] {
                            // SAFETY: no other task of this round has these keys.
                            self.deliver(sums, unsafe {
                                out.rows(batch, self.keys.clone(), self.team)
                            });
                        }
                    },
                );
            },
        );
    }

    /// Fills the tables for one head. `spans` are the keys that each tile of queries sees.
    #[inline(always)]
    fn by_query<V: Vector>(
        &self,
        head: usize,
        factors: &Factors,
        spans: &[Option<Range<usize>>],
        tables: &mut Tables,
    ) {
        let (
            direct,
            Attention {
                shape, scale, mask, ..
            },
        ) = (&self.direct, self.attention);
        let (line, dq_stride, as_pairs) = (stride(BLOCK), stride(shape.width), direct.has_pairs());
        let Tables {
            tiles: [scores, dweights, dscore_rows],
            weights,
            dscores,
            dq,
        } = tables;
        let [dout, out] = [self.saved.dout, self.saved.out]
            .map(|it| it.rows(self.batch, self.queries.clone(), head, shape.value_width));
        let log_sums = &self.saved.log_sums[(self.batch * shape.heads + head) * shape.tokens..]
            [self.queries.clone()];
        let all_keys = self.keys.len().next_multiple_of(2 * V::LANES);
        for (tile, sights) in self.sights.chunks(Direct::ROWS).enumerate() {
            let (first, rows, seen) = (
                tile * Direct::ROWS,
                sights.len(),
                spans[tile].clone().unwrap_or(0..0),
            );
            let start = seen.start - seen.start % (2 * V::LANES);
            let (count, padded) = (
                seen.end - start,
                (seen.end - start).next_multiple_of(2 * V::LANES),
            );
            let (k, v) = (
                factors.k_transposed.from(start, 0),
                factors.v_transposed.from(start, 0),
            );
            direct
                .product(factors.q.from(first, 0), k, rows, 0..shape.width, count)
                .scaled(*scale)
                .run(scores, line, false);
            direct
                .product(
                    factors.dout.from(first, 0),
                    v,
                    rows,
                    0..shape.value_width,
                    count,
                )
                .run(dweights, line, false);
            // For each query, its log-sum-exp and the weighted mean of its weights' gradients.
            let mut offsets = [[0.0; 2]; Direct::ROWS];
            for row in 0..rows.next_multiple_of(2) {
                let scores = &mut scores[row * line..][..padded];
                if let Some(sight) = sights.get(row) {
                    let query = Query {
                        batch: self.batch,
                        head,
                        token: self.queries.start + first + row,
                    };
                    mask.apply::<V>(shape, query, sight, self.keys.start + start, scores);
                    // With one key the gradient is exactly 0, and rounding should not make it more.
                    let mean = match sight.only_key().filter(|key| self.keys.contains(key)) {
                        Some(key) => dweights[row * line + key - self.keys.start - start],
                        None => dot::<V>(dout.line(first + row), out.line(first + row)),
                    };
                    offsets[row] = [log_sums[first + row], mean];
                    // The last pair of vectors may be half unwritten.
                    dweights[row * line..][count.next_multiple_of(V::LANES)..padded].fill(0.0);
                } else {
                    scores.fill(f32::NEG_INFINITY);
                    dweights[row * line..][..padded].fill(0.0);
                }
            }
            for row in (0..rows).step_by(2) {
                let step = direct.steps(first + row) * line;
                let lines = if as_pairs { 1 } else { 2.min(rows - row) };
                let (weights, dscores) = (
                    &mut weights[step..][..lines * line],
                    &mut dscores[step..][..lines * line],
                );
                for index in 0..padded / (2 * V::LANES) {
                    // By query, then by vector.
                    let mut p = [[V::zero(); 2]; 2];
                    let mut ds = p;
                    for query in 0..2 {
                        let [log_sum, mean] = offsets[row + query];
                        let at = (row + query) * line + 2 * index * V::LANES;
                        let (scores, dweights) = (
                            &scores[at..][..2 * V::LANES],
                            &dweights[at..][..2 * V::LANES],
                        );
                        for half in 0..2 {
                            let weight = exp_of_score(
                                V::load(&scores[half * V::LANES..]) - V::splat(log_sum),
                            );
                            let change = (V::load(&dweights[half * V::LANES..]) - V::splat(mean))
                                * V::splat(*scale);
                            (p[query][half], ds[query][half]) = (weight, weight * change);
                        }
                        store_in_row(
                            ds[query],
                            index,
                            as_pairs,
                            &mut dscore_rows[(row + query) * line..],
                        );
                    }
                    let at = start + 2 * index * V::LANES;
                    store_in_steps(p, as_pairs, &mut weights[at..], line);
                    store_in_steps(ds, as_pairs, &mut dscores[at..], line);
                }
                for steps in [weights, dscores] {
                    for step in steps.chunks_exact_mut(line) {
                        step[..start].fill(0.0);
                        step[start + padded..all_keys].fill(0.0);
                    }
                }
            }
            let (dscores, k) = (
                Words::by_line(dscore_rows, line),
                factors.k.from(0, direct.steps(start)),
            );
            direct.product(dscores, k, rows, 0..count, shape.width).run(
                &mut dq[first * dq_stride..],
                dq_stride,
                false,
            );
        }
    }

    /// `sums = tableᵀ · rows`, or `+=`, skipping the queries that do not see a strip of keys.
    fn by_key(
        &self,
        table: &[f32],
        rows: Matrix,
        scratch: &mut [f32],
        spans: &[Option<Range<usize>>],
        sums: &mut [f32],
        adds: bool,
    ) {
        let (table, right) = (
            Words::by_step(table, stride(BLOCK)),
            self.direct.right(rows, scratch),
        );
        let sum_stride = stride(rows.columns);
        for index in 0..self.keys.len().div_ceil(KEY_STRIP) {
            let strip = piece(self.keys.len(), KEY_STRIP, index);
            let sees = |span: &Option<Range<usize>>| {
                span.as_ref()
                    .is_some_and(|span| span.start < strip.end && strip.start < span.end)
            };
            let first = spans.iter().position(sees).unwrap_or(0);
            let end = spans.iter().rposition(sees).map_or(0, |last| last + 1);
            let queries = first * Direct::ROWS..rows.rows.min(end * Direct::ROWS);
            let product = self.direct.product(
                table.from(strip.start, 0),
                right,
                strip.len(),
                queries,
                rows.columns,
            );
            product.run(&mut sums[strip.start * sum_stride..], sum_stride, adds);
        }
    }

    /// Writes a block of a gradient, or adds to it.
    fn deliver(&self, sums: &[f32], mut out: MatrixMut) {
        Epilogue::scaled(1.0, self.accumulates).finish(sums, stride(out.columns), &mut out);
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
