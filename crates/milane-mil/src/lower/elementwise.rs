//! Element-wise ops.

use milane_graph::DataType;
use milane_graph::ops::{self, Clamp};

use super::shape::{MAX_RANK, broadcast_views, legal};
use super::site::{Site, carrier, converted};
use crate::{Binary, Bounded, DType, Guarded, Result, Sloped, Tensor, Unary, Var};

impl Site<'_> {
    pub fn unary(&mut self, op: ops::Unary) -> Result<Option<Var>> {
        use ops::Unary::*;
        match op {
            Identity => return Ok(self.vars[0]),
            LogicalNot => {
                let x = self.truth(0)?;
                return self.b.unary(Unary::Not, x).map(Some);
            }
            _ => {}
        }
        let x = self.number(0)?;
        // A parameter has the operand's type, so float16 would round it.
        let keeps_parameters = !self.widens(x);
        let b = &mut *self.b;
        let result = match op {
            Abs => b.abs(x),
            Ceil => b.unary(Unary::Ceil, x),
            Cos => b.unary(Unary::Cos, x),
            Erf => b.unary(Unary::Erf, x),
            Exp => b.exp(x),
            Floor => b.unary(Unary::Floor, x),
            Gelu => b.gelu(x),
            Log => b.guarded(Guarded::Log, x, 0.0),
            Neg => b.mul(x, -1.0),
            // Adding -0 changes nothing, not even the sign of a zero.
            Reciprocal => b.guarded(Guarded::Inverse, x, -0.0),
            Relu if b.dtype(x).is_float() => b.relu(x),
            Relu => b.maximum(x, 0.0),
            RoundEven => self.round_even(x),
            Sigmoid => b.sigmoid(x),
            Sign => b.unary(Unary::Sign, x),
            Sin => b.unary(Unary::Sin, x),
            Softplus => b.unary(Unary::Softplus, x),
            Softsign => b.unary(Unary::Softsign, x),
            Sqrt => b.sqrt(x),
            Tan => b.unary(Unary::Tan, x),
            Tanh => b.tanh(x),
            Elu { alpha } => b.sloped(Sloped::Elu, x, alpha),
            LeakyRelu { alpha } if keeps_parameters => b.sloped(Sloped::LeakyRelu, x, alpha),
            HardSigmoid { alpha, beta } if keeps_parameters => {
                b.bounded(Bounded::SigmoidHard, x, alpha, beta)
            }
            _ => return Ok(None),
        }?;
        match op {
            Abs | Neg => self.wrapped(result).map(Some),
            _ => Ok(Some(result)),
        }
    }

    /// Devices differ on ties, and halving a tie leaves none.
    fn round_even(&mut self, x: Var) -> Result<Var> {
        let b = &mut *self.b;
        let nearest = b.unary(Unary::Round, x)?;
        let distance = b.sub(nearest, x)?;
        let distance = b.abs(distance)?;
        let is_tie = b.binary(Binary::Equal, distance, 0.5)?;
        let half = b.mul(x, 0.5)?;
        let half = b.unary(Unary::Round, half)?;
        let even = b.mul(half, 2.0)?;
        b.select(is_tie, even, nearest)
    }

    pub fn binary(&mut self, op: ops::Binary) -> Result<Option<Var>> {
        use ops::Binary::*;
        let kind = match op {
            Add => Binary::Add,
            Sub => Binary::Sub,
            Mul => Binary::Mul,
            Div => Binary::Div,
            Max => Binary::Maximum,
            Min => Binary::Minimum,
            Pow => Binary::Pow,
            Equal => Binary::Equal,
            NotEqual => Binary::NotEqual,
            Greater => Binary::Greater,
            GreaterOrEqual => Binary::GreaterEqual,
            Lesser => Binary::Less,
            LesserOrEqual => Binary::LessEqual,
            LogicalAnd => Binary::And,
            LogicalOr => Binary::Or,
            LogicalXor => Binary::Xor,
            Prelu => return Ok(None),
        };
        let operands = match op {
            LogicalAnd | LogicalOr | LogicalXor => [self.truth(0)?, self.truth(1)?],
            _ => [self.number(0)?, self.number(1)?],
        };
        let [x, y] = self.broadcast(operands)?;
        let result = match op {
            Div if !self.b.dtype(x).is_float() => self.truncating_div(x, y),
            _ => self.b.binary(kind, x, y),
        }?;
        match op {
            Add | Sub | Mul | Div => self.wrapped(result).map(Some),
            _ => Ok(Some(result)),
        }
    }

    /// MIL rounds a quotient down. As on the CPU, a divisor of 0 gives 0.
    fn truncating_div(&mut self, x: Var, y: Var) -> Result<Var> {
        let b = &mut *self.b;
        let (dividend, divisor) = (b.abs(x)?, b.abs(y)?);
        let divisor = b.maximum(divisor, 1.0)?;
        let mut quotient = b.binary(Binary::FloorDiv, dividend, divisor)?;
        for operand in [x, y] {
            let sign = b.unary(Unary::Sign, operand)?;
            quotient = b.mul(quotient, sign)?;
        }
        Ok(quotient)
    }

    pub fn select(&mut self) -> Result<Var> {
        let operands = [self.truth(0)?, self.number(1)?, self.number(2)?];
        let [condition, a, b] = self.broadcast(operands)?;
        self.b.select(condition, a, b)
    }

    pub fn clamp(&mut self, op: Clamp) -> Result<Var> {
        let (x, (least, most)) = (self.number(0)?, op.bounds(self.dtype(0)));
        self.limited(x, least.to_f64(), most.to_f64())
    }

    /// `clip` takes only floats, and two distinct bounds.
    pub fn limited(&mut self, mut x: Var, least: f64, most: f64) -> Result<Var> {
        let b = &mut *self.b;
        let dtype = b.dtype(x);
        let held = |bound| Tensor::scalar(dtype, bound).values().sum::<f64>();
        let (least, most) = (held(least), held(most));
        let (has_least, has_most) = (least > held(f64::NEG_INFINITY), most < held(f64::INFINITY));
        if dtype.is_float() && has_least && has_most && least < most {
            return b.bounded(Bounded::Clip, x, least, most);
        }
        if has_least {
            x = b.maximum(x, least)?;
        }
        if has_most { b.minimum(x, most) } else { Ok(x) }
    }

    pub fn cast(&mut self, to: DataType) -> Result<Var> {
        let (x, from) = (self.var(0), self.dtype(0));
        let Some((least, most)) = to.integer_range() else {
            return converted(self.b, x, self.carrier(to));
        };
        if !from.is_float() {
            let x = self.as_number(x)?;
            return self.wrapped(x);
        }
        // Floats saturate. The upper bound is the greatest float32 that an int32 holds.
        let (least, most) = (least.max(i32::MIN.into()), most.min((1 << 31) - 128));
        let x = if to.bits() == 8 {
            x
        } else {
            converted(self.b, x, DType::F32)?
        };
        let x = self.limited(x, least as f64, most as f64)?;
        self.b.cast(x, DType::I32)
    }

    /// Wraps an int32 into the result's type, if that has 8 bits.
    fn wrapped(&mut self, x: Var) -> Result<Var> {
        match carrier(self.result_dtype()) {
            dtype @ (DType::I8 | DType::U8) => self.b.cast(x, dtype),
            _ => Ok(x),
        }
    }

    /// Where an operand is not 0.
    fn truth(&mut self, slot: usize) -> Result<Var> {
        self.b.cast(self.var(slot), DType::Bool)
    }

    /// Views of the node's operands that MIL broadcasts to the result.
    fn broadcast<const N: usize>(&mut self, mut operands: [Var; N]) -> Result<[Var; N]> {
        let shapes: Vec<_> = (0..N).map(|slot| self.shape(slot)).collect();
        let result = self.result();
        let views = broadcast_views(&shapes, &result, MAX_RANK);
        for (slot, x) in operands.iter_mut().enumerate() {
            let view = match &views {
                Some(views) => &views[slot],
                None => {
                    *x = self.expand(*x, &shapes[slot], &result)?;
                    &result
                }
            };
            *x = self.b.reshape(*x, &legal(view))?;
        }
        Ok(operands)
    }
}
