//! Ops that only move elements. Above five axes, they work on one axis at a time.

use milane_graph::Dim;
use milane_graph::ops::{Pad, PadMode, Slice};

use super::shape::{MAX_RANK, along, legal, raised};
use super::site::Site;
use crate::{Builder, DType, Op, Result, Tensor, Var};

impl Site<'_> {
    /// Axis `i` of the result is axis `order[i]` of `x`, which has `shape`.
    pub fn transpose(&mut self, mut x: Var, shape: &[usize], order: &[usize]) -> Result<Var> {
        let moved: Vec<_> = order.iter().map(|&axis| shape[axis]).collect();
        if order.iter().filter(|&&axis| shape[axis] > 1).is_sorted() {
            return self.b.reshape(x, &legal(&moved));
        }
        let (lengths, order) = match shape.len() {
            ..=MAX_RANK => (shape.into(), order.into()),
            _ => joined(shape, order),
        };
        if lengths.len() <= MAX_RANK {
            x = self.b.reshape(x, &lengths)?;
            x = self.b.transpose(x, &order)?;
            return self.b.reshape(x, &legal(&moved));
        }
        // Each step brings one axis forward, past those that are not yet in place.
        let mut current: Vec<_> = (0..order.len()).collect();
        for (place, axis) in order.iter().enumerate() {
            let from = place + current[place..].iter().take_while(|at| *at != axis).count();
            if from > place {
                let parts = [0..place, place..from, from..from + 1, from + 1..order.len()];
                let view = parts.map(|part| current[part].iter().map(|&at| lengths[at]).product());
                x = self.b.reshape(x, &view)?;
                x = self.b.transpose(x, &[0, 2, 1, 3])?;
                current[place..=from].rotate_right(1);
            }
        }
        self.b.reshape(x, &legal(&moved))
    }

    /// Broadcasts `x` from `shape` to `result`.
    pub fn expand(&mut self, x: Var, shape: &[usize], result: &[usize]) -> Result<Var> {
        let shape = raised(shape, result.len());
        let times: Vec<_> = result
            .iter()
            .zip(&shape)
            .map(|(all, own)| all / own)
            .collect();
        self.tile(x, &shape, &times)
    }

    pub fn tile(&mut self, x: Var, shape: &[usize], times: &[usize]) -> Result<Var> {
        if times.iter().all(|&count| count == 1) {
            return Ok(x);
        }
        let x = if self.b.dtype(x) == DType::Bool {
            x
        } else {
            self.as_number(x)?
        };
        by_axes(self.b, x, shape, times, 1, |b, x, times| b.tile(x, times))
    }

    pub fn slice(&mut self, op: &Slice) -> Result<Var> {
        let (x, shape) = (self.var(0), self.shape(0));
        let range = |axis: usize| {
            let range = (
                op.starts[axis].bound(),
                op.sizes[axis].bound(),
                op.strides[axis],
            );
            Some(range).filter(|&range| range != (0, shape[axis], 1))
        };
        let ranges: Vec<_> = (0..shape.len()).map(range).collect();
        by_axes(self.b, x, &shape, &ranges, None, |b, x, ranges| {
            let whole = ranges.iter().zip(b.shape(x));
            let ranges: Vec<_> = whole
                .map(|(range, &all)| range.unwrap_or((0, all, 1)))
                .collect();
            sliced(b, x, &ranges)
        })
    }

    pub fn reverse(&mut self, axes: &[usize]) -> Result<Var> {
        let (x, shape) = (self.var(0), self.shape(0));
        let turns: Vec<_> = (0..shape.len()).map(|axis| axes.contains(&axis)).collect();
        by_axes(self.b, x, &shape, &turns, false, |b, x, turns| {
            b.reverse(
                x,
                &(0..turns.len())
                    .filter(|&axis| turns[axis])
                    .collect::<Vec<_>>(),
            )
        })
    }

    /// Empty pieces are left out.
    pub fn concat(&mut self, axis: usize) -> Result<Var> {
        let mut pieces = Vec::new();
        for slot in 0..self.vars.len() {
            if self.vars[slot].is_some() {
                let piece = self.number(slot)?;
                pieces.push(self.b.reshape(piece, &along(&self.shape(slot), axis).0)?);
            }
        }
        self.b.concat(&pieces, along(&self.result(), axis).1)
    }

    /// Borders that MIL's `pad` cannot make are gathered, by the op's decomposition.
    pub fn pad(&mut self, op: &Pad) -> Result<Option<Var>> {
        let (x, shape) = (self.number(0)?, self.shape(0));
        let widths = |dims: &[Dim]| dims.iter().map(Dim::bound).collect::<Vec<_>>();
        let sides: Vec<_> = widths(&op.beginning)
            .into_iter()
            .zip(widths(&op.ending))
            .collect();
        let is_float = self.b.dtype(x).is_float();
        let mode = match op.mode {
            PadMode::Constant(value) if is_float => {
                let pad = |b: &mut Builder, x, sides: &[_]| b.pad(x, sides, value.to_f64());
                return by_axes(self.b, x, &shape, &sides, (0, 0), pad).map(Some);
            }
            PadMode::Constant(value) => {
                return self.bordered(x, shape, &sides, value.to_f64()).map(Some);
            }
            PadMode::Edge => crate::PadMode::Replicate,
            PadMode::Reflection => crate::PadMode::Reflect,
        };
        let (outer, image) = sides.split_at(sides.len().saturating_sub(2));
        let is_narrow = sides
            .iter()
            .zip(&shape)
            .all(|(&(before, after), &all)| before.max(after) < all);
        let is_image = (3..=4).contains(&shape.len()) && outer.iter().all(|&sides| sides == (0, 0));
        if !(is_float && is_narrow && is_image) {
            return Ok(None);
        }
        let pad = image
            .iter()
            .flat_map(|&(before, after)| [before as i32, after as i32]);
        let constant_val = Tensor::scalar(self.b.dtype(x), 0.0);
        self.b
            .push(Op::Pad {
                x,
                pad: pad.collect(),
                mode,
                constant_val,
            })
            .map(Some)
    }

    /// MIL pads only floats, so the borders of integers are joined on.
    fn bordered(
        &mut self,
        mut x: Var,
        mut shape: Vec<usize>,
        sides: &[(usize, usize)],
        value: f64,
    ) -> Result<Var> {
        for (axis, &(before, after)) in sides.iter().enumerate() {
            let (mut view, at) = along(&shape, axis);
            let mut pieces = vec![self.b.reshape(x, &view)?];
            for (width, place) in [(after, 1), (before, 0)] {
                if width > 0 {
                    view[at] = width;
                    pieces.insert(place, self.filled(value, &view)?);
                }
            }
            x = self.b.concat(&pieces, at)?;
            shape[axis] += before + after;
        }
        Ok(x)
    }
}

/// Along each axis, every `stride`th element of `(start, size, stride)`.
pub(super) fn sliced(b: &mut Builder, x: Var, ranges: &[(usize, usize, usize)]) -> Result<Var> {
    let each =
        |part: fn(&(usize, usize, usize)) -> usize| ranges.iter().map(part).collect::<Vec<_>>();
    if ranges.iter().all(|range| range.2 == 1) {
        return b.slice(x, &each(|range| range.0), &each(|range| range.1));
    }
    let ends = each(|(start, size, _)| start + size);
    b.slice_strided(x, &each(|range| range.0), &ends, &each(|range| range.2))
}

/// Applies an op that takes a setting for each axis, where `idle` leaves an axis alone.
fn by_axes<T: Copy + PartialEq>(
    b: &mut Builder,
    mut x: Var,
    shape: &[usize],
    settings: &[T],
    idle: T,
    op: impl Fn(&mut Builder, Var, &[T]) -> Result<Var>,
) -> Result<Var> {
    if settings.iter().all(|setting| *setting == idle) {
        return Ok(x);
    }
    if shape.len() <= MAX_RANK {
        let x = b.reshape(x, shape)?;
        return op(b, x, settings);
    }
    let mut shape = shape.to_vec();
    for (axis, &setting) in settings
        .iter()
        .enumerate()
        .filter(|(_, setting)| **setting != idle)
    {
        x = b.reshape(x, &along(&shape, axis).0)?;
        x = op(b, x, &[idle, setting, idle])?;
        shape[axis] = b.shape(x)[1];
    }
    Ok(x)
}

/// The same transposition, without axes of 1 and with axes that stay side by side as one.
fn joined(shape: &[usize], order: &[usize]) -> (Vec<usize>, Vec<usize>) {
    let order: Vec<_> = order
        .iter()
        .copied()
        .filter(|&axis| shape[axis] > 1)
        .collect();
    let follows =
        |&a: &usize, &b: &usize| a < b && shape[a + 1..b].iter().all(|&length| length == 1);
    let runs: Vec<_> = order.chunk_by(follows).collect();
    let mut sorted = runs.clone();
    sorted.sort_unstable();
    let lengths = sorted
        .iter()
        .map(|run| run.iter().map(|&axis| shape[axis]).product());
    let places = runs
        .iter()
        .map(|run| sorted.partition_point(|other| other < run));
    (lengths.collect(), places.collect())
}
