//! Linear quantization by blocks, or with 4 or 32 bits. The rest is decomposed, and so joins chains.

use milane_graph::{Graph, Node, Number, Op};
use milane_kernels::{Binary, ChainBuilder, Element, Unary, Value as Lane, View};

use super::elementwise::clamp;
use crate::plan::Planner;

pub(super) fn has_step(graph: &Graph, node: &Node) -> bool {
    let [x, scale, zero_point] = [0, 1, 2].map(|slot| graph.ty(node.input(slot)));
    zero_point.dtype.bits() != 8
        || x.shape
            .iter()
            .zip(&scale.shape)
            .any(|(size, blocks)| blocks != size && *blocks != 1)
}

pub(super) fn lower(plan: &mut Planner<'_>, node: &Node) {
    // Each axis becomes two: the blocks, and the elements of one.
    let (shape, blocks) = (plan.shape(node.input(0)), plan.shape(node.input(1)));
    let split: Vec<usize> = shape
        .iter()
        .zip(&blocks)
        .flat_map(|(size, &blocks)| [blocks, size / blocks])
        .collect();
    let by_block = View::broadcast(
        &blocks
            .iter()
            .flat_map(|&blocks| [blocks, 1])
            .collect::<Vec<_>>(),
        &split,
    );
    let mut builder = ChainBuilder::new(&split);
    // Nibbles are unpacked before the chain reads them, and packed when a port does.
    let addressable = |element: Element| {
        if element.bits() == 4 {
            Element::I8
        } else {
            element
        }
    };
    let elements = [0, 1, 2].map(|slot| addressable(plan.element(node.input(slot))));
    let reads = [0, 1, 2].map(|slot| plan.read_as(node.input(slot), elements[slot]));
    let operands = [0, 1, 2].map(|slot| {
        builder.input(
            slot,
            elements[slot],
            if slot == 0 {
                View::dense(&split)
            } else {
                by_block.clone()
            },
        )
    });

    let exact = if elements[2].bits() == 32 {
        Element::I64
    } else {
        Element::F32
    };
    let result = match (&node.op, plan.graph.ty(node.output()).dtype.integer_range()) {
        (Op::Quantize(_), Some(range)) => quantize(&mut builder, operands, exact, range),
        _ => dequantize(&mut builder, operands, exact),
    };
    let result = builder.cast(result, addressable(plan.element(node.output())));
    let (target, chain) = (
        plan.write_as(node.output(), result.element()),
        builder.finish(&[result]),
    );
    plan.step_many(&reads, &[target], move |pool, reads, writes| {
        chain.run(pool, reads, writes)
    });
}

/// `exact` is a type that holds every quantized value, and the difference of any two.
fn quantize(
    builder: &mut ChainBuilder,
    [x, scale, zero_point]: [Lane; 3],
    exact: Element,
    (least, most): (i128, i128),
) -> Lane {
    const FAR: f32 = 1e12;
    let [x, scale] = [x, scale].map(|lane| builder.cast(lane, Element::F32));
    let steps = builder.binary(Binary::Div, x, scale);
    let steps = builder.unary(Unary::RoundEven, steps);
    let steps = builder.unary(
        Unary::Clamp {
            min: -FAR,
            max: FAR,
        },
        steps,
    );
    let [steps, zero_point] = [steps, zero_point].map(|lane| builder.cast(lane, exact));
    let level = builder.binary(Binary::Add, steps, zero_point);
    clamp(builder, level, (Number::Int(least), Number::Int(most)))
}

fn dequantize(
    builder: &mut ChainBuilder,
    [x, scale, zero_point]: [Lane; 3],
    exact: Element,
) -> Lane {
    let [x, zero_point] = [x, zero_point].map(|lane| builder.cast(lane, exact));
    let steps = builder.binary(Binary::Sub, x, zero_point);
    let [steps, scale] = [steps, scale].map(|lane| builder.cast(lane, Element::F32));
    builder.binary(Binary::Mul, steps, scale)
}
