//! Functions that WebNN lacks, spelled so that they stay accurate near zero and for large values.

use std::f64::consts::{FRAC_PI_2, LN_2};

use milane_graph::{Operand, Result};

use super::Converter::One;
use super::Family;
use super::support::Shaping;

pub(super) const OPS: Family = &[
    ("Expm1", One(|n| n.x()?.in_f32(expm1))),
    ("Log1p", One(|n| n.x()?.in_f32(log1p))),
    ("Sinh", One(|n| n.x()?.in_f32(|x| x.tanh()? * cosh(x)))),
    ("Cosh", One(|n| n.x()?.in_f32(cosh))),
    ("Asinh", One(|n| n.x()?.in_f32(asinh))),
    (
        "Acosh",
        One(|n| {
            n.x()?
                .in_f32(|x| asinh(((x - 1.0)?.sqrt()? * (x + 1.0)?.sqrt())?))
        }),
    ),
    (
        "Atanh",
        One(|n| n.x()?.in_f32(|x| (log1p(x)? - log1p(x.neg()?))? * 0.5)),
    ),
    ("Atan", One(|n| n.x()?.in_f32(atan))),
    (
        "Asin",
        One(|n| {
            n.x()?
                .in_f32(|x| atan((x / ((1.0 - x)? * (1.0 + x))?.sqrt())?))
        }),
    ),
    (
        "Acos",
        One(|n| {
            n.x()?
                .in_f32(|x| atan(((1.0 - x)? / (1.0 + x))?.sqrt()?)? * 2.0)
        }),
    ),
];

pub(super) fn expm1(x: Operand<'_>) -> Result<Operand<'_>> {
    let (power, is_tiny) = (x.exp()?, x.abs()?.lesser(x.scalar(1e-8)?)?);
    is_tiny.select(x, ((x * 0.5)?.tanh()? * (power + 1.0))?)
}

/// The quotient undoes the rounding of `1 + x`.
pub(super) fn log1p(x: Operand<'_>) -> Result<Operand<'_>> {
    let sum = (x + 1.0)?;
    let is_exact = sum
        .equal(x.scalar(1)?)?
        .logical_or(x.equal(x.scalar(f64::INFINITY)?)?)?;
    is_exact.select(x, (sum.log()? * (x / (sum - 1.0)))?)
}

/// The exponential is taken in two halves, since it overflows before its half does.
fn cosh(x: Operand<'_>) -> Result<Operand<'_>> {
    let root = (x.abs()? * 0.5)?.exp()?;
    let half = ((root * 0.5)? * root)?;
    half + 0.25 / half
}

fn asinh(x: Operand<'_>) -> Result<Operand<'_>> {
    let (size, square) = (x.abs()?, (x * x)?);
    let near = log1p((size + square / ((square + 1.0)?.sqrt()? + 1.0))?)?;
    x.sign()?
        * size
            .greater(x.scalar(1e9)?)?
            .select((size.log()? + LN_2)?, near)
}

/// Abramowitz and Stegun's polynomial 4.4.49, within 2e-8 on -1..=1.
fn atan(x: Operand<'_>) -> Result<Operand<'_>> {
    const COEFFICIENTS: [f64; 9] = [
        0.0028662257,
        -0.0161657367,
        0.0429096138,
        -0.0752896400,
        0.1065626393,
        -0.1420889944,
        0.1999355085,
        -0.3333314528,
        1.0,
    ];
    let is_large = x.abs()?.greater(x.scalar(1)?)?;
    let reduced = is_large.select(x.reciprocal()?, x)?;
    let square = (reduced * reduced)?;
    let mut sum = x.scalar(COEFFICIENTS[0])?;
    for &coefficient in &COEFFICIENTS[1..] {
        sum = ((sum * square)? + coefficient)?;
    }
    let angle = (reduced * sum)?;
    is_large.select((x.sign()? * FRAC_PI_2 - angle)?, angle)
}
