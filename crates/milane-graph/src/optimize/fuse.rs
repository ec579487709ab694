//! Rules that recognise a composite op in its spelling.

use std::f64::consts::FRAC_1_SQRT_2;

use super::Rule;
use super::pattern::near;
use crate::ops::{Binary::*, LayerNorm, Unary};
use crate::{Op, Operand};

pub(super) const RULES: &[Rule] = &[
    gelu,
    silu,
    hard_swish,
    layer_norm,
    layer_norm_scale,
    layer_norm_bias,
    rms_norm,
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

/// `x * clamp(x / 6 + 1 / 2, 0, 1)`
fn hard_swish(y: Operand<'_>) -> Option<Operand<'_>> {
    y.either(Mul, |x, gate| {
        let (Op::Unary(Unary::HardSigmoid { alpha, beta }), [argument]) = gate.parts()? else {
            return None;
        };
        argument
            .is(x)
            .and(near(alpha, 1.0 / 6.0))
            .and(near(beta, 0.5))?;
        x.hard_swish().ok()
    })
}

/// `x` and `epsilon` of `x / sqrt(mean(x²) + epsilon)`.
fn as_normalized(y: Operand<'_>) -> Option<(Operand<'_>, f64)> {
    let by_inverse = || {
        y.either(Mul, |x, inverse| {
            let one_over = || {
                inverse
                    .as_binary(Div)
                    .filter(|[one, _]| one.as_number() == Some(1.0))
            };
            Some([
                x,
                inverse
                    .as_unary(Unary::Reciprocal)
                    .or_else(|| Some(one_over()?[1]))?,
            ])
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
