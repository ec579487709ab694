//! The tensors in a case, and how Web Platform Tests compares them.

use milane::{Array, DataType, Error, Number, Result, Type};
use serde::Deserialize;
use serde_json::Value;

use crate::webnn::number;

/// How much of a tensor that is filled with one value is compared.
const COMPARED_OF_A_FILL: usize = 1000;

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Descriptor {
    data_type: DataType,
    /// JavaScript's numbers, which WebNN truncates.
    shape: Vec<f64>,
}

impl Descriptor {
    pub fn ty(&self) -> Type {
        Type::new(self.data_type, self.shape.iter().map(|&size| size as i64))
    }
}

#[derive(Debug, Deserialize)]
pub(super) struct Tensor {
    pub descriptor: Descriptor,
    /// A list, or one element that fills the tensor.
    data: Value,
    #[serde(default)]
    pub constant: bool,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(tag = "metric", content = "value", rename_all = "UPPERCASE")]
pub(super) enum Tolerance {
    Ulp(f64),
    Atol(f64),
}

impl Tensor {
    fn numbers(&self) -> Result<Vec<Number>> {
        let ty = self.descriptor.ty();
        let elements = match self.data.as_array() {
            Some(list) if list.len() == ty.count() => &list[..],
            Some(list) => {
                return Err(Error::Type(format!(
                    "{ty} has {} elements in its data",
                    list.len()
                )));
            }
            None => std::slice::from_ref(&self.data),
        };
        let parse = |element| {
            number(element).ok_or_else(|| Error::Type(format!("{element} is not a number")))
        };
        elements.iter().map(parse).collect()
    }

    pub fn to_array(&self) -> Result<Array> {
        let (ty, numbers) = (self.descriptor.ty(), self.numbers()?);
        let mut pattern: Vec<u8> = numbers
            .iter()
            .flat_map(|number| number.to_bytes(ty.dtype))
            .collect();
        if ty.dtype.bits() == 4 {
            let fill = if self.data.is_array() { 0 } else { pattern[0] };
            pattern = pattern
                .chunks(2)
                .map(|pair| pair[0] | pair.get(1).unwrap_or(&fill) << 4)
                .collect();
        }
        Array::filled_by(ty, |bytes| {
            let block = pattern.repeat(4096usize.div_ceil(pattern.len().max(1)));
            for part in bytes.chunks_mut(block.len().max(1)) {
                part.copy_from_slice(&block[..part.len()]);
            }
            Ok(())
        })
    }

    /// Fails with the first element of `actual` that is too far from this tensor's.
    pub fn compare(&self, actual: &Array, tolerance: Tolerance) -> Result<()> {
        let (ty, expected) = (self.descriptor.ty(), self.numbers()?);
        if *actual.ty() != ty {
            return Err(Error::Type(format!("it is {}, not {ty}", actual.ty())));
        }
        let count = if self.data.is_array() {
            expected.len()
        } else {
            COMPARED_OF_A_FILL
        };
        let pairs = actual
            .numbers()
            .zip(expected.into_iter().cycle())
            .take(count);
        for (index, (actual, expected)) in pairs.enumerate() {
            let (distance, limit, unit) = match tolerance {
                Tolerance::Ulp(limit) => (ulps(actual, expected, ty.dtype), limit, " ULP"),
                Tolerance::Atol(limit) => ((actual.to_f64() - expected.to_f64()).abs(), limit, ""),
            };
            let are_nan = [actual, expected].map(|number| number.to_f64().is_nan());
            let is_near = are_nan == [false; 2] && (distance <= limit || actual == expected);
            if !is_near && are_nan != [true; 2] {
                return Err(Error::Type(format!(
                    "element {index} is {}, not {}: {distance}{unit} away, where {limit} is allowed",
                    String::from(actual),
                    String::from(expected),
                )));
            }
        }
        Ok(())
    }
}

/// The distance in units of the last place of `dtype`.
fn ulps(a: Number, b: Number, dtype: DataType) -> f64 {
    let place = |number: Number| match number.cast(dtype) {
        Number::Int(value) => value,
        Number::Float(0.0) => 0,
        // By raw bits, as Web Platform Tests does: opposite signs are far apart.
        Number::Float(value) if dtype == DataType::F16 => {
            milane::f16::from_f64(value).to_bits().into()
        }
        Number::Float(value) => i128::from((value as f32).abs().to_bits()) * value.signum() as i128,
    };
    let is_negative_zero =
        |number: Number| number.cast(dtype).to_f64().to_bits() == (-0f64).to_bits();
    let [a, b] = [(a, b), (b, a)].map(|(own, other)| {
        let keeps_sign = dtype == DataType::F16 && is_negative_zero(own) && place(other) != 0;
        if keeps_sign { 0x8000 } else { place(own) }
    });
    a.abs_diff(b) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn distances_follow_web_platform_tests() {
        let distance = |a: f64, b: f64, dtype| ulps(a.into(), b.into(), dtype);
        let (tiny_single, tiny_half) = (f64::from(f32::from_bits(1)), 2f64.powi(-24));
        assert_eq!(distance(1.0, 1.0 + 2f64.powi(-22), DataType::F32), 2.0);
        assert_eq!(distance(-tiny_single, tiny_single, DataType::F32), 2.0);
        assert_eq!(distance(-0.0, 0.0, DataType::F16), 0.0);
        assert_eq!(distance(-0.0, -tiny_half, DataType::F16), 1.0);
        assert_eq!(distance(-0.0, tiny_half, DataType::F16), 32767.0);
        assert_eq!(
            ulps(u64::MAX.into(), (u64::MAX - 1).into(), DataType::U64),
            1.0
        );
    }
}
