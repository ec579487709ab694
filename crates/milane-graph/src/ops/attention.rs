//! Scaled dot-product attention with grouped heads, and its fused gradient.

use serde::{Deserialize, Serialize};

use super::rules::*;
use super::{Args, Backward, Definition, Gradients, Spelling, flows};
use crate::error::require;
use crate::{Dim, Operand, Result, Type};

/// `softmax(scale * q·kᵀ + bias) · v`, where query head `h` uses key head `h / (heads / kv_heads)`.
///
/// Operands: `q[batch, tokens, heads, d]`, `k[batch, keys, kv_heads, d]`,
/// `v[batch, keys, kv_heads, dv]`, then [`AttentionMask`] in order. Results:
/// `out[batch, tokens, heads, dv]`, and the log-sum-exp of the scores, `[batch, heads, tokens]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attention {
    /// The factor on the scores, usually `1 / sqrt(d)`.
    pub scale: f64,
    /// Whether a query sees only the keys up to its own position.
    pub causal: bool,
}

/// The optional operands of [`Attention`]. Each query must be left at least one key.
#[derive(Clone, Copy, Debug, Default)]
pub struct AttentionMask<'b> {
    /// Causal only, `int32[batch, tokens]`: the last key that each query sees. Without it the
    /// queries are the last `tokens` keys. With it, a cache's length is a value and not a shape.
    pub positions: Option<Operand<'b>>,
    /// `int32[batch, tokens]`, with as many keys as tokens: a query sees only keys of its own id.
    pub segments: Option<Operand<'b>>,
    /// Added to the scores; it broadcasts to `[batch, heads, tokens, keys]`.
    pub bias: Option<Operand<'b>>,
}

/// `[batch, tokens, heads, d]` as `[batch, kv_heads, group * tokens, d]`, so that no key is copied.
fn by_kv_head<'b>(x: Operand<'b>, kv_heads: &Dim) -> Result<Operand<'b>> {
    let dims = x.dims();
    x.transpose([0, 2, 1, 3])?.reshape([
        &dims[0],
        kv_heads,
        &(&dims[2] / kv_heads * &dims[1]),
        &dims[3],
    ])
}

/// The inverse of [`by_kv_head`], for a tensor with the tokens and heads of `like`.
fn by_token<'b>(x: Operand<'b>, like: Operand<'b>) -> Result<Operand<'b>> {
    let dims = like.dims();
    x.reshape([&dims[0], &dims[2], &dims[1], &x.dims()[3]])?
        .transpose([0, 2, 1, 3])
}

impl Attention {
    /// Which keys each query sees, as `uint8` that broadcasts to `[batch, heads, tokens, keys]`.
    fn visible<'b>(&self, args: Args<'_, 'b>) -> Result<Option<Operand<'b>>> {
        let [q, k] = args.first();
        let (builder, one) = (q.builder(), &Dim::from(1));
        let (batch, tokens, keys) = (&q.dims()[0], &q.dims()[1], &k.dims()[1]);
        let per_query = |ids: Operand<'b>| ids.reshape([batch, one, tokens, one]);
        let causal = self.causal.then(|| {
            let last = match args.optional(3) {
                Some(positions) => per_query(positions)?,
                None => {
                    let queries = builder.iota(tokens)?;
                    (queries + queries.length_scalar(keys - tokens))?.along(2, 4)?
                }
            };
            builder.iota(keys)?.lesser_or_equal(last)
        });
        let own = args
            .optional(4)
            .map(|ids| per_query(ids)?.equal(ids.reshape([batch, one, one, keys])?));
        causal
            .into_iter()
            .chain(own)
            .reduce(|a, b| a?.logical_and(b?))
            .transpose()
    }

    /// The masked scores, `[batch, heads, tokens, keys]`.
    fn scores<'b>(&self, args: Args<'_, 'b>) -> Result<Operand<'b>> {
        let [q, k] = args.first();
        let (q_dims, k_dims) = (q.dims(), k.dims());
        let products = by_kv_head(q, &k_dims[2])?.matmul_transposed(by_kv_head(k, &k_dims[2])?)?;
        let mut scores = products
            .reshape([&q_dims[0], &q_dims[2], &q_dims[1], &k_dims[1]])?
            .scaled(self.scale)?;
        if let Some(bias) = args.optional(5) {
            scores = (scores + bias)?;
        }
        self.visible(args)?.map_or(Ok(scores), |visible| {
            visible.select(scores, q.scalar(f64::NEG_INFINITY)?)
        })
    }
}

/// `[batch, heads, tokens, keys]` as `[batch, kv_heads, group * tokens, keys]`.
fn grouped<'b>(weights: Operand<'b>, kv_heads: &Dim) -> Result<Operand<'b>> {
    let dims = weights.dims();
    weights.reshape([
        &dims[0],
        kv_heads,
        &(&dims[1] / kv_heads * &dims[2]),
        &dims[3],
    ])
}

impl Definition for Attention {
    fn name(&self) -> &'static str {
        "attention"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let ([q, k, v], [positions, segments, bias]) = given.with_optional()?;
        check_dtype("the query", q, FLOATS)?;
        check_finite("the scale", &[self.scale])?;
        let [batch, tokens, heads, width] = dims_of("the query", q)?;
        let [_, keys, kv_heads, value_width] = dims_of("the value", v)?;
        check_type("the key", k, &q.with_shape([batch, keys, kv_heads, width]))?;
        check_type(
            "the value",
            v,
            &q.with_shape([batch, keys, kv_heads, value_width]),
        )?;
        require!(
            *kv_heads != 0 && heads / kv_heads * kv_heads == *heads,
            "{kv_heads} key heads do not divide {heads} query heads"
        );
        check_type("positions", positions, &Type::i32([batch, tokens]))?;
        check_type("segments", segments, &Type::i32([batch, tokens]))?;
        require!(
            self.causal || positions.is_none(),
            "only causal attention takes positions"
        );
        require!(
            !self.causal || positions.is_some() || tokens.may_be_at_most(keys),
            "there are more queries than keys"
        );
        require!(
            segments.is_none() || keys == tokens,
            "segments need as many keys as queries"
        );
        if let Some(bias) = bias {
            check_same_dtype(q, bias)?;
            check_broadcasts_to(
                &bias.shape,
                &q.with_shape([batch, heads, tokens, keys]).shape,
            )?;
        }
        Ok(vec![
            q.with_shape([batch, tokens, heads, value_width]),
            q.with_shape([batch, heads, tokens]),
        ])
    }

    fn decompose<'b>(&self, args: Args<'_, 'b>) -> Spelling<'b> {
        let ([q, _, v], scores) = (args.first(), self.scores(args)?);
        let kv_heads = &v.dims()[2];
        let out = grouped(scores.softmax(3)?, kv_heads)?.matmul(by_kv_head(v, kv_heads)?)?;
        Ok(Some(vec![
            by_token(out, q)?,
            scores.reduce_log_sum_exp([3], false)?,
        ]))
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        if at.wanted.get(5) == Some(&true) {
            return Ok(None);
        }
        let results = [at.dy, at.results[0], at.results[1]].map(Some);
        flows(
            at.dy
                .builder()
                .op(AttentionGrad(*self), &[&results, at.args.0].concat())?,
        )
    }
}

/// The gradient of [`Attention`]. Operands: dout, its two results, then its operands.
/// Results: dq, dk, dv.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct AttentionGrad(pub Attention);

impl Definition for AttentionGrad {
    fn name(&self) -> &'static str {
        "attentionGrad"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let ([dout, out, log_sum, q, k, v], [_, _, _]) = given.with_optional()?;
        let results = self.0.infer(Signature(&given.0[3..]))?;
        check_type("dout", dout, &results[0])?;
        check_type("out", out, &results[0])?;
        check_type("the log-sum-exp", log_sum, &results[1])?;
        Ok(vec![q.clone(), k.clone(), v.clone()])
    }

    /// It repeats the softmax, so a backend that uses it need not keep the forward results.
    fn decompose<'b>(&self, args: Args<'_, 'b>) -> Spelling<'b> {
        let [dout, _, _, q, k, v] = args.first();
        let kv_heads = &k.dims()[2];
        let weights = grouped(self.0.scores(Args(&args.0[3..]))?.softmax(3)?, kv_heads)?;
        let dout = by_kv_head(dout, kv_heads)?;
        let dweights = dout.matmul_transposed(by_kv_head(v, kv_heads)?)?;
        let dscores = (weights * (dweights - (weights * dweights)?.reduce_sum([3], true)))?;
        Ok(Some(vec![
            by_token(
                dscores
                    .matmul(by_kv_head(k, kv_heads)?)?
                    .scaled(self.0.scale)?,
                q,
            )?,
            by_token(
                dscores
                    .transposed_matmul(by_kv_head(q, kv_heads)?)?
                    .scaled(self.0.scale)?,
                k,
            )?,
            by_token(weights.transposed_matmul(dout)?, v)?,
        ]))
    }
}

impl<'b> Operand<'b> {
    /// Attention with this operand as the queries; see [`Attention`].
    pub fn attention(
        self,
        keys: Self,
        values: Self,
        mask: AttentionMask<'b>,
        options: Attention,
    ) -> Result<Self> {
        self.apply_optional(
            options,
            [
                Some(keys),
                Some(values),
                mask.positions,
                mask.segments,
                mask.bias,
            ],
        )
    }
}
