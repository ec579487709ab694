//! Reading and writing by index.

use milane_graph::ops::{ScatterElements, ScatterNd};
use milane_graph::{DataType, Dim, Operand, Result};

use super::Converter::One;
use super::Family;
use super::reduce::extreme_value;
use super::support::{Shaping, check_table, iota};
use crate::node::Node;

pub(super) const OPS: Family = &[
    (
        "Gather",
        One(|n| n.x()?.gather(n.input(1)?, n.axis(0, n.x()?.rank())?)),
    ),
    (
        "GatherElements",
        One(|n| gather_elements(n.x()?, n.input(1)?, n.axis(0, n.x()?.rank())?)),
    ),
    ("GatherND", One(gather_nd)),
    ("Scatter", One(scatter_elements)),
    ("ScatterElements", One(scatter_elements)),
    ("ScatterND", One(scatter_nd)),
    ("OneHot", One(one_hot)),
];

/// ONNX lets the indices be shorter than the data along the other axes; WebNN does not.
fn gather_elements<'b>(x: Operand<'b>, indices: Operand<'b>, axis: usize) -> Result<Operand<'b>> {
    let mut corner = indices.dims_from(axis + 1)?;
    corner[axis] = x.dims()[axis].clone();
    let x = if corner == x.dims() {
        x
    } else {
        x.slice(vec![0; x.rank()], corner)?
    };
    x.gather_elements(indices, axis)
}

/// Leading batch axes become one more index.
fn gather_nd<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let (x, indices, batch_axes) = (n.x()?, n.input(1)?, n.int("batch_dims", 0)?);
    if batch_axes == 0 {
        return x.gather_nd(indices);
    }
    let (batch_axes, last) = (
        crate::node::axis(batch_axes, indices.rank())?,
        indices.rank() - 1,
    );
    let mut shape = indices.dims();
    shape[last] = 1.into();
    let batch = &shape[..batch_axes];
    let rows = iota(n.builder(), &Dim::product(batch))?.to(indices.dtype())?;
    let rows = rows.reshape(
        batch
            .iter()
            .cloned()
            .chain(vec![1.into(); shape.len() - batch_axes]),
    )?;
    x.merge(0..batch_axes)?
        .gather_nd(n.builder().concat([rows.expand(shape)?, indices], last)?)
}

const REDUCTIONS: &[&str] = &["none", "add", "mul", "max", "min", "mean"];

fn scatter_elements<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let (x, indices, updates) = (n.x()?, n.input(1)?, n.input(2)?);
    let (axis, reduction) = (n.axis(0, x.rank())?, n.choice("reduction", REDUCTIONS)?);
    let (dims, index_dims) = (x.dims(), indices.dims());
    let is_whole = dims.len() == index_dims.len()
        && x.axes().all(|it| it == axis || dims[it] == index_dims[it]);
    if is_whole && matches!(reduction, "none" | "add") {
        return n.builder().apply(
            ScatterElements {
                axis,
                add: reduction == "add",
            },
            [x, indices, updates],
        );
    }
    scatter_flat(
        x,
        gather_elements(places(x)?, indices, axis)?,
        updates,
        reduction,
    )
}

fn scatter_nd<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let (x, indices, updates) = (n.x()?, n.input(1)?, n.input(2)?);
    match n.choice("reduction", REDUCTIONS)? {
        reduction @ ("none" | "add") => n.builder().apply(
            ScatterNd {
                add: reduction == "add",
            },
            [x, indices, updates],
        ),
        reduction => scatter_flat(x, places(x)?.gather_nd(indices)?, updates, reduction),
    }
}

/// Each element's position in row-major order.
fn places(x: Operand<'_>) -> Result<Operand<'_>> {
    iota(x.builder(), &Dim::product(&x.dims()))?.reshape(x.dims())
}

/// No graph op scatters a product or an extreme, so those compare every element with every update.
fn scatter_flat<'b>(
    x: Operand<'b>,
    targets: Operand<'b>,
    updates: Operand<'b>,
    reduction: &str,
) -> Result<Operand<'b>> {
    let flat = |it: Operand<'b>| it.merge(it.axes());
    let (old, targets, updates) = (flat(x)?, flat(targets)?, flat(updates)?);
    let each = |neutral| {
        check_table([old.ty().count(), updates.ty().count()])?;
        places(old)?
            .lying_along(0, 2)?
            .equal(targets)?
            .select(updates, neutral)
    };
    let new = match reduction {
        "mul" => old * each(x.scalar(1)?)?.reduce_product([1], false),
        "max" => old.max(each(extreme_value(x, false)?)?.reduce_max([1], false)?),
        "min" => old.min(each(extreme_value(x, true)?)?.reduce_min([1], false)?),
        "mean" => {
            let add = |to, what| {
                x.builder()
                    .apply(ScatterElements { axis: 0, add: true }, [to, targets, what])
            };
            let wide = if x.dtype().is_float() {
                DataType::F32
            } else {
                DataType::I64
            };
            let (old, updates) = (old.to(wide)?, updates.to(wide)?);
            let ones = |like: Operand<'b>| x.builder().full(&like.ty(), 1);
            let (sums, counts) = (add(old, updates)?, add(ones(old)?, ones(updates)?)?);
            let mean = (sums / counts)?;
            if wide.is_float() {
                mean.to(x.dtype())
            } else {
                // Rounded down, not toward zero.
                (mean - (mean * counts)?.greater(sums)?.cast(wide))?.to(x.dtype())
            }
        }
        _ => x.builder().apply(
            ScatterElements {
                axis: 0,
                add: reduction == "add",
            },
            [old, targets, updates],
        ),
    };
    new?.reshape(x.dims())
}

fn one_hot<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let (indices, depth, values) = (n.x()?.to(DataType::I64)?, n.size(1)?, n.input(2)?);
    let (rank, zero) = (indices.rank() + 1, indices.scalar(0)?);
    let axis = n.axis(-1, rank)?;
    let indices = indices
        .lesser(zero)?
        .select((indices + indices.length_scalar(depth.clone()))?, indices)?;
    let classes = iota(n.builder(), &depth)?
        .to(DataType::I64)?
        .lying_along(axis, rank)?;
    let value = |at: usize| values.narrow(0, at, 1)?.reshape([0; 0]);
    indices
        .regroup(axis..axis, [1])?
        .equal(classes)?
        .select(value(1)?, value(0)?)
}
