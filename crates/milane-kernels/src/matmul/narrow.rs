//! Products of a few rows with a plain matrix, and their transposes, as an adapter's gradients are.
//!
//! Packing the large factor is most of their work. So it is always the right factor, which needs
//! no transposing, and each task packs only the columns that it then multiplies.

use super::{
    Epilogue, Lhs, Precision, Product, Rhs,
    blocking::{self, PARALLEL_WORK},
    direct::stride,
    tile::{MAX_COLUMNS, ROWS},
    words::{self, Word},
};
use crate::{
    Floats, Matrix, MatrixMut, Pool, aligned::with_scratches, simd::MAX_LANES, with_scratch,
};

const FEW_ROWS: usize = 4 * ROWS;
/// The values of the large factor in a task, which stay in the second-level cache.
const TASK_VALUES: usize = 1 << 17;
const MOST_COLUMNS: usize = 1024;

/// `few · many`, which is the product or else its transpose.
pub(super) struct Narrow<'a> {
    product: &'a Product<'a>,
    few: Matrix<'a>,
    many: Matrix<'a>,
    is_transposed: bool,
}

impl<'a> Narrow<'a> {
    pub fn new(product: &'a Product<'a>) -> Option<Self> {
        let (Lhs::Matrix(a), Rhs::Matrix(b)) = (product.a, product.b) else {
            return None;
        };
        let suits = |few: Matrix, many: Matrix| {
            few.rows <= FEW_ROWS && many.columns > MAX_COLUMNS && !many.transposed
        };
        [(a, b, false), (b.transposed(), a.transposed(), true)]
            .into_iter()
            .find(|&(few, many, _)| suits(few, many))
            .map(|(few, many, is_transposed)| Self {
                product,
                few,
                many,
                is_transposed,
            })
    }

    pub fn run(&self, pool: &Pool, out: MatrixMut) {
        let Self {
            product, few, many, ..
        } = *self;
        let (m, k, n) = (few.rows, few.columns, many.columns);
        let pool = if blocking::work(m, k, n) < PARALLEL_WORK {
            Pool::serial()
        } else {
            pool
        };
        let most = (TASK_VALUES / k.max(1))
            .min(MOST_COLUMNS)
            .min(pool.share(n / 2, MAX_COLUMNS));
        let size = most.max(1).next_multiple_of(MAX_COLUMNS);
        with_plain_rows(few, product.precision, &mut |few| {
            pool.run(n.div_ceil(size), |task| {
                let columns = task * size..n.min((task + 1) * size);
                let part = Product::new(few, many.block(0..k, columns.clone()), product.precision);
                if !self.is_transposed {
                    let part = part.with(product.epilogue.block(0..m, columns.clone()));
                    // SAFETY: the tasks' columns do not overlap.
                    return blocking::run(&part, Pool::serial(), unsafe {
                        out.share(0..m, columns)
                    });
                }
                let (len, line, width) =
                    (columns.len(), stride(size), m.next_multiple_of(MAX_LANES));
                with_scratches([width * line, len * width], |[sums, turned]| {
                    let part = part.with(Epilogue::scaled(product.epilogue.scale, false));
                    blocking::run(
                        &part,
                        Pool::serial(),
                        MatrixMut::strided((&mut *sums).into(), m, len, line),
                    );
                    words::turn_sums(sums, line, [m, len], turned, width);
                    // SAFETY: the tasks' rows of the output do not overlap.
                    let mut out = unsafe { out.share(columns.clone(), 0..m) };
                    product
                        .epilogue
                        .block(columns, 0..m)
                        .finish(turned, width, &mut out);
                });
            });
        });
    }
}

/// Lends `work` the matrix in row-major order, as the values that products read in place.
fn with_plain_rows(matrix: Matrix, precision: Precision, work: &mut dyn FnMut(Matrix)) {
    if !matrix.transposed {
        return work(matrix);
    }
    let (rows, columns, line) = (matrix.rows, matrix.columns, stride(matrix.columns));
    with_scratch(rows * line, |copy: &mut [f32]| {
        let word = if precision == Precision::Bf16 {
            Word::PairInRow
        } else {
            Word::F32
        };
        // SAFETY: `copy` has these rows, in whole vectors.
        unsafe { words::write(matrix, word, copy.as_mut_ptr(), line) };
        work(match precision {
            Precision::F32 => Matrix::strided(Floats::F32(copy), rows, columns, line),
            Precision::Bf16 => Matrix::strided(
                Floats::Bf16(bytemuck::cast_slice(copy)),
                rows,
                columns,
                2 * line,
            ),
        });
    });
}
