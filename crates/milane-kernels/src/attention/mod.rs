//! Scaled dot-product attention with grouped heads, and its gradient.
//!
//! Scores exist for a few queries and one block of keys at a time, in the nearest cache, and only
//! where the mask lets a query see. The softmax is carried from block to block as a running
//! maximum and sum, and the gradient recomputes it, as in FlashAttention (Dao et al., 2022).

mod backward;
mod decode;
mod forward;
mod mask;
mod softmax;

use std::ops::Range;

pub use backward::Saved;
pub use mask::{Bias, Mask};

use crate::{Floats, FloatsMut, Matrix, MatrixMut, Pool, matmul::Precision, with_scratch};
use mask::Sight;

/// Multiplications under which other threads cost more than they save.
const PARALLEL_WORK: usize = 1 << 16;

/// The sizes of `q[batch, tokens, heads, width]`, `k[batch, keys, kv_heads, width]` and
/// `v[batch, keys, kv_heads, value_width]`. None is 0, and `kv_heads` divides `heads`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Shape {
    pub batch: usize,
    pub tokens: usize,
    pub keys: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub width: usize,
    pub value_width: usize,
}

impl Shape {
    /// The query heads that share a key head.
    fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// The multiplications of a forward pass with no mask.
    pub fn work(&self) -> usize {
        let pairs = (self.batch * self.heads * self.tokens).saturating_mul(self.keys);
        pairs.saturating_mul(self.width + self.value_width)
    }
}

/// A tensor `[batch, tokens, heads, width]` whose last axis is contiguous.
#[derive(Clone, Copy, Debug)]
pub struct Heads<'a> {
    /// The elements, from the first on.
    pub values: Floats<'a>,
    /// The strides of the first three axes.
    pub strides: [usize; 3],
}

impl<'a> Heads<'a> {
    /// One head of some tokens.
    fn rows(&self, batch: usize, tokens: Range<usize>, head: usize, width: usize) -> Matrix<'a> {
        let start =
            batch * self.strides[0] + tokens.start * self.strides[1] + head * self.strides[2];
        let values = self.values.slice(start..self.values.len());
        Matrix::strided(values, tokens.len(), width, self.strides[1])
    }

    /// Asks for one head of one token, which need not exist.
    #[inline(always)]
    fn prefetch(&self, place: [usize; 3], width: usize) {
        let (start, size) = self.values.raw();
        let at: usize = place
            .iter()
            .zip(self.strides)
            .map(|(index, stride)| index * stride)
            .sum();
        crate::simd::prefetch_bytes(start.wrapping_add(at * size), width * size);
    }
}

/// A row-major result `[batch, tokens, heads, width]`, which tasks share out.
struct HeadsMut<'a> {
    matrix: MatrixMut<'a>,
    tokens: usize,
    width: usize,
}

impl<'a> HeadsMut<'a> {
    fn new(values: FloatsMut<'a>, [batch, tokens, heads, width]: [usize; 4]) -> Self {
        Self {
            matrix: MatrixMut::new(values, batch * tokens, heads * width),
            tokens,
            width,
        }
    }

    /// Asks for one head of one token.
    #[inline(always)]
    fn prefetch(&self, batch: usize, token: usize, head: usize) {
        let (start, size) = self.matrix.raw();
        let at = (batch * self.tokens + token) * self.matrix.stride + head * self.width;
        crate::simd::prefetch_bytes(start.wrapping_add(at * size), self.width * size);
    }

    /// One head of some tokens.
    ///
    /// # Safety
    /// Nothing else may touch them while the result lives.
    unsafe fn rows(&self, batch: usize, tokens: Range<usize>, head: usize) -> MatrixMut<'_> {
        let rows = batch * self.tokens + tokens.start..batch * self.tokens + tokens.end;
        // SAFETY: the caller vouches for it.
        unsafe {
            self.matrix
                .share(rows, head * self.width..(head + 1) * self.width)
        }
    }
}

/// `softmax(scale · q·kᵀ + bias) · v`, where query head `h` uses key head `h / (heads / kv_heads)`.
#[derive(Clone, Copy, Debug)]
pub struct Attention<'a> {
    /// The sizes.
    pub shape: Shape,
    /// The factor on the scores.
    pub scale: f32,
    /// What the factors of the products may be rounded to.
    pub precision: Precision,
    /// The queries.
    pub q: Heads<'a>,
    /// The keys.
    pub k: Heads<'a>,
    /// The values.
    pub v: Heads<'a>,
    /// Which keys each query sees.
    pub mask: Mask<'a>,
}

impl Attention<'_> {
    /// Writes `out[batch, tokens, heads, value_width]` and, unless it is empty, the log-sum-exp of
    /// each query's scores, `[batch, heads, tokens]`. A query that sees no key gives NaN.
    pub fn forward(&self, pool: &Pool, out: FloatsMut, log_sums: &mut [f32]) {
        let Shape {
            batch,
            tokens,
            heads,
            value_width,
            ..
        } = self.shape;
        let out = HeadsMut::new(out, [batch, tokens, heads, value_width]);
        let results = softmax::Results::new(out, log_sums, heads);
        self.with_sights(pool, |pool, sights| {
            if decode::suits(self) {
                decode::run(self, sights, pool, &results);
            } else {
                forward::run(self, sights, pool, &results);
            }
        });
    }

    /// Writes the gradients of the queries, the keys and the values, each in row-major order.
    pub fn backward(&self, pool: &Pool, saved: Saved, gradients: [FloatsMut; 3]) {
        self.with_sights(pool, |pool, sights| {
            backward::run(self, saved, sights, pool, gradients)
        });
    }

    /// Lends `work` the threads that are worth waking, and what each query sees, `[batch, tokens]`.
    fn with_sights(&self, pool: &Pool, work: impl FnOnce(&Pool, &[Sight])) {
        let pool = if self.shape.work() < PARALLEL_WORK {
            Pool::serial()
        } else {
            pool
        };
        with_scratch(
            self.shape.batch * self.shape.tokens,
            |sights: &mut [Sight]| {
                self.mask.survey(&self.shape, sights);
                work(pool, sights);
            },
        );
    }
}

/// Piece `index` of `0..len`, cut into pieces of `size`.
fn piece(len: usize, size: usize, index: usize) -> Range<usize> {
    index * size..len.min((index + 1) * size)
}
