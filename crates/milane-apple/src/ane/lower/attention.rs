//! Attention with grouped heads, forward and backward.
//!
//! The engine's fused op ignores its mask, so this is products and a softmax. The queries of a
//! group are stacked as rows, so no key is copied, and long keys are cut into tiles, so that a
//! classifier is one more attention. Inside, every tensor is `[batch, kv heads, tiles, rows, columns]`.

use milane_mil::Reduce;

use crate::ane::emit::{CONTRACTION, Half, SAFE_SUM, Sides, Size};
use crate::ane::layout::{MAX_AXIS, largest_divisor};

/// Added to a hidden score. Minus infinity, or the most negative number, could overflow.
pub(in crate::ane) const HIDDEN: f32 = -16384.0;
const TILES: usize = 2;
const ROWS: usize = 3;
const COLUMNS: usize = 4;

/// The operands of an attention: `q[B, T, H, D]`, `k[B, S, Hkv, D]` and `v[B, S, Hkv, Dv]`.
#[derive(Clone, Copy)]
pub(super) struct Attention<'e> {
    pub q: Half<'e>,
    pub k: Half<'e>,
    pub v: Half<'e>,
    /// Broadcasts to `[B, H, T, S]`.
    pub bias: Option<Half<'e>>,
    pub scale: f64,
    pub causal: bool,
}

/// The softmax of the scores.
struct Weights<'e> {
    /// In each tile, a row sums to [`Half::WEIGHT_SUM`].
    within_tile: Half<'e>,
    /// Each tile's share of a row, where there are several.
    share: Option<Half<'e>>,
    log_sum: Half<'e>,
}

impl<'e> Weights<'e> {
    fn shared(&self, x: Half<'e>) -> Half<'e> {
        self.share.map_or(x, |share| x * share)
    }
}

impl<'e> Attention<'e> {
    /// The output `[B, T, H, Dv]`, and the logarithm of the softmax's sum `[B, H, T]`.
    pub fn forward(self) -> [Half<'e>; 2] {
        let weights = self.weights();
        let out = weights
            .shared(weights.within_tile.average(self.tiled(self.v), false))
            .sum(TILES);
        let [batch, queries, heads] = [0, 1, 2].map(|axis| self.q.shape[axis]);
        [
            self.unstacked(out),
            weights.log_sum.reshape(&[batch, heads, queries]),
        ]
    }

    /// The gradients of `q`, `k` and `v`; the first two only if `through_scores`. The softmax is
    /// computed again, which is cheaper than storing it and more exact than its saved logarithm.
    pub fn backward(self, dout: Half<'e>, through_scores: bool) -> [Option<Half<'e>>; 3] {
        let weights = self.weights();
        let (p, dout) = (weights.shared(weights.within_tile), self.stacked(dout));
        let (dv, factor) = p.balanced_matmul(dout, Sides::LEFT_TRANSPOSED, [false, true]);
        let dv = Some(self.untiled(dv * (factor * (Half::BALANCE / Half::WEIGHT_SUM))));
        if !through_scores {
            return [None, None, dv];
        }
        // Each head's `dout` and `v` are scaled up, so that the scores' gradient is near 1.
        let (head, target) = (
            [TILES, ROWS, COLUMNS],
            (SAFE_SUM / self.v.shape[3] as f64).sqrt().floor(),
        );
        let (dout, dout_factor) = dout.normalized(&head, target, true);
        let (v, v_factor) = self.tiled(self.v).normalized(&head, target, true);
        let weighted =
            p * (dout.unscaled_matmul(v, Sides::RIGHT_TRANSPOSED) * (1.0 / Half::WEIGHT_SUM));
        let dscores = weighted
            - p * (weighted.reduce(Reduce::Sum, &[TILES, COLUMNS]) * (1.0 / Half::WEIGHT_SUM));
        let outer = dout_factor * (v_factor * (Half::BALANCE * self.scale));
        let gradient = |other, sides| {
            let (product, factor) = dscores.balanced_matmul(other, sides, [false, true]);
            product * (factor * outer)
        };
        let dq = gradient(self.tiled(self.k), Sides::PLAIN).sum(TILES);
        let dk = gradient(self.stacked(self.q), Sides::LEFT_TRANSPOSED);
        [Some(self.unstacked(dq)), Some(self.untiled(dk)), dv]
    }

    fn weights(self) -> Weights<'e> {
        let scores = self.scores();
        let (tiles, tile) = (scores.shape[TILES], scores.shape[COLUMNS]);
        let top = scores.reduce(Reduce::Max, &[COLUMNS]);
        if tiles == 1 && scores.has_softmax(tile) {
            let p = scores.softmax(COLUMNS);
            // The largest weight is one over the sum.
            let log_sum = top - p.reduce(Reduce::Max, &[COLUMNS]).log();
            return Weights {
                within_tile: p * Half::WEIGHT_SUM,
                share: None,
                log_sum,
            };
        }
        // The scale goes inside the exponential, where it keeps small weights normal.
        let offset = top - Half::WEIGHT_SUM.ln();
        let terms = (scores - offset).exp();
        let shrink = (tile.next_power_of_two() as f64 * Half::WEIGHT_SUM / SAFE_SUM).max(1.0);
        let sum = terms.scale(1.0 / shrink).sum(COLUMNS);
        let within_tile = terms * ((Half::WEIGHT_SUM / shrink) / sum);
        let (highest, spread) = (
            offset.reduce(Reduce::Max, &[TILES]),
            tiles.next_power_of_two() as f64,
        );
        let mass = if tiles == 1 {
            sum
        } else {
            sum * (1.0 / spread) * (offset - highest).exp()
        };
        let total = mass.sum(TILES);
        let log_sum = highest + (total.log() + (shrink * spread).ln());
        Weights {
            within_tile,
            share: (tiles > 1).then(|| mass / total),
            log_sum,
        }
    }

    fn scores(self) -> Half<'e> {
        let (q, k) = (self.stacked(self.q).scale(self.scale), self.tiled(self.k));
        // Dropped terms are too small to move a softmax, so only overflow needs a guard.
        let scores = if k.size == Size::Weight {
            q.peak(&[COLUMNS]).watched();
            q.unscaled_matmul(k, Sides::RIGHT_TRANSPOSED)
        } else {
            let bound =
                k.peak(&[TILES, ROWS, COLUMNS]).watched() * (k.shape[COLUMNS] as f64 / SAFE_SUM);
            let excess = (q.peak(&[COLUMNS]).watched() * bound).max(1.0);
            (q / excess).unscaled_matmul(k, Sides::RIGHT_TRANSPOSED) * excess
        };
        let [batch, kv_heads, tiles, _, tile] = [0, 1, 2, 3, 4].map(|axis| scores.shape[axis]);
        let by_head =
            scores.reshape(&[batch, kv_heads, tiles, self.group(), self.q.shape[1], tile]);
        let biases = [
            self.bias.map(|bias| bias.max(f64::from(HIDDEN))),
            self.causal_mask(),
        ];
        biases
            .into_iter()
            .flatten()
            .fold(by_head, |sum, bias| sum + self.like_scores(bias))
            .reshape(&scores.shape)
    }

    /// Query `t` of `T` sees the keys up to `S - T + t`.
    fn causal_mask(self) -> Option<Half<'e>> {
        let (queries, keys) = (self.q.shape[1], self.k.shape[1]);
        let entry = |index: usize| {
            if index % keys + queries > index / keys + keys {
                HIDDEN
            } else {
                0.0
            }
        };
        (self.causal && queries > 1)
            .then(|| self.q.emitter().table("causal", &[queries, keys], entry))
    }

    /// `[B, H, T, S]`, any of which may be 1, as `[B, Hkv, tiles, group, T, tile]`.
    fn like_scores(self, bias: Half<'e>) -> Half<'e> {
        let shape = bias.shape.raised(4);
        let (group, tile) = (self.group().min(shape[1]), self.tile().min(shape[3]));
        bias.reshape(&[
            shape[0],
            shape[1] / group,
            group,
            shape[2],
            shape[3] / tile,
            tile,
        ])
        .transpose(&[0, 1, 4, 2, 3, 5])
    }

    fn group(self) -> usize {
        self.q.shape[2] / self.k.shape[2]
    }

    /// The keys in one tile.
    fn tile(self) -> usize {
        let keys = self.k.shape[1];
        let mut tiles = [CONTRACTION, MAX_AXIS]
            .map(|limit| largest_divisor(keys, limit))
            .into_iter();
        tiles.find(|&tile| tile >= CONTRACTION / 8).unwrap_or(keys)
    }

    /// `[B, T, H, D]` as `[B, Hkv, 1, group * T, D]`: head `h` belongs to kv head `h / group`.
    fn stacked(self, x: Half<'e>) -> Half<'e> {
        x.swap(1, 2).reshape(&[
            x.shape[0],
            self.k.shape[2],
            1,
            self.group() * x.shape[1],
            x.shape[3],
        ])
    }

    fn unstacked(self, x: Half<'e>) -> Half<'e> {
        x.reshape(&[
            x.shape[0],
            self.q.shape[2],
            self.q.shape[1],
            x.shape[COLUMNS],
        ])
        .swap(1, 2)
    }

    /// `[B, S, Hkv, D]` as `[B, Hkv, tiles, tile, D]`.
    fn tiled(self, x: Half<'e>) -> Half<'e> {
        x.swap(1, 2).reshape(&[
            x.shape[0],
            x.shape[2],
            x.shape[1] / self.tile(),
            self.tile(),
            x.shape[3],
        ])
    }

    fn untiled(self, x: Half<'e>) -> Half<'e> {
        x.reshape(&[x.shape[0], x.shape[1], self.k.shape[1], x.shape[COLUMNS]])
            .swap(1, 2)
    }
}
