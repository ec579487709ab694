//! Tensors that lie in a slot in any order.

use milane_kernels::{Element, Matrix, View};

use super::Slot;
use crate::form::floats;

/// Where a value's elements lie. Transposes, slices and broadcasts only change the view.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Strided {
    pub slot: Slot,
    /// The type as stored. For a float value it may differ from the declared type.
    pub element: Element,
    pub view: View,
}

impl Strided {
    pub fn dense(slot: Slot, element: Element, shape: &[usize]) -> Self {
        Self {
            slot,
            element,
            view: View::dense(shape),
        }
    }

    /// Exactly the bytes of the tensor, if it lies in the order of `layout`, which has no gaps.
    pub fn slot_in(&self, shape: &[usize], layout: &View) -> Option<Slot> {
        let count = shape.iter().product();
        let agrees =
            |axis: usize| shape[axis] == 1 || self.view.strides[axis] == layout.strides[axis];
        let part = || {
            self.slot.part(
                self.element.bytes(self.view.offset),
                self.element.bytes(count),
            )
        };
        (count == 0 || (0..shape.len()).all(agrees)).then(part)
    }

    /// The same elements under the shape `to`, if strides can describe that.
    pub fn reshaped(&self, shape: &[usize], to: &[usize]) -> Option<Self> {
        if to.contains(&0) {
            return Some(Self::dense(Slot::NONE, self.element, to));
        }
        let mut old = shape
            .iter()
            .zip(&self.view.strides)
            .rev()
            .filter(|(size, _)| **size != 1);
        let mut strides = vec![0; to.len()];
        // A run of evenly spaced elements, which new axes use up from the inside out.
        let (mut left, mut stride) = (1, 1);
        for (axis, &size) in to.iter().enumerate().rev() {
            while left % size != 0 {
                let (&outer_size, &outer_stride) = old.next()?;
                if left == 1 {
                    stride = outer_stride;
                } else if outer_stride != stride * left as isize {
                    return None;
                }
                left *= outer_size;
            }
            strides[axis] = stride;
            (left, stride) = (left / size, stride * size as isize);
        }
        Some(Self {
            view: View {
                offset: self.view.offset,
                strides,
            },
            ..self.clone()
        })
    }
}

/// A batch of float matrices, each with adjacent elements along its rows or its columns.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Matrices {
    pub slot: Slot,
    pub rows: usize,
    pub columns: usize,
    element: Element,
    offset: usize,
    /// The size and stride of each batch axis.
    batch: Vec<(usize, isize)>,
    /// From one stored line to the next: rows, or columns if `is_transposed`.
    stride: usize,
    is_transposed: bool,
}

impl Matrices {
    /// The matrices in the last two axes, if their strides suit.
    pub fn of(strided: &Strided, shape: &[usize]) -> Option<Self> {
        let (batch, &[rows, columns]) = shape.split_last_chunk()?;
        let (batch_strides, &[down, across]) = strided.view.strides.split_last_chunk()?;
        let is_transposed = across != 1 && columns > 1;
        let (stride, lines) = if is_transposed {
            (across, columns)
        } else {
            (down, rows)
        };
        if is_transposed && down != 1 && rows > 1 {
            return None;
        }
        let stride = if lines > 1 {
            stride.try_into().ok()?
        } else {
            rows.max(columns)
        };
        let batch = batch
            .iter()
            .copied()
            .zip(batch_strides.iter().copied())
            .collect();
        let Strided { slot, element, .. } = *strided;
        Some(Self {
            slot,
            rows,
            columns,
            element,
            offset: strided.view.offset,
            batch,
            stride,
            is_transposed,
        })
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.batch.iter().map(|(size, _)| size).product()
    }

    /// The transpose of each, if `transpose`.
    pub fn transposed_if(self, transpose: bool) -> Self {
        if !transpose {
            return self;
        }
        Self {
            rows: self.columns,
            columns: self.rows,
            is_transposed: !self.is_transposed,
            ..self
        }
    }

    /// Repeated to the batch shape `to`, by NumPy's rules.
    pub fn broadcast(self, to: &[usize]) -> Self {
        let own = self
            .batch
            .iter()
            .map(|&(size, stride)| if size == 1 { 0 } else { stride });
        let strides = std::iter::repeat_n(0, to.len() - self.batch.len()).chain(own);
        Self {
            batch: to.iter().copied().zip(strides).collect(),
            ..self
        }
    }

    /// Matrix number `index`, given the bytes of the slot.
    pub fn get<'a>(&self, bytes: &'a [u8], mut index: usize) -> Matrix<'a> {
        let mut offset = self.offset;
        for &(size, stride) in self.batch.iter().rev() {
            offset = offset.wrapping_add_signed((index % size) as isize * stride);
            index /= size;
        }
        let values = floats(self.element, bytes);
        let values = values.slice(offset.min(values.len())..values.len());
        if self.is_transposed {
            Matrix::strided(values, self.columns, self.rows, self.stride).transposed()
        } else {
            Matrix::strided(values, self.rows, self.columns, self.stride)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reshaped(shape: &[usize], strides: &[isize], to: &[usize]) -> Option<Vec<isize>> {
        let view = View {
            offset: 0,
            strides: strides.to_vec(),
        };
        Some(
            Strided {
                slot: Slot::NONE,
                element: Element::F32,
                view,
            }
            .reshaped(shape, to)?
            .view
            .strides,
        )
    }

    #[test]
    fn a_reshape_is_a_view_where_strides_allow() {
        assert_eq!(reshaped(&[2, 3, 4], &[12, 4, 1], &[4, 6]), Some(vec![6, 1]));
        assert_eq!(
            reshaped(&[5, 6], &[18, 1], &[5, 2, 3]),
            Some(vec![18, 3, 1])
        );
        assert_eq!(reshaped(&[2, 3, 4], &[3, 1, 6], &[6, 4]), Some(vec![1, 6]));
        assert_eq!(reshaped(&[2, 3], &[0, 0], &[6]), Some(vec![0]));
        assert_eq!(reshaped(&[5, 6], &[18, 1], &[30]), None);
        assert_eq!(reshaped(&[2, 3], &[1, 2], &[3, 2]), None);
    }
}
