//! Arithmetic, comparisons, casts and activations.

use std::f64::consts::PI;

use milane_graph::{Array, DataType, Operand, Result};

use super::Converter::{Many, One};
use super::Family;
use super::support::{Shaping, fold};
use crate::node::{Node, missing};
use crate::tensor::{BOOL, data_type};

pub(super) const OPS: Family = &[
    ("Add", One(|n| n.x()? + n.input(1)?)),
    ("Sub", One(|n| n.x()? - n.input(1)?)),
    ("Mul", One(|n| n.x()? * n.input(1)?)),
    ("Div", One(|n| n.x()? / n.input(1)?)),
    ("Pow", One(pow)),
    ("Mod", One(modulo)),
    ("Sum", One(|n| variadic(n, Operand::add))),
    ("Max", One(|n| variadic(n, Operand::max))),
    ("Min", One(|n| variadic(n, Operand::min))),
    (
        "Mean",
        One(|n| variadic(n, Operand::add)? / n.all_inputs()?.len() as f64),
    ),
    ("Equal", One(|n| n.x()?.equal(n.input(1)?))),
    ("Greater", One(|n| n.x()?.greater(n.input(1)?))),
    (
        "GreaterOrEqual",
        One(|n| n.x()?.greater_or_equal(n.input(1)?)),
    ),
    ("Less", One(|n| n.x()?.lesser(n.input(1)?))),
    ("LessOrEqual", One(|n| n.x()?.lesser_or_equal(n.input(1)?))),
    ("And", One(|n| n.x()?.logical_and(n.input(1)?))),
    ("Or", One(|n| n.x()?.logical_or(n.input(1)?))),
    ("Xor", One(|n| n.x()?.logical_xor(n.input(1)?))),
    ("Not", One(|n| n.x()?.logical_not())),
    ("IsNaN", One(|n| n.x()?.is_nan())),
    ("IsInf", One(is_infinite)),
    ("Where", One(|n| n.x()?.select(n.input(1)?, n.input(2)?))),
    ("Cast", One(cast)),
    ("CastLike", One(cast_like)),
    ("Clip", One(clip)),
    ("Identity", One(|n| n.x())),
    ("Dropout", Many(dropout)),
    (
        "Abs",
        One(|n| {
            if is_unsigned(n.x()?) {
                n.x()
            } else {
                n.x()?.abs()
            }
        }),
    ),
    (
        "Sign",
        One(|n| {
            if is_unsigned(n.x()?) {
                n.x()?.clamp(0, 1)
            } else {
                n.x()?.sign()
            }
        }),
    ),
    ("Neg", One(|n| n.x()?.neg())),
    ("Ceil", One(|n| n.x()?.ceil())),
    ("Floor", One(|n| n.x()?.floor())),
    ("Round", One(|n| n.x()?.round_even())),
    ("Reciprocal", One(|n| n.x()?.reciprocal())),
    ("Sqrt", One(|n| n.x()?.sqrt())),
    ("Exp", One(|n| n.x()?.exp())),
    ("Log", One(|n| n.x()?.log())),
    ("Erf", One(|n| n.x()?.erf())),
    ("Sin", One(|n| n.x()?.sin())),
    ("Cos", One(|n| n.x()?.cos())),
    ("Tan", One(|n| n.x()?.tan())),
    ("Tanh", One(|n| n.x()?.tanh())),
    ("Relu", One(|n| n.x()?.relu())),
    ("PRelu", One(|n| n.x()?.prelu(n.input(1)?))),
    (
        "LeakyRelu",
        One(|n| n.x()?.leaky_relu(n.float("alpha", 0.01)?)),
    ),
    ("Elu", One(|n| n.x()?.elu(n.float("alpha", 1.0)?))),
    ("Selu", One(selu)),
    ("Celu", One(celu)),
    ("Sigmoid", One(|n| n.x()?.sigmoid())),
    (
        "HardSigmoid",
        One(|n| {
            n.x()?
                .hard_sigmoid(n.float("alpha", 0.2)?, n.float("beta", 0.5)?)
        }),
    ),
    ("HardSwish", One(|n| n.x()?.hard_swish())),
    ("Softplus", One(|n| n.x()?.softplus())),
    ("Softsign", One(|n| n.x()?.softsign())),
    ("Mish", One(|n| n.x()?.in_f32(|x| x * x.softplus()?.tanh()))),
    ("Gelu", One(|n| gelu(n, n.x()?))),
    (
        "GeGLU",
        One(|n| {
            n.x()?
                .in_f32(|x| gelu(n, x)? * n.input(1)?.to(DataType::F32))
        }),
    ),
    ("Swish", One(|n| swish(n, n.x()?))),
    (
        "SwiGLU",
        One(|n| {
            n.x()?
                .in_f32(|x| swish(n, x)? * n.input(1)?.to(DataType::F32))
        }),
    ),
    ("ThresholdedRelu", One(thresholded_relu)),
    ("Shrink", One(shrink)),
];

fn is_unsigned(x: Operand<'_>) -> bool {
    x.dtype()
        .integer_range()
        .is_some_and(|(least, _)| least == 0)
}

fn variadic<'b>(
    n: &Node<'_, 'b>,
    combine: fn(Operand<'b>, Operand<'b>) -> Result<Operand<'b>>,
) -> Result<Operand<'b>> {
    fold(n.all_inputs()?.into_iter().map(Ok), combine)
}

fn pow<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let (base, exponent) = (n.x()?, n.input(1)?);
    if exponent.dtype().is_float() && exponent.dtype() != base.dtype() {
        base.in_f32(|base| base.pow(exponent.to(DataType::F32)?))
    } else {
        base.pow(exponent.to(base.dtype())?)
    }
}

fn modulo<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let (a, b, truncates) = (n.x()?, n.input(1)?, n.flag("fmod", false)?);
    if !a.dtype().is_float() {
        let rest = (a - (a / b)? * b)?;
        return if truncates || is_unsigned(a) {
            Ok(rest)
        } else {
            with_sign_of_divisor(rest, b)
        };
    }
    a.in_f32(|a| {
        let b = b.to(DataType::F32)?;
        let (size, unit) = (a.abs()?, b.abs()?);
        let rest = (size - (size / unit)?.floor()? * unit)?;
        // The quotient may have been rounded up to a whole number.
        let rest = rest.lesser(a.scalar(0)?)?.select((rest + unit)?, rest)?;
        let rest = size.lesser(unit)?.select(a, (rest * a.sign())?)?;
        if truncates {
            return Ok(rest);
        }
        rest.equal(a.scalar(0)?)?
            .select((b.sign()? * 0.0)?, with_sign_of_divisor(rest, b)?)
    })
}

fn with_sign_of_divisor<'b>(rest: Operand<'b>, divisor: Operand<'b>) -> Result<Operand<'b>> {
    let zero = rest.scalar(0)?;
    let differs = rest.lesser(zero)?.logical_xor(divisor.lesser(zero)?)?;
    differs
        .logical_and(rest.not_equal(zero)?)?
        .select((rest + divisor)?, rest)
}

fn is_infinite<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let x = n.x()?;
    match (
        n.flag("detect_negative", true)?,
        n.flag("detect_positive", true)?,
    ) {
        (true, true) => x.is_infinite(),
        (true, false) => x.equal(x.scalar(f64::NEG_INFINITY)?),
        (false, true) => x.equal(x.scalar(f64::INFINITY)?),
        (false, false) => x.lesser(x),
    }
}

fn cast<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let element = n.optional_int("to")?.ok_or_else(|| missing("to"))?;
    convert(n, data_type(element)?, element == i64::from(BOOL))
}

fn cast_like<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    convert(n, n.input(1)?.dtype(), n.importer.is_boolean(n.input(1)?))
}

fn convert<'b>(n: &Node<'_, 'b>, dtype: DataType, to_boolean: bool) -> Result<Operand<'b>> {
    n.ignore(&["saturate", "round_mode"]);
    let mut x = n.x()?;
    let from_boolean = n.importer.is_boolean(x);
    if x.dtype() == dtype && from_boolean == to_boolean {
        return Ok(x);
    }
    // Four-bit integers are read and written only by quantization.
    let unit = |dtype, value, rank: usize| {
        n.builder()
            .constant(Array::scalar(dtype, value).reshape(&vec![1; rank.max(1)])?)
    };
    if x.dtype().bits() == 4 {
        x = x.dequantize_linear(
            unit(DataType::F32, 1, x.rank())?,
            unit(x.dtype(), 0, x.rank())?,
        )?;
    }
    if dtype.bits() == 4 {
        let whole = x.to(DataType::I32)?.to(DataType::F32)?;
        let least = dtype.integer_range().map_or(0.0, |(least, _)| least as f64);
        let wrapped = (whole - (((whole - least)? / 16.0)?.floor()? * 16.0))?;
        // Integers wrap. ONNX leaves a float out of range undefined, and its reference gives 0.
        let in_range = wrapped.equal(whole)?.select(whole, whole.scalar(0)?)?;
        return if x.dtype().is_float() {
            in_range
        } else {
            wrapped
        }
        .quantize_linear(unit(DataType::F32, 1, x.rank())?, unit(dtype, 0, x.rank())?);
    }
    if to_boolean {
        x.not_equal(x.scalar(0)?)
    } else {
        x.cast(dtype)
    }
}

fn clip<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let x = n.x()?;
    let bound = |slot, name, open: f64| match (n.optional_float(name)?, n.optional(slot)) {
        (None, Some(given)) => given.reshape([0; 0]).map(|scalar| (scalar, number(given))),
        (value, _) => x
            .scalar(value.unwrap_or(open))
            .map(|scalar| (scalar, number(scalar))),
    };
    match (
        bound(1, "min", f64::NEG_INFINITY)?,
        bound(2, "max", f64::INFINITY)?,
    ) {
        ((_, Some(min)), (_, Some(max))) if min.to_f64() < max.to_f64() => x.clamp(min, max),
        ((min, _), (max, _)) => x.max(min)?.min(max),
    }
}

fn number(scalar: Operand<'_>) -> Option<milane_graph::Number> {
    scalar
        .builder()
        .graph()
        .constant(scalar.value())?
        .numbers()
        .next()
}

fn dropout<'b>(n: &Node<'_, 'b>) -> Result<Vec<Operand<'b>>> {
    n.ignore(&["seed", "ratio"]);
    let is_training = n.optional(2).is_some() && n.constant(2)? != 0;
    require!(
        !is_training || n.reals(1)? == [0.0],
        "random dropout is not supported: export the model in eval mode"
    );
    let (x, one) = (n.x()?, n.builder().scalar(DataType::U8, 1)?);
    let kept = if n.opset < 10 {
        x.scalar(1)?
    } else {
        one.equal(one)?
    };
    Ok(vec![x, kept.expand(x.dims())?])
}

fn selu<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let (alpha, gamma) = (n.float("alpha", 1.673_263_2)?, n.float("gamma", 1.050_701)?);
    n.x()?.in_f32(|x| x.elu(alpha)? * gamma)
}

fn celu<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let alpha = n.float("alpha", 1.0)?;
    n.x()?.in_f32(|x| {
        x.greater(x.scalar(0)?)?
            .select(x, (super::functions::expm1((x / alpha)?)? * alpha)?)
    })
}

fn gelu<'b>(n: &Node<'_, 'b>, x: Operand<'b>) -> Result<Operand<'b>> {
    if n.choice("approximate", &["none", "tanh"])? == "none" {
        return x.gelu();
    }
    // `(1 + tanh(u)) / 2` is `sigmoid(2u)`, which keeps its precision below zero.
    let slope = 2.0 * (2.0 / PI).sqrt();
    x.in_f32(|x| x * (x * (x * x)?.linear(slope * 0.044715, slope))?.sigmoid())
}

fn swish<'b>(n: &Node<'_, 'b>, x: Operand<'b>) -> Result<Operand<'b>> {
    match n.float("alpha", 1.0)? {
        1.0 => x.silu(),
        alpha => x.in_f32(|x| x * (x * alpha)?.sigmoid()),
    }
}

fn thresholded_relu<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let x = n.x()?;
    x.greater(x.scalar(n.float("alpha", 1.0)?)?)?
        .select(x, x.scalar(0)?)
}

fn shrink<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let (bias, threshold) = (n.float("bias", 0.0)?, n.float("lambd", 0.5)?);
    n.x()?.in_f32(|x| {
        let upper = x
            .greater(x.scalar(threshold)?)?
            .select((x - bias)?, x.scalar(0)?)?;
        x.lesser(x.scalar(-threshold)?)?.select((x + bias)?, upper)
    })
}
