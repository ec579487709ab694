//! The gradients that one block of queries and one block of keys give each other.

use std::ops::Range;

use super::{BLOCK, Saved, by_query::Tables};
use crate::{
    Matrix, MatrixMut,
    aligned::with_scratches,
    attention::{
        Attention, HeadsMut,
        mask::{Sight, span},
        piece,
    },
    matmul::{
        Epilogue,
        direct::{Direct, Words, stride},
    },
    simd::{self, dispatch},
};

const TILES: usize = BLOCK.div_ceil(Direct::ROWS);
/// Keys whose gradients are summed over the same range of queries.
const KEY_STRIP: usize = 2 * Direct::ROWS;

/// For each tile of queries, the keys that it sees.
pub(super) type Spans = [Option<Range<usize>>; TILES];

pub(super) struct Task<'a> {
    pub attention: &'a Attention<'a>,
    pub saved: Saved<'a>,
    pub direct: Direct,
    pub batch: usize,
    /// The head of `dk` and `dv` that it writes.
    pub team: usize,
    /// Query heads that share a key head.
    pub heads: Range<usize>,
    pub queries: Range<usize>,
    pub keys: Range<usize>,
    pub sights: &'a [Sight],
    pub accumulates: bool,
}

/// The keys and the values, as right factors.
pub(super) struct Keys<'a> {
    pub k: Words<'a>,
    pub k_transposed: Words<'a>,
    pub v_transposed: Words<'a>,
}

impl Task<'_> {
    pub fn run(&self, gradients: [&HeadsMut; 3]) {
        let Attention { shape, k, v, .. } = self.attention;
        let (direct, kv_head, len) = (
            self.direct,
            self.heads.start / shape.group(),
            self.keys.len(),
        );
        let k = k.rows(self.batch, self.keys.clone(), kv_head, shape.width);
        let v = v.rows(self.batch, self.keys.clone(), kv_head, shape.value_width);
        let lens = [
            direct.right_len(len, k.columns),
            direct.right_len(k.columns, len),
            direct.right_len(v.columns, len),
            len * stride(k.columns),
            len * stride(v.columns),
        ];
        with_scratches(lens, |[plain, k_transposed, v_transposed, dk, dv]| {
            let keys = Keys {
                k: direct.right(k, plain),
                k_transposed: direct.right(k.transposed(), k_transposed),
                v_transposed: direct.right(v.transposed(), v_transposed),
            };
            for head in self.heads.clone() {
                self.run_head(head, &keys, gradients, [dk, dv]);
            }
        });
    }

    /// Writes one head's `dq`, and adds to the `sums` for `dk` and `dv`, which the last head writes.
    fn run_head(
        &self,
        head: usize,
        keys: &Keys,
        [dq, dk, dv]: [&HeadsMut; 3],
        sums: [&mut [f32]; 2],
    ) {
        let (direct, shape, len) = (self.direct, &self.attention.shape, self.queries.len());
        let q = self
            .attention
            .q
            .rows(self.batch, self.queries.clone(), head, shape.width);
        let dout = self
            .saved
            .dout
            .rows(self.batch, self.queries.clone(), head, shape.value_width);
        let mut spans: Spans = [const { None }; TILES];
        for (slot, sights) in spans.iter_mut().zip(self.sights.chunks(Direct::ROWS)) {
            *slot = span(sights, &self.keys);
        }
        let factor_len = |it: Matrix| {
            direct
                .left_len(len, it.columns)
                .max(direct.right_len(len, it.columns))
        };
        let (tile, table) = (
            Direct::ROWS * stride(BLOCK),
            direct.steps(len) * stride(BLOCK),
        );
        let lens = [
            factor_len(q),
            factor_len(dout),
            tile,
            tile,
            tile,
            table,
            table,
            Direct::ROWS * stride(q.columns),
        ];
        with_scratches(
            lens,
            |[
                q_words,
                dout_words,
                scores,
                dweights,
                dscore_rows,
                weights,
                dscores,
                dq_tile,
            ]| {
                let mut tables = Tables {
                    scores,
                    dweights,
                    dscore_rows,
                    weights,
                    dscores,
                    dq_tile,
                };
                let left = [direct.left(q, q_words), direct.left(dout, dout_words)];
                // SAFETY: no other task of this round has these queries.
                let dq = unsafe { dq.rows(self.batch, self.queries.clone(), head) };
                dispatch!(bf16 V => self.by_query::<V>(head, left, keys, &spans, &mut tables, dq));
                let parts = [
                    (&*tables.dscores, q, q_words, dk),
                    (&*tables.weights, dout, dout_words, dv),
                ];
                for ((table, rows, words, out), sums) in parts.into_iter().zip(sums) {
                    // SAFETY: no other task of this round has these keys.
                    let out = unsafe { out.rows(self.batch, self.keys.clone(), self.team) };
                    self.by_key(head, table, direct.right(rows, words), &spans, sums, out);
                }
            },
        );
    }

    /// Adds `tableᵀ · rows` to `sums`, skipping the queries that do not see a strip of keys.
    fn by_key(
        &self,
        head: usize,
        table: &[f32],
        rows: Words,
        spans: &Spans,
        sums: &mut [f32],
        mut out: MatrixMut,
    ) {
        let (table, width) = (Words::by_step(table, stride(BLOCK)), out.columns);
        let is_last = head + 1 == self.heads.end;
        for index in 0..self.keys.len().div_ceil(KEY_STRIP) {
            let strip = piece(self.keys.len(), KEY_STRIP, index);
            let sees = |span: &Option<Range<usize>>| {
                span.as_ref()
                    .is_some_and(|span| span.start < strip.end && strip.start < span.end)
            };
            let first = spans.iter().position(sees).unwrap_or(0);
            let end = spans.iter().rposition(sees).map_or(0, |last| last + 1);
            let queries = first * Direct::ROWS..self.queries.len().min(end * Direct::ROWS);
            let (sums, mut out) = (
                &mut sums[strip.start * stride(width)..],
                out.block(strip.clone(), 0..width),
            );
            if is_last {
                prefetch_rows(out.raw(), out.stride, out.rows, width);
            }
            let product = self.direct.product(
                table.from(strip.start, 0),
                rows,
                strip.len(),
                queries,
                width,
            );
            product.run(sums, stride(width), head > self.heads.start);
            if is_last {
                self.deliver(sums, &mut out);
            }
        }
    }

    /// Writes rows of a gradient, or adds to them.
    pub fn deliver(&self, sums: &[f32], out: &mut MatrixMut) {
        Epilogue::scaled(1.0, self.accumulates).finish(sums, stride(out.columns), out);
    }
}

/// Asks for some rows of one head, which lie too far apart for the CPU to guess.
#[inline(always)]
pub(super) fn prefetch_rows(
    (start, size): (*const u8, usize),
    stride: usize,
    rows: usize,
    width: usize,
) {
    for row in 0..rows {
        simd::prefetch_bytes(start.wrapping_add(row * stride * size), width * size);
    }
}
