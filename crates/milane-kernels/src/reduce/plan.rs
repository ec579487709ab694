//! Reductions over any axes.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::{
    TASK_ELEMENTS,
    fold::{Direction, Fold},
};
use crate::{
    Disjoint, Element, Pool, View,
    arithmetic::{Arithmetic, dispatch_floats, with_arithmetic},
    convert,
    simd::{self, dispatch},
    view::{Axes, Axis},
    with_scratch,
};

/// The most elements in a tile.
const TILE: usize = 2048;
/// Long reductions are cut into up to this many parts, whose totals are then combined. That gives
/// threads work when outputs are few, and keeps sums short.
const MAX_PARTS: usize = 256;
const MAX_PARTIAL_TOTALS: usize = 64 << 10;

/// What a reduction computes. Integers take those up to `Min`, and wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)] // Each is the WebNN reduction of its name.
pub enum Reduction {
    Sum,
    SumSquare,
    L1,
    Product,
    Max,
    Min,
    Mean,
    L2,
    LogSum,
    LogSumExp,
}

impl Reduction {
    fn fold(self) -> Fold {
        match self {
            Self::Product => Fold::Product,
            Self::Max => Fold::Max,
            Self::Min => Fold::Min,
            _ => Fold::Sum,
        }
    }
}

/// A planned reduction of a row-major tensor. Narrow floats are summed in f32 and rounded once.
#[derive(Clone, Debug)]
pub struct Reduce {
    op: Reduction,
    element: Element,
    /// The kept axes, but for the innermost, which is `line`.
    outer: Axes<1>,
    line: Axis<1>,
    reduced: Axes<1>,
    direction: Direction,
    /// Outputs that one tile adds to.
    width: usize,
    /// Reduced positions in one part.
    part: usize,
}

/// One pass over the input.
struct Pass<'a, T> {
    op: Reduction,
    source: &'a [u8],
    /// For `LogSumExp`, what each output subtracts from its inputs.
    shifts: &'a [T],
}

impl Reduce {
    /// Plans to reduce the `axes` of a tensor of `shape`.
    pub fn new(op: Reduction, element: Element, shape: &[usize], axes: &[usize]) -> Self {
        use Reduction::*;
        assert!(
            element.is_float() || !matches!(op, Mean | L2 | LogSum | LogSumExp),
            "{op:?} needs floats"
        );
        let strides = View::dense(shape).strides;
        let group = |reduced: bool| {
            let chosen = (0..shape.len()).filter(|axis| axes.contains(axis) == reduced);
            Axes::merged(chosen.map(|axis| Axis {
                size: shape[axis],
                strides: [strides[axis]],
            }))
        };
        let (mut outer, reduced) = (group(false), group(true));
        let (line, run) = (outer.pop(), reduced.inner());
        let (direction, width, unit) = match run.strides {
            [1] if run.size <= TILE => (Direction::Rows, TILE / run.size.max(1), run.size),
            [1] => (Direction::Rows, 1, TILE),
            _ => (Direction::Columns, TILE, 1),
        };
        let width = width.min(line.size).max(1);
        let most_parts =
            (MAX_PARTIAL_TOTALS / (outer.len() * line.size).max(1)).clamp(1, MAX_PARTS);
        let part = reduced
            .len()
            .div_ceil(most_parts)
            .max((TASK_ELEMENTS / 2 / width).max(64))
            .next_multiple_of(unit.max(1));
        Self {
            op,
            element,
            outer,
            line,
            reduced,
            direction,
            width,
            part,
        }
    }

    fn outputs(&self) -> usize {
        self.outer.len() * self.line.size
    }

    /// Reduces `source` into `target`, which are aligned and have the planned type.
    pub fn run(&self, pool: &Pool, source: &[u8], target: &mut [u8]) {
        let (outputs, wide) = (self.outputs(), self.element.computed_as());
        if wide == self.element {
            return self.run_wide(pool, source, &mut target[..wide.bytes(outputs)]);
        }
        with_scratch(wide.bytes(outputs), |totals| {
            self.run_wide(pool, source, totals);
            convert(outputs, wide, totals, self.element, target);
        });
    }

    /// Gives the results in the type in which they are computed.
    pub(super) fn run_wide(&self, pool: &Pool, source: &[u8], totals: &mut [u8]) {
        if totals.is_empty() {
            return;
        }
        if self.op == Reduction::LogSumExp {
            return self.log_sum_exp(pool, source, cast_slice_mut(totals));
        }
        with_arithmetic!(self.element, T => self.fold::<T>(pool, &Pass { op: self.op, source, shifts: &[] }, cast_slice_mut(totals)));
        let count = self.reduced.len() as f32;
        match self.op {
            Reduction::Mean => cast_slice_mut(totals)
                .iter_mut()
                .for_each(|sum: &mut f32| *sum /= count),
            Reduction::L2 => cast_slice_mut(totals)
                .iter_mut()
                .for_each(|sum: &mut f32| *sum = sum.sqrt()),
            Reduction::LogSum => log(cast_slice_mut(totals)),
            _ => {}
        }
    }

    fn log_sum_exp(&self, pool: &Pool, source: &[u8], totals: &mut [f32]) {
        with_scratch(totals.len(), |shifts: &mut [f32]| {
            self.fold(
                pool,
                &Pass {
                    op: Reduction::Max,
                    source,
                    shifts: &[],
                },
                shifts,
            );
            shifts
                .iter_mut()
                .for_each(|max| *max = if max.is_finite() { *max } else { 0.0 });
            self.fold(
                pool,
                &Pass {
                    op: Reduction::LogSumExp,
                    source,
                    shifts,
                },
                totals,
            );
            log(totals);
            totals
                .iter_mut()
                .zip(shifts)
                .for_each(|(total, shift)| *total += *shift);
        });
    }

    fn fold<T: Arithmetic>(&self, pool: &Pool, pass: &Pass<T>, totals: &mut [T]) {
        let parts = self.reduced.len().div_ceil(self.part);
        if parts < 2 {
            return self.fold_parts(pool, pass, totals);
        }
        with_scratch(parts * totals.len(), |partial: &mut [T]| {
            self.fold_parts(pool, pass, partial);
            totals.fill(pass.op.fold().identity());
            pass.op.fold().apply(Direction::Columns, partial, totals);
        });
    }

    /// `partial` is `[parts, outputs]`.
    fn fold_parts<T: Arithmetic>(&self, pool: &Pool, pass: &Pass<T>, partial: &mut [T]) {
        let (line, reduced, lines) = (self.line.size, self.reduced.len(), self.outer.len());
        let across = line.div_ceil(self.width);
        let (tasks, partial) = (partial.len() / line * across, Disjoint::new(partial));
        pool.for_ranges(
            tasks,
            TASK_ELEMENTS / (self.width * self.part.min(reduced)).max(1),
            |tasks| {
                with_scratch(TILE, |staged: &mut [T]| {
                    for task in tasks {
                        let (part, outer, first) = (
                            task / across / lines,
                            task / across % lines,
                            task % across * self.width,
                        );
                        let at = task / across * line + first;
                        // SAFETY: each task has its own piece of one line of one part.
                        let totals =
                            unsafe { partial.slice(at..at + self.width.min(line - first)) };
                        let [base] = self.line.advance(self.outer.offsets(outer), first);
                        let shifts = pass.shifts.get(outer * line + first..).unwrap_or_default();
                        let positions = part * self.part..reduced.min((part + 1) * self.part);
                        self.fold_piece(
                            &Pass { shifts, ..*pass },
                            base as usize,
                            positions,
                            staged,
                            totals,
                        );
                    }
                });
            },
        );
    }

    /// Folds `positions` of the reduced axes into neighbouring totals, whose inputs start at `base`.
    fn fold_piece<T: Arithmetic>(
        &self,
        pass: &Pass<T>,
        base: usize,
        positions: Range<usize>,
        staged: &mut [T],
        totals: &mut [T],
    ) {
        totals.fill(pass.op.fold().identity());
        let ([stride], width) = (self.reduced.inner().strides, totals.len());
        // A tile holds several positions only if they are contiguous.
        let step = if self.direction == Direction::Rows || width == self.line.size {
            TILE / width
        } else {
            1
        };
        for ([offset], len) in self.reduced.runs(positions) {
            for done in (0..len).step_by(step) {
                let start = base + (offset + done as isize * stride) as usize;
                let staged = &mut staged[..step.min(len - done) * width];
                let tile = self.stage(
                    pass,
                    &pass.source[self.element.bytes(start)..],
                    width,
                    staged,
                );
                pass.op.fold().apply(self.direction, tile, totals);
            }
        }
    }

    /// The terms that the first elements of `source` contribute: in place, or in `staged`.
    fn stage<'a, T: Arithmetic>(
        &self,
        pass: &Pass<T>,
        source: &'a [u8],
        width: usize,
        staged: &'a mut [T],
    ) -> &'a [T] {
        use Reduction::*;
        if self.element == T::ELEMENT && !matches!(pass.op, SumSquare | L2 | L1 | LogSumExp) {
            return cast_slice(&source[..size_of_val(staged)]);
        }
        convert(
            staged.len(),
            self.element,
            source,
            T::ELEMENT,
            cast_slice_mut(staged),
        );
        match pass.op {
            SumSquare | L2 => dispatch_floats!(T, staged.iter_mut().for_each(|x| *x = x.times(*x))),
            L1 => dispatch_floats!(T, staged.iter_mut().for_each(|x| *x = x.magnitude())),
            LogSumExp => shifted_exp(
                self.direction,
                cast_slice_mut(staged),
                cast_slice(&pass.shifts[..width]),
            ),
            _ => {}
        }
        staged
    }
}

#[allow(clippy::redundant_closure)] // Only a closure can be marked to be inlined.
fn shifted_exp(direction: Direction, tile: &mut [f32], shifts: &[f32]) {
    let row = tile.len() / shifts.len();
    match direction {
        Direction::Rows => tile
            .chunks_mut(row)
            .zip(shifts)
            .for_each(|(row, shift)| row.iter_mut().for_each(|x| *x -= shift)),
        Direction::Columns => tile.chunks_mut(shifts.len()).for_each(|row| {
            row.iter_mut()
                .zip(shifts)
                .for_each(|(x, shift)| *x -= shift)
        }),
    }
    dispatch!(V => simd::map_in_place::<V>(tile, #[inline(always)] |x| simd::math::exp(x)));
}

#[allow(clippy::redundant_closure)] // As above.
fn log(values: &mut [f32]) {
    dispatch!(V => simd::map_in_place::<V>(values, #[inline(always)] |x| crate::elementwise::math::log(x)));
}
