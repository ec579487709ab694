//! Ops that cut or extend axes.

use milane_graph::ops::{Pad, PadMode};
use milane_graph::{Dim, MAX_ELEMENTS, Operand, Result};

use super::Converter::{Many, One};
use super::Family;
use super::support::{Shaping, check_table, vector};
use crate::node::{Node, fixed, missing, value};

pub(super) const OPS: Family = &[
    ("Slice", One(slice)),
    ("Split", Many(split)),
    ("Pad", One(pad)),
];

fn slice<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let mut x = n.x()?;
    let starts = n.list(1, "starts")?.ok_or_else(|| missing("starts"))?;
    let ends = n.list(2, "ends")?.ok_or_else(|| missing("ends"))?;
    let axes = n
        .axes(3, x.rank())?
        .unwrap_or_else(|| x.axes().take(starts.len()).collect());
    let steps = n
        .list(4, "steps")?
        .unwrap_or_else(|| vec![1.into(); starts.len()]);
    require!(
        [ends.len(), axes.len(), steps.len()] == [starts.len(); 3],
        "starts, ends, axes and steps must be equally long, and no longer than the rank"
    );
    for (at, &axis) in axes.iter().enumerate() {
        let (len, step) = (&x.dims()[axis], value(&steps[at])?);
        require!(step != 0, "a step is 0");
        let stride = step.unsigned_abs().min(MAX_ELEMENTS as u64) as usize;
        let place = |index, least: i64, most: &Dim| position(index, len, &least.into(), most);
        let (start, end) = if step > 0 {
            (place(&starts[at], 0, len)?, place(&ends[at], 0, len)?)
        } else {
            x = x.reverse([axis])?;
            let last = len - 1;
            (
                &last - place(&starts[at], 0, &last)?,
                &last - place(&ends[at], -1, &last)?,
            )
        };
        let size = end - &start;
        let is_empty = *len == 0 || size.range().1 <= 0;
        x = if is_empty {
            x.stride_axis(axis, 0, 0, 1)?
        } else {
            x.stride_axis(axis, start, size, stride)?
        };
    }
    Ok(x)
}

/// An index as a position in `least..=most`. One that depends on a named dimension is not clamped,
/// so that `x[:length]` keeps the name; binding then refuses sizes at which it would need to be.
fn position(index: &Dim, len: &Dim, least: &Dim, most: &Dim) -> Result<Dim> {
    let far = MAX_ELEMENTS as i64;
    Ok(match (index.value(), len.value()) {
        (Some(index), _) if index >= far => most.clone(),
        (Some(index), _) if index <= -far => least.clone(),
        (Some(index @ 0..), _) => most.least(index),
        (Some(index), Some(len)) => least.greatest(len + index),
        _ if index.range().0 >= 0 => index.clone(),
        _ if index.range().1 <= 0 => len + index,
        // `length - 1` and the like: binding refuses a negative one.
        _ if index.range().0 > -far => index.clone(),
        _ => value(index)?.into(),
    })
}

fn split<'b>(n: &Node<'_, 'b>) -> Result<Vec<Operand<'b>>> {
    let x = n.x()?;
    let (axis, count) = (
        n.axis(0, x.rank())?,
        n.count("num_outputs", Some(n.output_count()))?,
    );
    require!(
        count == n.output_count() && count > 0,
        "it has {} outputs, not {count}",
        n.output_count()
    );
    let len = &x.dims()[axis];
    let sizes = n.list(1, "split")?.unwrap_or_else(|| {
        let mut sizes = vec![len.div_ceil(count); count];
        sizes[count - 1] = len - &sizes[0] * (count - 1);
        sizes
    });
    x.split(sizes, axis)
}

fn pad<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let mut x = n.x()?;
    let widths = n.list(1, "pads")?.ok_or_else(|| missing("pads"))?;
    let axes = n.axes(3, x.rank())?.unwrap_or_else(|| x.axes().collect());
    require!(
        widths.len() == 2 * axes.len(),
        "{} axes need {} pads",
        axes.len(),
        2 * axes.len()
    );
    let mode = n.choice("mode", &["constant", "edge", "reflect", "wrap"])?;
    let [mut beginning, mut ending] = [(); 2].map(|()| vec![Dim::from(0); x.rank()]);
    for (at, &axis) in axes.iter().enumerate() {
        let [before, after] = [&widths[at], &widths[at + axes.len()]];
        // A negative pad cuts, and what it cannot take from the axis comes off the other border.
        let whole = &x.dims()[axis];
        let cut = |width: &Dim| Dim::from(0) - width.value().unwrap_or(0).min(0);
        let (head, tail) = (cut(before), cut(after));
        let excess = Dim::from((&head + &tail - whole).value().unwrap_or(0).max(0));
        let len = whole - &head - &tail + &excess;
        x = x.stride_axis(axis, if len == 0 { &len } else { &head }, &len, 1)?;
        let (before, after) = (before + head, after + tail);
        let (before, after) = if after == 0 {
            (before - excess, after)
        } else {
            (before, after - excess)
        };
        let is_short = !(before.may_be_at_most(&len - 1) && after.may_be_at_most(&len - 1));
        if before == 0 && after == 0 {
        } else if mode == "wrap" || (mode == "reflect" && is_short) {
            x = periodic(
                x,
                axis,
                [fixed(&before)?, fixed(&after)?],
                mode == "reflect",
            )?;
        } else {
            (beginning[axis], ending[axis]) = (before, after);
        }
    }
    let given = n.optional(2).filter(|value| value.ty().count() > 0);
    let fill = n.float("value", 0.0)?;
    let pad = |x: Operand<'b>, mode| {
        x.pad(Pad {
            beginning: beginning.clone(),
            ending: ending.clone(),
            mode,
        })
    };
    match (mode, given) {
        ("constant", None) => pad(x, PadMode::Constant(fill.into())),
        ("constant", Some(given)) => {
            let known = n
                .builder()
                .graph()
                .constant(given.value())
                .and_then(|data| data.numbers().next());
            if let Some(number) = known {
                return pad(x, PadMode::Constant(number));
            }
            let inside = n
                .builder()
                .scalar(milane_graph::DataType::U8, 1)?
                .expand(x.dims())?;
            pad(inside, PadMode::default())?
                .select(pad(x, PadMode::default())?, given.reshape([0; 0])?)
        }
        ("reflect", _) => pad(x, PadMode::Reflection),
        _ => pad(x, PadMode::Edge),
    }
}

/// Extends an axis by repeating it, or it and its mirror image.
fn periodic(
    x: Operand<'_>,
    axis: usize,
    [before, after]: [usize; 2],
    mirrors: bool,
) -> Result<Operand<'_>> {
    let len = fixed(&x.dims()[axis])? as i64;
    require!(
        len > 0,
        "axis {axis} is empty, so nothing can fill its border"
    );
    check_table([before.saturating_add(after).saturating_add(len as usize)])?;
    let period = if mirrors { (2 * len - 2).max(1) } else { len };
    let source = |at: i64| match at.rem_euclid(period) {
        at if at < len => at as i32,
        at => (period - at) as i32,
    };
    x.gather(
        vector(
            x.builder(),
            (-(before as i64)..len + after as i64).map(source).collect(),
        )?,
        axis,
    )
}
