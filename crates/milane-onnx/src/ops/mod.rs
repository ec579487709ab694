//! A converter for each ONNX op, by family.

mod attention;
mod convolution;
mod einsum;
mod elementwise;
mod functions;
mod index;
mod movement;
mod norm;
mod pool;
mod product;
mod quantize;
mod recurrent;
mod reduce;
mod resize;
mod slice;
mod source;
mod support;
mod window;

use milane_graph::{Error, Operand, Result};

use crate::node::Node;

#[derive(Clone, Copy)]
enum Converter {
    One(for<'b> fn(&Node<'_, 'b>) -> Result<Operand<'b>>),
    Many(for<'b> fn(&Node<'_, 'b>) -> Result<Vec<Operand<'b>>>),
}

type Family = &'static [(&'static str, Converter)];

const FAMILIES: &[Family] = &[
    movement::OPS,
    source::OPS,
    elementwise::OPS,
    slice::OPS,
    index::OPS,
    product::OPS,
    norm::OPS,
    reduce::OPS,
    convolution::OPS,
    pool::OPS,
    functions::OPS,
    quantize::OPS,
    attention::OPS,
    resize::OPS,
    recurrent::OPS,
];

fn all() -> impl Iterator<Item = &'static (&'static str, Converter)> {
    FAMILIES.iter().copied().flatten()
}

/// The names of the standard ops that can be imported, in no particular order.
pub fn supported_ops() -> impl Iterator<Item = &'static str> {
    all().map(|(name, _)| *name).chain(["If"])
}

pub(crate) fn has(op_type: &str) -> bool {
    supported_ops().any(|name| name == op_type)
}

pub(crate) fn convert<'b>(node: &Node<'_, 'b>) -> Result<Vec<Operand<'b>>> {
    match all().find(|(name, _)| *name == node.op_type()) {
        Some((_, Converter::One(convert))) => Ok(vec![convert(node)?]),
        Some((_, Converter::Many(convert))) => convert(node),
        None => Err(Error::NotSupported("this op is not supported".into())),
    }
}
