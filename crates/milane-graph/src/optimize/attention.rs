//! Rules that recognise attention, in the spellings that exporters give it.

use super::Rule;
use crate::ops::{Attention, AttentionMask, Binary::Add, Unary, Where};
use crate::{DataType, Dim, Op, Operand};

pub(super) const RULES: &[Rule] = &[attention, constant_mask];

/// A mask's value at or below this swallows any score that is added to it.
const MASKED: f64 = -1e30;
/// How many masks in a row are followed.
const MAX_MASKS: usize = 3;

/// `softmax(scale * q·kᵀ + bias) · v` on `[batch, heads, tokens, d]` or `[heads, tokens, d]`.
fn attention(y: Operand<'_>) -> Option<Operand<'_>> {
    let (Op::MatMul(mix), [weights, v]) = y.parts()? else {
        return None;
    };
    let guarded = as_nan_guard(weights);
    let (Op::Softmax(softmax), [scores]) = guarded.unwrap_or(weights).parts()? else {
        return None;
    };
    if mix.transpose_a || softmax.axis + 1 != y.rank() || scores.rank() != y.rank() {
        return None;
    }
    let (product, scale, bias) = as_masked(scores, MAX_MASKS)?;
    let (Op::MatMul(compare), [q, k]) = product.parts()? else {
        return None;
    };
    let ((q, q_scale), (k, k_scale)) = (q.as_scaled(), k.as_scaled());
    let [k, v] =
        match [(k, !compare.transpose_b), (v, mix.transpose_b)].map(|(x, flip)| by_head(x, flip)) {
            [Some(k), Some(v)] => shared_heads(k, v).unwrap_or([k, v]),
            _ => return None,
        };
    let q = by_head(q, compare.transpose_a)?;
    if q.dims()[1] != by_head(y, false)?.dims()[1]
        || by_head(product, false)?.dims()[1] != q.dims()[1]
    {
        return None;
    }
    let [q, k, v] = [q, k, v].map(|x| x.transpose([0, 2, 1, 3]).ok());
    let options = Attention {
        scale: scale * q_scale * k_scale,
        causal: false,
    };
    let mask = AttentionMask {
        bias,
        ..AttentionMask::default()
    };
    let mut out = q?.attention(k?, v?, mask, options).ok()?;
    out = constant_mask(out).unwrap_or(out);
    if guarded.is_some() && bias.is_some_and(|bias| !is_finite(bias, MAX_MASKS)) {
        out = out
            .is_nan()
            .and_then(|is_nan| is_nan.select(out.scalar(0)?, out))
            .ok()?;
    }
    out.transpose([0, 2, 1, 3]).ok()?.reshape(y.dims()).ok()
}

/// `x` as `[batch, heads, tokens, d]`.
fn by_head(x: Operand<'_>, is_transposed: bool) -> Option<Operand<'_>> {
    let mut dims = x.dims();
    dims.splice(..0, vec![Dim::from(1); 4usize.checked_sub(dims.len())?]);
    let order = if is_transposed {
        [0, 1, 3, 2]
    } else {
        [0, 1, 2, 3]
    };
    x.reshape(dims).and_then(|x| x.transpose(order)).ok()
}

/// Keys and values before each head was repeated for a group of query heads.
fn shared_heads<'b>(k: Operand<'b>, v: Operand<'b>) -> Option<[Operand<'b>; 2]> {
    let unrepeated = |x: Operand<'b>| {
        let (Op::Expand(_), [single]) = x.as_reshape()?.parts()? else {
            return None;
        };
        let (dims, [batch, heads, one, keys, width]) =
            (x.dims(), <[Dim; 5]>::try_from(single.dims()).ok()?);
        let repeated = x.as_reshape()?.dims();
        let fits = one == 1
            && repeated[1] == heads
            && [&batch, &keys, &width] == [&dims[0], &dims[2], &dims[3]];
        fits.then(|| single.reshape([batch, heads, keys, width]).ok())?
    };
    let (k, v) = (unrepeated(k)?, unrepeated(v)?);
    (k.dims()[1] == v.dims()[1]).then_some([k, v])
}

/// `weights` of `where(isNaN(weights), 0, weights)`, by which PyTorch zeroes a fully masked row.
fn as_nan_guard(y: Operand<'_>) -> Option<Operand<'_>> {
    let (Op::Where(Where), [is_nan, zero, weights]) = y.parts()? else {
        return None;
    };
    is_nan.as_unary(Unary::IsNan)?.is(weights)?;
    (zero.as_number()? == 0.0).then_some(weights)
}

/// A product, its factor and a bias, from a scaled product under some masks.
fn as_masked(scores: Operand<'_>, masks: usize) -> Option<(Operand<'_>, f64, Option<Operand<'_>>)> {
    let (product, scale) = scores.as_scaled();
    if matches!(product.producer().op, Op::MatMul(_)) {
        return Some((product, scale, None));
    }
    let with_bias = |inner, bias| {
        let (product, scale, earlier) = as_masked(inner, masks.checked_sub(1)?)?;
        let sum = earlier.map_or(Ok(bias), |earlier| earlier + bias);
        Some((product, scale, Some(sum.ok()?)))
    };
    let Some((Op::Where(Where), [condition, yes, no])) = scores.parts() else {
        return scores.either(Add, with_bias);
    };
    let is_mask = |x: Operand<'_>| x.as_number().is_some_and(|value| value <= MASKED);
    let zero = scores.scalar(0).ok()?;
    match [yes, no].map(is_mask) {
        [false, true] => with_bias(yes, condition.select(zero, no).ok()?),
        [true, false] => with_bias(no, condition.select(yes, zero).ok()?),
        _ => None,
    }
}

/// Whether `bias` is known to hold no infinity, so that it leaves each query some key.
fn is_finite(bias: Operand<'_>, depth: usize) -> bool {
    if let Some(data) = bias.as_constant() {
        let values = data.values::<f32>();
        return values.is_ok_and(|values| values.iter().all(|value| value.is_finite()));
    }
    let node = bias.producer().clone();
    let chosen = match node.op {
        Op::Where(_) if depth > 0 => 1,
        Op::Reshape(_) | Op::Expand(_) | Op::Slice(_) if depth > 0 => 0,
        _ => return false,
    };
    node.inputs()
        .skip(chosen)
        .all(|value| is_finite(bias.builder().operand(value), depth - 1))
}

/// Drops a constant bias that is all zeros, or that only hides later keys.
fn constant_mask(y: Operand<'_>) -> Option<Operand<'_>> {
    let node = y.producer().clone();
    let (Op::Attention(options), &[q, k, v, None, None, Some(bias)]) = (&node.op, &node.slots[..])
    else {
        return None;
    };
    let [q, k, v, bias] = [q?, k?, v?, bias].map(|value| y.builder().operand(value));
    let data = bias
        .as_constant()
        .filter(|data| data.dtype() == DataType::F32)?;
    let (values, tokens, keys) = (
        data.values::<f32>().ok()?,
        q.dims()[1].fixed()?,
        k.dims()[1].fixed()?,
    );
    let is_zero = |values: &[f32]| values.iter().all(|&value| value == 0.0);
    let is_causal = || {
        let hides_later = |(row, values): (usize, &[f32])| {
            let (seen, hidden) = values.split_at(keys - tokens + row % tokens + 1);
            is_zero(seen) && hidden.iter().all(|&value| f64::from(value) <= MASKED)
        };
        tokens <= keys
            && data.ty().sizes().ends_with(&[tokens, keys])
            && values.chunks(keys).enumerate().all(hides_later)
    };
    let causal = if is_zero(values) {
        options.causal
    } else {
        is_causal().then_some(true)?
    };
    q.attention(
        k,
        v,
        AttentionMask::default(),
        Attention { causal, ..*options },
    )
    .ok()
}
