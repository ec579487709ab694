//! A softmax that meets its scores a block at a time.

use super::{HeadsMut, mask::Query};
use crate::{
    Disjoint,
    simd::{Vector, math::exp_of_score},
};

/// What to subtract from scores whose greatest is `max`, so that hidden ones give 0 and not NaN.
#[inline(always)]
pub(super) fn offset<V: Vector>(max: f32) -> V {
    V::splat(max.max(f32::MIN))
}

/// Writes `exp(score - max)` for whole pairs of vectors, as f32 or as pairs of bf16; gives the sum.
#[inline(always)]
pub(super) fn exponentiate<V: Vector>(
    scores: &[f32],
    max: f32,
    as_pairs: bool,
    weights: &mut [f32],
) -> f32 {
    let (offset, mut sum) = (offset::<V>(max), V::zero());
    for (index, pair) in scores.chunks_exact(2 * V::LANES).enumerate() {
        let first = exp_of_score(V::load(pair) - offset);
        let second = exp_of_score(V::load(&pair[V::LANES..]) - offset);
        sum = sum + (first + second);
        store_in_row([first, second], index, as_pairs, weights);
    }
    sum.sum()
}

/// Writes the pair of vectors numbered `index` to a row of a left factor.
#[inline(always)]
pub(super) fn store_in_row<V: Vector>(
    [first, second]: [V; 2],
    index: usize,
    as_pairs: bool,
    row: &mut [f32],
) {
    if as_pairs {
        first
            .concatenate_bf16(second)
            .store(&mut row[index * V::LANES..]);
    } else {
        first.store(&mut row[2 * index * V::LANES..]);
        second.store(&mut row[(2 * index + 1) * V::LANES..]);
    }
}

/// The results of a forward pass, which tasks share out.
pub(super) struct Results<'a> {
    pub out: HeadsMut<'a>,
    log_sums: Option<Disjoint<'a, f32>>,
    heads: usize,
}

impl<'a> Results<'a> {
    pub fn new(out: HeadsMut<'a>, log_sums: &'a mut [f32], heads: usize) -> Self {
        Self {
            out,
            log_sums: (!log_sums.is_empty()).then(|| Disjoint::new(log_sums)),
            heads,
        }
    }

    /// Writes a query's results, given the values `mixed` by `exp(score - max)`, which add up to
    /// `sum`. `mixed` holds whole vectors.
    ///
    /// # Safety
    /// No other task may finish the same query.
    #[inline(always)]
    pub unsafe fn finish<V: Vector>(&self, query: Query, mixed: &[f32], max: f32, sum: f32) {
        let Query { batch, head, token } = query;
        // SAFETY: the caller owns the query.
        let mut out = unsafe { self.out.rows(batch, token..token + 1, head) };
        let (mut out, factor) = (out.row(0), V::splat(sum.recip()));
        for at in (0..self.out.width).step_by(V::LANES) {
            out.store(at, V::load(&mixed[at..]) * factor);
        }
        if let Some(log_sums) = &self.log_sums {
            let at = (batch * self.heads + head) * self.out.tokens + token;
            // SAFETY: as above.
            unsafe { log_sums.slice(at..at + 1)[0] = max + sum.ln() };
        }
    }
}
