//! Keeps gradients within the range of a device that holds them in float16.

use serde::{Deserialize, Serialize};

use crate::{Context, Result, f16};

/// The scale that a first pass tries.
const FIRST: f32 = 1024.0;
/// Where the largest gradient is kept: well below 2^15, at which sums overflow.
const CEILING: f32 = 4096.0;
/// Below this, a pass has lost its small gradients, and is done again.
const FLOOR: f32 = 8.0;
/// What an overflow, which hides the true maximum, divides the scale by.
const RETREAT: f32 = 16.0;
const LOWEST: f32 = 1.0 / 65536.0;
const HIGHEST: f32 = 16_777_216.0;

/// The power of two by which to multiply a loss, and to divide its gradients.
///
/// It follows the largest gradient that the device has seen, because on some chips an overflow
/// gives zero and not infinity. Where gradients need no scaling, it is 1. Save it with the
/// optimizer, so that a resumed run is exact.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GradientScale(f32);

impl Default for GradientScale {
    fn default() -> Self {
        Self(FIRST)
    }
}

impl GradientScale {
    /// Calls `pass` with a scale until its gradients are in range, and gives its result and that
    /// scale. `pass` computes all the gradients of one step, and must be repeatable.
    pub fn run<T, E>(
        &mut self,
        context: &Context,
        mut pass: impl FnMut(f32) -> Result<T, E>,
    ) -> Result<(T, f32), E> {
        let take_peak = || context.0.accelerator.as_ref()?.take_gradient_peak();
        if take_peak().is_none() {
            return Ok((pass(1.0)?, 1.0));
        }
        let mut has_retreated = false;
        loop {
            let scale = self.0.clamp(LOWEST, HIGHEST);
            let (result, peak) = (pass(scale), take_peak().unwrap_or(0.0));
            if peak >= f16::MAX.to_f32() && scale > LOWEST {
                (self.0, has_retreated) = (scale / RETREAT, true);
                continue;
            }
            let result = result?;
            if peak == 0.0 {
                return Ok((result, scale));
            }
            let room = (CEILING / peak).log2().floor().exp2();
            if peak < FLOOR && scale < HIGHEST && !has_retreated {
                self.0 = scale * room / 2.0;
                continue;
            }
            // It falls at once and rises slowly, so that a rare large gradient finds room.
            self.0 = scale * if room > 4.0 { 2.0 } else { room.min(1.0) };
            return Ok((result, scale));
        }
    }
}
