//! Finds the nodes after a product that its kernel can apply to each sum on its way out.

use milane_graph::ops::{Binary, MatMul, Unary};
use milane_graph::{Node, NodeId, Op, Result, Update, Value};
use milane_kernels::Element;
use milane_kernels::matmul::Activation;

use crate::form::Form;
use crate::plan::{Planner, Typed};

/// The greatest depth of a product that is added inside the tiles of another.
const LOW_RANK: usize = 128;

/// `result = activation(scale · product + bias + residual)`, or `state += scale · product`.
pub(super) struct Absorbed {
    pub scale: f32,
    pub bias: Option<Value>,
    pub residual: Option<Value>,
    pub activation: Activation,
    /// A second linear layer that is added to the product, where one of the two has a low rank.
    pub partner: Option<NodeId>,
    /// Whether the result is a state, to which the product is added.
    pub accumulates: bool,
    /// The last value absorbed. It has the product's elements, in their order.
    result: Value,
    product: Value,
    columns: usize,
}

impl Absorbed {
    /// Absorbs all that it can after `product`, whose rows have `columns` elements.
    pub fn after(plan: &mut Planner<'_>, product: Value, columns: usize) -> Result<Self> {
        let activation = Activation::Identity;
        let mut absorbed = Self {
            scale: 1.0,
            bias: None,
            residual: None,
            activation,
            accumulates: false,
            partner: None,
            result: product,
            product,
            columns,
        };
        while let Some(id) = plan
            .sole_reader(absorbed.result)
            .filter(|_| !absorbed.accumulates)
            && absorbed.take(plan, id)?
        {
            plan.absorb(id);
            absorbed.result = plan.graph.nodes()[id].output();
        }
        Ok(absorbed)
    }

    /// Where the result goes.
    pub fn target(&self, plan: &mut Planner<'_>) -> Typed {
        if self.accumulates {
            return Typed {
                slot: plan.update(plan.graph.producer(self.result)),
                element: Element::F32,
            };
        }
        plan.write_typed(self.result)
    }

    /// What was absorbed, for profiles.
    pub fn suffix(&self) -> String {
        let parts = [
            (self.partner.is_some(), "+low-rank"),
            (self.bias.is_some(), "+bias"),
            (self.residual.is_some(), "+residual"),
            (self.activation != Activation::Identity, "+activation"),
            (self.accumulates, "+update"),
        ];
        parts
            .iter()
            .filter(|(is_there, _)| *is_there)
            .map(|(_, name)| *name)
            .collect()
    }

    fn take(&mut self, plan: &mut Planner<'_>, id: NodeId) -> Result<bool> {
        let node = &plan.graph.nodes()[id];
        if plan.count(node.output()) != plan.count(self.result) {
            return Ok(false);
        }
        let has_no_terms = self.bias.is_none() && self.residual.is_none() && self.partner.is_none();
        let other = node.inputs().find(|&value| value != self.result);
        match (&node.op, other) {
            (Op::Reshape(_), _) => return Ok(true),
            _ if self.activation != Activation::Identity => return Ok(false),
            (Op::Binary(Binary::Mul), Some(factor)) if has_no_terms && self.scale == 1.0 => {
                match scalar(plan, factor) {
                    Some(factor) => self.scale = factor,
                    None => return Ok(false),
                }
            }
            (Op::Binary(Binary::Add), Some(term)) => {
                if plan.make_ready(term)? {
                    return Ok(self.take_term(plan, term));
                }
                return self.take_partner(plan, term);
            }
            (Op::Update(Update::Add), _) if self.residual.is_none() && adds_in_place(plan, id) => {
                self.accumulates = true
            }
            _ => match activation(node) {
                Some(activation) => self.activation = activation,
                None => return Ok(false),
            },
        }
        Ok(true)
    }

    /// Takes the product that makes `term`, which has not been lowered yet.
    fn take_partner(&mut self, plan: &mut Planner<'_>, term: Value) -> Result<bool> {
        let (graph, id) = (plan.graph, plan.graph.source(term));
        let (own, other) = (graph.producer(self.product), graph.producer(term));
        let is_open = self.partner.is_none() && self.scale == 1.0 && !plan.is_done(id);
        let is_alike = plan.sole_reader(term).is_some()
            && [self.product, self.result]
                .iter()
                .all(|&it| plan.shape(it) == plan.shape(term));
        let (Some(own_depth), Some(other_depth)) =
            (linear_depth(plan, own), linear_depth(plan, other))
        else {
            return Ok(false);
        };
        let takes = is_open
            && is_alike
            && own_depth.min(other_depth) <= LOW_RANK
            && plan.make_factor_ready(other.input(0))?;
        if takes {
            plan.absorb(id);
            self.partner = Some(id);
        }
        Ok(takes)
    }

    fn take_term(&mut self, plan: &Planner<'_>, term: Value) -> bool {
        let is_row = |value: Value| plan.shape(value).last() == Some(&self.columns);
        if self.bias.is_none()
            && plan.count(term) == self.columns
            && is_row(term)
            && is_row(self.result)
        {
            self.bias = Some(term);
        } else if self.residual.is_none() && plan.count(term) == plan.count(self.result) {
            self.residual = Some(term);
        } else {
            return false;
        }
        true
    }
}

/// The depth of a node that multiplies rows by a weight which comes packed for that.
fn linear_depth(plan: &Planner<'_>, node: &Node) -> Option<usize> {
    let Op::MatMul(MatMul {
        transpose_a: false,
        transpose_b,
    }) = node.op
    else {
        return None;
    };
    let weight =
        Some(node.input(1)).filter(|&it| matches!(plan.graph.producer(it).op, Op::Input(_)))?;
    let (_, layout) = plan.staged(weight)?;
    let (rows, columns) = layout.shape();
    if transpose_b {
        Some(columns)
    } else {
        layout.has_backward().then_some(rows)
    }
}

/// Whether a kernel that adds to f32 memory can make this update now.
pub(super) fn adds_in_place(plan: &Planner<'_>, update: NodeId) -> bool {
    let node = &plan.graph.nodes()[update];
    node.op == Op::Update(Update::Add)
        && plan.can_update_now(update)
        && plan.updated_form(node) == Form::Dense(Element::F32)
}

/// The value of a finite constant of one element.
fn scalar(plan: &Planner<'_>, value: Value) -> Option<f32> {
    let constant = plan
        .graph
        .constant(value)
        .filter(|_| plan.count(value) == 1)?;
    constant
        .numbers()
        .next()
        .map(|number| number.to_f64() as f32)
        .filter(|number| number.is_finite())
}

/// The epilogue that computes `node`, if there is one.
pub(super) fn activation(node: &Node) -> Option<Activation> {
    match node.op {
        Op::Unary(Unary::Relu) => Some(Activation::Clamp {
            min: 0.0,
            max: f32::INFINITY,
        }),
        Op::Unary(Unary::Gelu) => Some(Activation::Gelu),
        Op::Unary(Unary::Silu) => Some(Activation::Silu),
        Op::Unary(Unary::HardSwish) => Some(Activation::HardSwish),
        Op::Clamp(clamp) => {
            let (min, max) = (clamp.min.to_f64() as f32, clamp.max.to_f64() as f32);
            (min <= max).then_some(Activation::Clamp { min, max })
        }
        _ => None,
    }
}
