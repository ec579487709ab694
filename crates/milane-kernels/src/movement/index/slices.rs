//! Indices that pick whole slices.

use bytemuck::{cast_slice, cast_slice_mut};

use super::{BLOCK, Scatter, addable, gather_slices, position};
use crate::{
    Element, Pool,
    arithmetic::{Arithmetic, dispatch_floats, with_arithmetic},
    convert,
    reduce::TASK_ELEMENTS,
    simd::dispatch,
    with_scratch,
};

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

fn add<T: Arithmetic>(addends: &[T], sums: &mut [T]) {
    dispatch_floats!(
        T,
        sums.iter_mut()
            .zip(addends)
            .for_each(|(sum, &addend)| *sum = sum.plus(addend))
    )
}
