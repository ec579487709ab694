//! Ops that reshape, reorder, join and repeat.

use milane_graph::ops::Triangular;
use milane_graph::{Dim, Error, Operand, Result};

use super::Converter::One;
use super::Family;
use super::support::{Shaping, broadcast};
use crate::node::{Node, distinct_axes, fixed, missing};

pub(super) const OPS: Family = &[
    ("Reshape", One(reshape)),
    ("Unsqueeze", One(unsqueeze)),
    ("Squeeze", One(squeeze)),
    ("Flatten", One(flatten)),
    ("Transpose", One(transpose)),
    (
        "Concat",
        One(|n| {
            n.builder()
                .concat(n.all_inputs()?, n.axis(1, n.x()?.rank())?)
        }),
    ),
    ("Expand", One(expand)),
    ("Tile", One(tile)),
    ("Trilu", One(triangle)),
    ("DepthToSpace", One(depth_to_space)),
    ("SpaceToDepth", One(space_to_depth)),
];

fn reshape<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let (x, mut shape) = (n.x()?, n.sizes(1)?);
    let (old, keeps_zero) = (x.dims(), n.flag("allowzero", false)?);
    require!(
        shape.len() <= milane_graph::MAX_RANK,
        "rank {} is above the limit of 8",
        shape.len()
    );
    for (axis, dim) in shape
        .iter_mut()
        .enumerate()
        .filter(|(_, dim)| **dim == 0 && !keeps_zero)
    {
        let beyond = || {
            Error::Type(format!(
                "the 0 at axis {axis} has nothing to copy in {}",
                x.ty()
            ))
        };
        *dim = old.get(axis).ok_or_else(beyond)?.clone();
    }
    let open: Vec<_> = (0..shape.len())
        .filter(|&axis| shape[axis].value() == Some(-1))
        .collect();
    require!(open.len() <= 1, "the shape {shape:?} has more than one -1");
    if let [axis] = open[..] {
        shape[axis] = 1.into();
        let rest = Dim::product(&shape);
        require!(rest != 0, "the -1 is ambiguous beside a 0");
        shape[axis] = Dim::product(&old) / rest;
    }
    x.reshape(shape)
}

fn unsqueeze<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let (x, axes) = (n.x()?, n.list(1, "axes")?.ok_or_else(|| missing("axes"))?);
    require!(
        axes.len() <= milane_graph::MAX_RANK,
        "{} new axes are too many",
        axes.len()
    );
    let (mut shape, mut axes) = (x.dims(), distinct_axes(&axes, x.rank() + axes.len())?);
    axes.sort_unstable();
    axes.into_iter()
        .for_each(|axis| shape.insert(axis, 1.into()));
    x.reshape(shape)
}

fn squeeze<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let (x, mut kept) = (n.x()?, Vec::new());
    let axes = n.axes(1, x.rank())?;
    for (axis, dim) in x.dims().into_iter().enumerate() {
        match &axes {
            Some(axes) if axes.contains(&axis) => {
                require!(
                    dim.fixed().is_none_or(|len| len == 1),
                    "axis {axis} has length {dim}, not 1"
                );
            }
            None if fixed(&dim)? == 1 => {}
            _ => kept.push(dim),
        }
    }
    x.reshape(kept)
}

fn flatten<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let (x, dims) = (n.x()?, n.x()?.dims());
    let axis = if n.int("axis", 1)? == dims.len() as i64 {
        dims.len()
    } else {
        n.axis(1, dims.len())?
    };
    x.reshape([Dim::product(&dims[..axis]), Dim::product(&dims[axis..])])
}

fn transpose<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let x = n.x()?;
    match n.ints("perm")? {
        Some(axes) => x.transpose(distinct_axes(
            &axes.iter().map(Dim::from).collect::<Vec<_>>(),
            x.rank(),
        )?),
        None => x.transpose(x.axes().rev()),
    }
}

fn expand<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let (x, asked) = (n.x()?, n.sizes(1)?);
    let shape = broadcast(&x.dims(), &asked);
    let agrees = |(dim, asked): (&Dim, &Dim)| *asked == 1 || dim == asked;
    require!(
        shape.iter().rev().zip(asked.iter().rev()).all(agrees),
        "{} does not broadcast with {asked:?}",
        x.ty()
    );
    x.expand(shape)
}

fn tile<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let (mut x, counts) = (n.x()?, n.sizes(1)?);
    require!(
        counts.len() == x.rank(),
        "{} needs {} repeats, not {}",
        x.ty(),
        x.rank(),
        counts.len()
    );
    let positive = counts
        .iter()
        .map(|count| count.fixed().filter(|&count| count > 0));
    if let Some(counts) = positive.collect::<Option<Vec<_>>>() {
        return x.tile(counts);
    }
    for (axis, count) in counts.iter().enumerate().filter(|(_, count)| **count != 1) {
        let mut dims = x.dims();
        let (outer, inner) = (Dim::product(&dims[..axis]), Dim::product(&dims[axis..]));
        dims[axis] = &dims[axis] * count;
        x = x
            .reshape([&outer, &1.into(), &inner])?
            .expand([&outer, count, &inner])?
            .reshape(dims)?;
    }
    Ok(x)
}

fn triangle<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let diagonal = if n.optional(1).is_some() {
        n.constant(1)?
    } else {
        0
    };
    let diagonal = diagonal.clamp(i32::MIN.into(), i32::MAX.into()) as i32;
    n.x()?.triangular(Triangular {
        upper: n.flag("upper", true)?,
        diagonal,
    })
}

fn depth_to_space<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let (x, block) = (n.x()?, Dim::from(n.count("blocksize", None)?));
    let [_, channels, ..] = x.ranked::<4>()?;
    let depth = channels / (&block * &block);
    let (split, order) = match n.choice("mode", &["DCR", "CRD"])? {
        "DCR" => ([&block, &block, &depth], [0, 3, 4, 1, 5, 2]),
        _ => ([&depth, &block, &block], [0, 1, 4, 2, 5, 3]),
    };
    x.regroup(1..2, split)?
        .transpose(order)?
        .merge(4..6)?
        .merge(2..4)
}

fn space_to_depth<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let (x, block) = (n.x()?, Dim::from(n.count("blocksize", None)?));
    let [_, _, height, width] = x.ranked()?;
    let order = match n.choice("mode", &["DCR", "CRD"])? {
        "DCR" => [0, 3, 5, 1, 2, 4],
        _ => [0, 1, 3, 5, 2, 4],
    };
    x.regroup(
        2..4,
        [height / &block, block.clone(), width / &block, block],
    )?
    .transpose(order)?
    .merge(1..4)
}
