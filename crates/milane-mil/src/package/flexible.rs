//! One function with flexible shapes, from static ones.
//!
//! An extent that differs between the sizes becomes unknown, and an op that names such an extent
//! gets MIL's -1, "whatever is left". The result is exact at every size, since each was compared.

use std::collections::HashMap;

use crate::error::require;
use crate::listing::{Declared, Listing};
use crate::{Definition, Function, Op, Result, Value};

/// Core ML's limit on enumerated shapes.
const MAX_SIZES: usize = 128;

pub(super) fn merge(sizes: &[Function]) -> Result<Listing> {
    let count = sizes.len();
    require!(
        (1..=MAX_SIZES).contains(&count),
        "a flexible function takes 1 to {MAX_SIZES} sizes, not {count}"
    );
    let mut merged = sizes[0].clone();
    let alike = |f: &Function| f.values.len() == merged.values.len() && f.outputs == merged.outputs;
    require!(
        sizes.iter().all(alike),
        "the number of ops depends on the size"
    );

    let mut types = HashMap::new();
    for (index, value) in merged.values.iter_mut().enumerate() {
        let all: Vec<_> = sizes
            .iter()
            .map(|function| &function.values[index])
            .collect();
        let extents = common_extents(&all)?;
        let mut loosened = sizes
            .iter()
            .map(|function| loosen(function, index, &extents));
        value.definition = loosened.next().unwrap_or(Definition::Input);
        let op = value.op().map_or("port", Op::name);
        require!(
            loosened.all(|other| other == value.definition),
            "{op} '{}' depends on the size",
            value.name
        );
        types.insert(
            value.name.clone(),
            Declared::Tensor(value.ty.dtype, extents),
        );
    }

    let mut listing = Listing::from(&merged);
    let inputs = listing.inputs.iter_mut().map(|(name, ty)| (&*name, ty));
    let results = listing
        .statements
        .iter_mut()
        .filter_map(|s| Some((&s.name, s.ty.as_mut()?)));
    for (name, ty) in inputs
        .chain(results)
        .filter(|(_, ty)| matches!(ty, Declared::Tensor(..)))
    {
        if let Some(flexible) = types.remove(name) {
            *ty = flexible;
        }
    }
    Ok(listing)
}

fn common_extents(all: &[&Value]) -> Result<Vec<Option<usize>>> {
    let Value { name, ty, .. } = all[0];
    let alike = |v: &&Value| v.name == *name && v.ty.dtype == ty.dtype && v.ty.rank() == ty.rank();
    require!(
        all.iter().all(alike),
        "the type of '{name}' depends on the size"
    );
    let is_fixed = |axis: usize| {
        all.iter()
            .all(|value| value.ty.shape[axis] == ty.shape[axis])
    };
    Ok((0..ty.rank())
        .map(|axis| is_fixed(axis).then_some(ty.shape[axis]))
        .collect())
}

/// The definition of a value, with no mention of its flexible extents where MIL allows that.
fn loosen(function: &Function, index: usize, extents: &[Option<usize>]) -> Definition {
    let flexible: Vec<_> = (0..extents.len())
        .filter(|&axis| extents[axis].is_none())
        .collect();
    let mut definition = function.values[index].definition.clone();
    match &mut definition {
        Definition::Op(Op::Reshape { shape, .. }) if flexible.len() == 1 => shape[flexible[0]] = -1,
        Definition::Op(Op::SliceBySize { x, begin, size }) => {
            for axis in flexible {
                if (begin[axis] + size[axis]) as usize == function.value(*x).ty.shape[axis] {
                    size[axis] = -1;
                }
            }
        }
        _ => {}
    }
    definition
}
