//! A window that slides along one axis.

use std::ops::Range;

/// Output `o` sees the inputs at `o * stride + tap * dilation - pad`, for each tap below `size`.
/// Those outside the input are padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// The length of the input.
    pub input: usize,
    /// The length of the output.
    pub output: usize,
    /// The number of taps.
    pub size: usize,
    /// The distance between neighbouring windows.
    pub stride: usize,
    /// The distance between neighbouring taps.
    pub dilation: usize,
    /// The padding before the input. A negative one skips inputs.
    pub pad: isize,
}

impl Window {
    /// The input that `tap` of `output` sees, which may lie outside.
    #[inline(always)]
    pub(crate) fn source(&self, output: usize, tap: usize) -> isize {
        (output * self.stride + tap * self.dilation) as isize - self.pad
    }

    /// The taps of `output` that lie inside the input.
    #[inline(always)]
    pub(crate) fn taps(&self, output: usize) -> Range<usize> {
        self.inside(self.source(output, 0), self.dilation, self.size)
    }

    /// The outputs whose `tap` lies inside the input.
    #[inline(always)]
    pub(crate) fn outputs(&self, tap: usize) -> Range<usize> {
        self.inside(self.source(0, tap), self.stride, self.output)
    }

    /// The `i` below `count` for which `first + i * step` lies inside the input.
    #[inline(always)]
    fn inside(&self, first: isize, step: usize, count: usize) -> Range<usize> {
        if first >= 0 && first as usize + count * step < self.input + step {
            return 0..count;
        }
        let reach = |position: isize| {
            ((position - first).max(0) as usize)
                .div_ceil(step)
                .min(count)
        };
        reach(0)..reach(self.input as isize)
    }
}
