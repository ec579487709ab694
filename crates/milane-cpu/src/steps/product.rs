//! Matrix products, and lookups in the weights that are staged for them.

use milane_graph::ops::MatMul;
use milane_graph::{Node, NodeId, Op, Result, Value};
use milane_kernels::matmul::{
    Epilogue, Packed, Precision, Product, Residual, Rhs, WeightLayout, batched,
};
use milane_kernels::{Element, Matrix};

use super::epilogue::Absorbed;
use crate::plan::{Matrices, Planner, Slot, Strided, Typed};

/// The right factor, `[k, n]`.
pub(super) enum Right {
    Plain(Matrices),
    /// The transpose of a staged weight.
    Forward(Slot, WeightLayout),
    /// A staged weight as it stands.
    Backward(Slot, WeightLayout),
}

impl Right {
    pub fn new(plan: &mut Planner<'_>, b: Value, transpose: bool, batch: &[usize]) -> Self {
        match plan.staged(b) {
            Some((slot, layout)) if transpose => return Self::Forward(slot, layout),
            Some((slot, layout)) if layout.has_backward() => return Self::Backward(slot, layout),
            _ => {}
        }
        let matrices = plan.matrices(b).transposed_if(transpose);
        if matrices.count() > 1 || plan.known(matrices.slot).is_none() {
            return Self::Plain(matrices.broadcast(batch));
        }
        let layout = WeightLayout::new(
            plan.device.product_precision().format(),
            matrices.columns,
            matrices.rows,
            false,
        );
        Self::Forward(plan.stage(matrices.transposed_if(true), layout), layout)
    }

    pub fn slot(&self) -> Slot {
        match self {
            Self::Plain(Matrices { slot, .. })
            | Self::Forward(slot, _)
            | Self::Backward(slot, _) => *slot,
        }
    }

    pub fn get<'a>(&self, bytes: &'a [u8], index: usize) -> Rhs<'a> {
        match self {
            Self::Plain(matrices) => matrices.get(bytes, index).into(),
            _ => self.packed(bytes).into(),
        }
    }

    fn packed<'a>(&self, bytes: &'a [u8]) -> Packed<'a> {
        match self {
            Self::Plain(_) => unreachable!("it is not packed"),
            Self::Forward(_, layout) => layout.forward(bytes),
            Self::Backward(_, layout) => layout.backward(bytes).expect("it was checked"),
        }
    }
}

/// The factors of a `matmul` node.
fn factors(plan: &mut Planner<'_>, node: &Node) -> (Matrices, Right) {
    let Op::MatMul(options) = node.op else {
        unreachable!("{node} is no product");
    };
    let (a, b, shape) = (node.input(0), node.input(1), plan.shape(node.output()));
    let batch = &shape[..shape.len() - 2];
    let shares_b = plan.shape(b).iter().rev().skip(2).all(|&size| size == 1);
    let left = if shares_b && !options.transpose_a {
        all_rows(plan, a)
    } else {
        let strided = rounded_once(plan, a);
        Matrices::of(&strided, &plan.shape(a))
            .unwrap_or_else(|| plan.matrices(a))
            .transposed_if(options.transpose_a)
            .broadcast(batch)
    };
    (left, Right::new(plan, b, options.transpose_b, batch))
}

pub(super) fn lower(plan: &mut Planner<'_>, node: &Node) -> Result<()> {
    let n = *plan
        .shape(node.output())
        .last()
        .expect("a matrix has columns");
    let mut main = factors(plan, node);
    let absorbed = Absorbed::after(plan, node.output(), n)?;
    let mut low_rank = absorbed
        .partner
        .map(|id| factors(plan, &plan.graph.nodes()[id]));
    if let Some(other) = low_rank
        .as_mut()
        .filter(|other| other.0.columns > main.0.columns)
    {
        std::mem::swap(other, &mut main);
    }
    let (left, right) = main;
    let [low_a, low_b] = low_rank
        .as_ref()
        .map_or([Slot::NONE; 2], |(a, b)| [a.slot, b.slot()])
        .map(Typed::bytes);
    let rank = low_rank.as_ref().map_or(0, |(a, _)| a.columns);

    let (count, m, k) = (left.count(), left.rows, left.columns);
    let bias = plan.read_typed_as(absorbed.bias, Element::F32);
    let residual = absorbed
        .residual
        .map_or(Typed::NONE, |residual| plan.read_typed(residual));
    let (target, suffix) = (absorbed.target(plan), absorbed.suffix());
    let [a, b] = [left.slot, right.slot()].map(Typed::bytes);
    let precision = plan.device.product_precision();
    let work = plan.typed_step(
        [a, b, bias, residual, low_a, low_b],
        [target],
        move |pool, [a, b, bias, residual, low_a, low_b], [out]| {
            let product = |index: usize| {
                let residual = match residual.present() {
                    Some(all) => Residual::Matrix(Matrix::new(
                        all.floats().slice(index * m * n..(index + 1) * m * n),
                        m,
                        n,
                    )),
                    None if absorbed.accumulates => Residual::Output,
                    None => Residual::None,
                };
                let (scale, activation) = (absorbed.scale, absorbed.activation);
                let epilogue = Epilogue {
                    scale,
                    bias: bias.present().map(|bias| bias.values()),
                    residual,
                    activation,
                };
                Product {
                    a: left.get(a.bytes, index).into(),
                    b: right.get(b.bytes, index),
                    precision,
                    epilogue,
                    low_rank: low_rank
                        .as_ref()
                        .map(|(a, b)| (a.get(low_a.bytes, 0), b.packed(low_b.bytes))),
                }
            };
            batched(pool, count, &product, out);
        },
    );
    work.name = format!("matmul{suffix} [{count} x {m} x {k} x {n}]");
    work.flops = 2 * count * m * (k + rank) * n;
    Ok(())
}

/// `W`, if `node` is `a·Wᵀ` for a matrix that each dispatch is given.
pub(super) fn linear_weight(plan: &Planner<'_>, node: &Node) -> Option<Value> {
    let linear = MatMul {
        transpose_a: false,
        transpose_b: true,
    };
    let weight = (node.op == Op::MatMul(linear)).then(|| node.input(1))?;
    let is_given = matches!(plan.graph.producer(weight).op, Op::Input(_));
    (is_given && plan.shape(weight).len() == 2 && plan.count(weight) > 0).then_some(weight)
}

/// `value[.., k]` as one matrix, so that a shared right factor is read once.
pub(super) fn all_rows(plan: &mut Planner<'_>, value: Value) -> Matrices {
    let (strided, shape) = (rounded_once(plan, value), plan.shape(value));
    let (columns, outer) = shape.split_last().expect("it has an axis");
    let flat = [outer.iter().product(), *columns];
    let in_place = strided
        .reshaped(&shape, &flat)
        .and_then(|strided| Matrices::of(&strided, &flat));
    in_place.unwrap_or_else(|| {
        let dense = Strided::dense(plan.read_as(value, strided.element), strided.element, &flat);
        Matrices::of(&dense, &flat).expect("a row-major matrix suits")
    })
}

/// A left factor. One that several products would each round to bf16 is rounded once for all.
fn rounded_once(plan: &mut Planner<'_>, value: Value) -> Strided {
    let (strided, shape) = (plan.view(value), plan.shape(value));
    let is_product = |id: &&NodeId| matches!(plan.graph.nodes()[**id].op, Op::MatMul(_));
    let is_shared = plan.readers(value).iter().filter(is_product).count() > 1;
    let narrows =
        plan.device.product_precision() == Precision::Bf16 && strided.element == Element::F32;
    if is_shared && narrows {
        return Strided::dense(plan.read_as(value, Element::Bf16), Element::Bf16, &shape);
    }
    strided
}

/// An embedding lookup: a gather along the first axis of a staged weight.
pub(super) fn gather_rows(plan: &mut Planner<'_>, node: &Node) {
    let (table, layout) = plan.staged(node.input(0)).expect("it was checked");
    let count = layout.shape().0 as i64;
    let (rows, out) = (
        plan.read_typed_as(node.input(1), Element::I64),
        plan.write_typed(node.output()),
    );
    plan.typed_step(
        [Typed::bytes(table), rows],
        [out],
        move |pool, [table, rows], [out]| {
            let rows: &[i64] = rows.values();
            layout.gather_rows(
                pool,
                table.bytes,
                &|index| rows[index].clamp(-count, count - 1).rem_euclid(count) as usize,
                out,
            );
        },
    );
}
