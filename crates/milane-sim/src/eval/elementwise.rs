//! Element-wise ops. Each is computed in f32 and rounded to its own type, and neighbours share a loop.

use std::ops::{Deref, DerefMut};

use milane_kernels::Binary::{Add, Div, Equal, Lesser, Mul, NotEqual, Sub};
use milane_kernels::{Binary, ChainBuilder, Element, Unary, Value, View};
use milane_mil::{
    self as mil, Bounded, DType, Function, GeluMode, Guarded, Op, Sloped, Tensor, Type,
};

use super::planner::{Planner, Slot};
use super::{Behaviour, element, padded_layout};
use crate::Result;

/// The deepest expression that shares one loop.
const MAX_DEPTH: usize = 12;
/// The least normal fp16 value.
const LEAST_NORMAL: f32 = 1.0 / 16384.0;

pub(super) fn is_elementwise(op: &Op) -> bool {
    use Op::*;
    matches!(
        op,
        Unary { .. }
            | Guarded { .. }
            | Sloped { .. }
            | Bounded { .. }
            | Gelu { .. }
            | Binary { .. }
            | Select { .. }
            | Cast { .. }
    )
}

/// For each value, whether it is element-wise, and read once, by such an op of the same shape.
pub(super) fn inlined(function: &Function) -> Vec<bool> {
    let values = function.values();
    let mut reads = vec![0; values.len()];
    let operands = values
        .iter()
        .filter_map(|value| value.op())
        .flat_map(Op::operands);
    operands
        .chain(function.outputs().iter().map(|port| port.var))
        .for_each(|var| reads[var.index()] += 1);

    let (mut inlined, mut depths) = (vec![false; values.len()], vec![0; values.len()]);
    for (index, value) in values.iter().enumerate() {
        let Some(op) = value.op().filter(|op| is_elementwise(op)) else {
            continue;
        };
        depths[index] = 1;
        for operand in op.operands().iter().map(|var| var.index()) {
            if reads[operand] == 1
                && (1..MAX_DEPTH).contains(&depths[operand])
                && values[operand].ty.shape == value.ty.shape
            {
                inlined[operand] = true;
                depths[index] = depths[index].max(depths[operand] + 1);
            }
        }
    }
    inlined
}

/// One loop over a shape, and the tensors that it reads.
pub(super) struct Loop {
    chain: ChainBuilder,
    shape: Vec<usize>,
    inputs: Vec<Slot>,
    behaviour: Behaviour,
}

impl Deref for Loop {
    type Target = ChainBuilder;

    fn deref(&self) -> &ChainBuilder {
        &self.chain
    }
}

impl DerefMut for Loop {
    fn deref_mut(&mut self) -> &mut ChainBuilder {
        &mut self.chain
    }
}

impl Planner<'_> {
    /// The tensor of `shape` whose elements `body` describes.
    pub fn map(
        &mut self,
        shape: &[usize],
        body: impl FnOnce(&Self, &mut Loop) -> Value,
    ) -> Result<Slot> {
        let mut each = Loop {
            chain: ChainBuilder::new(shape),
            shape: shape.into(),
            inputs: Vec::new(),
            behaviour: self.behaviour,
        };
        let result = body(self, &mut each);
        let chain = each.chain.finish(&[result]);
        self.step(
            &each.inputs.iter().collect::<Vec<_>>(),
            result.element(),
            shape,
            move |context, inputs, output| {
                chain.run(context.pool, inputs, &mut [output]);
            },
        )
    }

    /// `x` as the device would store it in `element`.
    pub fn rounded(&mut self, x: &Slot, element: Element) -> Result<Slot> {
        if x.element == element && !self.behaviour.lacks_nan {
            return Ok(x.clone());
        }
        self.map(&x.shape, |_, each| {
            let x = each.number(x);
            each.store(x, element)
        })
    }

    /// The dense tensor that the device sees in the memory of an input.
    pub fn read_input(&mut self, raw: Slot, ty: &Type) -> Result<Slot> {
        let (view, _) = padded_layout(ty, self.behaviour.row_align);
        if !(self.behaviour.lacks_nan && ty.dtype.is_float()) {
            return self.copy(&raw, &ty.shape, &view);
        }
        self.map(&ty.shape, |_, each| {
            let x = each.view(&raw, view);
            let (is_nan, infinity) = (each.unary(Unary::IsNan, x), each.constant(f32::INFINITY));
            let infinity = each.cast(infinity, raw.element);
            each.select(is_nan, infinity, x)
        })
    }

    pub fn elementwise(&mut self, op: &Op, ty: &Type) -> Result<Slot> {
        self.map(&ty.shape, |planner, each| {
            planner.expression(op, ty.dtype, each)
        })
    }

    fn expression(&self, op: &Op, dtype: DType, each: &mut Loop) -> Value {
        let operands = op.operands().into_iter().map(|var| {
            let value = self.function.value(var);
            let stored = match value.op() {
                Some(op) if self.inlined[var.index()] => self.expression(op, value.ty.dtype, each),
                _ => each.stored(&self.slot(var)),
            };
            if value.ty.dtype == DType::Bool {
                stored
            } else {
                each.widen(stored)
            }
        });
        let operands: Vec<_> = operands.collect();
        let result = each.apply(op, &operands);
        if dtype == DType::Bool {
            result
        } else {
            each.store(result, element(dtype))
        }
    }
}

impl Loop {
    fn view(&mut self, x: &Slot, view: View) -> Value {
        self.inputs.push(x.clone());
        self.chain.input(self.inputs.len() - 1, x.element, view)
    }

    /// `x`, broadcast, in its own type.
    fn stored(&mut self, x: &Slot) -> Value {
        self.view(x, View::broadcast(&x.shape, &self.shape))
    }

    /// `x`, broadcast, in f32.
    pub fn number(&mut self, x: &Slot) -> Value {
        let stored = self.stored(x);
        self.widen(stored)
    }

    fn widen(&mut self, x: Value) -> Value {
        let x = self.cast(x, Element::F32);
        self.flushed(x)
    }

    /// Rounds an f32 result to `element`. Integers truncate, then wrap.
    pub fn store(&mut self, x: Value, element: Element) -> Value {
        let mut x = self.flushed(x);
        if self.behaviour.lacks_nan {
            let (is_nan, zero) = (self.unary(Unary::IsNan, x), self.constant(0.0_f32));
            x = self.select(is_nan, zero, x);
        }
        if !element.is_float() {
            x = self.cast(x, Element::I32);
        }
        self.cast(x, element)
    }

    fn flushed(&mut self, x: Value) -> Value {
        if !self.behaviour.flushes_subnormals {
            return x;
        }
        let (magnitude, zero) = (self.unary(Unary::Abs, x), self.constant(0.0_f32));
        let is_subnormal = self.with(Lesser, magnitude, LEAST_NORMAL);
        self.select(is_subnormal, zero, x)
    }

    /// `op` of `x` and a number.
    pub fn with(&mut self, op: Binary, x: Value, number: f32) -> Value {
        let number = self.constant(number);
        self.binary(op, x, number)
    }

    fn through(&mut self, ops: &[Unary], x: Value) -> Value {
        ops.iter().fold(x, |x, &op| self.unary(op, x))
    }

    /// Operands and the result are f32, or bool.
    fn apply(&mut self, op: &Op, operands: &[Value]) -> Value {
        let x = operands[0];
        match op {
            Op::Unary { kind, .. } => self.mil_unary(*kind, x),
            Op::Binary { kind, .. } => self.mil_binary(*kind, x, operands[1]),
            Op::Select { .. } => self.select(x, operands[1], operands[2]),
            Op::Guarded { kind, epsilon, .. } => {
                let x = self.with(Add, x, scalar(epsilon));
                match kind {
                    Guarded::Inverse => self.unary(Unary::Reciprocal, x),
                    Guarded::Log => self.unary(Unary::Log, x),
                    Guarded::Rsqrt => self.through(&[Unary::Sqrt, Unary::Reciprocal], x),
                }
            }
            Op::Sloped {
                kind: Sloped::Elu,
                alpha,
                ..
            } => self.unary(
                Unary::Elu {
                    alpha: scalar(alpha),
                },
                x,
            ),
            Op::Sloped {
                kind: Sloped::LeakyRelu,
                alpha,
                ..
            } => self.unary(
                Unary::LeakyRelu {
                    alpha: scalar(alpha),
                },
                x,
            ),
            Op::Bounded {
                kind, alpha, beta, ..
            } => match (kind, scalar(alpha), scalar(beta)) {
                (Bounded::Clip, min, max) => self.unary(Unary::Clamp { min, max }, x),
                (Bounded::SigmoidHard, alpha, beta) => {
                    self.unary(Unary::HardSigmoid { alpha, beta }, x)
                }
            },
            Op::Gelu {
                mode: GeluMode::Exact,
                ..
            } => self.unary(Unary::Gelu, x),
            Op::Gelu {
                mode: GeluMode::Tanh,
                ..
            } => self.tanh_gelu(x),
            Op::Cast { dtype, .. } => {
                let x = self.cast(x, Element::F32);
                if *dtype == DType::Bool {
                    self.with(NotEqual, x, 0.0)
                } else {
                    x
                }
            }
            _ => unreachable!("{} is not element-wise", op.name()),
        }
    }

    fn mil_unary(&mut self, kind: mil::Unary, x: Value) -> Value {
        use mil::Unary::*;
        let op = match kind {
            Identity => return x,
            Square => return self.binary(Mul, x, x),
            Round => return self.round_ties_away(x),
            Sigmoid if self.behaviour.coarse_sigmoid => return self.coarse_sigmoid(x),
            Abs => Unary::Abs,
            Ceil => Unary::Ceil,
            Cos => Unary::Cos,
            Erf => Unary::Erf,
            Exp => Unary::Exp,
            Floor => Unary::Floor,
            Not => Unary::LogicalNot,
            Relu => Unary::Relu,
            Sigmoid => Unary::Sigmoid,
            Sign => Unary::Sign,
            Silu => Unary::Silu,
            Sin => Unary::Sin,
            Softplus => Unary::Softplus,
            Softsign => Unary::Softsign,
            Sqrt => Unary::Sqrt,
            Tan => Unary::Tan,
            Tanh => Unary::Tanh,
        };
        self.unary(op, x)
    }

    fn mil_binary(&mut self, kind: mil::Binary, x: Value, y: Value) -> Value {
        use mil::Binary::*;
        let op = match kind {
            Add => Binary::Add,
            Sub => Binary::Sub,
            Mul => Binary::Mul,
            Div | FloorDiv => Binary::Div,
            Pow => Binary::Pow,
            Maximum => Binary::Max,
            Minimum => Binary::Min,
            Equal => Binary::Equal,
            NotEqual => Binary::NotEqual,
            Greater => Binary::Greater,
            GreaterEqual => Binary::GreaterOrEqual,
            Less => Binary::Lesser,
            LessEqual => Binary::LesserOrEqual,
            And => Binary::LogicalAnd,
            Or => Binary::LogicalOr,
            Xor => Binary::LogicalXor,
        };
        let result = self.binary(op, x, y);
        if kind == FloorDiv {
            self.unary(Unary::Floor, result)
        } else {
            result
        }
    }

    /// Devices differ on ties, so the simulator takes the side that WebNN does not.
    fn round_ties_away(&mut self, x: Value) -> Value {
        let even = self.unary(Unary::RoundEven, x);
        let distance = self.binary(Sub, x, even);
        let distance = self.unary(Unary::Abs, distance);
        let is_tie = self.with(Equal, distance, 0.5);
        let outward = self.through(
            &[
                Unary::Sign,
                Unary::Linear {
                    alpha: 0.5,
                    beta: 0.0,
                },
            ],
            x,
        );
        let away = self.binary(Add, x, outward);
        self.select(is_tie, away, even)
    }

    /// Straight lines between knots half a unit apart, which are off by the published 0.003.
    fn coarse_sigmoid(&mut self, x: Value) -> Value {
        let x = self.unary(
            Unary::Clamp {
                min: -32.0,
                max: 32.0,
            },
            x,
        );
        let position = self.with(Div, x, 0.5);
        let knot = self.unary(Unary::Floor, position);
        let [below, above] = [0.0, 0.5]
            .map(|beta| self.through(&[Unary::Linear { alpha: 0.5, beta }, Unary::Sigmoid], knot));
        let (rise, fraction) = (
            self.binary(Sub, above, below),
            self.binary(Sub, position, knot),
        );
        let rise = self.binary(Mul, rise, fraction);
        self.binary(Add, below, rise)
    }

    /// x · sigmoid(2 · sqrt(2 / π) · (x + 0.044715 · x³)).
    fn tanh_gelu(&mut self, x: Value) -> Value {
        let slope = (8.0 / std::f32::consts::PI).sqrt();
        let square = self.binary(Mul, x, x);
        let factor = self.unary(
            Unary::Linear {
                alpha: 0.044715 * slope,
                beta: slope,
            },
            square,
        );
        let argument = self.binary(Mul, x, factor);
        let gate = self.unary(Unary::Sigmoid, argument);
        self.binary(Mul, x, gate)
    }
}

/// The value of a scalar parameter.
pub(super) fn scalar(tensor: &Tensor) -> f32 {
    tensor.values().next().unwrap_or_default() as f32
}
