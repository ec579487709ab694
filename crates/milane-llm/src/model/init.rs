//! Random weights. Each tensor has its own stream, and no value depends on the platform.

use super::{Model, Slot};
use crate::config::{Linear, Parameter};
use crate::weights::Stored;

impl Model {
    /// The value that a tensor starts from when nothing is loaded.
    pub(crate) fn initial(&self, slot: Slot, seed: u64) -> Stored {
        let shape = self.shape(slot);
        let count = shape.iter().product();
        // FNV-1a over the name.
        let mix = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        let start = fastrand::Rng::with_seed(seed).u64(..);
        let mut rng = fastrand::Rng::with_seed(slot.to_string().bytes().fold(start, mix));
        let std = self.config.init_std;
        let values = match slot {
            Slot::Base(Parameter::Gain(..) | Parameter::FinalGain) => vec![1.0; count],
            Slot::Base(Parameter::Bias(..)) | Slot::LoraB(..) => vec![0.0; count],
            // As in GPT-2, the residual stream's variance does not grow with depth.
            Slot::Base(Parameter::Weight(_, Linear::Output | Linear::Down)) => normal(
                &mut rng,
                count,
                std / (2.0 * self.config.layers as f64).sqrt(),
            ),
            Slot::Base(_) => normal(&mut rng, count, std),
            // As in PEFT.
            Slot::LoraA(..) => {
                let bound = (shape[1] as f32).sqrt().recip();
                (0..count)
                    .map(|_| (2.0 * rng.f32() - 1.0) * bound)
                    .collect()
            }
        };
        Stored::from_f32(shape, values)
    }
}

/// Sums of four uniform numbers: close to normal, and within 3.5 deviations.
fn normal(rng: &mut fastrand::Rng, count: usize, std: f64) -> Vec<f32> {
    let scale = (std * 3f64.sqrt() / 65536.0) as f32;
    let draw = |bits: u64| {
        let sum = (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
        (sum as i32 - 2 * 0xffff) as f32 * scale
    };
    (0..count).map(|_| draw(rng.u64(..))).collect()
}
