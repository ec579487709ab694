//! Gathers and scatters. A negative index counts from the end, and one out of range is clamped.

mod elements;
mod slices;

use bytemuck::{cast_slice, cast_slice_mut};

pub use elements::ElementIndex;
pub use slices::SliceIndex;

use crate::Element;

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
use with_width;

fn addable(element: Element) -> Element {
    assert_eq!(
        element,
        element.computed_as(),
        "a scatter adds only in wide types"
    );
    element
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Along, Pool};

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
                    spread.push(index);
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
                index: if round % 8 < 4 {
                    Element::I64
                } else {
                    Element::I32
                },
                table: Along { outer, len, inner },
                count,
            };
            let mut words = spread.clone();
            let stored = &mut cast_slice_mut(&mut words)[..elements.index.bytes(spread.len())];
            crate::convert(
                spread.len(),
                Element::I64,
                cast_slice(&spread),
                elements.index,
                stored,
            );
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
                stored,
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
                stored,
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
