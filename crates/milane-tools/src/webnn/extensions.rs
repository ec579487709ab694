//! The calls that milane adds to WebNN's.

use milane::ops::{Attention, CrossEntropy, RmsNorm, Rope, SwiGlu};
use milane::{Builder, Op, Operand, Update};

use super::arguments::{Arguments, Refusal, Result};

/// `None` if `name` is none of them.
pub(super) fn extension<'b>(
    builder: &'b Builder,
    name: &str,
    with: &Arguments<'_, 'b>,
) -> Result<Option<Vec<Operand<'b>>>> {
    let (op, operands, optional): (Op, usize, &[&str]) = match name {
        "shape" => return Ok(Some(vec![with.operand("input")?.shape()?])),
        "update" => (with.required::<Update>("how")?.into(), 2, &["rows"]),
        "rmsNorm" => (
            RmsNorm {
                epsilon: with.required("epsilon")?,
            }
            .into(),
            2,
            &[],
        ),
        "rope" => (Rope { inverse: false }.into(), 3, &[]),
        "swiglu" => (SwiGlu.into(), 2, &[]),
        "attention" => (
            attention(with)?.into(),
            3,
            &["positions", "segments", "bias"],
        ),
        "crossEntropy" => (CrossEntropy.into(), 4, &[]),
        _ => return Ok(None),
    };
    Ok(Some(builder.op(op, &with.slots(operands, optional)?)?))
}

fn attention(with: &Arguments<'_, '_>) -> Result<Attention> {
    let width = with
        .operand("input")?
        .dims()
        .last()
        .and_then(|dim| dim.fixed());
    let scale = with
        .optional("scale")?
        .or(width.map(|width| (width as f64).sqrt().recip()));
    Ok(Attention {
        scale: scale.ok_or_else(|| Refusal::IllTyped("scale is missing".into()))?,
        causal: with.or("causal", false)?,
    })
}
