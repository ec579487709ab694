//! Cuts a product into blocks for the caches and tasks for the threads.
//!
//! Each sum is made by one task in one order, and the depth is cut by shape alone, so the bits do
//! not depend on the threads.

use std::ops::Range;

use super::{
    Activation, Epilogue, Lhs, Packed, Panels, Product, Residual, Rhs,
    block::{Block, Term},
    tile::{self, Kernel, MAX_COLUMNS, ROWS},
};
use crate::{FloatsMut, Isa, Matrix, MatrixMut, Pool, with_scratch};

/// The most bytes of one column of `b` in a block, which bounds a panel.
const COLUMN_BYTES: usize = 6 << 10;
/// The bytes of `b` in a group of panels, for each lane: CPUs with wider vectors have more cache.
const GROUP_BYTES_PER_LANE: usize = 16 << 10;
/// The bytes of `a`, and of `b` when the product packs it, that are kept in the last-level cache.
const ROWS_BYTES: usize = 2 << 20;
const SLAB_BYTES: usize = 8 << 20;
/// The most f32 sums kept aside for an output of a narrower type.
const PARTIAL_SUMS: usize = 1 << 20;
const TILES_PER_TASK: usize = 8;
/// The [`work`] that makes up for setting a task up.
const TASK_WORK: usize = 1 << 20;
/// Outputs with more elements than this are unlikely to be in a near cache already.
const COLD_OUTPUT: usize = 1 << 16;
/// The [`work`] under which other threads cost more than they save.
pub(super) const PARALLEL_WORK: usize = 1 << 19;

/// Multiplications, with the reading of `b` counted as some more rows.
pub(super) fn work(m: usize, k: usize, n: usize) -> usize {
    (m + 16).saturating_mul(k).saturating_mul(n.max(16))
}

/// Cuts `0..len` into equal pieces of about `most` or fewer, which start at multiples of `grain`.
/// There is always a piece, if only an empty one.
pub(super) fn pieces(
    len: usize,
    most: usize,
    grain: usize,
) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let size = if len <= most {
        len.max(1)
    } else {
        len.div_ceil(len.div_ceil(most.max(1)))
            .next_multiple_of(grain)
    };
    (0..len.div_ceil(size).max(1)).map(move |index| index * size..len.min((index + 1) * size))
}

pub(super) fn run(product: &Product, pool: &Pool, mut out: MatrixMut) {
    let (m, (k, n)) = (out.rows, product.b.shape());
    let kernel = match &product.b {
        Rhs::Matrix(_) => Kernel::new(product.precision.format(), product.precision),
        Rhs::Packed(packed) => Kernel::of(&packed.layout, product.precision),
    };
    let format = kernel.format;
    let pool = if work(m, k, n) < PARALLEL_WORK {
        Pool::serial()
    } else {
        pool
    };
    let most_depth = COLUMN_BYTES / format.step_bytes() * format.step();
    let depths = pieces(k, most_depth, product.a.depth_grain(&kernel));
    let job = Job {
        product,
        kernel,
        pool,
    };
    if depths.len() == 1 || out.as_f32().is_some() {
        let last = depths.len() - 1;
        for (index, depth) in depths.enumerate() {
            let mut epilogue = product.epilogue;
            if index > 0 {
                (epilogue.bias, epilogue.residual) = (None, Residual::Output);
            }
            if index < last {
                epilogue.activation = Activation::Identity;
            }
            job.run_depth(0..m, depth, &epilogue, &mut out);
        }
        return;
    }
    // A narrow output must not round the sums between blocks of the depth.
    for rows in pieces(m, (PARTIAL_SUMS / n).max(256), ROWS) {
        with_scratch(rows.len() * n, |sums: &mut [f32]| {
            for (index, depth) in depths.clone().enumerate() {
                let mut sums = MatrixMut::new(FloatsMut::F32(sums), rows.len(), n);
                let epilogue = Epilogue::scaled(product.epilogue.scale, index > 0);
                job.run_depth(rows.clone(), depth, &epilogue, &mut sums);
            }
            let epilogue = product.epilogue.block(rows.clone(), 0..n);
            finish(pool, &epilogue, sums, out.block(rows.clone(), 0..n));
        });
    }
}

/// Applies all of `epilogue` but its scale to `sums`, which have the shape of `out`.
pub(super) fn finish(pool: &Pool, epilogue: &Epilogue, sums: &[f32], out: MatrixMut) {
    let n = out.columns;
    pool.for_ranges(out.rows, COLD_OUTPUT / 4 / n, |rows| {
        // SAFETY: the tasks' rows do not overlap.
        let mut out = unsafe { out.share(rows.clone(), 0..n) };
        epilogue
            .block(rows.clone(), 0..n)
            .finish(&sums[rows.start * n..], n, &mut out);
    });
}

struct Job<'a> {
    product: &'a Product<'a>,
    kernel: Kernel,
    pool: &'a Pool,
}

impl Job<'_> {
    /// Multiplies one block of the depth for `rows` of `a`, which are all the rows of `out`.
    fn run_depth(
        &self,
        rows: Range<usize>,
        depth: Range<usize>,
        epilogue: &Epilogue,
        out: &mut MatrixMut,
    ) {
        let (m, n) = (out.rows, out.columns);
        let matrix: &Matrix = match &self.product.b {
            Rhs::Packed(packed) => {
                return self.run_packed(
                    rows,
                    depth.clone(),
                    packed.block(depth, 0..n),
                    epilogue,
                    out,
                );
            }
            Rhs::Matrix(matrix) => matrix,
        };
        let format = self.kernel.format;
        let column_bytes = depth.len().div_ceil(format.step()).max(1) * format.step_bytes();
        // With few rows, packing is most of the work, and is best kept in the nearer caches.
        let slab_bytes = if m <= 4 * ROWS {
            ROWS_BYTES / 8 * self.pool.threads()
        } else {
            SLAB_BYTES
        };
        for columns in pieces(n, slab_bytes / column_bytes, MAX_COLUMNS) {
            let layout = Panels::tiled(format, depth.len(), columns.len());
            with_scratch(layout.bytes(), |bytes: &mut [u8]| {
                layout.pack(
                    self.pool,
                    matrix.block(depth.clone(), columns.clone()),
                    bytes,
                );
                let epilogue = epilogue.block(0..m, columns.clone());
                self.run_packed(
                    rows.clone(),
                    depth.clone(),
                    layout.view(bytes),
                    &epilogue,
                    &mut out.block(0..m, columns.clone()),
                );
            });
        }
    }

    fn run_packed(
        &self,
        rows: Range<usize>,
        depth: Range<usize>,
        b: Packed,
        epilogue: &Epilogue,
        out: &mut MatrixMut,
    ) {
        let (m, n, out) = (out.rows, out.columns, &*out);
        let format = self.kernel.format;
        let steps = depth.len().div_ceil(format.step()).max(1);
        let (lanes, width) = tile::lanes_and_columns(Isa::current());
        let group =
            (GROUP_BYTES_PER_LANE * lanes / (steps * format.step_bytes() * width)).max(1) * width;
        let run_rows = |pool: &Pool, part: Range<usize>| {
            let of_a = rows.start + part.start..rows.start + part.end;
            let (kernel, a) = (self.kernel, &self.product.a);
            a.with_rows(
                pool,
                &kernel,
                of_a.clone(),
                depth.clone(),
                b.damping(),
                &mut |a| {
                    let run = |low_rank: Option<Term>| {
                        Block {
                            main: Term { kernel, a, b },
                            low_rank,
                            epilogue: epilogue.block(part.clone(), 0..n),
                            // SAFETY: each part of the rows is run once.
                            out: unsafe { out.share(part.clone(), 0..n) },
                            lanes,
                            width,
                            cold_output: m * n > COLD_OUTPUT,
                        }
                        .run(pool, group);
                    };
                    let Some((a, b)) = self.product.low_rank.filter(|_| depth.start == 0) else {
                        return run(None);
                    };
                    let kernel = Kernel::of(&b.layout, self.product.precision);
                    Lhs::Matrix(a).with_rows(
                        pool,
                        &kernel,
                        of_a.clone(),
                        0..b.depth,
                        &[],
                        &mut |a| {
                            run(Some(Term { kernel, a, b }));
                        },
                    );
                },
            );
        };
        let task_rows = TILES_PER_TASK * ROWS;
        if n <= 2 * group && m >= task_rows * 2 * self.pool.threads() {
            // All of `b` fits each core's cache, so each task converts just the rows that it uses.
            let tiles = m.div_ceil(ROWS);
            let worth = m
                .div_ceil(task_rows)
                .min(work(m, depth.len(), n) / TASK_WORK);
            let tasks = worth
                .max(self.pool.tasks())
                .next_multiple_of(self.pool.threads());
            let start = |task: usize| m.min(task * tiles / tasks * ROWS);
            self.pool.run(tasks, |task| {
                run_rows(Pool::serial(), start(task)..start(task + 1))
            });
        } else {
            for part in pieces(m, ROWS_BYTES / (steps * self.kernel.row_step()), task_rows) {
                run_rows(self.pool, part);
            }
        }
    }
}
