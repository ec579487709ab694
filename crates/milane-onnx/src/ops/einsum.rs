//! `Einsum`, as a chain of batched matrix products.

use milane_graph::{Dim, Error, Operand, Result};

use super::product::matmul;
use super::support::{Shaping, broadcast};
use crate::node::{Node, fixed, missing};

/// A letter, or for the axes of an ellipsis their distance from its end, which no letter equals.
type Label = u8;

/// An operand, with a label for each axis.
struct Term<'b> {
    x: Operand<'b>,
    labels: Vec<Label>,
}

pub(super) fn einsum<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let equation = n
        .text("equation")?
        .ok_or_else(|| missing("equation"))?
        .replace(' ', "");
    let (left, right) = equation
        .split_once("->")
        .map_or((&*equation, None), |(left, right)| (left, Some(right)));
    let operands = n.all_inputs()?;
    require!(
        operands.len() <= 64,
        "more than 64 operands are not supported"
    );
    require!(
        left.split(',').count() == operands.len(),
        "{equation:?} does not have {} operands",
        operands.len()
    );
    let mut terms = Vec::new();
    for (text, x) in left.split(',').zip(operands) {
        let labels = labels(text, x.rank().saturating_sub(text.len().saturating_sub(3)))?;
        require!(labels.len() == x.rank(), "{text:?} does not fit {}", x.ty());
        terms.push(Term { x, labels });
    }
    let mut all: Vec<_> = terms.iter().flat_map(|term| term.labels.clone()).collect();
    all.sort_unstable();
    let spread = all
        .iter()
        .filter(|label| !label.is_ascii_alphabetic())
        .max()
        .map_or(0, |&it| it.into());
    let output = match right {
        Some(text) => labels(text, spread)?,
        None => {
            let single = all
                .chunk_by(u8::eq)
                .filter(|run| run.len() == 1 && run[0].is_ascii_alphabetic());
            labels("...", spread)?
                .into_iter()
                .chain(single.map(|run| run[0]))
                .collect()
        }
    };
    let mut result = terms.remove(0).diagonals()?;
    while !terms.is_empty() {
        let next = terms.remove(0).diagonals()?;
        let needed: Vec<_> = terms
            .iter()
            .flat_map(|term| &term.labels)
            .chain(&output)
            .copied()
            .collect();
        result = result.times(next, &needed)?;
    }
    result.keeping(&output)?.arranged(&output)
}

fn labels(text: &str, spread: usize) -> Result<Vec<Label>> {
    let (head, middle, tail) = text
        .split_once("...")
        .map_or((text, 0, ""), |(head, tail)| (head, spread as u8, tail));
    require!(
        head.bytes()
            .chain(tail.bytes())
            .all(|it| it.is_ascii_alphabetic()),
        "{text:?} is not a term of an equation"
    );
    Ok(head
        .bytes()
        .chain((1..=middle).rev())
        .chain(tail.bytes())
        .collect())
}

impl<'b> Term<'b> {
    fn axis(&self, label: &Label) -> Option<usize> {
        self.labels.iter().position(|it| it == label)
    }

    fn dims(&self, labels: &[Label]) -> Vec<Dim> {
        let dims = self.x.dims();
        labels
            .iter()
            .filter_map(|label| Some(dims[self.axis(label)?].clone()))
            .collect()
    }

    fn arranged(&self, order: &[Label]) -> Result<Operand<'b>> {
        let unknown = || Error::Type("the output has a label that no operand has".into());
        let axes = order
            .iter()
            .map(|label| self.axis(label).ok_or_else(unknown));
        self.x.transpose(axes.collect::<Result<Vec<_>>>()?)
    }

    /// Takes the diagonal wherever a label repeats.
    fn diagonals(mut self) -> Result<Self> {
        while let Some((first, second)) = self.x.axes().find_map(|axis| {
            self.axis(&self.labels[axis])
                .filter(|&first| first < axis)
                .map(|first| (first, axis))
        }) {
            let (dims, rank) = (self.x.dims(), self.x.rank());
            require!(
                dims[first] == dims[second],
                "axes of one label differ in length"
            );
            let order: Vec<_> = (0..rank)
                .filter(|&it| it != first && it != second)
                .chain([first, second])
                .collect();
            let (square, len) = (
                self.x.transpose(order.clone())?.merge(rank - 2..rank)?,
                fixed(&dims[first])?,
            );
            self.x = square.stride_axis(rank - 2, 0, len * len, len + 1)?;
            self.labels = order[..rank - 1]
                .iter()
                .map(|&axis| self.labels[axis])
                .collect();
        }
        Ok(self)
    }

    /// Sums over the labels that are not `needed`.
    fn keeping(mut self, needed: &[Label]) -> Result<Self> {
        let summed: Vec<_> = self
            .x
            .axes()
            .filter(|&axis| !needed.contains(&self.labels[axis]))
            .collect();
        if !summed.is_empty() {
            self.x = self.x.reduce_sum(summed, false)?;
            self.labels.retain(|label| needed.contains(label));
        }
        Ok(self)
    }

    fn times(self, other: Self, needed: &[Label]) -> Result<Self> {
        let a = self.keeping(&[needed, &other.labels].concat())?;
        let b = other.keeping(&[needed, &a.labels].concat())?;
        let (shared, rows): (Vec<_>, Vec<_>) =
            a.labels.iter().partition(|label| b.labels.contains(label));
        let (batch, inner): (Vec<_>, Vec<_>) =
            shared.iter().partition(|label| needed.contains(label));
        let columns: Vec<_> = b
            .labels
            .iter()
            .filter(|label| !shared.contains(label))
            .copied()
            .collect();
        let depth = broadcast(&a.dims(&inner), &b.dims(&inner));
        let matrices = |term: &Self, groups: [&[Label]; 2]| {
            let [height, width] = groups.map(|it| {
                if it == inner {
                    depth.clone()
                } else {
                    term.dims(it)
                }
            });
            let whole = term.arranged(&[&batch, groups[0], groups[1]].concat())?;
            let whole = whole.expand(term.dims(&batch).iter().chain(&height).chain(&width))?;
            whole.regroup(
                batch.len()..whole.rank(),
                [Dim::product(&height), Dim::product(&width)],
            )
        };
        let (left, right) = (
            matrices(&a, [&rows, &inner])?,
            matrices(&b, [&inner, &columns])?,
        );
        let product = if inner.is_empty() {
            (left * right)?
        } else {
            matmul(left, right)?
        };
        let x = product.regroup(
            batch.len()..product.rank(),
            [a.dims(&rows), b.dims(&columns)].concat(),
        )?;
        Ok(Self {
            x,
            labels: [batch, rows, columns].concat(),
        })
    }
}
