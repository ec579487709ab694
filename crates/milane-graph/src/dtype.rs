//! Element types and typed scalars.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum DataType {
    #[serde(rename = "float32")]
    F32,
    #[serde(rename = "float16")]
    F16,
    /// Storage only: it can be moved and cast, and written to a float tensor.
    #[serde(rename = "bfloat16")]
    Bf16,
    #[serde(rename = "int64")]
    I64,
    #[serde(rename = "uint64")]
    U64,
    #[serde(rename = "int32")]
    I32,
    #[serde(rename = "uint32")]
    U32,
    #[serde(rename = "int8")]
    I8,
    #[serde(rename = "uint8")]
    U8,
    /// For quantization only: two to a byte, low nibble first.
    #[serde(rename = "int4")]
    I4,
    /// For quantization only: two to a byte, low nibble first.
    #[serde(rename = "uint4")]
    U4,
}

impl DataType {
    /// Every type.
    pub const ALL: [Self; 11] = {
        use DataType::*;
        [F32, F16, Bf16, I64, U64, I32, U32, I8, U8, I4, U4]
    };

    /// WebNN's name, such as `float32`.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "float32",
            Self::F16 => "float16",
            Self::Bf16 => "bfloat16",
            Self::I64 => "int64",
            Self::U64 => "uint64",
            Self::I32 => "int32",
            Self::U32 => "uint32",
            Self::I8 => "int8",
            Self::U8 => "uint8",
            Self::I4 => "int4",
            Self::U4 => "uint4",
        }
    }

    /// The width of one element.
    pub fn bits(self) -> usize {
        match self {
            Self::I64 | Self::U64 => 64,
            Self::F32 | Self::I32 | Self::U32 => 32,
            Self::F16 | Self::Bf16 => 16,
            Self::I8 | Self::U8 => 8,
            Self::I4 | Self::U4 => 4,
        }
    }

    /// The bytes that `count` dense elements take.
    pub fn bytes(self, count: usize) -> usize {
        count.saturating_mul(self.bits()).div_ceil(8)
    }

    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::Bf16)
    }

    /// The least and greatest value of an integer type.
    pub fn integer_range(self) -> Option<(i128, i128)> {
        let values = 1i128 << self.bits();
        match self {
            Self::F32 | Self::F16 | Self::Bf16 => None,
            Self::I64 | Self::I32 | Self::I8 | Self::I4 => Some((-values / 2, values / 2 - 1)),
            Self::U64 | Self::U32 | Self::U8 | Self::U4 => Some((0, values - 1)),
        }
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A Rust type that tensors hold.
pub trait Element: bytemuck::Pod + Send + Sync {
    /// The matching data type.
    const DTYPE: DataType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {
        $(impl Element for $rust { const DTYPE: DataType = DataType::$dtype; })*
    };
}
elements!(f32 => F32, f16 => F16, bf16 => Bf16, i64 => I64, u64 => U64);
elements!(i32 => I32, u32 => U32, i8 => I8, u8 => U8);

/// WebNN's `MLNumber`: a scalar that is cast to the type of the operand it meets.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")] // JSON has no infinity and no 64-bit integer
pub enum Number {
    /// Any float, including infinities and NaN.
    Float(f64),
    /// An exact integer.
    Int(i128),
}

impl Number {
    /// The nearest `f64`.
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Float(value) => value,
            Self::Int(value) => value as f64,
        }
    }

    /// The value that a tensor of `dtype` would hold. Integers truncate and saturate; NaN gives 0.
    pub fn cast(self, dtype: DataType) -> Self {
        match (dtype.integer_range(), self) {
            (Some((least, most)), Self::Int(value)) => Self::Int(value.clamp(least, most)),
            (Some(_), Self::Float(value)) => Self::Int(value as i128).cast(dtype),
            (None, _) => Self::Float(match dtype {
                DataType::F16 => f16::from_f64_const(self.to_f64()).to_f64(),
                DataType::Bf16 => bf16::from_f64_const(self.to_f64()).to_f64(),
                _ => f64::from(self.to_f64() as f32),
            }),
        }
    }

    /// The little-endian bytes of one element of `dtype`.
    pub fn to_bytes(self, dtype: DataType) -> Vec<u8> {
        match (self.cast(dtype), dtype) {
            (Self::Int(value), DataType::I4 | DataType::U4) => vec![value as u8 & 0xf],
            (Self::Int(value), _) => value.to_le_bytes()[..dtype.bytes(1)].to_vec(),
            (Self::Float(value), DataType::F16) => f16::from_f64(value).to_le_bytes().to_vec(),
            (Self::Float(value), DataType::Bf16) => bf16::from_f64(value).to_le_bytes().to_vec(),
            (Self::Float(value), _) => (value as f32).to_le_bytes().to_vec(),
        }
    }
}

macro_rules! numbers {
    ($variant:ident: $($rust:ty),*) => {
        $(impl From<$rust> for Number {
            fn from(value: $rust) -> Self { Self::$variant(value.into()) }
        })*
    };
}
numbers!(Float: f32, f64);
numbers!(Int: i32, u32, i64, u64, i128);

impl From<Number> for String {
    fn from(number: Number) -> Self {
        match number {
            Number::Float(value) => format!("{value:?}"),
            Number::Int(value) => value.to_string(),
        }
    }
}

impl TryFrom<String> for Number {
    type Error = std::num::ParseFloatError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
            .map(Self::Int)
            .or_else(|_| text.parse().map(Self::Float))
    }
}
