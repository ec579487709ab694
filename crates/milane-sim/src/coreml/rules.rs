//! What Core ML refuses, and the forms that it is known to crash on or to get wrong.

use std::collections::HashMap;

use milane_mil::{DType, Function, Op, Pool, Port, Unary, Value, Var, resolve_axis};

use crate::parse::model::{Described, Feature};
use crate::{Result, require};

const MAX_RANK: usize = 5;

/// Checks `function`, which is `described` at one of its sizes.
pub(super) fn check(function: &Function, described: &Described) -> Result<()> {
    check_ports("inputs", &function.inputs(), &described.inputs)?;
    check_ports("outputs", &function.outputs(), &described.outputs)?;
    check_ports("states", &function.states(), &described.states)?;
    for Port { name, ty, .. } in function.states() {
        require!(ty.dtype == DType::F16, "state '{name}' is not fp16");
    }
    let mut is_read = vec![false; function.values().len()];
    for value in function.values() {
        let Some(op) = value.op() else { continue };
        op.operands()
            .iter()
            .for_each(|var| is_read[var.index()] = true);
        check_op(function, value, op)
            .map_err(|why| format!("{} '{}': {why}", op.name(), value.name))?;
    }
    for Port { name, var, .. } in [function.inputs(), function.states()].concat() {
        require!(is_read[var.index()], "no op reads '{name}'");
    }
    Ok(())
}

fn check_ports(what: &str, ports: &[Port], features: &[Feature]) -> Result<()> {
    require!(
        ports.len() == features.len(),
        "the function has {} {what}, and its description {}",
        ports.len(),
        features.len()
    );
    let features: HashMap<_, _> = features.iter().map(|each| (&*each.name, each)).collect();
    for Port { name, ty, .. } in ports {
        require!(
            (1..=MAX_RANK).contains(&ty.rank()),
            "'{name}' must have rank 1 to {MAX_RANK}"
        );
        let describes = |feature: &&Feature| {
            let has_shape = feature.shapes.is_empty() || feature.shapes.contains(&ty.shape);
            feature.dtype == ty.dtype && has_shape
        };
        require!(
            features.get(name).is_some_and(describes),
            "the description does not have '{name}' as {ty}"
        );
    }
    Ok(())
}

fn check_op(function: &Function, value: &Value, op: &Op) -> Result<()> {
    let rank = |var: Var| function.value(var).ty.rank();
    let is_constant = |var: Var| function.value(var).op().is_some_and(Op::is_constant);
    require!(
        value.ty.rank() <= MAX_RANK && op.operands().into_iter().all(|var| rank(var) <= MAX_RANK),
        "Core ML stops at rank {MAX_RANK}"
    );
    match *op {
        Op::Unary {
            kind: Unary::Identity,
            x,
        } => {
            require!(
                !is_constant(x),
                "the identity of a constant fails to load (error -5)"
            );
        }
        Op::Conv { weight, bias, .. } => {
            require!(
                bias.is_none_or(is_constant),
                "a bias that is not constant is miscompiled"
            );
            require!(
                op.window()?.dilations == [1; 2] || is_fixed(function, weight),
                "dilation needs a constant weight"
            );
        }
        Op::ConvTranspose { bias, .. } => {
            let [top, bottom, left, right] = op.window()?.pad;
            require!(
                bias.is_none_or(is_constant),
                "a bias that is not constant is dropped"
            );
            require!(
                top == bottom && left == right,
                "uneven padding is miscompiled"
            );
        }
        Op::Pool {
            kind,
            x,
            exclude_padding_from_average,
            ..
        } => {
            require!(
                !is_padded(function, x),
                "a pad before a pool is fused, and loses its value"
            );
            let counts_padding =
                kind == Pool::Average && exclude_padding_from_average == Some(false);
            require!(
                !counts_padding || op.window()?.pad == [0; 4],
                "padding is miscounted"
            );
        }
        Op::LayerNorm { x, ref axes, .. } => {
            let axes = axes.iter().map(|&axis| resolve_axis(axis, rank(x)));
            let axes = axes.collect::<Result<Vec<_>>>()?;
            require!(
                axes.windows(2).all(|pair| pair[0] + 1 == pair[1]),
                "axes that are not sorted and adjacent crash Core ML"
            );
        }
        Op::Gather { x, indices, .. } => {
            require!(
                rank(indices) > 0 || rank(x) < MAX_RANK,
                "a scalar index crashes at rank 5"
            );
        }
        _ => {}
    }
    Ok(())
}

/// Whether `var` is a constant, perhaps rearranged.
fn is_fixed(function: &Function, mut var: Var) -> bool {
    while let Some(&(Op::Transpose { x, .. } | Op::Reshape { x, .. })) = function.value(var).op() {
        var = x;
    }
    function.value(var).op().is_some_and(Op::is_constant)
}

/// Whether `var` comes from a `pad`. Core ML sees through an `identity`.
fn is_padded(function: &Function, mut var: Var) -> bool {
    while let Some(&Op::Unary {
        kind: Unary::Identity,
        x,
    }) = function.value(var).op()
    {
        var = x;
    }
    matches!(function.value(var).op(), Some(Op::Pad { .. }))
}

/// Refuses what works only in a model that was compiled from a file.
pub(super) fn check_in_memory(function: &Function) -> Result<()> {
    for value in function.values() {
        if let Some(&Op::Gather { indices, .. }) = value.op() {
            require!(
                function.value(indices).ty.rank() > 0,
                "gather '{}': from memory, a scalar index gives a wrong shape",
                value.name
            );
        }
    }
    Ok(())
}
