//! Matrix products.
//!
//! The engine drops each term below 2^-14, and a partial sum of 2^15 overflows, on some chips to
//! zero. No fixed scale suits both a fresh model and a trained one, so a product measures its
//! operands, brings each row into a range where neither can happen, and scales the result back.

use milane_mil::Op;

use super::shape::two_axes;
use super::{Half, SAFE_SUM, SMALLEST, Shape, Size};
use crate::ane::layout::{MAX_AXIS, largest_divisor};

/// The most terms in one sum. Longer ones are slow, and some engines reject them.
pub(in crate::ane) const CONTRACTION: usize = 4096;
/// What a row that meets a staged weight is scaled to: safe while a row of weights sums, in
/// magnitude, to less than 1,024.
const AGAINST_WEIGHT: f64 = 32.0;
/// What probabilities are multiplied by.
const PROBABILITY_SCALE: f64 = 1024.0;
/// The usual size of a product of two scaled operands.
const BALANCE: f64 = 32.0;

/// Whether the left and the right operand are transposed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::ane) struct Sides(pub bool, pub bool);

impl Sides {
    /// `a · b`
    pub const PLAIN: Self = Self(false, false);
    /// `aᵀ · b`
    pub const LEFT_TRANSPOSED: Self = Self(true, false);
    /// `a · bᵀ`
    pub const RIGHT_TRANSPOSED: Self = Self(false, true);
}

/// The largest power of two that is at most `x`.
pub(super) fn power_below(x: f64) -> f64 {
    x.log2().floor().exp2()
}

impl Half<'_> {
    fn last_two(self, transposed: bool) -> (usize, usize) {
        let (rows, columns) = (self.rank() - 2, self.rank() - 1);
        if transposed {
            (columns, rows)
        } else {
            (rows, columns)
        }
    }

    fn flip(self, transposed: bool) -> Self {
        if transposed {
            self.swap(self.rank() - 2, self.rank() - 1)
        } else {
            self
        }
    }

    /// Divides by a factor that brings the largest magnitude over `axes` to `target`, and gives
    /// the quotient and the factor.
    pub fn normalized(self, axes: &[usize], target: f64, watch: bool) -> (Self, Self) {
        let peak = self.peak(axes);
        let factor = peak.scale(1.0 / target).max(SMALLEST);
        if watch {
            if target < 1.0 { factor } else { peak }.watched();
        }
        (
            Self {
                is_gradient: false,
                ..self / factor
            },
            factor,
        )
    }

    /// What to scale the other operand to, for a sum of `terms` products with this weight.
    pub(super) fn room(self, terms: usize) -> Option<f64> {
        match self.size {
            Size::Weight => Some(AGAINST_WEIGHT),
            Size::Constant(peak) => {
                Some(power_below(SAFE_SUM / (terms as f64 * peak)).clamp(SMALLEST, 1024.0))
            }
            _ => None,
        }
    }

    /// The product of the last two axes, whatever the magnitudes.
    pub fn matmul(self, other: Self, sides: Sides) -> Self {
        let (left, right) = (self.last_two(sides.0).1, other.last_two(sides.1).0);
        let terms = self.shape[left];
        if let Some(room) = other.room(terms) {
            if matches!(self.size, Size::Bounded(bound) if (room / 16.0..=room).contains(&bound)) {
                return self.unscaled_matmul(other, sides);
            }
            let (rows, factor) = self.normalized(&[left], room, true);
            return rows.unscaled_matmul(other, sides) * factor.flip(sides.0);
        }
        if let Some(room) = self.room(terms) {
            let (columns, factor) = other.normalized(&[right], room, true);
            return self.unscaled_matmul(columns, sides) * factor.flip(sides.1);
        }
        if self.size == Size::Probability && !sides.0 {
            return (self * PROBABILITY_SCALE).average(other, sides.1);
        }
        let (product, factor) = self.balanced_matmul(other, sides, [true; 2]);
        product * (factor * BALANCE)
    }

    /// Averages the rows of `values` by these weights, each row of which sums to
    /// [`Self::WEIGHT_SUM`].
    pub fn average(self, values: Self, transposed: bool) -> Self {
        let sides = Sides(false, transposed);
        if values.size == Size::Weight {
            return self.unscaled_matmul(values, sides) * (1.0 / PROBABILITY_SCALE);
        }
        let (values, factor) = values.normalized(
            &[values.last_two(transposed).0],
            SAFE_SUM / PROBABILITY_SCALE,
            true,
        );
        self.unscaled_matmul(values, sides) * (1.0 / PROBABILITY_SCALE) * factor.flip(transposed)
    }

    /// See [`Self::average`].
    pub const WEIGHT_SUM: f64 = PROBABILITY_SCALE;
    /// See [`Self::balanced_matmul`].
    pub const BALANCE: f64 = BALANCE;

    /// A value near 1 and a factor, which with [`Self::BALANCE`] multiply to the product. No sum
    /// can overflow. A caller with factors of its own joins them first.
    pub fn balanced_matmul(self, other: Self, sides: Sides, watch: [bool; 2]) -> (Self, Self) {
        let (left, right) = (self.last_two(sides.0).1, other.last_two(sides.1).0);
        let room = power_below(SAFE_SUM / self.shape[left] as f64);
        let target = power_below(room.sqrt());
        let (rows, row_factor) = self.normalized(&[left], room / target, watch[0]);
        let (columns, column_factor) = other.normalized(&[right], target, watch[1]);
        let product = rows.unscaled_matmul(columns, sides) * (1.0 / BALANCE);
        (
            product,
            row_factor.flip(sides.0) * column_factor.flip(sides.1),
        )
    }

    /// The product of operands that are known to be in range, in tiles that the engine takes.
    pub fn unscaled_matmul(self, other: Self, sides: Sides) -> Self {
        let rank = self.rank().max(other.rank());
        let (a, b) = (
            self.reshape(&self.shape.raised(rank)),
            other.reshape(&other.shape.raised(rank)),
        );
        let ((row_axis, left), (right, column_axis)) = (a.last_two(sides.0), b.last_two(sides.1));
        let (rows, terms, columns) = (a.shape[row_axis], a.shape[left], b.shape[column_axis]);
        let batch = Shape::from(&a.shape[..rank - 2]).broadcast(b.shape[..rank - 2].into());
        let shape = [&batch[..], &[rows, columns]].concat();
        let shares_right =
            batch.count() > 1 && b.shape[..rank - 2].iter().all(|&length| length == 1);

        if shares_right && !sides.0 && batch.count() * rows <= MAX_AXIS {
            let (a, b) = (
                a.reshape(&[batch.count() * rows, terms]),
                b.reshape(&b.shape[rank - 2..]),
            );
            return a.unscaled_matmul(b, sides).reshape(&shape);
        }
        if let Some(a) = a.tiled(row_axis, MAX_AXIS) {
            return a.unscaled_matmul(b.as_one_tile(), sides).reshape(&shape);
        }
        if let Some(b) = b.tiled(column_axis, MAX_AXIS) {
            return a
                .as_one_tile()
                .unscaled_matmul(b, sides)
                .swap(rank - 2, rank - 1)
                .reshape(&shape);
        }
        if let Some((a, b)) = a.tiled(left, CONTRACTION).zip(b.tiled(right, CONTRACTION)) {
            return a.unscaled_matmul(b, sides).sum(rank - 2).reshape(&shape);
        }
        if terms > CONTRACTION && terms <= MAX_AXIS {
            let (first, rest) = (terms / 2, terms - terms / 2);
            let part = |start, len| {
                a.slice(left, start, len)
                    .unscaled_matmul(b.slice(right, start, len), sides)
            };
            return part(0, first) + part(first, rest);
        }
        let outer = two_axes(batch.count());
        let view = |x: Self| {
            let matrix = &x.shape[rank - 2..];
            x.expand(&[&batch[..], matrix].concat())
                .view(&[&outer[..], matrix].concat())
        };
        let op = |(x, y)| Op::MatMul {
            x,
            y,
            transpose_x: sides.0,
            transpose_y: sides.1,
        };
        let var = view(a)
            .zip(view(b))
            .and_then(|operands| self.emitter.push(op(operands)));
        Self {
            is_gradient: a.is_gradient || b.is_gradient,
            ..a.derive(var, shape[..].into())
        }
    }

    /// Cuts `axis`, one of the last two, into equal tiles along a new axis in front of those two.
    /// `None` if it is within `limit`, or has no tile of a useful length.
    fn tiled(self, axis: usize, limit: usize) -> Option<Self> {
        let (length, matrix) = (self.shape[axis], self.rank() - 2);
        let tile = largest_divisor(length, limit);
        if length <= limit || tile < limit / 16 {
            return None;
        }
        let split = self.reshape(
            &[
                &self.shape[..axis],
                &[length / tile, tile],
                &self.shape[axis + 1..],
            ]
            .concat(),
        );
        Some(split.swap(matrix, axis))
    }

    fn as_one_tile(self) -> Self {
        let (batch, matrix) = self.shape.split_at(self.rank() - 2);
        self.reshape(&[batch, &[1], matrix].concat())
    }
}
