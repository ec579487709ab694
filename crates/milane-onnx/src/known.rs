//! Values that are needed while importing, because they decide a shape, an axis or a branch.
//!
//! Small integer tensors are followed as expressions in the named dimensions. Anything else must
//! depend on constants or given inputs alone, and is computed on a backend.

use std::cell::RefCell;

use milane_graph::ops::{Binary, Reduction, Unary};
use milane_graph::{Array, Backend, Builder, Dim, Error, Graph, Node, Number, Op, Operand, Result};

use crate::evaluate::Evaluator;

/// The most elements of a tensor that is followed as expressions.
const MAX_FOLLOWED: usize = 64;
/// The longest that an expression may be when written, so that products stay cheap.
const MAX_EXPRESSION: usize = 512;
/// The most elements of a value that is needed: a `Split` has one for each of its pieces.
const MAX_NEEDED: usize = 1 << 16;

pub struct Known<'b> {
    builder: &'b Builder,
    evaluator: Evaluator<'b>,
    /// For each node met so far, the elements of its result if they are known.
    elements: RefCell<Vec<Option<Vec<Dim>>>>,
}

impl<'b> Known<'b> {
    pub fn new(
        builder: &'b Builder,
        backend: &'b dyn Backend,
        given: &'b [(&'b str, &'b Array)],
    ) -> Self {
        Self {
            builder,
            evaluator: Evaluator::new(backend, given),
            elements: RefCell::default(),
        }
    }

    /// The elements of an integer tensor, which may depend on named dimensions.
    pub fn dims(&self, operand: Operand<'b>) -> Result<Vec<Dim>> {
        match self.followed(operand) {
            Some(dims) => Ok(dims),
            None => Ok(self
                .numbers(operand)?
                .into_iter()
                .map(|it| whole(it).into())
                .collect()),
        }
    }

    /// The elements of a tensor that depends on no named dimension.
    pub fn numbers(&self, operand: Operand<'b>) -> Result<Vec<Number>> {
        let ty = operand.ty();
        require!(
            ty.count() <= MAX_NEEDED,
            "{ty} is too large for a list of options"
        );
        let data = self.evaluator.data(&self.builder.graph(), operand.value());
        let data = data.map_err(|cause| {
            Error::NotSupported(format!(
                "an operand must be known when the model is loaded, but {cause}"
            ))
        })?;
        Ok(data.numbers().collect())
    }

    /// The data of a computed operand that turns out to depend on nothing.
    pub fn fixed_result(&self, operand: Operand<'b>) -> Option<Array> {
        if self.builder.graph().constant(operand.value()).is_some() {
            return None;
        }
        let values: Option<Vec<_>> = self.followed(operand)?.iter().map(Dim::value).collect();
        let bytes = values?
            .into_iter()
            .flat_map(|it| Number::from(it).to_bytes(operand.dtype()));
        Array::from_bytes(operand.ty(), bytes.collect::<Vec<_>>()).ok()
    }

    fn followed(&self, operand: Operand<'b>) -> Option<Vec<Dim>> {
        let (graph, mut elements) = (self.builder.graph(), self.elements.borrow_mut());
        for node in &graph.nodes()[elements.len()..] {
            let result = follow(&graph, node, &elements);
            elements.push(result);
        }
        elements[graph.source(operand.value())].clone()
    }
}

fn whole(number: Number) -> i64 {
    match number {
        Number::Int(value) => value.clamp(i64::MIN.into(), i64::MAX.into()) as i64,
        Number::Float(value) => value as i64,
    }
}

/// A known operand.
struct Elements<'a> {
    shape: Vec<usize>,
    values: &'a [Dim],
}

impl Elements<'_> {
    /// The element at `index`, to which this operand is broadcast.
    fn at(&self, index: &[usize]) -> &Dim {
        let own = self
            .shape
            .iter()
            .zip(&index[index.len() - self.shape.len()..]);
        &self.values[own.fold(0, |flat, (&len, &at)| flat * len + at % len)]
    }
}

fn follow(graph: &Graph, node: &Node, known: &[Option<Vec<Dim>>]) -> Option<Vec<Dim>> {
    let ty = graph.ty(node.output());
    let (least, most) = ty.dtype.integer_range().filter(|_| ty.dtype.bits() >= 8)?;
    if !ty.is_static() || ty.count() > MAX_FOLLOWED {
        return None;
    }
    let operand = |value| {
        let values = known[graph.source(value)].as_deref()?;
        Some(Elements {
            shape: graph.ty(value).sizes(),
            values,
        })
    };
    let (operands, shape) = (
        node.inputs().map(operand).collect::<Option<Vec<_>>>()?,
        ty.sizes(),
    );
    let values = match &node.op {
        Op::Constant(data) => {
            let exact = |it| (Number::from(whole(it)) == it).then(|| whole(it).into());
            return data.0.numbers().map(exact).collect();
        }
        Op::Lengths(dims) => dims.0.clone(),
        Op::Reshape(_) | Op::Cast(_) | Op::Unary(Unary::Identity) => operands[0].values.to_vec(),
        Op::Reduce(it)
            if it.kind == Reduction::Product
                && ty.count() == 1
                && operands[0].values.len() <= 8 =>
        {
            vec![Dim::product(operands[0].values)]
        }
        op => (0..ty.count())
            .map(|flat| element(op, &operands, unravel(flat, &shape)))
            .collect::<Option<_>>()?,
    };
    let fits = |dim: &Dim| match dim.value() {
        Some(value) => (least..=most).contains(&value.into()),
        None => ty.dtype.bits() >= 32 && dim.to_string().len() <= MAX_EXPRESSION,
    };
    values.iter().all(fits).then_some(values)
}

fn unravel(mut flat: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = vec![0; shape.len()];
    for (at, &len) in index.iter_mut().zip(shape).rev() {
        (*at, flat) = (flat % len, flat / len);
    }
    index
}

/// The result of `op` at `index`.
fn element(op: &Op, operands: &[Elements<'_>], mut index: Vec<usize>) -> Option<Dim> {
    let mut source = operands.first()?;
    match op {
        Op::Expand(_) | Op::Tile(_) => {}
        Op::Binary(op) => return binary(*op, source.at(&index), operands[1].at(&index)),
        Op::Unary(Unary::Neg) => return binary(Binary::Sub, &0.into(), source.at(&index)),
        Op::Unary(Unary::LogicalNot) => return binary(Binary::Equal, &0.into(), source.at(&index)),
        Op::Unary(Unary::Abs) if source.at(&index).range().0 >= 0 => {}
        Op::Where(_) => {
            source = &operands[if source.at(&index).value()? == 0 {
                2
            } else {
                1
            }]
        }
        Op::Transpose(it) => index = it.inverse().0.iter().map(|&axis| index[axis]).collect(),
        Op::Reverse(axes) => {
            axes.0
                .iter()
                .for_each(|&axis| index[axis] = source.shape[axis] - 1 - index[axis]);
        }
        Op::Slice(it) => {
            for (axis, at) in index.iter_mut().enumerate() {
                *at = it.starts[axis].fixed()? + *at * it.strides[axis];
            }
        }
        Op::Concat(it) => {
            source = operands.iter().find(|piece| {
                let rest = index[it.axis].checked_sub(piece.shape[it.axis]);
                rest.map(|rest| index[it.axis] = rest).is_none()
            })?;
        }
        Op::Gather(it) => {
            let (axes, len) = (
                it.axis..it.axis + operands[1].shape.len(),
                source.shape[it.axis] as i64,
            );
            let at = operands[1].at(&index[axes.clone()]).value()?;
            let at = at.max(-len).min(len - 1).checked_rem_euclid(len)?;
            index.splice(axes, [at as usize]);
        }
        _ => return None,
    }
    Some(source.at(&index).clone())
}

fn binary(op: Binary, a: &Dim, b: &Dim) -> Option<Dim> {
    let fixed = a.value().zip(b.value());
    let exact = |op: fn(i64, i64) -> Option<i64>, symbolic: &dyn Fn() -> Option<Dim>| match fixed {
        Some((a, b)) => op(a, b).map(Dim::from),
        None => symbolic(),
    };
    // Bounds on the sign of `a - b`.
    let (low, high) = match fixed {
        Some((a, b)) => (a.cmp(&b) as i64, a.cmp(&b) as i64),
        None => (a - b).range(),
    };
    let truth = |surely: bool, never: bool| (surely || never).then(|| i64::from(surely).into());
    let logic =
        |op: fn(bool, bool) -> bool| fixed.map(|(a, b)| i64::from(op(a != 0, b != 0)).into());
    match op {
        Binary::Add => exact(i64::checked_add, &|| Some(a + b)),
        Binary::Sub => exact(i64::checked_sub, &|| Some(a - b)),
        Binary::Mul => exact(i64::checked_mul, &|| Some(a * b)),
        // Dimensions round down and tensors toward zero, so the two agree only from 0 up.
        Binary::Div => exact(i64::checked_div, &|| {
            (a.range().0 >= 0 && b.range().0 >= 0).then(|| a / b)
        }),
        Binary::Min => exact(|a, b| Some(a.min(b)), &|| Some(a.least(b))),
        Binary::Max => exact(|a, b| Some(a.max(b)), &|| Some(a.greatest(b))),
        Binary::Equal => truth(a == b, low > 0 || high < 0),
        Binary::NotEqual => truth(low > 0 || high < 0, a == b),
        Binary::Greater => truth(low > 0, high <= 0),
        Binary::GreaterOrEqual => truth(low >= 0, high < 0),
        Binary::Lesser => truth(high < 0, low >= 0),
        Binary::LesserOrEqual => truth(high <= 0, low > 0),
        Binary::LogicalAnd => logic(|a, b| a && b),
        Binary::LogicalOr => logic(|a, b| a || b),
        Binary::LogicalXor => logic(|a, b| a != b),
        Binary::Pow | Binary::Prelu => None,
    }
}
