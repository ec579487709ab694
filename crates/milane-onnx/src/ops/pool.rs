//! Pooling over one or more spatial axes.

use milane_graph::ops::{PadMode, Pool2d, PoolOptions, Pooling, Rounding};
use milane_graph::{Array, DataType, Dim, Operand, Result};

use super::Converter::{Many, One};
use super::Family;
use super::support::{Shaping, check_table, iota};
use super::window::{self, Window};
use crate::node::{Node, fixed, missing};

pub(super) const OPS: Family = &[
    ("MaxPool", Many(max_pool)),
    (
        "AveragePool",
        One(|n| average(n, n.x()?, n.flag("count_include_pad", false)?)),
    ),
    ("LpPool", One(lp_pool)),
    (
        "GlobalAveragePool",
        One(|n| n.x()?.reduce_mean(2..n.x()?.rank(), true)),
    ),
    (
        "GlobalMaxPool",
        One(|n| n.x()?.reduce_max(2..n.x()?.rank(), true)),
    ),
    (
        "GlobalLpPool",
        One(|n| p_norm(n, |powers| powers.reduce_sum(2..powers.rank(), true))),
    ),
];

/// The windows along each spatial axis, and how many of them there are.
struct Grid {
    windows: Vec<Window>,
    counts: Vec<Dim>,
    rounding: Rounding,
}

impl Grid {
    fn new(n: &Node<'_, '_>) -> Result<Self> {
        let spatial = n.x()?.dims_from(3)?.split_off(2);
        let sizes = n
            .ints("kernel_shape")?
            .ok_or_else(|| missing("kernel_shape"))?;
        let windows = window::windows(n, sizes, &spatial)?;
        let overhangs = n.flag("ceil_mode", false)? && n.text("auto_pad")? != Some("VALID");
        let count = |(window, len): (&Window, &Dim)| {
            let room = len + window.before + window.after - window.extent();
            let count = if overhangs {
                room.div_ceil(window.stride) + 1
            } else {
                room / window.stride + 1
            };
            // An overhanging window must start before the padding at the end.
            let may_miss = overhangs && window.stride + window.after > window.extent();
            if may_miss {
                count.least((len + window.before).div_ceil(window.stride))
            } else {
                count
            }
        };
        let counts = windows.iter().zip(&spatial).map(count).collect();
        Ok(Self {
            windows,
            counts,
            rounding: if overhangs {
                Rounding::Ceil
            } else {
                Rounding::Floor
            },
        })
    }

    /// Pools are separable, so beyond two axes each is taken alone.
    fn pool<'b>(&self, mut x: Operand<'b>, kind: Pooling) -> Result<Operand<'b>> {
        let planar = |x: Operand<'b>, windows: [Window; 2]| {
            let (window, sliding) = (Some(windows.map(|it| it.size)), window::sliding(windows));
            let options = PoolOptions {
                window,
                sliding,
                rounding: self.rounding,
                ..PoolOptions::default()
            };
            x.builder().apply(Pool2d { kind, options }, [x])
        };
        if let [down, across] = self.windows[..] {
            x = planar(x, [down, across])?;
        } else {
            for (axis, &window) in (2..).zip(&self.windows) {
                let mut dims = x.dims();
                let y = planar(
                    x.merge(axis + 1..dims.len())?.merge(1..axis)?,
                    [window, Window::UNIT],
                )?;
                dims[axis] = y.dims().swap_remove(2);
                x = y.reshape(dims)?;
            }
        }
        (2..)
            .zip(&self.counts)
            .try_fold(x, |x, (axis, count)| x.stride_axis(axis, 0, count, 1))
    }

    /// Moves the padding into the image, so that an average counts it.
    fn pad_with_zeros<'b>(&mut self, mut x: Operand<'b>) -> Result<Operand<'b>> {
        for (axis, window) in (2..).zip(&mut self.windows) {
            x = x.pad_axis(axis, window.before, window.after, PadMode::default())?;
            (window.before, window.after) = (0, 0);
        }
        Ok(x)
    }
}

fn average<'b>(n: &Node<'_, 'b>, x: Operand<'b>, counts_padding: bool) -> Result<Operand<'b>> {
    let mut grid = Grid::new(n)?;
    let x = if counts_padding {
        grid.pad_with_zeros(x)?
    } else {
        x
    };
    grid.pool(x, Pooling::Average)
}

/// `sum(|x|^p)^(1/p)`.
fn p_norm<'b>(
    n: &Node<'_, 'b>,
    sum: impl FnOnce(Operand<'b>) -> Result<Operand<'b>>,
) -> Result<Operand<'b>> {
    let p = n.count("p", Some(2))? as f64;
    n.x()?
        .in_f32(|x| sum(x.abs()?.pow(x.scalar(p)?)?)?.pow(x.scalar(1.0 / p)?))
}

fn lp_pool<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    p_norm(n, |powers| {
        let norms = Grid::new(n)?.pool(powers.sqrt()?, Pooling::L2)?;
        norms * norms
    })
}

fn max_pool<'b>(n: &Node<'_, 'b>) -> Result<Vec<Operand<'b>>> {
    let (x, grid, by_columns) = (n.x()?, Grid::new(n)?, n.flag("storage_order", false)?);
    let y = grid.pool(x, Pooling::Max)?;
    if !n.wants(1) {
        return Ok(vec![y]);
    }
    let dims = x.dims();
    let lens = dims[2..].iter().map(fixed).collect::<Result<Vec<_>>>()?;
    let (rank, area) = (lens.len(), lens.iter().product::<usize>());
    let by_rows: Vec<usize> = (0..rank)
        .map(|axis| lens[axis + 1..].iter().product())
        .collect();
    let reported = if by_columns {
        (0..rank)
            .map(|axis| lens[..axis].iter().product())
            .collect()
    } else {
        by_rows.clone()
    };
    // `[batch * channels, windows, taps]`
    let taps = x
        .merge(2..dims.len())?
        .merge(0..2)?
        .gather(tap_table(n, &grid, &lens, &by_rows)?, 1)?;
    let places = tap_table(n, &grid, &lens, &reported)?.expand(taps.dims())?;
    let place = places.gather_elements(taps.arg_max(2, true, DataType::I32)?, 2)?;
    let planes = (iota(n.builder(), &taps.dims()[0])?.lying_along(0, 3)? * area as f64)?;
    Ok(vec![
        y,
        (place + planes)?.reshape(y.dims())?.cast(DataType::I64)?,
    ])
}

/// `[windows, taps]`: where each tap lies, given each axis's step. One in the padding repeats
/// its window's first tap inside, which cannot change which element is the first greatest.
fn tap_table<'b>(
    n: &Node<'_, 'b>,
    grid: &Grid,
    lens: &[usize],
    steps: &[usize],
) -> Result<Operand<'b>> {
    let counts = grid.counts.iter().map(fixed).collect::<Result<Vec<_>>>()?;
    check_table(
        counts
            .iter()
            .copied()
            .chain(grid.windows.iter().map(|window| window.size)),
    )?;
    let mut rows = vec![vec![0]];
    for (axis, window) in grid.windows.iter().enumerate() {
        let taps = |at: usize| {
            let all = (0..window.size)
                .map(|tap| (at * window.stride + tap * window.dilation).checked_sub(window.before));
            let all = all.map(|place| place.filter(|&place| place < lens[axis]));
            let first = all.clone().flatten().next().unwrap_or(0);
            all.map(|place| (place.unwrap_or(first) * steps[axis]) as i32)
                .collect::<Vec<_>>()
        };
        let own: Vec<_> = (0..counts[axis]).map(taps).collect();
        let sums = |a: &[i32], b: &[i32]| {
            a.iter()
                .flat_map(|a| b.iter().map(move |b| a + b))
                .collect::<Vec<_>>()
        };
        rows = rows
            .iter()
            .flat_map(|row| own.iter().map(|taps| sums(row, taps)))
            .collect();
    }
    let taps = grid.windows.iter().map(|window| window.size).product();
    n.builder()
        .constant(Array::new(&[rows.len(), taps], rows.concat())?)
}
