//! Large f32 products through Apple's Accelerate, which reaches the matrix coprocessor.

use std::ffi::c_int;

use super::{Format, Lhs, Precision, Product, Residual, Rhs, blocking};
use crate::{Floats, Isa, Matrix, MatrixMut, Pool, with_scratch};

const ROW_MAJOR: c_int = 101;
const NO_TRANSPOSE: c_int = 111;
const TRANSPOSE: c_int = 112;
/// Multiplications under which the call costs more than it saves.
const LEAST_WORK: usize = 1 << 18;

#[cfg(target_vendor = "apple")]
#[link(name = "Accelerate", kind = "framework")]
unsafe extern "C" {
    fn cblas_sgemm(
        order: c_int,
        transpose_a: c_int,
        transpose_b: c_int,
        m: c_int,
        n: c_int,
        k: c_int,
        alpha: f32,
        a: *const f32,
        lda: c_int,
        b: *const f32,
        ldb: c_int,
        beta: f32,
        c: *mut f32,
        ldc: c_int,
    );
}
#[cfg(not(target_vendor = "apple"))]
use tests::cblas_sgemm;

/// Whether an f32 weight of this shape should be stored so that Accelerate can read it.
pub(super) fn takes_weight(depth: usize, columns: usize) -> bool {
    Isa::current() != Isa::Scalar && depth.min(columns) >= 64
}

#[derive(Clone, Copy)]
struct Factor {
    transpose: c_int,
    start: *const f32,
    stride: c_int,
}

impl Factor {
    fn new(matrix: &Matrix) -> Option<Self> {
        let Floats::F32(values) = matrix.values else {
            return None;
        };
        let (transpose, line) = if matrix.transposed {
            (TRANSPOSE, matrix.rows)
        } else {
            (NO_TRANSPOSE, matrix.columns)
        };
        let stride = c_int::try_from(matrix.stride)
            .ok()
            .filter(|_| matrix.stride >= line)?;
        Some(Self {
            transpose,
            start: values.as_ptr(),
            stride,
        })
    }
}

/// A product in the terms of `cblas_sgemm`.
pub(super) struct Call<'a> {
    product: &'a Product<'a>,
    a: Factor,
    b: Factor,
    sizes: [c_int; 3],
}

impl<'a> Call<'a> {
    /// `None` if the product is small, is not in f32, or has operands that BLAS cannot describe.
    pub fn new(product: &'a Product<'a>, out: &MatrixMut) -> Option<Self> {
        let Lhs::Matrix(a) = &product.a else {
            return None;
        };
        let (m, n, k) = (out.rows, out.columns, a.columns);
        if Isa::current() == Isa::Scalar || m.saturating_mul(n).saturating_mul(k) < LEAST_WORK {
            return None;
        }
        let b = match &product.b {
            Rhs::Matrix(b) if product.precision == Precision::F32 => Factor::new(b)?,
            Rhs::Packed(b) if b.layout.format == Format::F32 && b.layout.width >= n => {
                let (start, step) = b.panel(0);
                Factor {
                    transpose: NO_TRANSPOSE,
                    start: start.cast(),
                    stride: c_int::try_from(step / 4).ok()?,
                }
            }
            _ => return None,
        };
        let [m, n, k, stride] = [m, n, k, out.stride].map(|size| c_int::try_from(size).ok());
        stride?;
        Some(Self {
            product,
            a: Factor::new(a)?,
            b,
            sizes: [m?, n?, k?],
        })
    }

    /// Computes the `out` that it was made for.
    pub fn run(&self, pool: &Pool, out: MatrixMut) {
        let epilogue = &self.product.epilogue;
        let is_plain =
            epilogue.bias.is_none() && epilogue.activation == super::Activation::Identity;
        match (out.as_f32().filter(|_| is_plain), epilogue.residual) {
            (Some(start), Residual::None) => self.multiply(0.0, start, out.stride),
            (Some(start), Residual::Output) => self.multiply(1.0, start, out.stride),
            _ => with_scratch(out.rows * out.columns, |sums: &mut [f32]| {
                self.multiply(0.0, sums.as_mut_ptr(), out.columns);
                blocking::finish(pool, epilogue, sums, out);
            }),
        }
    }

    fn multiply(&self, beta: f32, out: *mut f32, stride: usize) {
        let (a, b, [m, n, k]) = (self.a, self.b, self.sizes);
        let alpha = self.product.epilogue.scale;
        // SAFETY: the factors' views were checked against their slices, and `run` passes an
        // `[m, n]` output that it owns.
        unsafe {
            cblas_sgemm(
                ROW_MAJOR,
                a.transpose,
                b.transpose,
                m,
                n,
                k,
                alpha,
                a.start,
                a.stride,
                b.start,
                b.stride,
                beta,
                out,
                stride as c_int,
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::matmul::{Activation, Epilogue, Panels};

    /// What the BLAS standard says that the function does, for machines without Accelerate.
    #[cfg(not(target_vendor = "apple"))]
    #[allow(clippy::too_many_arguments)]
    pub(super) unsafe fn cblas_sgemm(
        order: c_int,
        transpose_a: c_int,
        transpose_b: c_int,
        m: c_int,
        n: c_int,
        k: c_int,
        alpha: f32,
        a: *const f32,
        lda: c_int,
        b: *const f32,
        ldb: c_int,
        beta: f32,
        c: *mut f32,
        ldc: c_int,
    ) {
        assert_eq!(order, ROW_MAJOR);
        let at = |transpose, stride, row, column| {
            (if transpose == TRANSPOSE {
                column * stride + row
            } else {
                row * stride + column
            }) as usize
        };
        for (i, j) in (0..m).flat_map(|i| (0..n).map(move |j| (i, j))) {
            // SAFETY: the caller describes its matrices truly.
            unsafe {
                let terms = (0..k).map(|l| {
                    *a.add(at(transpose_a, lda, i, l)) * *b.add(at(transpose_b, ldb, l, j))
                });
                let c = c.add(at(NO_TRANSPOSE, ldc, i, j));
                *c = alpha * terms.sum::<f32>() + if beta == 0.0 { 0.0 } else { beta * *c };
            }
        }
    }

    #[test]
    fn blas_and_our_kernels_read_the_same_operands() {
        let (m, k, n, pool) = (60, 70, 67, Pool::serial());
        if !takes_weight(k, n) {
            return;
        }
        // Small integers keep every sum exact.
        let values: Vec<f32> = (0..k * n).map(|i| (i * 7 % 11) as f32 - 5.0).collect();
        let values = &values[..];
        let b = Matrix::new(values, n, k).transposed();
        let layout = Panels::tiled(Format::F32, k, n).row_major();
        let mut bytes = crate::Aligned::zeroed(layout.bytes());
        layout.pack(pool, b, &mut bytes);
        let relu = Activation::Clamp {
            min: 0.0,
            max: f32::INFINITY,
        };
        let biased = Epilogue {
            bias: Some(&values[..n]),
            activation: relu,
            ..Epilogue::scaled(2.0, true)
        };
        for a in [
            Matrix::new(values, m, k),
            Matrix::new(values, k, m).transposed(),
        ] {
            for b in [Rhs::Matrix(b), layout.view(&bytes).into()] {
                for epilogue in [Epilogue::default(), Epilogue::scaled(0.5, true), biased] {
                    let product = Product::new(a, b, Precision::F32).with(epilogue);
                    let (mut ours, mut theirs) = (vec![3.0; m * n], vec![3.0; m * n]);
                    blocking::run(&product, pool, MatrixMut::new(&mut ours[..], m, n));
                    let out = MatrixMut::new(&mut theirs[..], m, n);
                    Call::new(&product, &out)
                        .expect("a large f32 product")
                        .run(pool, out);
                    assert_eq!(ours, theirs);
                }
            }
        }
    }
}
