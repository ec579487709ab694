//! The rotary position embedding.

use super::for_rows;
use crate::{
    Floats, FloatsMut, Pool,
    simd::{Vector, dispatch},
};

/// Rotates element `i` of each head with element `i + width / 2`.
#[derive(Clone, Copy, Debug)]
pub struct Rope<'a> {
    /// Heads in a token.
    pub heads: usize,
    /// Elements in a head; even, and not 0.
    pub width: usize,
    /// `[tokens, width / 2]`.
    pub cos: &'a [f32],
    /// `[tokens, width / 2]`.
    pub sin: &'a [f32],
    /// Whether it turns the other way.
    pub inverse: bool,
}

impl Rope<'_> {
    /// Rotates `x[tokens, heads, width]`.
    pub fn run(&self, pool: &Pool, x: Floats, out: FloatsMut) {
        let (len, half) = (self.heads * self.width, self.width / 2);
        let sign = if self.inverse { -1.0 } else { 1.0 };
        for_rows(pool, len, [out], |tokens, [mut out]| {
            let x = x.slice(tokens.start * len..tokens.end * len);
            dispatch!(bf16 V => for (index, token) in tokens.enumerate() {
                let (cos, sin) = (&self.cos[token * half..][..half], &self.sin[token * half..][..half]);
                for at in (0..half).step_by(V::LANES) {
                    let cos = V::load_or(&cos[at..], 0.0);
                    let sin = V::load_or(&sin[at..], 0.0) * V::splat(sign);
                    for head in 0..self.heads {
                        let first = index * len + head * self.width;
                        let (low, high) = (first..first + half, first + half..first + 2 * half);
                        let (a, b) = (x.slice(low.clone()).load::<V>(at), x.slice(high.clone()).load::<V>(at));
                        out.slice(low).store(at, a * cos - b * sin);
                        out.slice(high).store(at, b * cos + a * sin);
                    }
                }
            });
        });
    }
}
