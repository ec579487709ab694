//! The ops that must stay in float32.

use milane_graph::{
    DataType, Graph, Node, Op,
    ops::{Binary, Cast, Unary},
};

use super::{HALF_MAX, HALF_NORMAL, beyond_half, lone_value};

/// Losses, optimizers and their sums.
fn is_always_wide(op: &Op) -> bool {
    matches!(
        op,
        Op::CrossEntropy(_) | Op::CrossEntropyGrad(_) | Op::AdamW(_) | Op::Update(_)
    )
}

/// For each node, why it must compute in float32, if it must.
pub fn wide_nodes(graph: &Graph) -> Vec<Option<&'static str>> {
    let counts = counting_nodes(graph);
    let reason = |(node, counts): (&Node, bool)| {
        if node.op.is_source() {
            None
        } else if is_always_wide(&node.op) {
            Some("losses and updates keep their precision")
        } else if counts {
            Some("positions and indices are inexact in float16 above 2,048")
        } else if reads_unfit_constant(graph, node) {
            Some("it has a constant beyond float16's range")
        } else {
            None
        }
    };
    graph.nodes().iter().zip(counts).map(reason).collect()
}

fn reads_unfit_constant(graph: &Graph, node: &Node) -> bool {
    let scales = matches!(
        node.op,
        Op::Binary(Binary::Mul | Binary::Div) | Op::Dequantize(_) | Op::Quantize(_)
    );
    node.inputs()
        .filter_map(|value| graph.constant(value))
        .any(|array| {
            let overflows = |value: &f32| value.is_finite() && f64::from(value.abs()) > HALF_MAX;
            let is_tiny =
                lone_value(array).is_some_and(|value| value != 0.0 && value.abs() < HALF_NORMAL);
            (scales && is_tiny)
                || beyond_half(array).is_some_and(|values| values.iter().any(overflows))
        })
}

/// The nodes that lead from integers and constants alone to an angle or back to an integer, such
/// as those that make rotary tables from positions.
fn counting_nodes(graph: &Graph) -> Vec<bool> {
    let nodes = graph.nodes();
    let float_sources = |node: &'_ Node| {
        let floats = node
            .inputs()
            .filter(|&value| graph.ty(value).dtype.is_float());
        floats.map(|value| graph.source(value)).collect::<Vec<_>>()
    };
    let mut from_integers = Vec::with_capacity(nodes.len());
    for node in nodes {
        let is_port = matches!(node.op, Op::Input(_) | Op::State(_));
        from_integers.push(!is_port && float_sources(node).iter().all(|&id| from_integers[id]));
    }
    let mut counts = vec![false; nodes.len()];
    for (id, node) in nodes.iter().enumerate().rev() {
        counts[id] = from_integers[id] && (counts[id] || needs_every_digit(&node.op));
        if counts[id] {
            float_sources(node)
                .into_iter()
                .for_each(|source| counts[source] = true);
        }
    }
    counts
}

fn needs_every_digit(op: &Op) -> bool {
    match op {
        Op::Unary(unary) => matches!(
            unary,
            Unary::Sin | Unary::Cos | Unary::Tan | Unary::Floor | Unary::Ceil | Unary::RoundEven
        ),
        Op::Cast(Cast(dtype)) => matches!(dtype, DataType::I32 | DataType::I64),
        _ => false,
    }
}
