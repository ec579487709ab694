//! Matrix products: `out = activation(scale · a·b + bias + residual)`, summed in f32.
//!
//! A micro-kernel (`tile`) computes six rows of one panel of columns. It reads `a` along its rows,
//! in place when the storage type suits, and `b` from `panels`, which weights keep between calls.
//! `blocking` cuts the work for caches and threads, and `block` walks the tiles, once for every kernel.

#[cfg(any(target_vendor = "apple", test))]
mod accelerate;
mod block;
mod blocking;
pub(crate) mod direct;
mod epilogue;
mod fetch;
mod float;
mod integer;
mod lhs;
mod narrow;
mod panels;
mod tile;
mod unpacked;
mod weight;
mod words;

use std::ops::Range;

pub use epilogue::{Activation, Epilogue, Residual};
pub use lhs::{Lhs, Patches};
pub use panels::{Format, Packed, Panels};
pub use unpacked::exchanges;
pub use weight::WeightLayout;

use crate::{FloatsMut, Matrix, MatrixMut, Pool, with_scratch};

/// With this many rows or fewer, a product waits for memory and not for arithmetic.
pub const FEW_ROWS: usize = 3;

/// What the factors of a product are rounded to. Sums are always f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Precision {
    /// No rounding.
    #[default]
    F32,
    /// Both factors are rounded to bf16, unless `b` is already packed in another format.
    Bf16,
}

impl Precision {
    /// The format that a product packs `b` in.
    pub fn format(self) -> Format {
        match self {
            Self::F32 => Format::F32,
            Self::Bf16 => Format::Bf16,
        }
    }
}

/// The right factor, `[k, n]`.
#[derive(Clone, Copy, Debug)]
pub enum Rhs<'a> {
    /// Packed by the product, a block at a time.
    Matrix(Matrix<'a>),
    /// Packed beforehand.
    Packed(Packed<'a>),
}

impl<'a> From<Matrix<'a>> for Rhs<'a> {
    fn from(matrix: Matrix<'a>) -> Self {
        Self::Matrix(matrix)
    }
}

impl<'a> From<Packed<'a>> for Rhs<'a> {
    fn from(packed: Packed<'a>) -> Self {
        Self::Packed(packed)
    }
}

impl Rhs<'_> {
    /// A rectangle of it that starts at a multiple of 256 rows, and of 64 columns.
    pub fn block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        match self {
            Self::Matrix(matrix) => matrix.block(rows, columns).into(),
            Self::Packed(packed) => packed.block(rows, columns).into(),
        }
    }

    /// `(k, n)`.
    pub fn shape(&self) -> (usize, usize) {
        match self {
            Self::Matrix(matrix) => (matrix.rows, matrix.columns),
            Self::Packed(packed) => (packed.depth, packed.columns),
        }
    }
}

/// One product, ready to run.
#[derive(Clone, Copy, Debug)]
pub struct Product<'a> {
    /// `[m, k]`.
    pub a: Lhs<'a>,
    /// `[k, n]`.
    pub b: Rhs<'a>,
    /// What the factors are rounded to.
    pub precision: Precision,
    /// What happens to each sum on its way out.
    pub epilogue: Epilogue<'a>,
    /// The factors `[m, r]` and `[r, n]` of a second, shallow product, such as an adapter's. It is
    /// added after the scale, while each tile is in the nearest cache.
    pub low_rank: Option<(Matrix<'a>, Packed<'a>)>,
}

impl<'a> Product<'a> {
    /// Plain `a·b`.
    pub fn new(a: impl Into<Lhs<'a>>, b: impl Into<Rhs<'a>>, precision: Precision) -> Self {
        Self {
            a: a.into(),
            b: b.into(),
            precision,
            epilogue: Epilogue::default(),
            low_rank: None,
        }
    }

    /// The same product with this epilogue.
    pub fn with(self, epilogue: Epilogue<'a>) -> Self {
        Self { epilogue, ..self }
    }

    /// Computes `out[m, n]`. Pass [`Pool::serial`] from inside another loop's task.
    pub fn run(&self, pool: &Pool, out: MatrixMut) {
        let ((m, k), (depth, n)) = (self.a.shape(), self.b.shape());
        assert_eq!(
            (m, k, n),
            (out.rows, depth, out.columns),
            "the factors' shapes disagree"
        );
        self.epilogue.check(m, n);
        if m == 0 || n == 0 {
            return;
        }
        if let Some((a, b)) = self.low_rank {
            assert_eq!((a.rows, a.columns, n), (m, b.depth, b.columns));
            if !self.takes_low_rank(&b) {
                return self.run_in_turn(pool, Product::new(a, b, self.precision), out);
            }
        }
        #[cfg(target_vendor = "apple")]
        if let Some(call) = accelerate::Call::new(self, &out) {
            return call.run(pool, out);
        }
        if let Some(product) = unpacked::Unpacked::new(self) {
            product.run(pool, out);
        } else if let Some(product) = narrow::Narrow::new(self) {
            product.run(pool, out);
        } else {
            blocking::run(self, pool, out);
        }
    }

    /// Whether the micro-kernels will run, and can add a term with this right factor.
    fn takes_low_rank(&self, second: &Packed) -> bool {
        let is_float = matches!(second.layout.format, Format::F32 | Format::Bf16);
        let is_accelerated =
            |b: &Packed| cfg!(target_vendor = "apple") && b.layout.format == Format::F32;
        is_float && matches!(&self.b, Rhs::Packed(b) if !is_accelerated(b))
    }

    /// Computes the two terms one after the other.
    fn run_in_turn(&self, pool: &Pool, low_rank: Product, out: MatrixMut) {
        let (m, n) = (out.rows, out.columns);
        with_scratch(m * n, |sums: &mut [f32]| {
            let main = Self {
                low_rank: None,
                ..self.with(Epilogue::scaled(self.epilogue.scale, true))
            };
            low_rank.run(pool, MatrixMut::new(&mut *sums, m, n));
            main.run(pool, MatrixMut::new(&mut *sums, m, n));
            blocking::finish(pool, &self.epilogue, sums, out);
        });
    }
}

/// Computes `count` products of one shape into consecutive matrices of `out`.
pub fn batched<'a>(
    pool: &Pool,
    count: usize,
    product: &(dyn Fn(usize) -> Product<'a> + Sync),
    out: FloatsMut,
) {
    if out.as_floats().is_empty() {
        return;
    }
    let first = product(0);
    let ((m, k), n) = (first.a.shape(), first.b.shape().1);
    let out = MatrixMut::new(out, count * m, n);
    let run = |pool: &Pool, index: usize| {
        // SAFETY: each index is run once, and has its own rows.
        product(index).run(pool, unsafe { out.share(index * m..(index + 1) * m, 0..n) });
    };
    // Whole products are the better tasks, when they keep every thread busy or are too small to cut.
    let plenty = count >= 4 * pool.threads() || count.is_multiple_of(pool.threads());
    let work = blocking::work(m, k, n);
    if plenty || work < blocking::PARALLEL_WORK {
        let grain = blocking::PARALLEL_WORK / work.max(1);
        pool.for_ranges(count, grain, |range| {
            range.for_each(|index| run(Pool::serial(), index))
        });
    } else {
        (0..count).for_each(|index| run(pool, index));
    }
}

/// Multiplies a few rows by each factor that is there, in one parallel loop over all their columns.
pub fn side_by_side<const N: usize>(
    pool: &Pool,
    a: Matrix,
    precision: Precision,
    factors: [Option<Rhs>; N],
    outs: [FloatsMut; N],
) {
    const PANEL: usize = tile::MAX_COLUMNS;
    let (m, k) = (a.rows, a.columns);
    let mut widths = factors.iter().map(|b| b.map_or(0, |b| b.shape().1));
    let outs = outs.map(|out| MatrixMut::new(out, m, widths.next().expect("one for each")));
    let panels: usize = outs.iter().map(|out| out.columns.div_ceil(PANEL)).sum();
    // Each task converts the rows for itself, so there are few.
    let is_small = blocking::work(m, k, panels * PANEL) < blocking::PARALLEL_WORK;
    let tasks = if is_small || pool.threads() == 1 {
        1
    } else {
        panels.min(2 * pool.threads())
    };
    pool.run(tasks, |task| {
        let (mut own, each) = (
            task * panels / tasks..(task + 1) * panels / tasks,
            factors.iter().zip(&outs),
        );
        for (b, out) in each.filter_map(|(b, out)| Some((b.as_ref()?, out))) {
            let columns = own.start * PANEL..out.columns.min(own.end * PANEL);
            if !columns.is_empty() {
                // SAFETY: the tasks' panels do not overlap.
                let out = unsafe { out.share(0..m, columns.clone()) };
                Product::new(a, b.block(0..k, columns), precision).run(Pool::serial(), out);
            }
            let passed = out.columns.div_ceil(PANEL);
            own = own.start.saturating_sub(passed)..own.end.saturating_sub(passed);
        }
    });
}
