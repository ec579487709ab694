//! Kernels that walk one axis in order: the position of an extreme, and running sums.

use bytemuck::{cast_slice, cast_slice_mut};

use super::{Along, Reduce, Reduction};
use crate::{
    Disjoint, Element, Pool,
    arithmetic::{Arithmetic, dispatch_floats, with_arithmetic},
    convert, with_scratch,
};

/// Lines, or elements of one line, that are handled at a time.
const STRIP: usize = 1024;

/// A planned `argMin` or `argMax`. The first extreme wins, and NaN counts as one.
#[derive(Clone, Debug)]
pub struct ArgExtreme {
    along: Along,
    element: Element,
    index: Element,
    extremes: Reduce,
}

impl ArgExtreme {
    /// Plans to find where `extreme`, which is `Max` or `Min`, lies, as integers of type `index`.
    pub fn new(extreme: Reduction, element: Element, along: Along, index: Element) -> Self {
        assert!(
            matches!(extreme, Reduction::Max | Reduction::Min) && u32::try_from(along.len).is_ok()
        );
        let extremes = Reduce::new(
            extreme,
            element,
            &[along.outer, along.len, along.inner],
            &[1],
        );
        Self {
            along,
            element,
            index,
            extremes,
        }
    }

    /// Writes `[outer, inner]` positions. Slices are aligned.
    pub fn run(&self, pool: &Pool, source: &[u8], target: &mut [u8]) {
        let outputs = self.along.outer * self.along.inner;
        with_scratch(self.element.computed_as().bytes(outputs), |extremes| {
            self.extremes.run_wide(pool, source, extremes);
            with_scratch(outputs, |positions: &mut [u32]| {
                with_arithmetic!(self.element, T => self.find::<T>(pool, source, cast_slice(extremes), positions));
                convert(
                    outputs,
                    Element::U32,
                    cast_slice(positions),
                    self.index,
                    target,
                );
            });
        });
    }

    fn find<T: Arithmetic>(
        &self,
        pool: &Pool,
        source: &[u8],
        extremes: &[T],
        positions: &mut [u32],
    ) {
        let Along { len, inner, .. } = self.along;
        let positions = Disjoint::new(positions);
        self.along.for_strips(
            pool,
            self.along.strip_width(pool, STRIP),
            &|outer, columns| {
                let outputs = outer * inner + columns.start..outer * inner + columns.end;
                // SAFETY: each strip has its own outputs.
                let (extremes, positions) = (&extremes[outputs.clone()], unsafe {
                    positions.slice(outputs)
                });
                positions.fill(0);
                let row = |index: usize| (outer * len + index) * inner + columns.start;
                if inner == 1 {
                    let search = |start| {
                        with_wide(
                            self.element,
                            source,
                            row(start),
                            STRIP.min(len - start),
                            |values| first_match(values, extremes[0]).map(|at| start + at),
                        )
                    };
                    positions[0] = (0..len).step_by(STRIP).find_map(search).unwrap_or(0) as u32;
                    return;
                }
                for index in (0..len).rev() {
                    with_wide(self.element, source, row(index), columns.len(), |values| {
                        mark_matches(values, extremes, index as u32, positions)
                    });
                }
            },
        );
    }
}

/// Lends `count` elements from `start` on, in the type in which they are computed.
#[inline(always)]
fn with_wide<T: Arithmetic, R>(
    element: Element,
    source: &[u8],
    start: usize,
    count: usize,
    work: impl FnOnce(&[T]) -> R,
) -> R {
    let source = &source[element.bytes(start)..][..element.bytes(count)];
    if element == T::ELEMENT {
        return work(cast_slice(source));
    }
    with_scratch(count, |values: &mut [T]| {
        convert(count, element, source, T::ELEMENT, cast_slice_mut(values));
        work(values)
    })
}

#[inline(never)]
fn first_match<T: Arithmetic>(values: &[T], extreme: T) -> Option<usize> {
    const GROUP: usize = 32;
    let matches = |x: &T| (*x == extreme) | x.is_nan();
    let groups = values.as_chunks::<GROUP>().0;
    let passed = dispatch_floats!(T, {
        let mut passed = 0;
        while passed < groups.len() && !groups[passed].iter().fold(false, |any, x| any | matches(x))
        {
            passed += 1;
        }
        passed * GROUP
    });
    Some(passed + values[passed..].iter().position(matches)?)
}

#[inline(never)]
fn mark_matches<T: Arithmetic>(values: &[T], extremes: &[T], index: u32, positions: &mut [u32]) {
    dispatch_floats!(
        T,
        for ((position, &x), &extreme) in positions.iter_mut().zip(values).zip(extremes) {
            *position = if (x == extreme) | x.is_nan() {
                index
            } else {
                *position
            };
        }
    )
}

/// Running sums along an axis.
#[derive(Clone, Copy, Debug)]
pub struct CumulativeSum {
    /// The type of both tensors.
    pub element: Element,
    /// The shape of both tensors.
    pub along: Along,
    /// Whether each sum leaves out its own position.
    pub exclusive: bool,
    /// Whether sums run from the end.
    pub reversed: bool,
}

impl CumulativeSum {
    /// Sums `source` into `target`, which are aligned. Narrow floats are summed in f32.
    pub fn run(&self, pool: &Pool, source: &[u8], target: &mut [u8]) {
        with_arithmetic!(self.element, T => self.run_as::<T>(pool, source, target));
    }

    fn run_as<T: Arithmetic>(&self, pool: &Pool, source: &[u8], target: &mut [u8]) {
        let (Along { len, inner, .. }, element) = (self.along, self.element);
        // Whole rows are contiguous, so several go at a time.
        let rows = (STRIP / inner.max(1)).max(1);
        let target = Disjoint::new(target);
        // Narrower strips would share pages, and each core would fetch ahead into another's lines.
        self.along.for_strips(pool, STRIP, &|outer, columns| {
            with_scratch(2 * STRIP, |scratch: &mut [T]| {
                let (sums, tile) = scratch.split_at_mut(columns.len());
                sums.fill(T::ZERO);
                for done in (0..len).step_by(rows) {
                    let rows = rows.min(len - done);
                    let first = if self.reversed {
                        len - done - rows
                    } else {
                        done
                    };
                    let at = element.bytes((outer * len + first) * inner + columns.start);
                    let tile = &mut tile[..rows * columns.len()];
                    // SAFETY: the tile lies in this strip, which no other task has.
                    let target = unsafe { target.slice(at..at + element.bytes(tile.len())) };
                    if element == T::ELEMENT && rows == 1 {
                        self.add_row(
                            cast_slice(&source[at..][..target.len()]),
                            sums,
                            cast_slice_mut(target),
                        );
                        continue;
                    }
                    convert(
                        tile.len(),
                        element,
                        &source[at..],
                        T::ELEMENT,
                        cast_slice_mut(tile),
                    );
                    self.scan(tile, sums);
                    convert(tile.len(), T::ELEMENT, cast_slice(tile), element, target);
                }
            });
        });
    }

    /// [`Self::scan`] of one row that needs no conversion, in one pass.
    fn add_row<T: Arithmetic>(&self, row: &[T], sums: &mut [T], out: &mut [T]) {
        let exclusive = self.exclusive;
        dispatch_floats!(
            T,
            for ((sum, &x), y) in sums.iter_mut().zip(row).zip(out) {
                let next = sum.plus(x);
                (*y, *sum) = (if exclusive { *sum } else { next }, next);
            }
        )
    }

    fn scan<T: Arithmetic>(&self, tile: &mut [T], sums: &mut [T]) {
        let exclusive = self.exclusive;
        let step = move |sum: T, x: &mut T| {
            let next = sum.plus(*x);
            *x = if exclusive { sum } else { next };
            next
        };
        if let [sum] = sums {
            *sum = if self.reversed {
                tile.iter_mut().rfold(*sum, step)
            } else {
                tile.iter_mut().fold(*sum, step)
            };
            return;
        }
        let mut rows = tile.chunks_exact_mut(sums.len());
        dispatch_floats!(
            T,
            while let Some(row) = if self.reversed {
                rows.next_back()
            } else {
                rows.next()
            } {
                for (sum, x) in sums.iter_mut().zip(row) {
                    *sum = step(*sum, x);
                }
            }
        )
    }
}
