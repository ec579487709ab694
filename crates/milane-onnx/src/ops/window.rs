//! The sliding window of convolutions and pools, for any number of spatial axes.

use milane_graph::ops::Sliding;
use milane_graph::{Dim, Result};

use crate::node::{Node, fixed, positive};

/// A window along one axis.
#[derive(Clone, Copy)]
pub struct Window {
    pub size: usize,
    pub stride: usize,
    pub dilation: usize,
    pub before: usize,
    pub after: usize,
}

impl Window {
    /// It changes nothing, and so stands for the height of a one-dimensional op.
    pub const UNIT: Self = Self {
        size: 1,
        stride: 1,
        dilation: 1,
        before: 0,
        after: 0,
    };

    /// From the first tap to the last.
    pub fn extent(self) -> usize {
        (self.size - 1) * self.dilation + 1
    }

    /// Splits `total` padding, with an odd element at the end or else at the start.
    pub fn centered(self, total: usize, odd_at_end: bool) -> Self {
        let before = if odd_at_end {
            total / 2
        } else {
            total.div_ceil(2)
        };
        Self {
            before,
            after: total - before,
            ..self
        }
    }
}

/// The attribute `name`, which has a value for each of `len` places.
pub fn list(n: &Node<'_, '_>, name: &str, len: usize, default: i64) -> Result<Vec<i64>> {
    let values = n
        .ints(name)?
        .map_or_else(|| vec![default; len], <[i64]>::to_vec);
    require!(
        values.len() == len,
        "{name} must have {len} values, not {}",
        values.len()
    );
    Ok(values)
}

/// The windows as their attributes state them, and `auto_pad`.
pub fn stated(n: &Node<'_, '_>, sizes: &[i64]) -> Result<(Vec<Window>, &'static str)> {
    let rank = sizes.len();
    let (strides, dilations, pads) = (
        list(n, "strides", rank, 1)?,
        list(n, "dilations", rank, 1)?,
        list(n, "pads", 2 * rank, 0)?,
    );
    let auto = n.choice(
        "auto_pad",
        &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""],
    )?;
    let pad = |at: usize| match pads[at] {
        width if width == 0 || auto == "VALID" => Ok(0),
        width => positive(width, "a pad other than 0"),
    };
    let window = |axis: usize| {
        Ok(Window {
            size: positive(sizes[axis], "the kernel's size")?,
            stride: positive(strides[axis], "a stride")?,
            dilation: positive(dilations[axis], "a dilation")?,
            before: pad(axis)?,
            after: pad(axis + rank)?,
        })
    };
    Ok(((0..rank).map(window).collect::<Result<_>>()?, auto))
}

/// The windows over `spatial` axes, with `auto_pad` resolved.
pub fn windows(n: &Node<'_, '_>, sizes: &[i64], spatial: &[Dim]) -> Result<Vec<Window>> {
    require!(
        sizes.len() == spatial.len(),
        "the kernel has {} axes, and the image {}",
        sizes.len(),
        spatial.len()
    );
    let (mut windows, auto) = stated(n, sizes)?;
    for (window, len) in windows
        .iter_mut()
        .zip(spatial)
        .filter(|_| auto.starts_with("SAME"))
    {
        let covered = (len.div_ceil(window.stride) - 1) * window.stride + window.extent();
        *window = window.centered(fixed(&(covered - len).greatest(0))?, auto == "SAME_UPPER");
    }
    Ok(windows)
}

pub fn sliding([down, across]: [Window; 2]) -> Sliding {
    Sliding {
        padding: [down.before, down.after, across.before, across.after],
        strides: [down.stride, across.stride],
        dilations: [down.dilation, across.dilation],
    }
}
