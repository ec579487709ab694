//! Gathers and scatters. A negative index counts from the end, and one out of range is clamped.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::{
    Along, Disjoint, Element, Pool,
    arithmetic::{Arithmetic, dispatch_floats, with_arithmetic},
    convert,
    reduce::TASK_ELEMENTS,
    simd::dispatch,
    with_scratch,
};

/// Indices that are decoded at a time.
const BLOCK: usize = 1024;

/// What a scatter does with the value that is there. Updates of one place apply in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scatter {
    /// Replaces it.
    Set,
    /// Adds to it. The type must be `F32`, `I32`, `I64` or `U64`.
    Add,
}

/// The position that `index` stands for on an axis of `size`, which is not 0.
#[inline(always)]
fn position(index: i64, size: usize) -> usize {
    let size = size as i64;
    (if index < 0 { index + size } else { index })
        .max(0)
        .min(size - 1) as usize
}

/// Evaluates an expression with `$T` as a type of `$width` bytes, or else the second expression.
macro_rules! with_width {
    ($width:expr, $T:ident => $body:expr, $otherwise:expr) => {
        match $width {
            1 => {
                type $T = [u8; 1];
                $body
            }
            2 => {
                type $T = [u8; 2];
                $body
            }
            4 => {
                type $T = [u8; 4];
                $body
            }
            8 => {
                type $T = [u8; 8];
                $body
            }
            _ => $otherwise,
        }
    };
}

/// Indices that pick whole slices: a table `[outer, sizes.., inner]` and picks `[outer, count, inner]`.
/// One size makes it `gather`; several make it `gatherND` or `scatterND`.
#[derive(Clone, Debug)]
pub struct SliceIndex {
    /// The type of the table and the picks.
    pub element: Element,
    /// The type of the indices, which are `[count, sizes.len()]`.
    pub index: Element,
    /// The product of the table's sizes before the indexed axes.
    pub outer: usize,
    /// The sizes of the indexed axes.
    pub sizes: Vec<usize>,
    /// The product of the table's sizes after the indexed axes.
    pub inner: usize,
    /// How many slices are picked.
    pub count: usize,
}

impl SliceIndex {
    /// Lends the row of the table that each pick stands for.
    fn with_rows(&self, pool: &Pool, indices: &[u8], work: &mut dyn FnMut(&[i64])) {
        let depth = self.sizes.len();
        with_scratch(self.count, |rows: &mut [i64]| {
            rows.fill(0);
            pool.for_chunks(rows, 8 * BLOCK, |start, rows| {
                with_scratch(BLOCK * depth, |tuples: &mut [i64]| {
                    for (first, rows) in (start..).step_by(BLOCK).zip(rows.chunks_mut(BLOCK)) {
                        let tuples = &mut tuples[..rows.len() * depth];
                        let indices = &indices[self.index.bytes(first * depth)..];
                        convert(
                            tuples.len(),
                            self.index,
                            indices,
                            Element::I64,
                            cast_slice_mut(tuples),
                        );
                        dispatch!(match self.sizes[..] {
                            [size] => flatten(tuples, &[size], rows),
                            [outer, inner] => flatten(tuples, &[outer, inner], rows),
                            _ => flatten(tuples, &self.sizes, rows),
                        });
                    }
                });
            });
            work(rows);
        });
    }

    /// Copies the picks out of `table`. An empty table gives zeros.
    pub fn gather(&self, pool: &Pool, table: &[u8], indices: &[u8], picks: &mut [u8]) {
        let (slice, rows_in_table) = (
            self.element.bytes(self.inner),
            self.sizes.iter().product::<usize>(),
        );
        let picks = &mut picks[..self.outer * self.count * slice];
        if rows_in_table == 0 || picks.is_empty() {
            return picks.fill(0);
        }
        self.with_rows(pool, indices, &mut |rows| {
            pool.for_chunks(
                picks,
                (2 * TASK_ELEMENTS).next_multiple_of(slice),
                |start, mut picks| {
                    let (mut outer, mut first) =
                        (start / slice / self.count, start / slice % self.count);
                    while let Some(run) = picks
                        .split_off_mut(..picks.len().min((self.count - first) * slice))
                        .filter(|run| !run.is_empty())
                    {
                        let table =
                            &table[outer * rows_in_table * slice..][..rows_in_table * slice];
                        gather_slices(slice, table, &rows[first..], run);
                        (outer, first) = (outer + 1, 0);
                    }
                },
            );
        });
    }

    /// Writes or adds the picks into `table`.
    pub fn scatter(
        &self,
        pool: &Pool,
        how: Scatter,
        picks: &[u8],
        indices: &[u8],
        table: &mut [u8],
    ) {
        let (slice, rows_in_table) = (
            self.element.bytes(self.inner),
            self.sizes.iter().product::<usize>(),
        );
        let table = &mut table[..self.outer * rows_in_table * slice];
        if table.is_empty() {
            return;
        }
        // A task owns some rows of the table and reads every index, which pays only for long slices.
        let worth_sharing = self.outer * self.count * self.inner >= 2 * TASK_ELEMENTS;
        let rows_in_task = match (worth_sharing, self.inner >= 64) {
            (true, true) => 1,
            (true, false) => rows_in_table,
            (false, _) => self.outer * rows_in_table,
        };
        self.with_rows(pool, indices, &mut |rows| {
            pool.for_chunks(table, rows_in_task * slice, |start, table| {
                let owned = start / slice..(start + table.len()) / slice;
                for outer in owned.start / rows_in_table..owned.end.div_ceil(rows_in_table) {
                    let picks = &picks[outer * self.count * slice..][..self.count * slice];
                    for (pick, &row) in picks.chunks_exact(slice).zip(rows) {
                        let row = outer * rows_in_table + row as usize;
                        if owned.contains(&row) {
                            self.update(
                                how,
                                pick,
                                &mut table[(row - owned.start) * slice..][..slice],
                            );
                        }
                    }
                }
            });
        });
    }

    fn update(&self, how: Scatter, pick: &[u8], row: &mut [u8]) {
        match how {
            Scatter::Set => row.copy_from_slice(pick),
            Scatter::Add => {
                with_arithmetic!(addable(self.element), T => add::<T>(cast_slice(pick), cast_slice_mut(row)))
            }
        }
    }
}

/// The row that each tuple of indices names. It vectorizes where the number of sizes is constant.
#[inline(always)]
fn flatten(tuples: &[i64], sizes: &[usize], rows: &mut [i64]) {
    for (row, tuple) in rows.iter_mut().zip(tuples.chunks_exact(sizes.len().max(1))) {
        let mut flat = 0;
        for axis in 0..sizes.len() {
            flat = flat * sizes[axis] + position(tuple[axis], sizes[axis]);
        }
        *row = flat as i64;
    }
}

fn addable(element: Element) -> Element {
    assert_eq!(
        element,
        element.computed_as(),
        "a scatter adds only in wide types"
    );
    element
}

fn add<T: Arithmetic>(addends: &[T], sums: &mut [T]) {
    dispatch_floats!(
        T,
        sums.iter_mut()
            .zip(addends)
            .for_each(|(sum, &addend)| *sum = sum.plus(addend))
    )
}

fn gather_slices(slice: usize, table: &[u8], rows: &[i64], picks: &mut [u8]) {
    with_width!(
        slice,
        T => {
            let table: &[T] = cast_slice(table);
            cast_slice_mut(picks).iter_mut().zip(rows).for_each(|(pick, &row): (&mut T, _)| *pick = table[row as usize]);
        },
        for (pick, &row) in picks.chunks_exact_mut(slice).zip(rows) {
            pick.copy_from_slice(&table[row as usize * slice..][..slice]);
        }
    )
}

/// One index for each element: a table `[outer, len, inner]`, and indices and picks
/// `[outer, count, inner]`. This is `gatherElements` and `scatterElements`.
#[derive(Clone, Copy, Debug)]
pub struct ElementIndex {
    /// The type of the table and the picks.
    pub element: Element,
    /// The type of the indices.
    pub index: Element,
    /// The table's shape.
    pub table: Along,
    /// The size of the indexed axis in the picks.
    pub count: usize,
}

impl ElementIndex {
    /// Calls `work(first pick, places)` for blocks of `picks`, with each pick's place in the table.
    fn for_places(
        &self,
        indices: &[u8],
        picks: std::ops::Range<usize>,
        work: &mut dyn FnMut(usize, &[i64]),
    ) {
        let Along { len, inner, .. } = self.table;
        let plane = self.count * inner;
        with_scratch(BLOCK, |places: &mut [i64]| {
            for first in picks.clone().step_by(BLOCK) {
                let places = &mut places[..BLOCK.min(picks.end - first)];
                convert(
                    places.len(),
                    self.index,
                    &indices[self.index.bytes(first)..],
                    Element::I64,
                    cast_slice_mut(places),
                );
                // Along a run, the place of index 0 stands still or rises by one.
                let (run, rise) = if inner == 1 { (plane, 0) } else { (inner, 1) };
                let (mut at, mut rest) = (first, &mut *places);
                dispatch!(while !rest.is_empty() {
                    let places = rest
                        .split_off_mut(..rest.len().min(run - at % run))
                        .unwrap_or_default();
                    let base = at / plane * len * inner + at % inner;
                    at += places.len();
                    for (step, place) in places.iter_mut().enumerate() {
                        *place = (base + step * rise + position(*place, len) * inner) as i64;
                    }
                });
                work(first, places);
            }
        });
    }

    /// Copies the picks out of `table`. An empty table gives zeros.
    pub fn gather(&self, pool: &Pool, table: &[u8], indices: &[u8], picks: &mut [u8]) {
        let width = self.element.bytes(1);
        let picks = &mut picks[..self.table.outer * self.count * self.table.inner * width];
        if self.table.len == 0 {
            return picks.fill(0);
        }
        let table = &table[..self.table.count() * width];
        pool.for_chunks(picks, TASK_ELEMENTS / 4 * width, |start, picks| {
            self.for_places(
                indices,
                start / width..(start + picks.len()) / width,
                &mut |first, places| {
                    gather_slices(width, table, places, &mut picks[first * width - start..]);
                },
            );
        });
    }

    /// Writes or adds the picks into `table`.
    pub fn scatter(
        &self,
        pool: &Pool,
        how: Scatter,
        picks: &[u8],
        indices: &[u8],
        table: &mut [u8],
    ) {
        let (width, Along { outer, len, inner }) = (self.element.bytes(1), self.table);
        let (picks_in_plane, plane) = (self.count * inner, len * inner);
        if picks_in_plane == 0 || len == 0 {
            return;
        }
        let table = Disjoint::new(table);
        pool.for_ranges(outer, TASK_ELEMENTS / 4 / picks_in_plane, |planes| {
            let base = planes.start * plane;
            // SAFETY: each plane of the table belongs to one task.
            let table = unsafe { table.slice(base * width..planes.end * plane * width) };
            self.for_places(indices, planes.start * picks_in_plane..planes.end * picks_in_plane, &mut |first, places| {
                let picks = &picks[first * width..][..places.len() * width];
                match how {
                    Scatter::Set => with_width!(width, T => scatter_each::<T>(picks, places, base, table, |_, new| new), unreachable!()),
                    Scatter::Add => with_arithmetic!(addable(self.element), T => scatter_each(picks, places, base, table, T::plus)),
                }
            });
        });
    }
}

fn scatter_each<T: Pod>(
    picks: &[u8],
    places: &[i64],
    base: usize,
    table: &mut [u8],
    combine: impl Fn(T, T) -> T,
) {
    let table: &mut [T] = cast_slice_mut(table);
    for (&pick, &place) in cast_slice(picks).iter().zip(places) {
        let slot = &mut table[place as usize - base];
        *slot = combine(*slot, pick);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_and_elements_match_plain_loops() {
        let (mut rng, pool) = (fastrand::Rng::with_seed(5), Pool::new(3));
        for round in 0..60 {
            let (outer, len, count) = (rng.usize(1..9), rng.usize(1..40), rng.usize(1..200));
            let inner = [1, 2, 5, 300][round % 4];
            let table: Vec<i32> = (0..outer * len * inner).map(|_| rng.i32(..)).collect();
            let indices: Vec<i64> = (0..count).map(|_| rng.i64(-45..45)).collect();
            let (mut expected, mut doubled, mut spread) = (Vec::new(), table.clone(), Vec::new());
            for (plane, &index) in
                (0..outer).flat_map(|plane| indices.iter().map(move |index| (plane, index)))
            {
                let row = index
                    .clamp(-(len as i64), len as i64 - 1)
                    .rem_euclid(len as i64) as usize;
                for at in (plane * len + row) * inner..(plane * len + row + 1) * inner {
                    expected.push(table[at]);
                    doubled[at] = doubled[at].wrapping_add(table[at]);
                    spread.push(index as i32);
                }
            }
            let element = Element::I32;
            let slices = SliceIndex {
                element,
                index: Element::I64,
                outer,
                sizes: vec![len],
                inner,
                count,
            };
            let elements = ElementIndex {
                element,
                index: Element::I32,
                table: Along { outer, len, inner },
                count,
            };
            let (mut picks, mut sums) = (
                [(); 2].map(|()| vec![0; expected.len()]),
                [table.clone(), table.clone()],
            );
            slices.gather(
                &pool,
                cast_slice(&table),
                cast_slice(&indices),
                cast_slice_mut(&mut picks[0]),
            );
            elements.gather(
                &pool,
                cast_slice(&table),
                cast_slice(&spread),
                cast_slice_mut(&mut picks[1]),
            );
            slices.scatter(
                &pool,
                Scatter::Add,
                cast_slice(&expected),
                cast_slice(&indices),
                cast_slice_mut(&mut sums[0]),
            );
            elements.scatter(
                &pool,
                Scatter::Add,
                cast_slice(&expected),
                cast_slice(&spread),
                cast_slice_mut(&mut sums[1]),
            );
            assert!(
                picks.iter().all(|picks| *picks == expected)
                    && sums.iter().all(|sums| *sums == doubled),
                "{slices:?}"
            );
        }
    }

    #[test]
    fn extreme_indices_are_clamped() {
        assert_eq!(
            [i64::MIN, -1, i64::MAX].map(|index| position(index, 3)),
            [0, 2, 2]
        );
    }
}
