//! The element-wise parts of a transformer layer, and their fused gradients.

use serde::{Deserialize, Serialize};

use super::rules::*;
use super::{Args, Backward, Definition, Gradients, Spelling, flows, spelled};
use crate::error::require;
use crate::{Operand, Result, Type};

/// `x / sqrt(mean(x²) + epsilon) * gain`, over the last axis. Operands: `x[.., d]`, `gain[d]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RmsNorm {
    /// Added to the mean square.
    pub epsilon: f64,
}

impl RmsNorm {
    fn inverse_rms(self, x: Operand<'_>) -> Result<Operand<'_>> {
        ((x * x)?.reduce_mean([x.rank() - 1], true)? + self.epsilon)?
            .sqrt()?
            .reciprocal()
    }
}

impl Definition for RmsNorm {
    fn name(&self) -> &'static str {
        "rmsNorm"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [x, gain] = given.exactly()?;
        check_dtype("the input", x, FLOATS)?;
        check_finite("epsilon", &[self.epsilon])?;
        require!(x.rank() > 0, "the input must have rank 1 or more");
        check_type("the gain", gain, &x.with_shape(x.shape.last()))?;
        Ok(vec![x.clone()])
    }

    fn decompose<'b>(&self, args: Args<'_, 'b>) -> Spelling<'b> {
        let [x, gain] = args.first();
        spelled(x * self.inverse_rms(x) * gain)
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        let [x, gain] = at.args.first();
        flows(
            x.builder()
                .op(RmsNormGrad(*self), &[x, gain, at.dy].map(Some))?,
        )
    }
}

/// The gradient of [`RmsNorm`]. Operands: x, gain, dy. Results: dx, dgain.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RmsNormGrad(pub RmsNorm);

impl Definition for RmsNormGrad {
    fn name(&self) -> &'static str {
        "rmsNormGrad"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [x, gain, dy] = given.exactly()?;
        check_type("dy", dy, &self.0.infer(Signature(&given.0[..2]))?[0])?;
        Ok(vec![x.clone(), gain.clone()])
    }

    fn decompose<'b>(&self, args: Args<'_, 'b>) -> Spelling<'b> {
        let [x, gain, dy] = args.first();
        let inverse = self.0.inverse_rms(x)?;
        let (unit, dunit) = ((x * inverse)?, (dy * gain)?);
        let radial = (unit * (unit * dunit)?.reduce_mean([x.rank() - 1], true))?;
        Ok(Some(vec![
            (inverse * (dunit - radial))?,
            (dy * unit)?.sum_to(&gain.dims())?,
        ]))
    }
}

/// Rotates element `i` of each head with element `i + d/2`.
/// Operands: `x[batch, tokens, heads, d]`, `cos[batch, tokens, d/2]`, `sin[batch, tokens, d/2]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rope {
    /// Whether it turns the other way, which is its gradient.
    pub inverse: bool,
}

impl Definition for Rope {
    fn name(&self) -> &'static str {
        "rope"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [x, cos, sin] = given.exactly()?;
        check_dtype("the input", x, FLOATS)?;
        let [batch, tokens, _, width] = dims_of("the input", x)?;
        require!(width / 2 * 2 == *width, "a head's width must be even");
        let table = x.with_shape([batch, tokens, &(width / 2)]);
        check_type("cos", cos, &table)?;
        check_type("sin", sin, &table)?;
        Ok(vec![x.clone()])
    }

    fn decompose<'b>(&self, args: Args<'_, 'b>) -> Spelling<'b> {
        let [x, cos, sin] = args.first();
        let mut table = cos.dims();
        table.insert(2, 1.into());
        let (cos, sin) = (
            cos.reshape(&table)?,
            if self.inverse { (-sin)? } else { sin }.reshape(&table)?,
        );
        let halves = x.split_evenly(2, 3)?;
        let (a, b) = (halves[0], halves[1]);
        spelled(
            x.builder()
                .concat([(a * cos - (b * sin)?)?, (b * cos + (a * sin)?)?], 3),
        )
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        let [_, cos, sin] = at.args.first();
        if at.wanted[1..].contains(&true) {
            return Ok(None);
        }
        flows([at.dy.apply(
            Self {
                inverse: !self.inverse,
            },
            [cos, sin],
        )?])
    }
}

/// `silu(gate) * up`. Operands: gate, up, of one shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SwiGlu;

impl Definition for SwiGlu {
    fn name(&self) -> &'static str {
        "swiGlu"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [gate, up] = given.exactly()?;
        check_dtype("the gate", gate, FLOATS)?;
        check_type("up", up, gate)?;
        Ok(vec![gate.clone()])
    }

    fn decompose<'b>(&self, args: Args<'_, 'b>) -> Spelling<'b> {
        let [gate, up] = args.first();
        spelled(gate.silu() * up)
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        let [gate, up] = at.args.first();
        flows(
            gate.builder()
                .op(SwiGluGrad, &[gate, up, at.dy].map(Some))?,
        )
    }
}

/// The gradient of [`SwiGlu`]. Operands: gate, up, dy. Results: dgate, dup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SwiGluGrad;

impl Definition for SwiGluGrad {
    fn name(&self) -> &'static str {
        "swiGluGrad"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [gate, up, dy] = given.exactly()?;
        check_type("dy", dy, &SwiGlu.infer(Signature(&given.0[..2]))?[0])?;
        Ok(vec![gate.clone(), up.clone()])
    }

    fn decompose<'b>(&self, args: Args<'_, 'b>) -> Spelling<'b> {
        let [gate, up, dy] = args.first();
        let sigmoid = gate.sigmoid()?;
        let silu = (gate * sigmoid)?;
        Ok(Some(vec![
            (dy * up * (sigmoid + silu * (1.0 - sigmoid))?)?,
            (dy * silu)?,
        ]))
    }
}

impl Operand<'_> {
    /// Divides by the root mean square of the last axis, and multiplies by `gain`.
    pub fn rms_norm(self, gain: Self, epsilon: f64) -> Result<Self> {
        self.apply(RmsNorm { epsilon }, [gain])
    }

    /// The rotary position embedding; see [`Rope`].
    pub fn rope(self, cos: Self, sin: Self) -> Result<Self> {
        self.apply(Rope::default(), [cos, sin])
    }

    /// `silu(self) * up`.
    pub fn swiglu(self, up: Self) -> Result<Self> {
        self.apply(SwiGlu, [up])
    }
}
