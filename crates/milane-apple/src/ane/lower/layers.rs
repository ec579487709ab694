//! Normalisation, rotary embedding and gating, forward and backward.

use milane_mil::Reduce;

use crate::ane::emit::{Half, SAFE_SUM, SMALLEST, Sides, Size};

/// `sqrt(mean(x²) + epsilon)` over `axes`. A square overflows from 256 up and `epsilon` is
/// subnormal, so each row is first divided by its largest magnitude, and `epsilon` with it.
fn root_mean_square<'e>(x: Half<'e>, axes: &[usize], epsilon: f64) -> Half<'e> {
    let count = axes.iter().map(|&axis| x.shape[axis]).product::<usize>() as f64;
    let floor = epsilon.sqrt().max(SMALLEST);
    let peak = x.peak(axes).watched().max(floor);
    let (unit, guard) = (x / peak, floor / peak);
    let shrink = (SAFE_SUM / count).min(1.0);
    let sum =
        (unit * unit).scale(shrink).reduce(Reduce::Sum, axes) + guard * (guard * (count * shrink));
    peak * (sum.sqrt() * (count * shrink).powf(-0.5))
}

pub(super) fn rms_norm<'e>(x: Half<'e>, gain: Half<'e>, epsilon: f64) -> Half<'e> {
    x / root_mean_square(x, &[x.rank() - 1], epsilon) * gain
}

/// The gradients of `x` and of `gain`.
pub(super) fn rms_norm_grad<'e>(
    x: Half<'e>,
    gain: Half<'e>,
    dy: Half<'e>,
    epsilon: f64,
) -> [Half<'e>; 2] {
    let last = x.rank() - 1;
    let rms = root_mean_square(x, &[last], epsilon);
    let (normal, scaled) = (x / rms, dy * gain);
    // A vector of length 1, so that the sum below is no larger than the gradient's own length.
    let direction = normal * (x.shape[last] as f64).powf(-0.5);
    let along = (scaled * direction).sum(last);
    along.abs().watched();
    let dgain = (dy * normal).reduce(Reduce::Sum, &(0..last).collect::<Vec<_>>());
    [
        (scaled - direction * along) / rms,
        dgain.reshape(&gain.shape),
    ]
}

/// `x` with mean 0 and variance 1 over `axes`.
pub(super) fn standardized<'e>(x: Half<'e>, axes: &[usize], epsilon: f64) -> Half<'e> {
    let centred = x - x.mean(axes);
    centred / root_mean_square(centred, axes, epsilon)
}

/// Turns the pairs `(i, i + D/2)` of `x[B, T, H, D]` by `cos` and `sin` `[B, T, D/2]`.
///
/// Slicing and joining the halves fails on some engines, so constant matrices move them.
pub(super) fn rope<'e>(x: Half<'e>, cos: Half<'e>, sin: Half<'e>, inverse: bool) -> Half<'e> {
    let (emitter, width, half) = (x.emitter(), x.shape[3], x.shape[3] / 2);
    let twice = emitter.table("twice", &[half, width], |at| {
        f32::from(at / width == at % half)
    });
    let both_halves = |table: Half<'e>| {
        let doubled = table.unscaled_matmul(twice, Sides::PLAIN);
        doubled.reshape(&[table.shape[0], table.shape[1], 1, width])
    };
    // (a, b) becomes (-b, a), at half size: a sum overflows before a value does.
    let turn = emitter.table("turn", &[width, width], |at| {
        match (at / width, at % width) {
            (from, to) if from + half == to => 0.5,
            (from, to) if from == to + half => -0.5,
            _ => 0.0,
        }
    });
    let turned = match x.is_gradient {
        true => x.matmul(turn.sized(Size::Weight), Sides::PLAIN),
        false => x.unscaled_matmul(turn, Sides::PLAIN),
    };
    x * both_halves(cos) + turned * (both_halves(sin) * if inverse { -2.0 } else { 2.0 })
}

/// The gradients of `gate` and `up` in `silu(gate) * up`.
pub(super) fn swiglu_grad<'e>(gate: Half<'e>, up: Half<'e>, dy: Half<'e>) -> [Half<'e>; 2] {
    let (sigmoid, silu) = (gate.sigmoid(), gate.silu());
    [dy * (up * (sigmoid + silu * (1.0 - sigmoid))), dy * silu]
}
