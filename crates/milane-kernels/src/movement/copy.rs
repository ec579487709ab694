//! One routine for every copy between two strided views.

use std::cmp::Reverse;

use super::plane::{self, Plane};
use crate::{
    Disjoint, Pool,
    view::{Axes, Axis, View},
};

/// The bytes that one tile moves, roughly, and the fewest that are worth a second thread.
const TILE_BYTES: usize = 64 << 10;
/// The side of a transposed tile. Its rows stay within the first-level TLB.
const TILE_SIDE: usize = 64;

/// A planned copy from one view to another: transpose, slice, expand, tile, reverse, and each
/// part of a concatenation. Bits are kept as they are, and buffers need no alignment.
#[derive(Clone, Debug)]
pub struct StridedCopy {
    /// The bytes that move as one.
    item: usize,
    // Offsets and strides are in bytes: the source's, then the target's.
    start: [isize; 2],
    outer: Axes<2>,
    rows: Axis<2>,
    columns: Axis<2>,
    /// The rows and columns of a tile.
    tile: [usize; 2],
    extents: [usize; 2],
}

impl StridedCopy {
    /// Plans to copy a tensor of `shape`, whose elements have `width` bytes, between two views.
    ///
    /// # Panics
    /// If elements of `to` could overlap.
    pub fn new(width: usize, shape: &[usize], from: &View, to: &View) -> Self {
        let extents = [from, to].map(|view| {
            view.extent(shape)
                .checked_mul(width)
                .expect("a view is too large")
        });
        let mut axes = Axes::of(shape, [from, to]).0;
        axes.sort_by_key(|axis| Reverse(axis.strides[1].unsigned_abs()));
        assert!(
            extents[1] == 0 || is_injective(&axes),
            "the target of a copy overlaps itself"
        );
        axes.iter_mut()
            .for_each(|axis| axis.strides = axis.advance([0; 2], width));
        axes.push(Axis {
            size: width,
            strides: [1; 2],
        });
        let mut outer = Axes::merged(axes);

        let run = outer.inner();
        let item = if run.strides == [1; 2] && plane::ITEMS.contains(&run.size) {
            outer.pop().size
        } else {
            1
        };
        let columns = outer.pop();
        // If the source is closer together along another axis, pair the two in square tiles.
        let reach = |axis: &Axis<2>| axis.strides[0].unsigned_abs();
        let closer = |index: &usize| (1..reach(&columns)).contains(&reach(&outer.0[*index]));
        let across = (0..outer.0.len())
            .filter(closer)
            .min_by_key(|&index| reach(&outer.0[index]));
        let (rows, widest) = match across {
            Some(index) => (outer.0.remove(index), TILE_SIDE * 2),
            None => (outer.pop(), TILE_BYTES / item),
        };
        let tile_columns = columns.size.clamp(1, widest);
        let tile_rows = match across {
            Some(_) => TILE_SIDE * (widest / tile_columns),
            None => widest / tile_columns,
        };
        let start = [from, to].map(|view| (view.offset * width) as isize);
        Self {
            item,
            start,
            outer,
            rows,
            columns,
            tile: [tile_rows, tile_columns],
            extents,
        }
    }

    /// Plans to gather the view `from` into a row-major tensor of `shape`.
    pub fn gather(width: usize, shape: &[usize], from: &View) -> Self {
        Self::new(width, shape, from, &View::dense(shape))
    }

    /// Copies. Bytes of `target` outside its view are left alone.
    pub fn run(&self, pool: &Pool, source: &[u8], target: &mut [u8]) {
        assert!(source.len() >= self.extents[0] && target.len() >= self.extents[1]);
        if self.extents[1] == 0 {
            return;
        }
        let [tile_rows, tile_columns] = self.tile;
        let (down, across) = (
            self.rows.size.div_ceil(tile_rows),
            self.columns.size.div_ceil(tile_columns),
        );
        let tile_bytes = self.rows.size.min(tile_rows) * tile_columns * self.item;
        let target = Disjoint::new(target);
        pool.for_ranges(
            self.outer.len() * down * across,
            TILE_BYTES.div_ceil(tile_bytes),
            |tiles| {
                for tile in tiles {
                    let (row, column) = (
                        tile / across % down * tile_rows,
                        tile % across * tile_columns,
                    );
                    let corner = self.outer.offsets(tile / across / down);
                    let [from, to] = self.columns.advance(self.rows.advance(corner, row), column);
                    let plane = Plane {
                        source: source.as_ptr().wrapping_offset(self.start[0] + from),
                        target: target.as_ptr().wrapping_offset(self.start[1] + to),
                        rows: Axis {
                            size: tile_rows.min(self.rows.size - row),
                            ..self.rows
                        },
                        columns: Axis {
                            size: tile_columns.min(self.columns.size - column),
                            ..self.columns
                        },
                    };
                    // SAFETY: both views lie inside their slices, the target's elements are distinct,
                    // and each tile is visited once.
                    unsafe { plane.copy(self.item) };
                }
            },
        );
    }
}

/// Whether each axis of the target, largest stride first, steps over all that the later ones span.
fn is_injective(axes: &[Axis<2>]) -> bool {
    let mut span = 0;
    axes.iter().rev().all(|axis| {
        let stride = axis.strides[1].unsigned_abs();
        let clears = stride > span;
        span += stride * (axis.size - 1);
        clears
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Isa;

    /// A permuted, stepped, reversed or broadcast view of some larger tensor.
    fn random_view(rng: &mut fastrand::Rng, shape: &[usize], may_overlap: bool) -> View {
        let mut order: Vec<usize> = (0..shape.len()).collect();
        if rng.bool() {
            rng.shuffle(&mut order);
        }
        let (mut view, mut stride) = (
            View {
                offset: rng.usize(..3),
                strides: vec![0; shape.len()],
            },
            1,
        );
        for &axis in order.iter().rev() {
            match rng.usize(..8) {
                0 if may_overlap => continue,
                1 => stride *= 2,
                _ => {}
            }
            view.strides[axis] = stride;
            stride *= shape[axis] as isize;
            if rng.usize(..8) == 0 {
                view = view.sliced(axis, shape[axis] - 1, -1);
            }
        }
        view
    }

    #[test]
    fn any_two_views_match_a_loop_over_indices() {
        let (mut rng, pool) = (fastrand::Rng::with_seed(1), Pool::new(3));
        for isa in Isa::available().flat_map(|isa| [isa; 150]) {
            let rank = rng.usize(..5);
            let shape: Vec<usize> = (0..rank)
                .map(|_| rng.usize(1..[1, 70_000, 300, 40, 9][rank]))
                .collect();
            let (from, to) = (
                random_view(&mut rng, &shape, true),
                random_view(&mut rng, &shape, false),
            );
            let width = 1 << rng.usize(..4);
            let mut source = vec![0; from.extent(&shape) * width];
            rng.fill(&mut source);
            let mut expected = vec![7; to.extent(&shape) * width];
            let mut actual = expected.clone();
            for mut flat in 0..shape.iter().product() {
                let mut at = [from.offset, to.offset];
                for (axis, size) in shape.iter().enumerate() {
                    let index = (flat % size) as isize;
                    at[0] = at[0].wrapping_add_signed(index * from.strides[axis]);
                    at[1] = at[1].wrapping_add_signed(index * to.strides[axis]);
                    flat /= size;
                }
                expected[at[1] * width..][..width]
                    .copy_from_slice(&source[at[0] * width..][..width]);
            }
            isa.scope(|| {
                StridedCopy::new(width, &shape, &from, &to).run(&pool, &source, &mut actual)
            });
            assert!(
                actual == expected,
                "{shape:?} of width {width}: {from:?} to {to:?}"
            );
        }
    }

    #[test]
    fn three_planes_become_pixels() {
        let planes: Vec<u32> = (0..3 * 101).collect();
        let expected: Vec<u32> = (0..3 * 101).map(|at| at % 3 * 101 + at / 3).collect();
        let copy = StridedCopy::gather(4, &[101, 3], &View::dense(&[3, 101]).permuted(&[1, 0]));
        for isa in Isa::available() {
            let mut pixels = vec![0u32; planes.len()];
            let (source, target) = (
                bytemuck::cast_slice(&planes),
                bytemuck::cast_slice_mut(&mut pixels),
            );
            isa.scope(|| copy.run(Pool::serial(), source, target));
            assert_eq!(pixels, expected);
        }
    }

    #[test]
    #[should_panic(expected = "overlaps itself")]
    fn an_overlapping_target_is_refused() {
        let overlapping = View {
            offset: 0,
            strides: vec![2, 1],
        };
        StridedCopy::new(4, &[3, 3], &View::dense(&[3, 3]), &overlapping);
    }
}
