//! Indices that pick single elements.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::{BLOCK, Scatter, addable, gather_slices, position, with_width};
use crate::{
    Along, Disjoint, Element, Pool,
    arithmetic::{Arithmetic, with_arithmetic},
    convert,
    reduce::TASK_ELEMENTS,
    simd::{dispatch, prefetch},
    with_scratch,
};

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
            let first = start / width;
            if (self.table.inner, self.index) == (1, Element::I64) {
                let indices = &cast_slice(indices)[first..];
                return with_width!(width, T => self.gather_in_rows::<T>(cast_slice(table), first, indices, cast_slice_mut(picks)), unreachable!());
            }
            self.for_places(indices, first..first + picks.len() / width, &mut |first, places| {
                gather_slices(width, table, places, &mut picks[first * width - start..]);
            });
        });
    }

    /// Gathers along the last axis from pick `first` on, in one pass that keeps memory busy.
    fn gather_in_rows<T: Copy>(&self, table: &[T], first: usize, indices: &[i64], picks: &mut [T]) {
        const GROUP: usize = 16;
        let (len, mut done) = (self.table.len, 0);
        while done < picks.len() {
            let (row, column) = ((first + done) / self.count, (first + done) % self.count);
            let (row, end) = (
                &table[row * len..][..len],
                picks.len().min(done + self.count - column),
            );
            let groups = picks[done..end]
                .chunks_mut(GROUP)
                .zip(indices[done..end].chunks(GROUP));
            for (group, (picks, indices)) in groups.enumerate() {
                // The CPU cannot foresee the order in which the next row will be read.
                prefetch::<true>(
                    row.as_ptr()
                        .wrapping_add(len + column + group * GROUP)
                        .cast(),
                );
                for (pick, &index) in picks.iter_mut().zip(indices) {
                    *pick = *row
                        .get(index as usize)
                        .unwrap_or_else(|| &row[position(index, len)]);
                }
            }
            done = end;
        }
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
