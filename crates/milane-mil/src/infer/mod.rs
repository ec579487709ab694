//! Type inference, by Apple's op definitions.

mod movement;
mod product;
mod quantized;

use crate::DType::{Bool, F16, F32, I8, I32, U8};
use crate::error::require;
use crate::{Binary, Bounded, DType, Definition, Op, Tensor, Type, Unary, Value, Var};

pub use movement::slice_range;

type Inferred<T = Type> = Result<T, String>;

const FLOATS: &[DType] = &[F16, F32];
const NUMBERS: &[DType] = &[F16, F32, I32];
const WIDE: &[DType] = &[F16, F32, I32, Bool];
const ANY: &[DType] = &[F16, F32, I32, I8, U8, Bool];

/// The type of `op`'s result, or why its arguments do not fit.
pub(crate) fn result_type(op: &Op, values: &[Value]) -> Inferred {
    require!(
        op.operands().iter().all(|var| var.0 < values.len()),
        "an operand is from another function"
    );
    let ty = Scope(values).infer(op)?;
    ty.check()?;
    Ok(ty)
}

/// The position of `axis`, which counts from the end if negative.
pub fn resolve_axis(axis: i32, rank: usize) -> Result<usize, String> {
    let position = i64::from(axis) + if axis < 0 { rank as i64 } else { 0 };
    require!(
        (0..rank as i64).contains(&position),
        "axis {axis} is outside rank {rank}"
    );
    Ok(position as usize)
}

fn resolve_axes(axes: &[i32], rank: usize) -> Inferred<Vec<usize>> {
    let mut resolved = Vec::new();
    for &axis in axes {
        let axis = resolve_axis(axis, rank)?;
        require!(!resolved.contains(&axis), "axes {axes:?} repeat");
        resolved.push(axis);
    }
    require!(!resolved.is_empty(), "needs an axis");
    Ok(resolved)
}

pub(crate) fn broadcast(a: &[usize], b: &[usize]) -> Inferred<Vec<usize>> {
    let rank = a.len().max(b.len());
    let extent = |shape: &[usize], axis: usize| {
        (axis + shape.len())
            .checked_sub(rank)
            .map_or(1, |i| shape[i])
    };
    (0..rank)
        .map(|axis| match (extent(a, axis), extent(b, axis)) {
            (n, 1) | (1, n) => Ok(n),
            (m, n) if m == n => Ok(n),
            _ => Err(format!("shapes {a:?} and {b:?} do not broadcast")),
        })
        .collect()
}

/// `len` numbers, each at least `least`.
fn sizes(what: &str, values: &[i32], len: usize, least: i32) -> Inferred<Vec<usize>> {
    let fits = values.len() == len && values.iter().all(|&value| value >= least);
    require!(
        fits,
        "{what} {values:?} must be {len} numbers of at least {least}"
    );
    Ok(values.iter().map(|&value| value as usize).collect())
}

fn scalar_like(what: &str, value: &Tensor, x: &Type) -> Inferred<f64> {
    let (given, dtype) = (value.ty(), x.dtype);
    require!(
        *given == Type::new(dtype, []),
        "{what} must be an {dtype} scalar, not {given}"
    );
    Ok(value.values().sum())
}

#[derive(Clone, Copy)]
struct Scope<'a>(&'a [Value]);

impl<'a> Scope<'a> {
    /// The type of a tensor operand whose elements must be one of `allowed`.
    fn tensor(self, var: Var, allowed: &[DType]) -> Inferred<&'a Type> {
        let Value { ty, definition, .. } = &self.0[var.0];
        let is_tensor = !matches!(
            definition,
            Definition::State | Definition::Op(Op::WriteState { .. })
        );
        require!(is_tensor, "a state must be read with read_state");
        require!(allowed.contains(&ty.dtype), "does not take {ty}");
        Ok(ty)
    }

    fn state(self, var: Var) -> Inferred<&'a Type> {
        require!(
            self.0[var.0].definition == Definition::State,
            "'input' is not a state"
        );
        Ok(&self.0[var.0].ty)
    }

    fn infer(self, op: &Op) -> Inferred {
        match op {
            Op::Const { val } => Ok(val.ty().clone()),
            Op::Unary { kind, x } => {
                let allowed = match kind {
                    Unary::Not => &[Bool],
                    Unary::Identity => WIDE,
                    Unary::Abs | Unary::Sign | Unary::Square => NUMBERS,
                    _ => FLOATS,
                };
                self.tensor(*x, allowed).cloned()
            }
            Op::Guarded {
                x, epsilon: value, ..
            }
            | Op::Sloped {
                x, alpha: value, ..
            } => {
                let x = self.tensor(*x, FLOATS)?;
                scalar_like("its parameter", value, x).map(|_| x.clone())
            }
            Op::Bounded {
                kind,
                x,
                alpha,
                beta,
            } => {
                let x = self.tensor(*x, FLOATS)?;
                let (alpha, beta) = (
                    scalar_like("alpha", alpha, x)?,
                    scalar_like("beta", beta, x)?,
                );
                let is_ordered = *kind != Bounded::Clip || alpha < beta;
                require!(is_ordered, "alpha {alpha} must be below beta {beta}");
                Ok(x.clone())
            }
            Op::Gelu { x, .. } => self.tensor(*x, FLOATS).cloned(),
            Op::Binary { kind, x, y } => self.binary(*kind, *x, *y),
            Op::Select { cond, a, b } => {
                let a = self.tensor(*a, WIDE)?;
                let shape = broadcast(&a.shape, &self.tensor(*b, &[a.dtype])?.shape)?;
                // Apple's inference leaves the condition out.
                let cond = self.tensor(*cond, &[Bool])?;
                let fits = broadcast(&shape, &cond.shape)? == shape;
                require!(fits, "{cond} exceeds the choices, of shape {shape:?}");
                Ok(Type::new(a.dtype, shape))
            }
            Op::Cast { x, dtype } => {
                require!(ANY.contains(dtype), "cannot make {dtype}");
                Ok(Type::new(*dtype, self.tensor(*x, ANY)?.shape.clone()))
            }
            Op::Softmax { x, axis } => along(self.tensor(*x, FLOATS)?, *axis),
            Op::CumSum { x, axis, .. } => along(self.tensor(*x, NUMBERS)?, *axis),
            Op::Reduce {
                x, axes, keep_dims, ..
            } => reduced(self.tensor(*x, NUMBERS)?, axes, *keep_dims),
            Op::ArgReduce {
                x,
                axis,
                keep_dims,
                output_dtype,
                ..
            } => {
                require!(*output_dtype == I32, "cannot make {output_dtype}");
                Ok(Type::new(
                    I32,
                    reduced(self.tensor(*x, NUMBERS)?, &[*axis], *keep_dims)?.shape,
                ))
            }
            Op::LayerNorm {
                x,
                axes,
                gamma,
                beta,
                epsilon,
            } => {
                let x = self.tensor(*x, FLOATS)?;
                let extents: Vec<_> = resolve_axes(axes, x.rank())?
                    .iter()
                    .map(|&axis| x.shape[axis])
                    .collect();
                let wanted = Type::new(x.dtype, extents);
                let fits = [gamma, beta]
                    .into_iter()
                    .flatten()
                    .all(|given| *given.ty() == wanted);
                require!(fits, "gamma and beta must be {wanted}");
                require!(gamma.is_some() || beta.is_none(), "beta needs a gamma");
                scalar_like("epsilon", epsilon, x).map(|_| x.clone())
            }
            Op::ReadState { input } => self.state(*input).cloned(),
            Op::WriteState { input, data } => {
                let (state, data) = (self.state(*input)?, self.tensor(*data, ANY)?);
                require!(state == data, "cannot store {data} in a state of {state}");
                Ok(state.clone())
            }
            Op::MatMul { .. }
            | Op::Conv { .. }
            | Op::ConvTranspose { .. }
            | Op::Pool { .. }
            | Op::Attention { .. } => self.product(op),
            Op::Quantize { .. }
            | Op::Dequantize { .. }
            | Op::AffineDequantize { .. }
            | Op::BlockwiseShiftScale { .. } => self.quantized(op),
            _ => self.movement(op),
        }
    }

    fn binary(self, kind: Binary, x: Var, y: Var) -> Inferred {
        use Binary::*;
        let x = self.tensor(
            x,
            if matches!(kind, And | Or | Xor) {
                &[Bool]
            } else {
                NUMBERS
            },
        )?;
        let shape = broadcast(
            &x.shape,
            &self
                .tensor(y, &[x.dtype])
                .map_err(|why| format!("{why} beside {x}"))?
                .shape,
        )?;
        let compares = matches!(
            kind,
            Equal | NotEqual | Greater | GreaterEqual | Less | LessEqual
        );
        Ok(Type::new(if compares { Bool } else { x.dtype }, shape))
    }
}

fn along(x: &Type, axis: i32) -> Inferred {
    resolve_axis(axis, x.rank()).map(|_| x.clone())
}

fn reduced(x: &Type, axes: &[i32], keep_dims: bool) -> Inferred {
    let axes = resolve_axes(axes, x.rank())?;
    let extent = |axis| match axes.contains(&axis) {
        true => keep_dims.then_some(1),
        false => Some(x.shape[axis]),
    };
    Ok(Type::new(
        x.dtype,
        (0..x.rank()).filter_map(extent).collect::<Vec<_>>(),
    ))
}
