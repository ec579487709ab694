//! Products with a weight `W[n, k]` that is read where it lies, such as in a mapped file.
//!
//! A few rows of `a` take dot products with the rows of `W`. More rows change places with it: they
//! are packed, `W` is the left factor of `W·aᵀ`, and the sums are transposed on their way out.

use std::ops::Range;

use super::{
    Epilogue, FEW_ROWS, Format, Lhs, Packed, Panels, Precision, Product, Rhs,
    blocking::{self, PARALLEL_WORK},
    direct::stride,
    tile::{MAX_COLUMNS, ROWS},
    words::{self, Word},
};
use crate::{
    Floats, Matrix, MatrixMut, Pool,
    aligned::with_scratches,
    simd::{self, MAX_LANES, Vector, dispatch},
    with_scratch,
};

/// The rows of `W` that are multiplied at a time: whole tiles, and whole vectors.
const STRIP: usize = 16 * ROWS;
/// The bytes of packed `a` that each strip of `W` passes, which stay in the second-level cache.
const PACKED_BYTES: usize = 320 << 10;
/// The most rows of `a` that are packed at once.
const MOST_ROWS: usize = 1024;

/// Whether packing `W[n, k]` would move more values than packing and transposing `m` rows does.
fn pays(m: usize, k: usize, n: usize) -> bool {
    m.saturating_mul(k + n) < n.saturating_mul(k)
}

/// Whether `a[m, k]·Wᵀ` is computed as `W·aᵀ`, for a `W[n, k]` that is not packed.
pub fn exchanges(m: usize, k: usize, n: usize) -> bool {
    m > FEW_ROWS && pays(m, k, n)
}

/// A product whose `b` is the transpose of `weight`.
pub(super) struct Unpacked<'a> {
    product: &'a Product<'a>,
    a: Matrix<'a>,
    weight: Matrix<'a>,
}

impl<'a> Unpacked<'a> {
    /// `None` unless `b` is such a transpose, and this [`pays`].
    pub fn new(product: &'a Product<'a>) -> Option<Self> {
        let (Lhs::Matrix(a), Rhs::Matrix(b)) = (product.a, product.b) else {
            return None;
        };
        (b.transposed && pays(a.rows, b.rows, b.columns)).then_some(Self {
            product,
            a,
            weight: b.transposed(),
        })
    }

    pub fn run(&self, pool: &Pool, out: MatrixMut) {
        let (m, k, n) = (self.a.rows, self.a.columns, self.weight.rows);
        let pool = if blocking::work(m, k, n) < PARALLEL_WORK {
            Pool::serial()
        } else {
            pool
        };
        // Dot products read `W` exactly as it is stored.
        let needs_rounding = self.product.precision == Precision::Bf16
            && !matches!(self.weight.values, Floats::Bf16(_));
        if m <= FEW_ROWS && !needs_rounding {
            return self.run_dots(pool, &out);
        }
        for rows in blocking::pieces(m, MOST_ROWS, MAX_COLUMNS) {
            self.run_exchanged(pool, rows, &out);
        }
    }

    fn run_dots(&self, pool: &Pool, out: &MatrixMut) {
        let (m, k, line) = (self.a.rows, self.a.columns, stride(self.a.columns));
        let word = if self.product.precision == Precision::Bf16 {
            Word::RoundedF32
        } else {
            Word::F32
        };
        with_scratch(m * line, |a: &mut [f32]| {
            // SAFETY: `a` has these rows, in whole vectors.
            unsafe { words::write(self.a, word, a.as_mut_ptr(), line) };
            pool.for_ranges(self.weight.rows, MAX_LANES, |columns| {
                let mut sums = [[0.0; MAX_COLUMNS]; FEW_ROWS];
                for first in columns.clone().step_by(MAX_COLUMNS) {
                    let columns = first..columns.end.min(first + MAX_COLUMNS);
                    let weight = self.weight.block(columns.clone(), 0..k);
                    dispatch!(V => dots::<V>(a, line, &weight, self.product.epilogue.scale, &mut sums));
                    // SAFETY: the tasks' columns do not overlap.
                    unsafe { self.finish(sums.as_flattened(), MAX_COLUMNS, 0..m, columns, out) };
                }
            });
        });
    }

    fn run_exchanged(&self, pool: &Pool, rows: Range<usize>, out: &MatrixMut) {
        let (k, n, precision) = (self.a.columns, self.weight.rows, self.product.precision);
        let format = precision.format();
        let layout = Panels::tiled(format, k, rows.len());
        let row_bytes = k * if format == Format::Bf16 { 2 } else { 4 };
        let (panels, strips) = (rows.len().div_ceil(MAX_COLUMNS), n.div_ceil(STRIP));
        let pieces = panels.div_ceil((PACKED_BYTES / (row_bytes * MAX_COLUMNS)).max(1));
        // Where threads need more tasks, a strip meets its piece of `a` in several parts.
        let parts = (pool.tasks() * 2)
            .div_ceil(pieces * strips)
            .min(panels / pieces);
        with_scratch(layout.bytes(), |bytes: &mut [u8]| {
            layout.pack(pool, self.a.block(rows.clone(), 0..k).transposed(), bytes);
            // A thread's consecutive tasks share their piece of `a`.
            pool.run(pieces * strips * parts, |task| {
                let (part, strip) = (
                    task / parts / strips * parts + task % parts,
                    task / parts % strips,
                );
                let start = |part: usize| {
                    rows.len()
                        .min(part * panels / (pieces * parts) * MAX_COLUMNS)
                };
                let own = start(part)..start(part + 1);
                let packed = layout.view(bytes).block(0..k, own.clone());
                let rows = rows.start + own.start..rows.start + own.end;
                // SAFETY: the tasks' rectangles do not overlap.
                unsafe {
                    self.run_strip(packed, rows, strip * STRIP..n.min((strip + 1) * STRIP), out)
                };
            });
        });
    }

    /// Computes a rectangle of `out` from its rows of `a`, which are `packed` as columns.
    ///
    /// # Safety
    /// The rectangle must be nobody else's.
    unsafe fn run_strip(
        &self,
        packed: Packed,
        rows: Range<usize>,
        columns: Range<usize>,
        out: &MatrixMut,
    ) {
        let (line, (start, size)) = (stride(rows.len()), out.raw());
        for row in rows.clone() {
            let first = start.wrapping_add((row * out.stride + columns.start) * size);
            simd::prefetch_bytes(first, columns.len() * size);
        }
        let weight = self.weight.block(columns.clone(), 0..self.weight.columns);
        let exchanged = Product::new(weight, packed, self.product.precision)
            .with(Epilogue::scaled(self.product.epilogue.scale, false));
        with_scratches([STRIP * line, MAX_LANES * STRIP], |[sums, turned]| {
            let all = MatrixMut::strided((&mut *sums).into(), columns.len(), rows.len(), line);
            blocking::run(&exchanged, Pool::serial(), all);
            // So few rows at a time stay in the nearest cache.
            for first in rows.clone().step_by(MAX_LANES) {
                let few = first..rows.end.min(first + MAX_LANES);
                words::turn_sums(
                    &sums[first - rows.start..],
                    line,
                    [columns.len(), few.len()],
                    turned,
                    STRIP,
                );
                // SAFETY: the caller vouches for the rectangle.
                unsafe { self.finish(turned, STRIP, few, columns.clone(), out) };
            }
        });
    }

    /// Writes a rectangle of `out` from its scaled `sums`, whose rows are `stride` apart.
    ///
    /// # Safety
    /// The rectangle must be nobody else's.
    unsafe fn finish(
        &self,
        sums: &[f32],
        stride: usize,
        rows: Range<usize>,
        columns: Range<usize>,
        out: &MatrixMut,
    ) {
        // SAFETY: the caller vouches for the rectangle.
        let mut out = unsafe { out.share(rows.clone(), columns.clone()) };
        self.product
            .epilogue
            .block(rows, columns)
            .finish(sums, stride, &mut out);
    }
}

/// `sums[i][j] = scale · a[i]·weight[j]`. The rows of `a` are `line` apart, and padded with zeros.
#[inline(always)]
fn dots<V: Vector>(
    a: &[f32],
    line: usize,
    weight: &Matrix,
    scale: f32,
    sums: &mut [[f32; MAX_COLUMNS]],
) {
    for first in (0..weight.rows).step_by(V::LANES) {
        for (a, sums) in a.chunks_exact(line).zip(&mut *sums) {
            let mut lanes = [V::zero(); MAX_LANES];
            for (sum, row) in lanes[..V::LANES].iter_mut().zip(first..weight.rows) {
                // Each arm compiles to a loop of its own, with no test of the type inside.
                *sum = match weight.line(row) {
                    row @ Floats::F32(_) => dot(a, row),
                    row @ Floats::Bf16(_) => dot(a, row),
                    row @ Floats::F16(_) => dot(a, row),
                };
            }
            (V::sum_each(lanes) * V::splat(scale)).store(&mut sums[first..]);
        }
    }
}

/// Lanes whose sum is `a·row`.
#[inline(always)]
fn dot<V: Vector>(a: &[f32], row: Floats) -> V {
    let ((start, size), mut sums) = (row.raw(), [V::zero(); 4]);
    let chunk = sums.len() * V::LANES;
    let whole = row.len() / chunk * chunk;
    for (index, a) in a[..whole].chunks_exact(chunk).enumerate() {
        let part = row.slice(index * chunk..(index + 1) * chunk);
        simd::prefetch_stream(start.wrapping_add(index * chunk * size), chunk * size);
        for (at, sum) in (0..chunk).step_by(V::LANES).zip(&mut sums) {
            *sum = part.load::<V>(at).mul_add(V::load(&a[at..]), *sum);
        }
    }
    for at in (whole..row.len()).step_by(V::LANES) {
        sums[0] = row.load::<V>(at).mul_add(V::load(&a[at..]), sums[0]);
    }
    (sums[0] + sums[1]) + (sums[2] + sums[3])
}
