//! Which nodes Core ML computes exactly.
//!
//! Core ML has no integer wider than int32, and may pass any integer through float32. So a node
//! is exact only if its integers are known to be small, or if no reader can tell the difference:
//! an index, for one, is clamped anyway.

use std::cell::LazyCell;

use milane_graph::ops::{Binary, Cast, Reduction, Unary};
use milane_graph::{DataType, Graph, Node, NodeId, Op, Reason, Value};

use super::range::{Range, Ranges, picks_from_first};

/// Tells why Core ML cannot compute a node of `graph` exactly, if it cannot. Ask about a whole
/// graph: the answer depends on where the node's integers come from, and on what becomes of them.
/// That is traced at most once.
pub fn refusals(graph: &Graph) -> impl Fn(NodeId) -> Option<Reason> {
    let integers = LazyCell::new(|| Integers::new(graph));
    move |id| refusal(graph, &graph.nodes()[id], |node| integers.survive(node))
}

fn refusal(graph: &Graph, node: &Node, survives: impl Fn(&Node) -> bool) -> Option<Reason> {
    let is_empty = |value: &Value| graph.ty(*value).count() == 0;
    if node.op.is_source() || matches!(node.op, Op::Lengths(_)) || node.outputs.iter().all(is_empty)
    {
        return None;
    }
    let dtype = graph.ty(node.output()).dtype;
    let mut values = node.inputs().chain(node.outputs.iter().copied());
    let is_harmless = |value| {
        let own = graph.ty(value).dtype;
        own.is_float() || (dtype.is_float() && own.bits() <= 8)
    };
    let reason = match node.op {
        Op::Cast(Cast(DataType::Bf16)) => "Core ML has no bfloat16",
        Op::Update(_) if dtype != DataType::F16 => "Core ML's states are float16",
        Op::Quantize(_) if dtype.bits() > 8 => "Core ML quantizes to 8 bits at most",
        _ if !Range(0.0, indexed_length(graph, node) as f64).is_small() => {
            "it indexes more than 2^24 places, and Core ML passes indices through float32"
        }
        _ if values.all(is_harmless) || survives(node) => return None,
        _ => "its integers may exceed 2^24, and Core ML passes integers through float32",
    };
    Some(reason.into())
}

/// The most places that an index into the node's first operand must tell apart.
fn indexed_length(graph: &Graph, node: &Node) -> usize {
    let shape = |slot| graph.ty(node.input(slot)).sizes();
    match &node.op {
        Op::Gather(op) => shape(0)[op.axis],
        Op::GatherElements(op) => shape(0)[op.axis],
        Op::ScatterElements(op) => shape(0)[op.axis],
        Op::ArgExtreme(op) => shape(0)[op.axis],
        Op::GatherNd(_) | Op::ScatterNd(_) => {
            shape(0)[..shape(1).pop().unwrap_or(0)].iter().product()
        }
        Op::Update(_) if node.optional(2).is_some() => {
            let row = shape(1).len() - shape(2).len();
            shape(0).iter().rev().skip(row).product()
        }
        Op::CrossEntropy(_) | Op::CrossEntropyGrad(_) => shape(1)[0],
        Op::Pad(_) | Op::Pool2d(_) | Op::Resample2d(_) | Op::Triangular(_) => {
            shape(0).into_iter().max().unwrap_or(0)
        }
        _ => 0,
    }
}

/// What a reader needs of an integer that is not small, from least to most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    /// Its sign, and that it is not small.
    Side,
    /// The nearest float32.
    Rounded,
    /// Every bit.
    Exact,
}

struct Integers<'a> {
    graph: &'a Graph,
    ranges: Ranges<'a>,
    needs: Vec<Need>,
}

impl<'a> Integers<'a> {
    fn new(graph: &'a Graph) -> Self {
        let (ranges, needs) = (Ranges::new(graph), vec![Need::Side; graph.value_count()]);
        let mut integers = Self {
            graph,
            ranges,
            needs,
        };
        for port in graph.outputs() {
            integers.needs[port.value.index()] = Need::Exact;
        }
        for node in graph.nodes().iter().rev() {
            for (slot, value) in integers.operands(node) {
                let need = integers.need(node, slot).max(integers.needs[value.index()]);
                integers.needs[value.index()] = need;
            }
        }
        integers
    }

    /// The node's integer operands, with their slots.
    fn operands(&self, node: &Node) -> Vec<(usize, Value)> {
        let present = node
            .slots
            .iter()
            .enumerate()
            .filter_map(|(slot, value)| Some((slot, (*value)?)));
        present
            .filter(|&(_, value)| !self.graph.ty(value).dtype.is_float())
            .collect()
    }

    /// Whether the node gets what it needs of each operand, and gives what its readers need.
    fn survive(&self, node: &Node) -> bool {
        let suffices = |range: Range, need| match need {
            Need::Side => true,
            Need::Rounded => range.fits(DataType::I32),
            Need::Exact => range.is_small(),
        };
        let operands = self.operands(node);
        let is_fed = operands
            .iter()
            .all(|&(slot, value)| suffices(self.ranges.of(value), self.need(node, slot)));
        let dtype = self.graph.ty(node.output()).dtype;
        if !is_fed || dtype.is_float() {
            return is_fed;
        }
        let (range, need) = (
            self.ranges.unwrapped(node),
            self.needs[node.output().index()],
        );
        match node.op {
            // A float's whole part is itself a float32.
            Op::Cast(_) if operands.is_empty() => range.fits(DataType::I32) || need == Need::Side,
            _ if self.keeps_order(node) => suffices(range, need),
            _ => range.is_small() && (range.fits(dtype) || dtype.bits() == 8),
        }
    }

    /// What the node needs of the integers in `slot`.
    fn need(&self, node: &Node, slot: usize) -> Need {
        let range = |slot| self.ranges.of(node.input(slot));
        match (&node.op, slot) {
            (Op::Gather(_) | Op::GatherElements(_) | Op::GatherNd(_), 1)
            | (Op::ScatterElements(_) | Op::ScatterNd(_), 1)
            | (Op::Update(_) | Op::CrossEntropy(_) | Op::CrossEntropyGrad(_), 2)
            | (Op::Attention(_), 3)
            | (Op::AttentionGrad(_), 6)
            | (Op::Unary(Unary::Sign) | Op::Cast(Cast(DataType::F16)), 0) => Need::Side,
            (Op::Binary(op), _) if op.is_predicate() && range(1 - slot).is_small() => Need::Side,
            (Op::Cast(Cast(DataType::F32)), 0) => Need::Rounded,
            (Op::Dequantize(_), 0) if range(2).is_zero() => Need::Rounded,
            _ if !self.keeps_order(node) => Need::Exact,
            _ if self.ranges.of(node.output()).is_small() => Need::Side,
            _ => self.needs[node.output().index()],
        }
    }

    /// Whether rounding or saturating the node's integers does the same to its result.
    fn keeps_order(&self, node: &Node) -> bool {
        match &node.op {
            Op::Unary(op) => matches!(op, Unary::Identity | Unary::Relu),
            Op::Binary(op) => matches!(op, Binary::Max | Binary::Min),
            Op::Reduce(op) => matches!(op.kind, Reduction::Max | Reduction::Min),
            Op::Cast(Cast(dtype)) => {
                !dtype.is_float() && self.ranges.of(node.input(0)).fits(*dtype)
            }
            Op::ScatterElements(op) => !op.add,
            Op::ScatterNd(op) => !op.add,
            Op::Clamp(_) | Op::Where(_) | Op::Concat(_) | Op::Triangular(_) | Op::Pool2d(_) => true,
            op => picks_from_first(op),
        }
    }
}
