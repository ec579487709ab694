//! Where a tensor's elements lie in a surface.

use super::driver::{Error, Symbol};
use crate::Surface;

/// The longest axis that every engine compiles.
pub(super) const MAX_AXIS: usize = 16384;
/// Elements from the start of one row to the next are a multiple of this.
const ROW: usize = Surface::ROW_ALIGN / size_of::<u16>();
/// The narrowest port that every engine takes.
pub(super) const MIN_WIDTH: usize = 2 * ROW;

/// A row-major tensor seen as the fp16 port `[1, planes, height, width]`.
///
/// It follows from the shape alone, so all programs agree on it. Rows are padded only when the
/// element count leaves no choice, so nearly every tensor is dense.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Layout {
    pub planes: usize,
    pub height: usize,
    pub width: usize,
}

impl Layout {
    /// The layout of a tensor of `shape`.
    pub fn of(shape: &[usize]) -> Self {
        let count: usize = shape.iter().product();
        if count == 0 {
            return Self {
                planes: 1,
                height: 0,
                width: MIN_WIDTH,
            };
        }
        let width = regular_width(shape, count).unwrap_or_else(|| match shape.last() {
            Some(&last) if (ROW..=MAX_AXIS).contains(&last) => last,
            _ => largest_divisor(count, MAX_AXIS),
        });
        let height = largest_divisor(count / width, MAX_AXIS);
        Self {
            planes: count / width / height,
            height,
            width,
        }
    }

    pub fn port_shape(self) -> [usize; 4] {
        [1, self.planes, self.height, self.width]
    }

    pub fn rows(self) -> usize {
        self.planes * self.height
    }

    pub fn count(self) -> usize {
        self.rows() * self.width
    }

    /// Elements from one row to the next.
    pub fn stride(self) -> usize {
        self.width.next_multiple_of(ROW)
    }

    pub fn is_dense(self) -> bool {
        self.stride() == self.width
    }

    /// Whether every engine takes it as a port.
    pub fn is_regular(self) -> bool {
        is_regular(self.width)
    }

    /// The size with padding.
    pub fn bytes(self) -> usize {
        self.rows() * self.stride() * size_of::<u16>()
    }

    /// Compares it with what a loaded program reports of its port `name`, if anything. The stride
    /// of an axis of length 1 means nothing.
    pub fn check(self, name: &str, reported: &[Symbol]) -> Result<(), Error> {
        let symbol = reported.iter().find(|symbol| symbol.name == name);
        let row = self.stride() * size_of::<u16>();
        let plane = self.height * row;
        match symbol.and_then(|symbol| symbol.strides) {
            Some(found)
                if (self.height > 1 && found.row != row)
                    || (self.planes > 1 && found.plane != plane) =>
            {
                Err(Error::Binding(format!(
                    "{name} has {found:?}, not rows of {row} bytes and planes of {plane}"
                )))
            }
            _ => Ok(()),
        }
    }
}

fn is_regular(width: usize) -> bool {
    width.is_multiple_of(ROW) && (MIN_WIDTH..=MAX_AXIS).contains(&width)
}

/// The fewest trailing axes that make a regular row, since a reshape that keeps rows moves no
/// data; failing that, any regular width that divides the count.
fn regular_width(shape: &[usize], count: usize) -> Option<usize> {
    let trailing = (0..shape.len())
        .rev()
        .map(|axis| shape[axis..].iter().product());
    let divisors = (MIN_WIDTH..=MAX_AXIS)
        .rev()
        .filter(|&width| count.is_multiple_of(width));
    trailing.chain(divisors).find(|&width| is_regular(width))
}

/// The largest divisor of `n` that is at most `limit`.
pub(super) fn largest_divisor(n: usize, limit: usize) -> usize {
    (1..=limit.min(n))
        .rev()
        .find(|&divisor| n.is_multiple_of(divisor))
        .unwrap_or(1)
}

/// The least `k` for which `k * n` is a multiple of `block`, a power of two.
pub(super) fn copies_to_fill(n: usize, block: usize) -> usize {
    (block >> n.trailing_zeros().min(block.trailing_zeros())).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tensors_are_dense_wherever_their_count_allows() {
        let port = |shape: &[usize]| Layout::of(shape).port_shape();
        assert_eq!(port(&[10, 256, 768]), [1, 1, 2560, 768]);
        assert_eq!(port(&[2, 64, 4, 32]), [1, 1, 128, 128]);
        assert_eq!(port(&[151_936, 1024]), [1, 16, 9496, 1024]);
        assert_eq!(port(&[256, 8]), [1, 1, 1, 2048]);
        assert_eq!(port(&[]), [1, 1, 1, 1]);
        let padded = Layout::of(&[3, 1000]);
        assert_eq!((padded.stride(), padded.bytes()), (1024, 6144));
    }

    #[test]
    fn only_strides_that_are_used_must_agree() {
        let strides = Some(crate::ane::driver::Strides {
            batch: 16384,
            plane: 16384,
            row: 128,
        });
        let reported = [Symbol {
            name: "x".into(),
            strides,
        }];
        let agrees = |planes, height, width| {
            Layout {
                planes,
                height,
                width,
            }
            .check("x", &reported)
            .is_ok()
        };
        assert!(agrees(1, 3, 64) && agrees(1, 1, 96) && agrees(2, 128, 33));
        assert!(!agrees(2, 3, 64) && !agrees(1, 3, 96));
    }
}
