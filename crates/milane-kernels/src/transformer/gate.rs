//! SwiGLU and its gradient.

use super::for_rows;
use crate::{
    Floats, FloatsMut, Pool,
    simd::{Vector, dispatch, math::exp_of_score},
};

#[inline(always)]
fn sigmoid<V: Vector>(x: V) -> V {
    let one = V::splat(1.0);
    one / (one + exp_of_score(V::splat(87.0).min(-x)))
}

/// `out = silu(gate) · up`.
pub fn swiglu(pool: &Pool, gate: Floats, up: Floats, out: FloatsMut) {
    for_rows(pool, 1, [out], |range, [mut out]| {
        let (gate, up) = (gate.slice(range.clone()), up.slice(range));
        dispatch!(bf16 V => for at in (0..gate.len()).step_by(V::LANES) {
            let gate = gate.load::<V>(at);
            out.store(at, gate * sigmoid(gate) * up.load(at));
        });
    });
}

/// The gradients of [`swiglu`] for the gate and for `up`.
pub fn swiglu_gradient(
    pool: &Pool,
    gate: Floats,
    up: Floats,
    dy: Floats,
    gradients: [FloatsMut; 2],
) {
    for_rows(pool, 1, gradients, |range, [mut dgate, mut dup]| {
        let [gate, up, dy] = [gate, up, dy].map(|values| values.slice(range.clone()));
        dispatch!(bf16 V => for at in (0..gate.len()).step_by(V::LANES) {
            let (gate, dy) = (gate.load::<V>(at), dy.load::<V>(at));
            let sigmoid = sigmoid(gate);
            let silu = gate * sigmoid;
            dgate.store(at, dy * up.load(at) * silu.mul_add(V::splat(1.0) - sigmoid, sigmoid));
            dup.store(at, dy * silu);
        });
    });
}
