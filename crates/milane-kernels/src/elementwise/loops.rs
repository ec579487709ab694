//! One operation on one block.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::{Binary, Unary, chain::Operation, math};
use crate::{
    Element,
    arithmetic::{Arithmetic, dispatch_floats, with_arithmetic},
    convert::{convert, truncate},
    simd::{self, Vector, dispatch},
};

/// Applies `operation` to `count` elements. Operands have just that many; `out` may have more.
pub(super) fn apply(operation: Operation, count: usize, [a, b, c]: [&[u8]; 3], out: &mut [u8]) {
    match operation {
        Operation::Cast(from, to) => convert(count, from, a, to, out),
        Operation::Unary(Unary::IsNan, _) => {
            dispatch!(map(cast_slice(a), out, |x: f32| x.is_nan().into()))
        }
        Operation::Unary(Unary::IsInfinite, _) => {
            dispatch!(map(cast_slice(a), out, |x: f32| x.is_infinite().into()))
        }
        Operation::Unary(op, Element::F32) => {
            unary_f32(op, cast_slice(a), &mut cast_slice_mut(out)[..count])
        }
        Operation::Unary(op, element) => {
            with_arithmetic!(element, T => unary_integer::<T>(op, cast_slice(a), cast_slice_mut(out)))
        }
        Operation::Binary(Binary::Pow, Element::F32) => {
            power_f32(cast_slice(a), cast_slice(b), cast_slice_mut(out))
        }
        Operation::Binary(op, element) => {
            with_arithmetic!(element, T => binary::<T>(op, cast_slice(a), cast_slice(b), cast_slice_mut(out)))
        }
        Operation::Pair(first, second) => pair(
            [first, second],
            [a, b, c].map(cast_slice),
            cast_slice_mut(out),
        ),
        Operation::Level(to) => {
            let operands = [a, b, c].map(cast_slice);
            dispatch!(match to {
                Element::I8 => levels(operands, out, |x| truncate(x, -128.0, 127.0) as u8),
                Element::U8 => levels(operands, out, |x| truncate(x, 0.0, 255.0) as u8),
                _ => levels(operands, cast_slice_mut(out), |x| x),
            })
        }
        Operation::Compare(op, element) => {
            with_arithmetic!(element, T => compare::<T>(op, cast_slice(a), cast_slice(b), out))
        }
        Operation::Logical(op) => dispatch!(logical(op, a, b, out)),
        Operation::Select(element) => match element.bits() {
            8 => select::<u8>(a, b, c, out),
            16 => select::<u16>(a, b, c, out),
            32 => dispatch!(select::<u32>(a, b, c, out)),
            _ => select::<u64>(a, b, c, out),
        },
    }
}

#[inline(always)]
fn map<A: Copy, B>(x: &[A], out: &mut [B], f: impl Fn(A) -> B) {
    for (y, &x) in out.iter_mut().zip(x) {
        *y = f(x);
    }
}

#[inline(always)]
fn zip<A: Copy, B>(a: &[A], b: &[A], out: &mut [B], f: impl Fn(A, A) -> B) {
    let len = out.len().min(a.len()).min(b.len());
    for i in 0..len {
        out[i] = f(a[i], b[i]);
    }
}

#[inline(always)]
fn levels<T>([a, b, c]: [&[f32]; 3], out: &mut [T], narrow: impl Fn(f32) -> T) {
    let len = out.len().min(a.len()).min(b.len()).min(c.len());
    for i in 0..len {
        out[i] = narrow((a[i] / b[i]).round_ties_even() + c[i]);
    }
}

#[inline(always)]
fn zip3<V: Vector>([a, b, c]: [&[f32]; 3], out: &mut [f32], f: impl Fn(V, V, V) -> V) {
    let (whole, out) = (a.len() - a.len() % V::LANES, &mut out[..a.len()]);
    let vectors = a
        .chunks_exact(V::LANES)
        .zip(b.chunks_exact(V::LANES))
        .zip(c.chunks_exact(V::LANES));
    for (((a, b), c), y) in vectors.zip(out.chunks_exact_mut(V::LANES)) {
        f(V::load(a), V::load(b), V::load(c)).store(y);
    }
    if whole < a.len() {
        let (a, b, c) = (&a[whole..], &b[whole..], &c[whole..]);
        f(V::load_or(a, 0.0), V::load_or(b, 1.0), V::load_or(c, 1.0)).store_some(&mut out[whole..]);
    }
}

fn pair([first, second]: [Binary; 2], operands: [&[f32]; 3], out: &mut [f32]) {
    macro_rules! then {
        ($op:tt) => {
            match second {
                Binary::Add => then!($op, +),
                Binary::Sub => then!($op, -),
                Binary::Mul => then!($op, *),
                _ => then!($op, /),
            }
        };
        ($first:tt, $second:tt) => {
            dispatch!(V => zip3::<V>(operands, out, #[inline(always)] |a, b, c| (a $first b) $second c))
        };
    }
    match first {
        Binary::Add => then!(+),
        Binary::Sub => then!(-),
        _ => then!(*),
    }
}

/// `out[i] = op(x[i])`, for an operation from f32 to f32.
pub(crate) fn unary_f32(op: Unary, x: &[f32], out: &mut [f32]) {
    match op {
        Unary::Sin => periodic(x, out, math::sin, f32::sin),
        Unary::Cos => periodic(x, out, math::cos, f32::cos),
        Unary::Tan => periodic(x, out, math::tan, f32::tan),
        _ => dispatch!(V => unary_vectors::<V>(op, x, out)),
    }
}

#[inline(always)]
fn periodic(x: &[f32], out: &mut [f32], near: impl Fn(f32) -> f32 + Copy, far: fn(f32) -> f32) {
    dispatch!(map(x, out, near));
    let is_far = |x: f32| x.abs() > math::REDUCIBLE;
    if x.iter().fold(false, |any, &x| any | is_far(x)) {
        out.iter_mut()
            .zip(x)
            .filter(|(_, x)| is_far(**x))
            .for_each(|(y, &x)| *y = far(x));
    }
}

#[inline(always)]
fn unary_vectors<V: Vector>(op: Unary, input: &[f32], out: &mut [f32]) {
    macro_rules! each {
        ($x:ident => $y:expr) => {
            simd::map::<V>(
                input,
                out,
                #[inline(always)]
                |$x| $y,
            )
        };
    }
    // `max` and `min` give their argument when either side is NaN.
    let (zero, one, splat) = (V::zero(), V::splat(1.0), V::splat);
    match op {
        Unary::Abs => each!(x => x.abs()),
        Unary::Ceil => each!(x => -(-x).floor()),
        Unary::Erf => each!(x => math::erf(x)),
        Unary::Exp => each!(x => simd::math::exp(x)),
        Unary::Floor => each!(x => x.floor()),
        Unary::Log => each!(x => math::log(x)),
        Unary::Neg => each!(x => -x),
        Unary::Reciprocal => each!(x => one / x),
        Unary::RoundEven => each!(x => x.round()),
        Unary::Sign => each!(x => V::select(zero.lt(x), one, V::select(x.lt(zero), -one, x))),
        Unary::Sqrt => each!(x => x.sqrt()),
        Unary::Relu => each!(x => zero.max(x)),
        Unary::Sigmoid => each!(x => simd::math::sigmoid(x)),
        Unary::Tanh => each!(x => math::tanh(x)),
        Unary::Gelu => each!(x => simd::math::gelu(x)),
        Unary::Silu => each!(x => simd::math::silu(x)),
        Unary::Softplus => each!(x => math::softplus(x)),
        Unary::Softsign => each!(x => x / (one + x.abs())),
        Unary::HardSwish => each!(x => simd::math::hard_swish(x)),
        Unary::Elu { alpha } => {
            each!(x => V::select(x.lt(zero), splat(alpha) * math::exp_m1(x), x))
        }
        Unary::LeakyRelu { alpha } => each!(x => V::select(x.lt(zero), splat(alpha) * x, x)),
        Unary::HardSigmoid { alpha, beta } => {
            each!(x => zero.max(one.min(x.mul_add(splat(alpha), splat(beta)))))
        }
        Unary::Linear { alpha, beta } => each!(x => x.mul_add(splat(alpha), splat(beta))),
        Unary::Clamp { min, max } => each!(x => splat(max).min(splat(min).max(x))),
        _ => unreachable!("{op:?} has a loop of its own"),
    }
}

fn unary_integer<T: Arithmetic>(op: Unary, x: &[T], out: &mut [T]) {
    let minus_one = T::ZERO.minus(T::ONE);
    match op {
        Unary::Abs => map(x, out, T::magnitude),
        Unary::Neg => map(x, out, |x| T::ZERO.minus(x)),
        Unary::Relu => map(x, out, |x| x.larger(T::ZERO)),
        _ => map(x, out, |x| {
            if x < T::ZERO {
                minus_one
            } else {
                x.smaller(T::ONE)
            }
        }),
    }
}

fn power_f32(base: &[f32], exponent: &[f32], out: &mut [f32]) {
    // Norms square, and the tanh form of GELU cubes.
    let all = |value: f32| {
        exponent.first() == Some(&value)
            && dispatch!(exponent.iter().fold(true, |all, &y| all & (y == value)))
    };
    if all(2.0) {
        binary(Binary::Mul, base, base, out);
    } else if all(3.0) {
        dispatch!(map(base, out, |x| x * x * x));
    } else {
        dispatch!(zip(base, exponent, out, math::pow));
    }
}

/// Square and multiply, wrapping. A negative exponent truncates the reciprocal.
fn power_integer<T: Arithmetic>(base: T, mut exponent: T) -> T {
    let two = T::ONE.plus(T::ONE);
    let mut base = if exponent < T::ZERO {
        T::ONE.over(base)
    } else {
        base
    };
    let mut power = T::ONE;
    while exponent != T::ZERO {
        let half = exponent.over(two);
        if half.times(two) != exponent {
            power = power.times(base);
        }
        (base, exponent) = (base.times(base), half);
    }
    power
}

/// `out[i] = op(a[i], b[i])`, for an operation that keeps the type.
pub(crate) fn binary<T: Arithmetic>(op: Binary, a: &[T], b: &[T], out: &mut [T]) {
    if op == Binary::Pow {
        return zip(a, b, out, power_integer);
    }
    dispatch_floats!(
        T,
        match op {
            Binary::Add => zip(a, b, out, T::plus),
            Binary::Sub => zip(a, b, out, T::minus),
            Binary::Mul => zip(a, b, out, T::times),
            Binary::Div => zip(a, b, out, T::over),
            Binary::Max => zip(a, b, out, T::larger),
            Binary::Min => zip(a, b, out, T::smaller),
            _ => zip(a, b, out, |x, slope| if x < T::ZERO {
                x.times(slope)
            } else {
                x
            }),
        }
    )
}

fn compare<T: Arithmetic>(op: Binary, a: &[T], b: &[T], out: &mut [u8]) {
    let (a, b) = if matches!(op, Binary::Greater | Binary::GreaterOrEqual) {
        (b, a)
    } else {
        (a, b)
    };
    let unequal = op == Binary::NotEqual;
    dispatch_floats!(
        T,
        match op {
            Binary::Equal | Binary::NotEqual => zip(a, b, out, |a, b| ((a == b) != unequal).into()),
            Binary::Lesser | Binary::Greater => zip(a, b, out, |a, b| (a < b).into()),
            _ => zip(a, b, out, |a, b| (a <= b).into()),
        }
    )
}

#[inline(always)]
fn logical(op: Binary, a: &[u8], b: &[u8], out: &mut [u8]) {
    match op {
        Binary::LogicalAnd => zip(a, b, out, |a, b| a.min(b).min(1)),
        Binary::LogicalOr => zip(a, b, out, |a, b| (a | b).min(1)),
        _ => zip(a, b, out, |a, b| a.min(1) ^ b.min(1)),
    }
}

#[inline(always)]
fn select<T: Pod>(condition: &[u8], yes: &[u8], no: &[u8], out: &mut [u8]) {
    let len = condition.len();
    let (yes, no) = (
        &cast_slice::<u8, T>(yes)[..len],
        &cast_slice::<u8, T>(no)[..len],
    );
    let out = &mut cast_slice_mut::<u8, T>(out)[..len];
    for i in 0..len {
        out[i] = std::hint::select_unpredictable(condition[i] != 0, yes[i], no[i]);
    }
}
