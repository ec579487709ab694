//! Element-wise ops, as chains.

use std::collections::HashMap;

use milane_graph::{Graph, Node, NodeId, Number, Op, Value, ops};
use milane_kernels::{Binary, ChainBuilder, Unary, Value as Lane, View};

use super::order::Order;
use crate::plan::{Planner, Slot};

/// A transposed operand of fewer elements is read where it lies.
const WORTH_TRANSPOSING: usize = 256;

pub(super) fn is_elementwise(graph: &Graph, id: NodeId) -> bool {
    match graph.nodes()[id].op {
        Op::Unary(op) => op != ops::Unary::Identity,
        Op::Binary(_) | Op::Where(_) | Op::Clamp(_) | Op::Cast(_) => true,
        _ => false,
    }
}

/// Lowers element-wise nodes of one shape, given in the graph's order, as one step.
pub(super) fn lower(plan: &mut Planner<'_>, group: &[NodeId]) {
    let graph = plan.graph;
    let nodes = || group.iter().map(|&id| &graph.nodes()[id]);
    let shape = plan.shape(graph.nodes()[group[0]].output());
    let operands = nodes()
        .flat_map(Node::inputs)
        .filter(|&value| !group.contains(&graph.source(value)));
    let order = Order::of_first(
        plan,
        operands.filter(|&value| graph.ty(value).sizes() == shape),
        shape.len(),
    );
    let builder = ChainBuilder::new(&order.arrange(&shape));
    let mut chain = Lowering {
        plan,
        shape,
        order,
        builder,
        reads: Vec::new(),
        lanes: HashMap::new(),
    };
    nodes().for_each(|node| chain.add(node));

    let Lowering {
        plan,
        order,
        builder,
        reads,
        lanes,
        ..
    } = chain;
    let results: Vec<Value> = nodes()
        .map(Node::output)
        .filter(|&value| plan.is_needed_outside(group, value))
        .collect();
    let writes: Vec<Slot> = results
        .iter()
        .map(|value| order.write(plan, *value, lanes[value].element()))
        .collect();
    let chain = builder.finish(&results.iter().map(|value| lanes[value]).collect::<Vec<_>>());
    let work = plan.step_many(&reads, &writes, move |pool, reads, writes| {
        chain.run(pool, reads, writes)
    });
    if group.len() > 1 {
        work.name = format!("{} and {} more", work.name, group.len() - 1);
    }
}

struct Lowering<'p, 'g> {
    plan: &'p mut Planner<'g>,
    shape: Vec<usize>,
    /// The order in which the chain walks the axes, and stores its results.
    order: Order,
    builder: ChainBuilder,
    reads: Vec<Slot>,
    lanes: HashMap<Value, Lane>,
}

impl Lowering<'_, '_> {
    fn add(&mut self, node: &Node) {
        let operands: Vec<Lane> = node.inputs().map(|value| self.lane(value)).collect();
        let (builder, dtype) = (&mut self.builder, self.plan.graph.ty(node.output()).dtype);
        let result = match (&node.op, &operands[..]) {
            (Op::Unary(op), &[x]) => builder.unary(unary(*op), x),
            (Op::Binary(op), &[a, b]) => builder.binary(binary(*op), a, b),
            (Op::Where(_), &[condition, yes, no]) => builder.select(condition, yes, no),
            (Op::Clamp(op), &[x]) => clamp(builder, x, op.bounds(dtype)),
            (_, operands) => builder.cast(operands[0], self.plan.element(node.output())),
        };
        self.lanes.insert(node.output(), result);
    }

    /// `value` in its declared type: computed earlier in the chain, or loaded now.
    fn lane(&mut self, value: Value) -> Lane {
        if let Some(&lane) = self.lanes.get(&value) {
            return lane;
        }
        let (mut strided, own) = (self.plan.view(value), self.plan.shape(value));
        let mut view = broadcast(&strided.view, &own, &self.shape).permuted(&self.order.0);
        if own == self.shape
            && self.plan.count(value) >= WORTH_TRANSPOSING
            && is_transposed(&view, &self.order.arrange(&own))
        {
            strided.slot = self.order.read(self.plan, value, strided.element);
            view = View::dense(&self.order.arrange(&own));
        }
        let stored = match self
            .plan
            .known(strided.slot)
            .filter(|_| view.strides.iter().all(|&stride| stride == 0))
        {
            Some(bytes) => self.builder.constant_bytes(
                strided.element,
                &bytes[strided.element.bytes(view.offset)..],
            ),
            None => {
                self.reads.push(strided.slot);
                self.builder
                    .input(self.reads.len() - 1, strided.element, view)
            }
        };
        let lane = self.builder.cast(stored, self.plan.element(value));
        self.lanes.insert(value, lane);
        lane
    }
}

/// `view`, of `shape`, repeated to the shape `to`.
pub(super) fn broadcast(view: &View, shape: &[usize], to: &[usize]) -> View {
    let mut strides = vec![0; to.len() - shape.len()];
    strides.extend(
        shape
            .iter()
            .zip(&view.strides)
            .map(|(&size, &stride)| if size == 1 { 0 } else { stride }),
    );
    View {
        offset: view.offset,
        strides,
    }
}

/// Whether some axis lies closer together than the innermost one does.
fn is_transposed(view: &View, shape: &[usize]) -> bool {
    let mut reaches = shape
        .iter()
        .zip(&view.strides)
        .filter(|(size, _)| **size > 1)
        .map(|(_, stride)| stride.unsigned_abs());
    reaches
        .next_back()
        .is_some_and(|inner| reaches.any(|reach| (1..inner).contains(&reach)))
}

/// Limits `x` to bounds that its type can hold.
pub(super) fn clamp(builder: &mut ChainBuilder, x: Lane, bounds: (Number, Number)) -> Lane {
    let (Number::Int(min), Number::Int(max), false) = (bounds.0, bounds.1, x.element().is_float())
    else {
        return builder.unary(
            Unary::Clamp {
                min: bounds.0.to_f64() as f32,
                max: bounds.1.to_f64() as f32,
            },
            x,
        );
    };
    let mut bound = |value: i128| {
        let bits = builder.constant(value as i64);
        builder.cast(bits, x.element())
    };
    let (min, max) = (bound(min), bound(max));
    let raised = builder.binary(Binary::Max, x, min);
    builder.binary(Binary::Min, raised, max)
}

/// Matches the variants that the graph and the kernels name alike.
macro_rules! same_names {
    ($op:expr, $from:ident => $to:ident: $($name:ident)*; $($rest:tt)*) => {
        match $op {
            $(ops::$from::$name => $to::$name,)*
            $($rest)*
        }
    };
}
pub(super) use same_names;

fn unary(op: ops::Unary) -> Unary {
    same_names!(op, Unary => Unary:
        Abs Ceil Cos Erf Exp Floor Log Neg Reciprocal RoundEven Sign Sin Sqrt Tan
        Gelu HardSwish Relu Sigmoid Softplus Softsign Tanh Silu LogicalNot IsNan IsInfinite;
        ops::Unary::Elu { alpha } => Unary::Elu { alpha: alpha as f32 },
        ops::Unary::LeakyRelu { alpha } => Unary::LeakyRelu { alpha: alpha as f32 },
        ops::Unary::HardSigmoid { alpha, beta } => Unary::HardSigmoid { alpha: alpha as f32, beta: beta as f32 },
        ops::Unary::Linear { alpha, beta } => Unary::Linear { alpha: alpha as f32, beta: beta as f32 },
        ops::Unary::Identity => unreachable!("an identity is a view"),
    )
}

fn binary(op: ops::Binary) -> Binary {
    same_names!(op, Binary => Binary:
        Add Sub Mul Div Max Min Pow Prelu Equal NotEqual Greater GreaterOrEqual Lesser LesserOrEqual
        LogicalAnd LogicalOr LogicalXor;
    )
}
