//! `Attention` and `RotaryEmbedding`.

use milane_graph::ops::{Attention, AttentionMask, PadMode};
use milane_graph::{DataType, Dim, Operand, Result};

use super::Converter::{Many, One};
use super::Family;
use super::support::{Shaping, fold, iota};
use crate::node::{Node, fixed};

pub(super) const OPS: Family = &[
    ("Attention", Many(attention)),
    ("RotaryEmbedding", One(rotary)),
];

/// Between `[batch, heads, tokens, d]` and `[batch, tokens, heads, d]`.
const SWAP: [usize; 4] = [0, 2, 1, 3];

/// An input as `[batch, tokens, heads, d]`. It has its heads first, or joined with `d`.
fn by_token<'b>(n: &Node<'_, 'b>, slot: usize, heads: &str) -> Result<Operand<'b>> {
    let x = n.input(slot)?;
    if x.rank() == 4 {
        n.ignore(&[heads]);
        return x.transpose(SWAP);
    }
    let ([_, _, width], heads) = (x.ranked()?, Dim::from(n.count(heads, None)?));
    x.regroup(2..3, [heads.clone(), width / heads])
}

/// The inverse of [`by_token`] for the first input.
fn as_given<'b>(n: &Node<'_, 'b>, y: Operand<'b>) -> Result<Operand<'b>> {
    if n.x()?.rank() == 4 {
        y.transpose(SWAP)
    } else {
        y.merge(2..4)
    }
}

fn attention<'b>(n: &Node<'_, 'b>) -> Result<Vec<Operand<'b>>> {
    n.ignore(&["softmax_precision"]);
    let q = by_token(n, 0, "q_num_heads")?;
    let with_past = |slot| {
        let new = by_token(n, slot, "kv_num_heads")?;
        n.optional(slot + 3).map_or(Ok(new), |past| {
            n.builder().concat([past.transpose(SWAP)?, new], 1)
        })
    };
    let (k, v) = (with_past(1)?, with_past(2)?);
    let ([_, tokens, _, width], [_, keys, ..]) = (q.ranked()?, k.ranked::<4>()?);
    let scale = n
        .optional_float("scale")?
        .unwrap_or(1.0 / (fixed(&width)? as f64).sqrt());
    let (cap, shown) = (n.float("softcap", 0.0)?, n.int("qk_matmul_output_mode", 0)?);
    let past = n.optional(4).map_or(Ok(0.into()), |past| {
        past.ranked::<4>().map(|dims| dims[2].clone())
    })?;
    let is_fused = cap <= 0.0 && !n.wants(3);
    // The graph's causal attention takes the queries to be the last keys.
    let causal = n.flag("is_causal", false)?
        && is_fused
        && n.optional(3).or(n.optional(6)).is_none()
        && &past + &tokens == keys;
    let bias = bias(n, [&past, &tokens, &keys], causal)?;
    // A query that sees no key gives zeros.
    let zero = q.scalar(0)?;
    let is_blind = bias
        .map(|bias| {
            bias.reduce_max([3], true)?
                .equal(q.scalar(f64::NEG_INFINITY)?)
        })
        .transpose()?;
    let unless_blind = |x: Operand<'b>| is_blind.map_or(Ok(x), |is_blind| is_blind.select(zero, x));
    let mut results = vec![q, k.transpose(SWAP)?, v.transpose(SWAP)?];
    let y = if is_fused {
        let mask = AttentionMask {
            bias: bias.map(unless_blind).transpose()?,
            ..AttentionMask::default()
        };
        let y = q.attention(k, v, mask, Attention { scale, causal })?;
        is_blind.map_or(Ok(y), |is_blind| is_blind.transpose(SWAP)?.select(zero, y))?
    } else {
        let (q, [k, v]) = (
            q.transpose(SWAP)?.to(DataType::F32)?,
            [results[1], results[2]].map(|it| it.to(DataType::F32)),
        );
        let scores = (grouped_product(q, k?.transpose([0, 1, 3, 2])?)? * scale)?;
        let capped = if cap > 0.0 {
            ((scores / cap)?.tanh()? * cap)?
        } else {
            scores
        };
        let masked = bias.map_or(Ok(capped), |bias| capped + bias.to(DataType::F32))?;
        let weights = unless_blind(masked.softmax(3)?.to(zero.dtype())?)?;
        require!(
            (0..4).contains(&shown),
            "qk_matmul_output_mode must be from 0 to 3"
        );
        results.push([scores, capped, masked, weights][shown as usize].to(zero.dtype())?);
        grouped_product(weights.to(DataType::F32)?, v?)?
            .to(zero.dtype())?
            .transpose(SWAP)?
    };
    results[0] = as_given(n, y)?;
    Ok(results)
}

/// `a[batch, heads, m, k] · b[batch, kv_heads, k, n]`, where neighbouring heads share a matrix.
fn grouped_product<'b>(a: Operand<'b>, b: Operand<'b>) -> Result<Operand<'b>> {
    let ([_, heads, rows, _], [_, kv_heads, ..]) = (a.ranked()?, b.ranked::<4>()?);
    a.regroup(1..3, [kv_heads.clone(), &heads / kv_heads * &rows])?
        .matmul(b)?
        .regroup(1..3, [heads, rows])
}

/// What is added to the scores, with rank 4: the mask, and `-inf` for keys that are out of sight.
fn bias<'b>(
    n: &Node<'_, 'b>,
    [past, tokens, keys]: [&Dim; 3],
    skips_causal: bool,
) -> Result<Option<Operand<'b>>> {
    let q = n.x()?;
    let hiding = |is_seen: Operand<'b>| is_seen.select(q.scalar(0)?, q.scalar(f64::NEG_INFINITY)?);
    let key = iota(n.builder(), keys)?.lying_along(3, 4)?;
    let lengths = n
        .optional(6)
        .map(|lengths| lengths.to(DataType::I32)?.lying_along(0, 4))
        .transpose()?;
    let first = match lengths {
        Some(lengths) => (lengths - key.length_scalar(tokens.clone()))?,
        None => key.length_scalar(past.clone())?,
    };
    let ahead = (key - (iota(n.builder(), tokens)?.lying_along(2, 4)? + first))?;
    let (left, right) = (
        n.int("left_window_size", -1)?,
        n.int("right_window_size", -1)?,
    );
    let right = if n.flag("is_causal", false)? && !skips_causal {
        0
    } else {
        right
    };
    let limits = [
        lengths.map(|lengths| key.lesser(lengths)),
        (left >= 0).then(|| ahead.greater_or_equal(key.scalar(-left)?)),
        (right >= 0).then(|| ahead.lesser_or_equal(key.scalar(right)?)),
    ];
    let mask = n.optional(3).map(|mask| {
        let mask = if mask.dtype() == DataType::U8 {
            hiding(mask)?
        } else {
            mask.to(q.dtype())?
        };
        let mask = mask.regroup(0..0, vec![1; 4usize.saturating_sub(mask.rank())])?;
        let [.., given] = mask.ranked::<4>()?;
        mask.pad_axis(
            3,
            0,
            keys - given,
            PadMode::Constant(f64::NEG_INFINITY.into()),
        )
    });
    let terms: Vec<_> = limits
        .into_iter()
        .flatten()
        .map(|is_seen| hiding(is_seen?))
        .chain(mask)
        .collect();
    (!terms.is_empty())
        .then(|| fold(terms, Operand::add))
        .transpose()
}

fn rotary<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let x = by_token(n, 0, "num_heads")?;
    let [batch, tokens, _, width] = x.ranked()?;
    let turned = match n.int("rotary_embedding_dim", 0)? {
        0 => width.clone(),
        turned => turned.into(),
    };
    let half = &turned / 2;
    let table = |slot| {
        let rows = n.optional(3).map_or(n.input(slot), |positions| {
            n.input(slot)?.gather(positions, 0)
        })?;
        rows.expand([&batch, &tokens, &half])
    };
    let (head, cos, sin) = (x.stride_axis(3, 0, &turned, 1)?, table(1)?, table(2)?);
    let regrouped = |x: Operand<'b>, pair: [&Dim; 2]| {
        x.regroup(3..4, pair)?
            .transpose([0, 1, 2, 4, 3])?
            .merge(3..5)
    };
    let mut y = if n.flag("interleaved", false)? {
        regrouped(
            regrouped(head, [&half, &2.into()])?.rope(cos, sin)?,
            [&2.into(), &half],
        )?
    } else {
        head.rope(cos, sin)?
    };
    if turned != width {
        y = n
            .builder()
            .concat([y, x.narrow(3, &turned, width - &turned)?], 3)?;
    }
    as_given(n, y)
}
