//! Strided views of a buffer, and walks over them in long runs.

use std::ops::Range;

/// Where the elements of a tensor lie in a buffer, counted in elements.
///
/// A stride may be zero (a broadcast) or negative (a reversal), and elements may overlap.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct View {
    /// The position of the element whose indices are all zero.
    pub offset: usize,
    /// The distance between neighbours along each axis.
    pub strides: Vec<isize>,
}

impl View {
    /// A row-major tensor that starts its buffer.
    pub fn dense(shape: &[usize]) -> Self {
        let mut strides = vec![1; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis] * shape[axis] as isize;
        }
        Self { offset: 0, strides }
    }

    /// A row-major tensor of `shape`, repeated to the shape `to` by NumPy's rules.
    pub fn broadcast(shape: &[usize], to: &[usize]) -> Self {
        let mut strides = vec![0; to.len() - shape.len()];
        let dense = Self::dense(shape).strides;
        strides.extend(
            shape
                .iter()
                .zip(dense)
                .map(|(&size, stride)| if size == 1 { 0 } else { stride }),
        );
        Self { offset: 0, strides }
    }

    /// The view whose axis `i` is this one's axis `permutation[i]`.
    pub fn permuted(&self, permutation: &[usize]) -> Self {
        let strides = permutation.iter().map(|&axis| self.strides[axis]).collect();
        Self {
            offset: self.offset,
            strides,
        }
    }

    /// The view that visits indices `start`, `start + step`, ... along `axis`.
    pub fn sliced(mut self, axis: usize, start: usize, step: isize) -> Self {
        self.offset = self
            .offset
            .wrapping_add_signed(start as isize * self.strides[axis]);
        self.strides[axis] *= step;
        self
    }

    /// The number of elements that a buffer must hold for this view to lie inside it.
    ///
    /// # Panics
    /// If the view starts before its buffer, or its extent overflows.
    pub fn extent(&self, shape: &[usize]) -> usize {
        assert_eq!(
            shape.len(),
            self.strides.len(),
            "a view needs one stride per axis"
        );
        if shape.contains(&0) {
            return 0;
        }
        let (mut first, mut last) = (self.offset as i128, self.offset as i128);
        for (&size, &stride) in shape.iter().zip(&self.strides) {
            let span = (size as i128 - 1) * stride as i128;
            first = first.saturating_add(span.min(0));
            last = last.saturating_add(span.max(0));
        }
        let fits = first >= 0 && last < (isize::MAX / 8) as i128;
        assert!(fits, "{self:?} of shape {shape:?} leaves its buffer");
        last as usize + 1
    }
}

/// One axis of `N` views that are walked together.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Axis<const N: usize> {
    pub size: usize,
    pub strides: [isize; N],
}

impl<const N: usize> Axis<N> {
    /// Stands in for an axis that a tensor lacks.
    pub const UNIT: Self = Self {
        size: 1,
        strides: [0; N],
    };

    /// `offsets`, moved `steps` along this axis.
    #[inline(always)]
    pub fn advance(&self, offsets: [isize; N], steps: usize) -> [isize; N] {
        std::array::from_fn(|view| offsets[view] + steps as isize * self.strides[view])
    }
}

/// The axes of `N` views, outermost first, with as few axes as describe the same walk.
#[derive(Clone, Debug)]
pub(crate) struct Axes<const N: usize>(pub Vec<Axis<N>>);

impl<const N: usize> Axes<N> {
    /// Drops axes of size 1, and joins neighbours that every view crosses with one stride.
    pub fn merged(axes: impl IntoIterator<Item = Axis<N>>) -> Self {
        let mut merged: Vec<Axis<N>> = Vec::new();
        for axis in axes.into_iter().filter(|axis| axis.size != 1) {
            match merged.last_mut() {
                Some(outer) if outer.strides == axis.advance([0; N], axis.size) => {
                    *outer = Axis {
                        size: outer.size * axis.size,
                        ..axis
                    };
                }
                _ => merged.push(axis),
            }
        }
        Self(merged)
    }

    /// The merged axes of `views` over `shape`.
    pub fn of(shape: &[usize], views: [&View; N]) -> Self {
        Self::merged((0..shape.len()).map(|axis| Axis {
            size: shape[axis],
            strides: views.map(|view| view.strides[axis]),
        }))
    }

    /// The number of positions.
    pub fn len(&self) -> usize {
        self.0.iter().map(|axis| axis.size).product()
    }

    /// The innermost axis.
    pub fn inner(&self) -> Axis<N> {
        self.0.last().copied().unwrap_or(Axis::UNIT)
    }

    /// Removes the innermost axis.
    pub fn pop(&mut self) -> Axis<N> {
        self.0.pop().unwrap_or(Axis::UNIT)
    }

    /// The offsets of the position numbered `index` in row-major order.
    pub fn offsets(&self, mut index: usize) -> [isize; N] {
        let Some((outermost, rest)) = self.0.split_first() else {
            return [0; N];
        };
        let mut offsets = [0; N];
        for axis in rest.iter().rev() {
            offsets = axis.advance(offsets, index % axis.size);
            index /= axis.size;
        }
        outermost.advance(offsets, index)
    }

    /// Splits `positions` into runs along the innermost axis: each run's first offsets, and its length.
    #[inline(always)]
    pub fn runs(&self, positions: Range<usize>) -> Runs<'_, N> {
        let inner = self.inner();
        let middle = self.0.iter().rev().nth(1).copied().unwrap_or(Axis::UNIT);
        Runs {
            axes: self,
            inner,
            middle,
            positions,
            row: [0; N],
            rows_left: 0,
        }
    }
}

/// See [`Axes::runs`]. It divides only when it leaves a plane of the two innermost axes.
pub(crate) struct Runs<'a, const N: usize> {
    axes: &'a Axes<N>,
    inner: Axis<N>,
    middle: Axis<N>,
    positions: Range<usize>,
    row: [isize; N],
    rows_left: usize,
}

impl<const N: usize> Iterator for Runs<'_, N> {
    type Item = ([isize; N], usize);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let Range { start, end } = self.positions;
        if start >= end {
            return None;
        }
        let mut column = 0;
        if self.rows_left == 0 {
            column = start % self.inner.size;
            self.row = self.axes.offsets(start - column);
            self.rows_left = self.middle.size - start / self.inner.size % self.middle.size;
        }
        let run = (
            self.inner.advance(self.row, column),
            (self.inner.size - column).min(end - start),
        );
        self.row = self.middle.advance(self.row, 1);
        self.rows_left -= 1;
        self.positions.start += run.1;
        Some(run)
    }
}
