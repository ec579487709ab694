//! How far a device's result is from the CPU's.

use std::fmt;

use serde::Serialize;

use crate::{Array, DataType};

/// An error per element that is below float16's normal range does not count.
const NEGLIGIBLE: f64 = 1.0 / 16384.0;

/// A result, measured against a reference.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Difference {
    /// The cosine of the angle between them; 1 if both are zero.
    pub cosine: f64,
    /// The length of their difference, as a share of the reference's.
    pub relative: f64,
    /// The largest difference of two elements; infinite where only one is a finite number.
    pub largest: f64,
    #[serde(skip)]
    is_negligible: bool,
    #[serde(skip)]
    pub(crate) is_of_zeros: bool,
}

impl Difference {
    /// Compares two arrays of one type.
    pub fn between(result: &Array, reference: &Array) -> Self {
        match (result.values::<f32>(), reference.values::<f32>()) {
            (Ok(result), Ok(reference)) => Self::of(
                result
                    .iter()
                    .zip(reference)
                    .map(|(&a, &b)| (a.into(), b.into())),
                DataType::F32,
            ),
            _ => Self::of(
                result
                    .numbers()
                    .zip(reference.numbers())
                    .map(|(a, b)| (a.to_f64(), b.to_f64())),
                result.dtype(),
            ),
        }
    }

    fn of(pairs: impl ExactSizeIterator<Item = (f64, f64)>, dtype: DataType) -> Self {
        let count = pairs.len() as f64;
        let [
            mut results,
            mut references,
            mut products,
            mut errors,
            mut largest,
        ] = [0f64; 5];
        for (result, reference) in pairs {
            if result.is_finite() && reference.is_finite() {
                results += result * result;
                references += reference * reference;
                products += result * reference;
                errors += (result - reference) * (result - reference);
                largest = largest.max((result - reference).abs());
            } else if result != reference && !(result.is_nan() && reference.is_nan()) {
                (errors, largest) = (f64::INFINITY, f64::INFINITY);
            }
        }
        Self {
            cosine: if errors == 0.0 {
                1.0
            } else {
                products / (results * references).sqrt().max(f64::MIN_POSITIVE)
            },
            relative: if errors == 0.0 {
                0.0
            } else {
                (errors / references).sqrt()
            },
            largest,
            is_negligible: dtype.is_float() && errors <= count * NEGLIGIBLE * NEGLIGIBLE,
            is_of_zeros: references == 0.0,
        }
    }

    /// Whether the error is at most `share` of the reference, or too small for float16 to show.
    pub fn is_within(&self, share: f64) -> bool {
        self.relative <= share || self.is_negligible
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            cosine,
            relative,
            largest,
            ..
        } = self;
        write!(
            f,
            "cosine {cosine:.6}, relative error {relative:.2e}, largest error {largest:.2e}"
        )
    }
}
