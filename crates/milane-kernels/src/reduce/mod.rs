//! Kernels that combine values along axes. None of their results depends on the number of threads.

mod fold;
mod normalize;
mod plan;
mod scan;
#[cfg(test)]
mod tests;

pub use normalize::{LayerNorm, softmax};
pub use plan::{Reduce, Reduction};
pub use scan::{ArgExtreme, CumulativeSum};

/// Elements that one task should have, at least.
pub(crate) const TASK_ELEMENTS: usize = 32 << 10;

/// A row-major tensor seen from one axis, as `[outer, len, inner]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Along {
    /// The product of the sizes before the axis.
    pub outer: usize,
    /// The size of the axis.
    pub len: usize,
    /// The product of the sizes after the axis.
    pub inner: usize,
}

impl Along {
    /// Splits `shape` at `axis`.
    pub fn new(shape: &[usize], axis: usize) -> Self {
        Self {
            outer: shape[..axis].iter().product(),
            len: shape[axis],
            inner: shape[axis + 1..].iter().product(),
        }
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.outer * self.len * self.inner
    }

    /// The widest strips, up to `most`, of which each thread gets one.
    fn strip_width(&self, pool: &crate::Pool, most: usize) -> usize {
        let strips = pool.threads().div_ceil(self.outer.max(1));
        self.inner
            .div_ceil(strips)
            .next_multiple_of(64)
            .clamp(64, most)
    }

    /// Shares out the lines along the axis, in strips of up to `width` neighbours: calls
    /// `strip(outer, columns)` once for each.
    fn for_strips(
        &self,
        pool: &crate::Pool,
        width: usize,
        strip: &(dyn Fn(usize, std::ops::Range<usize>) + Sync),
    ) {
        let across = self.inner.div_ceil(width);
        let grain = TASK_ELEMENTS / (self.len * self.inner.min(width)).max(1);
        pool.for_ranges(self.outer * across, grain, |strips| {
            for index in strips {
                let first = index % across * width;
                strip(index / across, first..self.inner.min(first + width));
            }
        });
    }
}
