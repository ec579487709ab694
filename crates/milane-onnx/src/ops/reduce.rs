//! Reductions, scans and selections along axes.

use milane_graph::ops::{ArgExtreme, CumulativeSum, Reduce, Reduction};
use milane_graph::{DataType, Dim, Operand, Result};

use super::Converter::{Many, One};
use super::Family;
use super::support::{Shaping, iota};
use crate::node::{Node, axis, fixed};

pub(super) const OPS: Family = &[
    ("ReduceMean", One(|n| reduce(n, Reduction::Mean))),
    ("ReduceSum", One(|n| reduce(n, Reduction::Sum))),
    ("ReduceSumSquare", One(|n| reduce(n, Reduction::SumSquare))),
    ("ReduceProd", One(|n| reduce(n, Reduction::Product))),
    ("ReduceMax", One(|n| reduce(n, Reduction::Max))),
    ("ReduceMin", One(|n| reduce(n, Reduction::Min))),
    ("ReduceL1", One(|n| reduce(n, Reduction::L1))),
    ("ReduceL2", One(|n| reduce(n, Reduction::L2))),
    ("ReduceLogSum", One(|n| reduce(n, Reduction::LogSum))),
    ("ReduceLogSumExp", One(|n| reduce(n, Reduction::LogSumExp))),
    ("ArgMax", One(|n| arg_extreme(n, true))),
    ("ArgMin", One(|n| arg_extreme(n, false))),
    ("CumSum", One(cumulative_sum)),
    ("Softmax", One(|n| along_rows(n, Operand::softmax))),
    ("LogSoftmax", One(|n| along_rows(n, log_softmax))),
    ("Hardmax", One(|n| along_rows(n, hardmax))),
    ("TopK", Many(top_k)),
];

/// Each of `TopK`'s results takes one pass over the input.
const MAX_K: usize = 4096;

/// The greatest or least value of `x`'s type.
pub(super) fn extreme_value(x: Operand<'_>, greatest: bool) -> Result<Operand<'_>> {
    x.scalar(if greatest {
        f64::INFINITY
    } else {
        f64::NEG_INFINITY
    })
}

fn reduce<'b>(n: &Node<'_, 'b>, kind: Reduction) -> Result<Operand<'b>> {
    let x = n.x()?;
    let (keep_dimensions, skips) = (
        n.flag("keepdims", true)?,
        n.flag("noop_with_empty_axes", false)?,
    );
    let mut axes = n.axes(1, x.rank())?.unwrap_or_default();
    if axes.is_empty() && !skips {
        axes = x.axes().collect();
    }
    let count = Dim::product(
        axes.iter()
            .map(|&axis| x.dims().swap_remove(axis))
            .collect::<Vec<_>>()
            .iter(),
    );
    let apply = |x, kind| {
        n.builder().apply(
            Reduce {
                kind,
                axes: axes.clone(),
                keep_dimensions,
            },
            [x],
        )
    };
    match kind {
        // The least of no truth values is true, which is 1 and not 255.
        Reduction::Min if n.importer.is_boolean(x) => apply(x, kind)?.not_equal(x.scalar(0)?),
        Reduction::Mean if !x.dtype().is_float() => {
            apply(x, Reduction::Sum)? / x.length_scalar(count)
        }
        Reduction::L2 | Reduction::LogSum | Reduction::LogSumExp if !x.dtype().is_float() => {
            x.in_f32(|x| apply(x, kind))
        }
        _ => apply(x, kind),
    }
}

fn arg_extreme<'b>(n: &Node<'_, 'b>, greatest: bool) -> Result<Operand<'b>> {
    let (x, keep_dimensions) = (n.x()?, n.flag("keepdims", true)?);
    let axis = n.axis(0, x.rank())?;
    let op = ArgExtreme {
        greatest,
        axis,
        keep_dimensions,
        output_type: DataType::I64,
    };
    if !n.flag("select_last_index", false)? {
        return n.builder().apply(op, [x]);
    }
    let from_end = n.builder().apply(op, [x.reverse([axis])?])?;
    from_end.length_scalar(&x.dims()[axis] - 1)? - from_end
}

fn cumulative_sum<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    n.x()?.cumulative_sum(CumulativeSum {
        axis: axis(n.constant(1)?, n.x()?.rank())?,
        exclusive: n.flag("exclusive", false)?,
        reversed: n.flag("reverse", false)?,
    })
}

/// Before opset 13, the softmax family treats all axes from `axis` on as one.
fn along_rows<'b>(
    n: &Node<'_, 'b>,
    op: fn(Operand<'b>, usize) -> Result<Operand<'b>>,
) -> Result<Operand<'b>> {
    let x = n.x()?;
    let axis = n.axis(if n.opset < 13 { 1 } else { -1 }, x.rank())?;
    if n.opset >= 13 || axis + 1 == x.rank() {
        return op(x, axis);
    }
    op(x.merge(axis..x.rank())?, axis)?.reshape(x.dims())
}

fn log_softmax(x: Operand<'_>, axis: usize) -> Result<Operand<'_>> {
    x.in_f32(|x| {
        let shifted = (x - x.reduce_max([axis], true))?;
        // The greatest element's 1 is kept out of the sum, so that a result near 0 is exact.
        let is_greatest = shifted.equal(x.scalar(0)?)?;
        let ties = (is_greatest.cast(DataType::F32)?.reduce_sum([axis], true)? - 1.0)?;
        let rest = is_greatest
            .select(x.scalar(0)?, shifted.exp()?)?
            .reduce_sum([axis], true)?;
        shifted - super::functions::log1p((rest + ties)?)
    })
}

fn positions(x: Operand<'_>, axis: usize) -> Result<Operand<'_>> {
    iota(x.builder(), &x.dims()[axis])?.lying_along(axis, x.rank())
}

fn hardmax(x: Operand<'_>, axis: usize) -> Result<Operand<'_>> {
    x.arg_max(axis, true, DataType::I32)?
        .equal(positions(x, axis)?)?
        .cast(x.dtype())
}

/// Takes the first best element that is left, `k` times.
fn top_k<'b>(n: &Node<'_, 'b>) -> Result<Vec<Operand<'b>>> {
    n.ignore(&["sorted"]);
    let (x, k, largest) = (n.x()?, fixed(&n.size(1)?)?, n.flag("largest", true)?);
    let axis = n.axis(-1, x.rank())?;
    let len = &x.dims()[axis];
    require!(
        Dim::from(k).may_be_at_most(len),
        "k is {k}, but the axis has {len} elements"
    );
    require!(k <= MAX_K, "k is {k}, above the limit of {MAX_K}");
    let (positions, worst) = (positions(x, axis)?, extreme_value(x, !largest)?);
    // NaN ranks above every number.
    let ranks = if x.dtype().is_float() {
        x.is_nan()?.select(extreme_value(x, true)?, x)?
    } else {
        x
    };
    let mut is_left = n.builder().scalar(DataType::U8, 1)?;
    let mut picks = vec![
        x.narrow(axis, 0, k)?
            .narrow(axis, 0, 0)?
            .cast(DataType::I32)?,
    ];
    for _ in 0..k {
        let left = is_left.select(ranks, worst)?;
        let best = if largest {
            left.reduce_max([axis], true)?
        } else {
            left.reduce_min([axis], true)?
        };
        let pick = ranks
            .equal(best)?
            .logical_and(is_left)?
            .arg_max(axis, true, DataType::I32)?;
        is_left = is_left.logical_and(pick.not_equal(positions)?)?;
        picks.push(pick);
    }
    let indices = n.builder().concat(picks.split_off(k.min(1)), axis)?;
    Ok(vec![
        x.gather_elements(indices, axis)?,
        indices.cast(DataType::I64)?,
    ])
}
