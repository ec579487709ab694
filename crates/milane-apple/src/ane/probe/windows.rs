//! Probes of the ops that slide over images.

use milane_mil::{Pool, Tensor, Window};

use super::{
    Failure,
    trial::{Array, Shape, Trial},
};
use crate::ane::driver::Driver;

const IMAGE: Shape = [4, 8, 128];
/// What a 3x3 window gives in [`halving`] steps.
const HALVED: Shape = [4, 4, 64];

fn halving() -> Window {
    Window {
        strides: [2, 2],
        pad: [1; 4],
        ..Window::default()
    }
}

/// The place in the window and the value of each tap that falls inside [`IMAGE`].
fn taps(x: &Array, [channel, row, column]: Shape) -> impl Iterator<Item = (usize, f32)> {
    (0..9).filter_map(move |tap| {
        let (h, w) = (
            (2 * row + tap / 3).checked_sub(1)?,
            (2 * column + tap % 3).checked_sub(1)?,
        );
        Some((tap, x.at([channel, h, w])))
    })
}

pub(super) fn convolution(driver: &dyn Driver) -> Result<(), Failure> {
    let (x, weight) = (
        Array::noise(IMAGE, -1.0, 1.0),
        Array::noise([4, 2, 9], -1.0, 1.0),
    );
    let y = Array::from_fn(HALVED, |[o, h, w]| {
        let from = |i| {
            taps(&x, [o / 2 * 2 + i, h, w])
                .map(|(tap, x)| x * weight.at([o, i, tap]))
                .sum::<f32>()
        };
        from(0) + from(1)
    });
    Trial::new(x, y).run(driver, |b, x| {
        let weight = b.constant(Tensor::f16_from_f32([4, 2, 3, 3], &weight.values)?);
        b.conv(
            x,
            weight,
            None,
            Window {
                groups: 2,
                ..halving()
            },
        )
    })
}

/// The maximum plus the average. All values are negative, so that padding would show in both.
pub(super) fn pool(driver: &dyn Driver) -> Result<(), Failure> {
    let x = Array::noise(IMAGE, -2.0, -1.0);
    let y = Array::from_fn(HALVED, |place| {
        let values = || taps(&x, place).map(|tap| tap.1);
        values().fold(f32::MIN, f32::max) + values().sum::<f32>() / values().count() as f32
    });
    Trial::new(x, y).run(driver, |b, x| {
        let largest = b.pool(Pool::Max, x, [3, 3], halving())?;
        let average = b.pool(Pool::Average, x, [3, 3], halving())?;
        b.add(largest, average)
    })
}

pub(super) fn pad(driver: &dyn Driver) -> Result<(), Failure> {
    let x = Array::noise([2, 4, 64], -2.0, 2.0);
    let y = Array::from_fn([2, 7, 96], |[c, h, w]| {
        let is_inside = (1..5).contains(&h) && (3..67).contains(&w);
        if is_inside {
            x.at([c, h - 1, w - 3])
        } else {
            0.5
        }
    });
    Trial::new(x, y).run(driver, |b, x| {
        b.pad(x, &[(0, 0), (0, 0), (1, 2), (3, 29)], 0.5)
    })
}
