//! Ops that only move elements.

use milane_mil::{Op, Var};

use super::shape::{fold, lengths, two_axes};
use super::{Half, Shape, Size};
use crate::ane::Feature;
use crate::ane::layout::MAX_AXIS;

/// Compile time grows steeply from 12 branches that meet again.
const MAX_RUNS: usize = 11;

impl Half<'_> {
    /// The result of moving this value's elements about.
    fn moved(self, var: Option<Var>, shape: Shape) -> Self {
        self.derive(var, shape).sized(self.size_once_moved())
    }

    fn size_once_moved(self) -> Size {
        match self.size {
            Size::Probability | Size::Steps(_) => Size::Unknown,
            size => size,
        }
    }

    /// Axis `i` of the result is axis `order[i]` of this value.
    pub fn transpose(self, order: &[usize]) -> Self {
        let shape: Shape = order.iter().map(|&axis| self.shape[axis]).collect();
        if order
            .iter()
            .filter(|&&axis| self.shape[axis] > 1)
            .is_sorted()
        {
            return self.reshape(&shape);
        }
        // Axes that stay side by side share a tag: where the first of them goes, from 1.
        let mut tags = vec![0; order.len()];
        for (at, &axis) in order.iter().enumerate() {
            tags[axis] = if at > 0 && order[at - 1] + 1 == axis {
                tags[axis - 1]
            } else {
                at + 1
            };
        }
        let axes = fold(self.shape.iter().copied().zip(tags));
        let mut perm: Vec<i32> = (0..axes.len() as i32).collect();
        perm.sort_by_key(|&axis| axes[axis as usize].1);
        let var = self
            .view(&lengths(&axes, |_| true))
            .and_then(|x| self.emitter.push(Op::Transpose { x, perm }));
        self.moved(var, shape)
    }

    /// Exchanges two axes.
    pub fn swap(self, a: usize, b: usize) -> Self {
        let mut order: Vec<usize> = (0..self.rank()).collect();
        order.swap(a, b);
        self.transpose(&order)
    }

    /// Four axes that hold this value, and the place of `axis` among them: the channels if nothing
    /// comes before it, and otherwise the height.
    fn upright(self, axis: usize) -> ([usize; 4], usize) {
        let [outer, length, inner] = self.shape.around(axis);
        if outer > 1 {
            let [batch, planes] = two_axes(outer);
            return ([batch, planes, length, inner], 2);
        }
        let width = self.shape[self.rank() - 1];
        let keeps_rows = axis + 1 < self.rank() && width.max(inner / width) <= MAX_AXIS;
        let [height, width] = if keeps_rows {
            [inner / width, width]
        } else {
            two_axes(inner)
        };
        ([1, length, height, width], 1)
    }

    /// `len` entries along `axis`, from `start`. An offset along the width would turn large values
    /// into infinities on some engines, so the axis is never there.
    pub fn slice(self, axis: usize, start: usize, len: usize) -> Self {
        if len == self.shape[axis] {
            return self;
        }
        let (shape, at) = self.upright(axis);
        if at == 2 && shape[3] > MAX_AXIS {
            return self.swap(0, axis).slice(0, start, len).swap(0, axis);
        }
        let (mut begin, mut size) = (vec![0; 4], shape.map(|length| length as i32).to_vec());
        (begin[at], size[at]) = (start as i32, len as i32);
        let var = self
            .view(&shape)
            .and_then(|x| self.emitter.push(Op::SliceBySize { x, begin, size }));
        self.moved(var, self.shape.with(axis, len))
    }

    /// The leading block of `size` of a port-shaped value, which needs no offset.
    pub fn trim(self, size: [usize; 4]) -> Self {
        if *self.shape == size {
            return self;
        }
        let op = |x| Op::SliceBySize {
            x,
            begin: vec![0; 4],
            size: size.map(|length| length as i32).into(),
        };
        self.moved(
            self.view(&self.shape)
                .and_then(|x| self.emitter.push(op(x))),
            size[..].into(),
        )
    }

    /// Joins `parts`, of which there is at least one, along `axis`.
    pub fn concat(parts: &[Self], axis: usize) -> Self {
        let [first, rest @ ..] = parts else {
            unreachable!("the graph's builder refuses an empty concatenation")
        };
        if rest.is_empty() {
            return *first;
        }
        let shape = first
            .shape
            .with(axis, parts.iter().map(|part| part.shape[axis]).sum());
        let (view, at) = first.upright(axis);
        if at == 2 && (view[3] > MAX_AXIS || !first.emitter.has(Feature::ConcatHeight)) {
            let parts: Vec<_> = parts.iter().map(|part| part.swap(0, axis)).collect();
            return Self::concat(&parts, 0).swap(0, axis);
        }
        first.emitter.need(
            [Feature::ConcatChannels, Feature::ConcatHeight][at - 1],
            "concat",
        );
        first.emitter.check_shape(&[shape[axis]]);
        let values: Option<Vec<Var>> = parts
            .iter()
            .map(|part| part.view(&part.upright(axis).0))
            .collect();
        let var = values.and_then(|values| {
            first.emitter.push(Op::Concat {
                values,
                axis: at as i32,
                interleave: false,
            })
        });
        Self {
            is_gradient: parts.iter().any(|part| part.is_gradient),
            ..first.derive(var, shape)
        }
    }

    /// The entries along `axis` at `indices`, as slices of evenly spaced runs.
    pub fn pick(self, axis: usize, indices: &[usize]) -> Self {
        let (length, first) = (self.shape[axis], indices[0]);
        let (count, stride) = (
            indices.len(),
            indices.get(1).map_or(1, |next| next.saturating_sub(first)),
        );
        let split = |outer: usize, inner: usize| {
            [
                &self.shape[..axis],
                &[outer, inner],
                &self.shape[axis + 1..],
            ]
            .concat()
        };
        let start = first.min(length.saturating_sub(count * stride));
        let is_even = indices
            .iter()
            .enumerate()
            .all(|(at, &index)| index == first + at * stride);
        if is_even && first - start < stride && count * stride <= length {
            let rows = self
                .slice(axis, start, count * stride)
                .reshape(&split(count, stride));
            return rows
                .slice(axis + 1, first - start, 1)
                .reshape(&self.shape.with(axis, count));
        }
        let times = count / length;
        if times * length == count
            && indices
                .iter()
                .enumerate()
                .all(|(at, &index)| index == at / times)
        {
            return self
                .reshape(&split(length, 1))
                .expand(&split(length, times))
                .reshape(&self.shape.with(axis, count));
        }
        let runs: Vec<&[usize]> = indices
            .chunk_by(|a, b| a + 1 == *b)
            .take(MAX_RUNS + 1)
            .collect();
        self.emitter.require(runs.len() <= MAX_RUNS, || {
            format!("it picks more than {MAX_RUNS} separate runs")
        });
        Self::concat(
            &runs
                .iter()
                .map(|run| self.slice(axis, run[0], run.len()))
                .collect::<Vec<_>>(),
            axis,
        )
    }

    /// Broadcasts to `shape`.
    pub fn expand(self, shape: &[usize]) -> Self {
        let own = self.shape.raised(shape.len());
        let added: Shape = own
            .iter()
            .zip(shape)
            .map(|(&own, &wanted)| wanted / own)
            .collect();
        if added.count() == 1 {
            return self.reshape(shape);
        }
        (self * self.emitter.table("ones", &added, |_| 1.0)).sized(self.size_once_moved())
    }

    /// Adds entries of `value` before and after `axis`.
    pub fn pad(self, axis: usize, before: usize, after: usize, value: f32) -> Self {
        let border = |length| {
            self.emitter.table(
                &format!("full {value}"),
                &self.shape.with(axis, length),
                |_| value,
            )
        };
        let parts = [
            (before > 0).then(|| border(before)),
            Some(self),
            (after > 0).then(|| border(after)),
        ];
        Self::concat(&parts.into_iter().flatten().collect::<Vec<_>>(), axis)
    }
}
