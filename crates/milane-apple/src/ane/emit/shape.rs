//! Logical shapes, and their folding into the engine's four short axes.

use std::fmt;
use std::ops::Deref;

use crate::ane::layout::{MAX_AXIS, largest_divisor};

/// A graph's rank, and the few axes that a lowering adds.
const CAPACITY: usize = milane_graph::MAX_RANK + 4;

/// The lengths of a value's axes. They may be more, and longer, than the engine allows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::ane) struct Shape {
    lengths: [usize; CAPACITY],
    rank: usize,
}

impl Shape {
    pub fn count(self) -> usize {
        self.iter().product()
    }

    /// The same shape with `length` along `axis`.
    pub fn with(mut self, axis: usize, length: usize) -> Self {
        self.lengths[axis] = length;
        self
    }

    /// The same shape with leading axes of length 1, up to `rank`.
    pub fn raised(self, rank: usize) -> Self {
        std::iter::repeat_n(1, rank.saturating_sub(self.rank))
            .chain(self.iter().copied())
            .collect()
    }

    /// The shape that both broadcast to.
    pub fn broadcast(self, other: Self) -> Self {
        let rank = self.rank.max(other.rank);
        self.raised(rank)
            .iter()
            .zip(other.raised(rank).iter())
            .map(|(&a, &b)| a.max(b))
            .collect()
    }

    /// The elements before `axis`, along it and after it.
    pub fn around(self, axis: usize) -> [usize; 3] {
        [
            self[..axis].iter().product(),
            self[axis],
            self[axis + 1..].iter().product(),
        ]
    }
}

impl Deref for Shape {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.lengths[..self.rank]
    }
}

impl FromIterator<usize> for Shape {
    fn from_iter<I: IntoIterator<Item = usize>>(lengths: I) -> Self {
        let mut shape = Self {
            lengths: [0; CAPACITY],
            rank: 0,
        };
        for length in lengths {
            shape.lengths[shape.rank] = length;
            shape.rank += 1;
        }
        shape
    }
}

impl From<&[usize]> for Shape {
    fn from(lengths: &[usize]) -> Self {
        lengths.iter().copied().collect()
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(f)
    }
}

/// Regroups `axes` into four short ones if it can, keeping the order of elements. An op treats
/// axes with equal tags alike, so a long axis may be split and like neighbours may be joined.
/// Axes added in front have the default tag.
pub(super) fn fold<T: Copy + Default + PartialEq>(
    axes: impl IntoIterator<Item = (usize, T)>,
) -> Vec<(usize, T)> {
    let mut folded = Vec::new();
    for (mut length, tag) in axes {
        let at = folded.len();
        while length > MAX_AXIS {
            let inner = largest_divisor(length, MAX_AXIS);
            if inner == 1 {
                break;
            }
            folded.insert(at, (inner, tag));
            length /= inner;
        }
        folded.insert(at, (length, tag));
    }
    while folded.len() > 4 {
        let can_join =
            |pair: &[(usize, T)]| pair[0].1 == pair[1].1 && pair[0].0 * pair[1].0 <= MAX_AXIS;
        if let Some(unit) = folded.iter().position(|axis| axis.0 == 1) {
            folded.remove(unit);
        } else if let Some(first) = folded.windows(2).position(can_join) {
            let (outer, _) = folded.remove(first);
            folded[first].0 *= outer;
        } else {
            break;
        }
    }
    while folded.len() < 4 {
        folded.insert(0, (1, T::default()));
    }
    folded
}

/// The lengths of folded axes, with 1 wherever `is_kept` declines the tag.
pub(super) fn lengths<T: Copy>(axes: &[(usize, T)], is_kept: impl Fn(T) -> bool) -> Vec<usize> {
    axes.iter()
        .map(|&(length, tag)| if is_kept(tag) { length } else { 1 })
        .collect()
}

/// `shape` folded for an op that treats all axes alike.
pub(super) fn folded(shape: &[usize]) -> Vec<usize> {
    lengths(&fold(shape.iter().map(|&length| (length, ()))), |()| true)
}

/// `count` elements as two axes, the second as long as it may be.
pub(super) fn two_axes(count: usize) -> [usize; 2] {
    let inner = largest_divisor(count, MAX_AXIS);
    [count / inner, inner]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_axes_split_and_only_like_axes_join() {
        assert_eq!(folded(&[3, 151_936]), [1, 3, 16, 9496]);
        assert_eq!(folded(&[2, 1, 3, 4, 5, 6]), [6, 4, 5, 6]);
        let tagged = fold([(2, 'a'), (3, 'b'), (4, 'b'), (5, 'c'), (6, 'a')]);
        assert_eq!(tagged, [(2, 'a'), (12, 'b'), (5, 'c'), (6, 'a')]);
    }
}
