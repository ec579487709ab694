//! Rules that recognise a composite op in its spelling.

use std::f64::consts::FRAC_1_SQRT_2;

use super::Rule;
use super::pattern::{matrix_transpose, near};
use crate::ops::{Attention, AttentionMask, Binary::*, LayerNorm, Softmax, Unary, Where};
use crate::{Op, Operand};

pub(super) const RULES: &[Rule] = &[
    gelu,
    silu,
    layer_norm,
    layer_norm_scale,
    layer_norm_bias,
    rms_norm,
    attention,
];

/// `x * (1 + erf(x / √2)) / 2`, with the factors in any order.
fn gelu(y: Operand<'_>) -> Option<Operand<'_>> {
    let (product, outer) = y.as_scaled();
    product.either(Mul, |x, gate| {
        let ((x, left), (gate, right)) = (x.as_scaled(), gate.as_scaled());
        let (erf, one) = gate.as_offset()?;
        let (argument, inner) = erf.as_unary(Unary::Erf)?.as_scaled();
        argument
            .is(x)
            .and(near(one, 1.0))
            .and(near(inner, FRAC_1_SQRT_2))
            .and(near(outer * left * right, 0.5))?;
        x.gelu().ok()
    })
}

fn silu(y: Operand<'_>) -> Option<Operand<'_>> {
    y.either(Mul, |x, gate| {
        gate.as_unary(Unary::Sigmoid)?
            .is(x)
            .and_then(|()| x.silu().ok())
    })
}

/// `x` and `epsilon` of `x / sqrt(mean(x²) + epsilon)`.
fn as_normalized(y: Operand<'_>) -> Option<(Operand<'_>, f64)> {
    let by_inverse = || {
        y.either(Mul, |x, inverse| {
            Some([x, inverse.as_unary(Unary::Reciprocal)?])
        })
    };
    let [x, root] = y.as_binary(Div).or_else(by_inverse)?;
    let (mean, epsilon) = root.as_unary(Unary::Sqrt)?.as_offset()?;
    mean.as_row_mean()?.as_square()?.is(x)?;
    Some((x, epsilon))
}

fn layer_norm(y: Operand<'_>) -> Option<Operand<'_>> {
    let (centred, epsilon) = as_normalized(y)?;
    let [x, mean] = centred.as_binary(Sub)?;
    mean.as_row_mean()?.is(x)?;
    x.layer_normalization(
        None,
        None,
        LayerNorm {
            axes: Some(vec![x.rank() - 1]),
            epsilon,
        },
    )
    .ok()
}

/// Whether `vector` has an element for each position on the only axis that `norm` covers, the last.
fn runs_along(norm: &LayerNorm, x: Operand<'_>, vector: Operand<'_>) -> bool {
    vector.rank() == 1
        && x.dims().ends_with(&vector.dims())
        && norm.axes(x.rank()) == [x.rank() - 1]
}

fn layer_norm_scale(y: Operand<'_>) -> Option<Operand<'_>> {
    y.either(Mul, |normalized, scale| {
        let (Op::LayerNorm(norm), [x]) = normalized.parts()? else {
            return None;
        };
        runs_along(&norm, x, scale).then(|| x.layer_normalization(Some(scale), None, norm).ok())?
    })
}

fn layer_norm_bias(y: Operand<'_>) -> Option<Operand<'_>> {
    y.either(Add, |scaled, bias| {
        let (Op::LayerNorm(norm), [x, scale]) = scaled.parts()? else {
            return None;
        };
        let has_only_scale = scaled.producer().optional(1).is_some();
        (has_only_scale && runs_along(&norm, x, bias))
            .then(|| x.layer_normalization(Some(scale), Some(bias), norm).ok())?
    })
}

fn rms_norm(y: Operand<'_>) -> Option<Operand<'_>> {
    y.either(Mul, |normalized, gain| {
        let (x, epsilon) = as_normalized(normalized)?;
        x.rms_norm(gain, epsilon).ok()
    })
}

/// `weights` of `where(isNaN(weights), 0, weights)`, by which PyTorch zeroes a fully masked row.
fn as_nan_guard(y: Operand<'_>) -> Option<Operand<'_>> {
    let (Op::Where(Where), [is_nan, zero, weights]) = y.parts()? else {
        return None;
    };
    is_nan.as_unary(Unary::IsNan)?.is(weights)?;
    (zero.as_number()? == 0.0).then_some(weights)
}

/// `softmax(scale * q·kᵀ + bias) · v` on `[batch, heads, tokens, d]`.
fn attention<'b>(y: Operand<'b>) -> Option<Operand<'b>> {
    let (Op::MatMul(mix), [weights, v]) = y.parts()? else {
        return None;
    };
    let guarded = as_nan_guard(weights);
    let (Op::Softmax(Softmax { axis: 3 }), [scores]) = guarded.unwrap_or(weights).parts()? else {
        return None;
    };
    let fuse = |scores: Operand<'b>, bias| {
        let (product, scale) = scores.as_scaled();
        let (Op::MatMul(compare), [q, k]) = product.parts()? else {
            return None;
        };
        let ((q, q_scale), (k, k_scale)) = (q.as_scaled(), k.as_scaled());
        let by_token = |x: Operand<'b>, is_transposed: bool| {
            let x = if is_transposed {
                x.transpose(matrix_transpose(4)).ok()?
            } else {
                x
            };
            x.transpose([0, 2, 1, 3]).ok()
        };
        let (q, k, v) = (
            by_token(q, compare.transpose_a)?,
            by_token(k, !compare.transpose_b)?,
            by_token(v, mix.transpose_b)?,
        );
        let options = Attention {
            scale: scale * q_scale * k_scale,
            causal: false,
        };
        q.attention(
            k,
            v,
            AttentionMask {
                bias,
                ..AttentionMask::default()
            },
            options,
        )
        .ok()
    };
    if mix.transpose_a {
        return None;
    }
    let mut out = fuse(scores, None)
        .or_else(|| scores.either(Add, |scores, bias| fuse(scores, Some(bias))))?;
    if guarded.is_some() {
        out = out
            .is_nan()
            .and_then(|is_nan| is_nan.select(out.scalar(0)?, out))
            .ok()?;
    }
    out.transpose([0, 2, 1, 3]).ok()
}
