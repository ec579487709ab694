//! Computes only the rows that a later slice keeps. A classifier that reads one token of a
//! transformer's output needs most of the last layer for that token alone.

use crate::ops::Reshape;
use crate::{Dim, Graph, Node, Op, Operand, Result, Site, Value};

/// Part of one axis.
#[derive(Clone, Copy, PartialEq)]
struct Span {
    axis: usize,
    start: usize,
    len: usize,
}

/// How much of a value its readers use.
#[derive(Clone, Copy, PartialEq)]
enum Need {
    Nothing,
    Part(Span),
    All,
}

impl Need {
    fn add(&mut self, other: Self) {
        *self = if [Self::Nothing, other].contains(self) {
            other
        } else {
            Self::All
        };
    }
}

/// The part of a node's result that is computed, and that axis in each operand that has it.
struct Narrowing {
    span: Span,
    axes: Vec<Option<usize>>,
}

impl Graph {
    pub(super) fn narrow_to_slices(self) -> Result<Self> {
        let narrowings = self.narrowings();
        if narrowings.iter().all(Option::is_none) {
            return Ok(self);
        }
        let is_narrowed = |value: Value| narrowings[self.source(value)].is_some();
        self.rewrite(|site| match &narrowings[site.id] {
            Some(narrowing) => narrowing.copy(site, is_narrowed).map(Some),
            // Any other reader of a narrowed value is the slice that keeps just that part.
            None => Ok(site
                .node
                .inputs()
                .find(|&value| is_narrowed(value))
                .map(|value| vec![site.copy_of(value)])),
        })
    }

    /// Passes needs from the outputs back to the inputs.
    fn narrowings(&self) -> Vec<Option<Narrowing>> {
        let mut needs = vec![Need::Nothing; self.value_count()];
        self.outputs
            .iter()
            .for_each(|port| needs[port.value.index()] = Need::All);
        let narrowing = |node: &Node| {
            let narrowing = self.narrowing(node, &needs);
            for (slot, value) in node.slots.iter().enumerate() {
                let span = match &narrowing {
                    Some(Narrowing { span, axes }) => axes
                        .get(slot)
                        .copied()
                        .flatten()
                        .map(|axis| Span { axis, ..*span }),
                    None => self.kept_by_slice(node),
                };
                if let Some(value) = value {
                    needs[value.index()].add(span.map_or(Need::All, Need::Part));
                }
            }
            narrowing
        };
        let mut narrowings: Vec<_> = self.nodes.iter().rev().map(narrowing).collect();
        narrowings.reverse();
        narrowings
    }

    /// The span of a slice that cuts one axis to half or less.
    fn kept_by_slice(&self, node: &Node) -> Option<Span> {
        let Op::Slice(slice) = &node.op else {
            return None;
        };
        let (whole, part) = (&self.ty(node.input(0)).shape, &self.ty(node.output()).shape);
        let mut cut = (0..whole.len()).filter(|&axis| whole[axis] != part[axis]);
        let axis = cut
            .next()
            .filter(|&axis| cut.next().is_none() && slice.strides[axis] == 1)?;
        let (start, len) = (slice.starts[axis].fixed()?, part[axis].fixed()?);
        (1..=whole[axis].fixed()? / 2)
            .contains(&len)
            .then_some(Span { axis, start, len })
    }

    fn narrowing(&self, node: &Node, needs: &[Need]) -> Option<Narrowing> {
        let Need::Part(span @ Span { axis, .. }) = needs[node.output().index()] else {
            return None;
        };
        if node.outputs[1..]
            .iter()
            .any(|value| needs[value.index()] != Need::Nothing)
        {
            return None;
        }
        let result = &self.ty(node.output()).shape;
        let shape = |slot: usize| Some(&self.ty(node.optional(slot)?).shape);
        // The axis that lies `depth` from an operand's end, unless it is broadcast.
        let from_end = |slot, depth| {
            let axis = shape(slot)?.len().checked_sub(depth)?;
            (shape(slot)?[axis] != 1).then_some(axis)
        };
        let depth = result.len() - axis;
        let axes = match &node.op {
            Op::Unary(_)
            | Op::Clamp(_)
            | Op::Cast(_)
            | Op::Binary(_)
            | Op::Where(_)
            | Op::SwiGlu(_) => (0..node.slots.len())
                .map(|slot| from_end(slot, depth))
                .collect(),
            Op::LayerNorm(norm) if !norm.axes(result.len()).contains(&axis) => vec![Some(axis)],
            Op::RmsNorm(_) if depth > 1 => vec![Some(axis)],
            Op::Softmax(softmax) if softmax.axis != axis => vec![Some(axis)],
            Op::Transpose(permutation) => vec![Some(permutation.0[axis])],
            Op::Reshape(_) => {
                let (input, outer) = (shape(0)?, Dim::product(&result[..axis]));
                let is_same = |&own: &usize| {
                    input[own] == result[axis] && Dim::product(&input[..own]) == outer
                };
                vec![Some((0..input.len()).find(is_same)?)]
            }
            Op::MatMul(product) if depth == 2 && !product.transpose_a => vec![from_end(0, 2)],
            Op::Attention(attention)
                if axis == 1 && !attention.causal && node.optional(4).is_none() =>
            {
                vec![Some(1), None, None, None, None, from_end(5, 2)]
            }
            _ => return None,
        };
        Some(Narrowing { span, axes })
    }
}

impl Narrowing {
    fn copy<'b>(
        &self,
        site: &Site<'_, 'b>,
        is_narrowed: impl Fn(Value) -> bool,
    ) -> Result<Vec<Operand<'b>>> {
        let (Span { axis, start, len }, mut slots) = (self.span, site.slots());
        for (slot, (operand, axis)) in slots.iter_mut().zip(&self.axes).enumerate() {
            if let (Some(operand), Some(axis)) = (operand, axis)
                && !is_narrowed(site.node.input(slot))
            {
                *operand = operand.narrow(*axis, start, len)?;
            }
        }
        let mut op = site.node.op.clone();
        if let Op::Reshape(Reshape(shape)) = &mut op {
            shape[axis] = len.into();
        }
        site.builder.op(op, &slots)
    }
}
