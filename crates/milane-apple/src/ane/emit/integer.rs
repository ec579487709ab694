//! Truth values and 8-bit integers, which fp16 holds exactly, and int8 weights and activations.

use bytes::Bytes;
use milane_mil::{DType, Tensor, Type};

use super::shape::folded;
use super::{Emitter, Half, LARGEST, Size};
use crate::ane::Feature;

/// From this to twice it, fp16 has only whole numbers.
const WHOLE: f64 = 1024.0;

impl Emitter<'_> {
    /// The constant called `name`: int8 `data` times `scales`, of which there is one, or one for
    /// each entry along `axis`.
    pub fn int8_constant(
        &self,
        name: &str,
        shape: &[usize],
        data: &Bytes,
        scales: &[f32],
        axis: usize,
    ) -> Half<'_> {
        let peak = 128.0
            * scales
                .iter()
                .fold(0f32, |peak, scale| peak.max(scale.abs()));
        let constant = if self.has(Feature::AffineWeights) && shape.len() <= 4 {
            let stored = [&[1; 4][shape.len()..], shape].concat();
            let var = self.attempt(|b| {
                let scale = match scales {
                    &[one] => Tensor::scalar(DType::F16, one.into()),
                    _ => Tensor::f16_from_f32([scales.len()], scales)?,
                };
                b.affine_dequantize(
                    Tensor::new(Type::new(DType::I8, stored), data.clone())?,
                    scale,
                    axis + 4 - shape.len(),
                )
            });
            self.wrap(var, shape)
        } else {
            let inner: usize = shape[axis + 1..].iter().product();
            self.table(name, shape, |at| {
                f32::from(data[at] as i8) * scales[at / inner % scales.len()]
            })
        };
        constant.sized(Size::Constant(peak.into()))
    }
}

impl Half<'_> {
    /// 1 where this is above zero, however little, and 0 elsewhere.
    pub fn is_positive(self) -> Self {
        (0..2).fold(self.max(0.0).min(1.0), |x, _| (x * 4096.0).min(1.0))
    }

    /// `yes` where this truth value is 1, else `no`. Nothing is multiplied, so the other may be
    /// infinite; a chosen infinity becomes the largest number.
    pub fn select(self, yes: Self, no: Self) -> Self {
        let bound = (self * 2.0 - 1.0) * LARGEST;
        yes.min(bound).max(no.min(-bound))
    }

    /// `round(self / scale)`, within `low` and `high`.
    pub fn steps(self, scale: f64, low: f64, high: f64) -> Self {
        if (low, high) != (-128.0, 127.0) || !self.emitter.has(Feature::Quantized) {
            return (self / scale).clamp(low, high) + 1.5 * WHOLE - 1.5 * WHOLE;
        }
        let steps = self
            .view(&folded(&self.shape))
            .and_then(|x| self.emitter.attempt(|b| b.quantize(x, scale)));
        let whole = steps.and_then(|steps| self.emitter.attempt(|b| b.dequantize(steps, 1.0)));
        self.derive(whole, self.shape)
            .sized(steps.map_or(Size::Unknown, Size::Steps))
    }

    /// `(self - zero) * scale`, for 8-bit integers. Straight after [`Self::steps`] it is the pair
    /// of ops by which the compiler knows that it may multiply in int8.
    pub fn dequantized(self, scale: f64, zero: f64) -> Self {
        let value = match self.size {
            Size::Steps(steps) if zero == 0.0 => self.derive(
                self.emitter.attempt(|b| b.dequantize(steps, scale)),
                self.shape,
            ),
            _ => (self - zero) * scale,
        };
        if zero == 0.0 {
            value.sized(Size::Bounded(256.0 * scale.abs()))
        } else {
            value
        }
    }
}
