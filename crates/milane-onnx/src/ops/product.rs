//! Matrix products.

use milane_graph::ops::Gemm;
use milane_graph::{Operand, Result};

use super::Converter::One;
use super::Family;
use super::support::Shaping;
use crate::node::Node;

pub(super) const OPS: Family = &[
    ("MatMul", One(|n| matmul(n.x()?, n.input(1)?))),
    ("Gemm", One(gemm)),
    ("Einsum", One(super::einsum::einsum)),
];

/// As in NumPy, a vector is a row on the left and a column on the right.
pub(super) fn matmul<'b>(a: Operand<'b>, b: Operand<'b>) -> Result<Operand<'b>> {
    if b.rank() == 1 {
        let column = matmul(a, b.regroup(1..1, [1])?)?;
        return column.regroup(column.rank() - 1..column.rank(), [0; 0]);
    }
    if a.rank() == 1 {
        let row = matmul(a.regroup(0..0, [1])?, b)?;
        return row.regroup(row.rank() - 2..row.rank() - 1, [0; 0]);
    }
    if a.dtype().is_float() {
        return a.matmul(b);
    }
    // The graph multiplies only floats as matrices.
    let (rows, columns) = (a.dims_from(2)?.len(), b.dims_from(2)?.len());
    let terms = (a.regroup(rows..rows, [1])? * b.regroup(columns - 2..columns - 2, [1]))?;
    terms.reduce_sum([terms.rank() - 2], false)
}

fn gemm<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let options = Gemm {
        alpha: n.float("alpha", 1.0)?,
        beta: n.float("beta", 1.0)?,
        transpose_a: n.flag("transA", false)?,
        transpose_b: n.flag("transB", false)?,
    };
    let (a, b, c) = (
        n.x()?,
        n.input(1)?,
        n.optional(2).filter(|_| options.beta != 0.0),
    );
    if a.rank() == 2 {
        return a.gemm(b, c, options);
    }
    // From opset 29 on, `a` may have any rank.
    let last = a.dims_from(1)?.len() - 1;
    let swapped = (0..last.saturating_sub(1)).chain([last, last.saturating_sub(1)]);
    let a = if options.transpose_a && last > 0 {
        a.transpose(swapped)?
    } else {
        a
    };
    let rows = a.merge(0..last)?.gemm(
        b,
        None,
        Gemm {
            transpose_a: false,
            ..options
        },
    )?;
    let product = rows.regroup(0..1, &a.dims()[..last])?;
    c.map_or(Ok(product), |c| {
        product + (c.expand(product.dims())? * options.beta)
    })
}
