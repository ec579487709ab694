//! The inner loops of reductions, on one contiguous tile.

use bytemuck::{cast_slice, cast_slice_mut};

use crate::{
    Element,
    arithmetic::{Arithmetic, dispatch_floats},
    simd::{Vector, dispatch},
};

const LANES: usize = 128;

/// An associative way to combine two values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fold {
    Sum,
    Product,
    Max,
    Min,
}

/// Which way a tile is folded into its totals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    /// Each row gives one total.
    Rows,
    /// Each column gives one total.
    Columns,
}

impl Fold {
    pub fn identity<T: Arithmetic>(self) -> T {
        match self {
            Self::Sum => T::ZERO,
            Self::Product => T::ONE,
            Self::Max => T::LOWEST,
            Self::Min => T::HIGHEST,
        }
    }

    /// Folds `tile`, whose length is a multiple of that of `totals`, into `totals`.
    #[inline(never)]
    pub fn apply<T: Arithmetic>(self, direction: Direction, tile: &[T], totals: &mut [T]) {
        let identity = self.identity();
        if direction == Direction::Columns && totals.len() <= LANES / 4 && tile.len() >= 2 * LANES {
            // Several narrow rows at a time fill the vectors, and keep the sums short.
            let lanes = &mut [identity; LANES][..LANES - LANES % totals.len()];
            let (whole, rest) = tile.split_at(tile.len() - tile.len() % lanes.len());
            self.apply(direction, whole, lanes);
            self.apply(direction, lanes, totals);
            return self.apply(direction, rest, totals);
        }
        if T::ELEMENT == Element::F32
            && direction == Direction::Rows
            && matches!(self, Self::Max | Self::Min)
            && tile.len() >= LANES * totals.len()
        {
            return dispatch!(V => extremes::<V>(self == Self::Min, cast_slice(tile), cast_slice_mut(totals)));
        }
        dispatch_floats!(
            T,
            match self {
                Self::Sum => fold(direction, tile, totals, identity, T::plus),
                Self::Product => fold(direction, tile, totals, identity, T::times),
                Self::Max => fold(direction, tile, totals, identity, T::larger),
                Self::Min => fold(direction, tile, totals, identity, T::smaller),
            }
        )
    }
}

/// The extremes of long rows. NaN is looked for only in a row whose sum is NaN.
#[inline(always)]
fn extremes<V: Vector>(is_min: bool, tile: &[f32], totals: &mut [f32]) {
    let sign = if is_min { -1.0 } else { 1.0 };
    for (row, total) in tile.chunks_exact(tile.len() / totals.len()).zip(totals) {
        let (mut maxima, mut sums) = ([V::splat(f32::NEG_INFINITY); 4], [V::zero(); 4]);
        let groups = row.chunks_exact(4 * V::LANES);
        // The last group overlaps the one before, which changes no extreme.
        for group in groups.chain([&row[row.len() - 4 * V::LANES..]]) {
            for (index, (max, sum)) in maxima.iter_mut().zip(&mut sums).enumerate() {
                let x = V::load(&group[index * V::LANES..]).xor(V::splat(0.0f32.copysign(sign)));
                (*max, *sum) = (x.max(*max), *sum + x);
            }
        }
        let max = maxima[0]
            .max(maxima[1])
            .max(maxima[2].max(maxima[3]))
            .max_lane();
        let sum = (sums[0] + sums[1] + (sums[2] + sums[3])).sum();
        let has_nan = sum.is_nan() && row.iter().any(|x| x.is_nan());
        *total = sign * (sign * *total).larger(if has_nan { f32::NAN } else { max });
    }
}

#[inline(always)]
fn fold<T: Arithmetic>(
    direction: Direction,
    tile: &[T],
    totals: &mut [T],
    identity: T,
    op: impl Fn(T, T) -> T + Copy,
) {
    if direction == Direction::Columns {
        return tile.chunks_exact(totals.len()).for_each(
            #[inline(always)]
            |row| combine(totals, row, op),
        );
    }
    for (row, total) in tile.chunks_exact(tile.len() / totals.len()).zip(totals) {
        *total = op(*total, fold_row(row, identity, op));
    }
}

#[inline(always)]
fn combine<T: Copy>(totals: &mut [T], values: &[T], op: impl Fn(T, T) -> T) {
    for (total, &value) in totals.iter_mut().zip(values) {
        *total = op(*total, value);
    }
}

/// Folds in independent lanes, which vectorizes, hides latency and keeps rounding errors small.
#[inline(always)]
fn fold_row<T: Copy>(row: &[T], identity: T, op: impl Fn(T, T) -> T + Copy) -> T {
    let (groups, rest) = row.as_chunks::<16>();
    let mut total = identity;
    if !groups.is_empty() {
        let (pairs, odd) = groups.as_chunks::<2>();
        let mut lanes = [
            odd.first().copied().unwrap_or([identity; 16]),
            [identity; 16],
        ];
        for pair in pairs {
            combine(lanes.as_flattened_mut(), pair.as_flattened(), op);
        }
        // Hiding the lanes keeps the optimizer from splitting the loop above into short vectors.
        let mut lanes = std::hint::black_box(lanes);
        for half in [16, 8, 4, 2, 1] {
            let (low, high) = lanes.as_flattened_mut().split_at_mut(half);
            combine(low, high, op);
        }
        total = lanes[0][0];
    }
    rest.iter().fold(total, |total, &value| op(total, value))
}
