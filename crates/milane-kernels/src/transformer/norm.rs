//! RMSNorm and its gradient.

use super::{TASK_VALUES, for_rows};
use crate::{
    Disjoint, Floats, FloatsMut, MatrixMut, Pool,
    simd::{MAX_LANES, Vector, dispatch},
    with_scratch,
};

/// The most pieces of the rows that sum the gain's gradient apart. The threads do not decide
/// them, so they do not decide the bits.
const MOST_PIECES: usize = 48;

/// `x / sqrt(mean(x²) + epsilon) · gain`, over rows as long as the gain.
#[derive(Clone, Copy, Debug)]
pub struct RmsNorm<'a> {
    /// Not empty.
    pub gain: &'a [f32],
    /// Added to the mean square.
    pub epsilon: f32,
}

/// Where the gradients of [`RmsNorm`] go.
#[derive(Debug)]
pub struct NormGradients<'a> {
    /// The input's gradient, plus `residual`.
    pub dx: FloatsMut<'a>,
    /// The gradient that reaches the input by another path.
    pub residual: Option<Floats<'a>>,
    /// Empty if it is not wanted.
    pub dgain: &'a mut [f32],
    /// Whether to add to `dgain`.
    pub accumulates: bool,
}

impl RmsNorm<'_> {
    /// Normalizes as many rows as `out` has.
    pub fn run(&self, pool: &Pool, x: Floats, out: FloatsMut) {
        let len = self.gain.len();
        for_rows(pool, len, [out], |rows, [mut out]| {
            dispatch!(bf16 V => for (index, row) in rows.enumerate() {
                let (x, mut out) = (x.slice(row * len..(row + 1) * len), out.slice(index * len..(index + 1) * len));
                let mut squares = [V::zero(); 2];
                for at in (0..len).step_by(V::LANES) {
                    let x = x.load::<V>(at);
                    squares = [squares[1], x.mul_add(x, squares[0])];
                }
                let factor = V::splat(self.inverse_rms(squares));
                for at in (0..len).step_by(V::LANES) {
                    out.store(at, x.load::<V>(at) * factor * V::load_or(&self.gain[at..], 0.0));
                }
            });
        });
    }

    #[inline(always)]
    fn inverse_rms<V: Vector>(&self, squares: [V; 2]) -> f32 {
        ((squares[0] + squares[1]).sum() / self.gain.len() as f32 + self.epsilon)
            .sqrt()
            .recip()
    }

    /// The gradients, given the input and the output's gradient.
    pub fn gradient(&self, pool: &Pool, x: Floats, dy: Floats, gradients: NormGradients) {
        let NormGradients {
            dx,
            residual,
            dgain,
            accumulates,
        } = gradients;
        let (len, rows) = (self.gain.len(), x.len() / self.gain.len());
        let size = rows.div_ceil(MOST_PIECES).max(TASK_VALUES.div_ceil(len));
        let stride = if dgain.is_empty() {
            0
        } else {
            len.next_multiple_of(MAX_LANES)
        };
        let dx = MatrixMut::new(dx, rows, len);
        with_scratch(rows.div_ceil(size) * stride, |sums: &mut [f32]| {
            let shared = Disjoint::new(sums);
            pool.run(rows.div_ceil(size), |piece| {
                let rows = piece * size..rows.min((piece + 1) * size);
                // SAFETY: each piece has its own rows and its own sums.
                let (mut dx, sums) = unsafe { (dx.share(rows.clone(), 0..len), shared.slice(piece * stride..(piece + 1) * stride)) };
                sums.fill(0.0);
                dispatch!(bf16 V => for (index, row) in rows.enumerate() {
                    let row = row * len..(row + 1) * len;
                    let residual = residual.map(|all| all.slice(row.clone()));
                    self.row_gradient::<V>(x.slice(row.clone()), dy.slice(row), residual, dx.row(index), sums);
                });
            });
            if !accumulates {
                dgain.fill(0.0);
            }
            dispatch!(V => for sums in sums.chunks(stride.max(1)) {
                for (total, sums) in dgain.chunks_mut(V::LANES).zip(sums.chunks(V::LANES)) {
                    (V::load_or(total, 0.0) + V::load(sums)).store_some(total);
                }
            });
        });
    }

    /// `dgain` holds whole vectors, or is empty.
    #[inline(always)]
    fn row_gradient<V: Vector>(
        &self,
        x: Floats,
        dy: Floats,
        residual: Option<Floats>,
        mut dx: FloatsMut,
        dgain: &mut [f32],
    ) {
        let len = self.gain.len();
        let (mut squares, mut products) = ([V::zero(); 2], [V::zero(); 2]);
        for at in (0..len).step_by(V::LANES) {
            let (x, dunit) = (
                x.load::<V>(at),
                dy.load::<V>(at) * V::load_or(&self.gain[at..], 0.0),
            );
            squares = [squares[1], x.mul_add(x, squares[0])];
            products = [products[1], x.mul_add(dunit, products[0])];
        }
        let inverse = self.inverse_rms(squares);
        let radial = V::splat((products[0] + products[1]).sum() * inverse / len as f32);
        let inverse = V::splat(inverse);
        for at in (0..len).step_by(V::LANES) {
            let (unit, dy) = (x.load::<V>(at) * inverse, dy.load::<V>(at));
            let tangent = dy * V::load_or(&self.gain[at..], 0.0) - unit * radial;
            let other = match residual {
                Some(residual) => residual.load(at),
                None => V::zero(),
            };
            dx.store(at, tangent.mul_add(inverse, other));
            if !dgain.is_empty() {
                dy.mul_add(unit, V::load(&dgain[at..]))
                    .store(&mut dgain[at..]);
            }
        }
    }
}
