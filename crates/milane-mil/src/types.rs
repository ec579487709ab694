//! Element types, tensor types and constant tensors.

use std::fmt;

use bytes::Bytes;
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::Result;
use crate::error::require;
use crate::name::named;

named! {
    /// The type of a tensor's elements.
    DType {
        F16 = "fp16", F32 = "fp32", I32 = "int32", I8 = "int8", U8 = "uint8", I4 = "int4",
        U4 = "uint4", Bool = "bool",
    }
}

impl DType {
    /// Whether this is fp16 or fp32.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::F32)
    }

    /// Bits stored for each element. A bool takes a byte.
    pub fn bits(self) -> usize {
        match self {
            Self::F32 | Self::I32 => 32,
            Self::F16 => 16,
            Self::I8 | Self::U8 | Self::Bool => 8,
            Self::I4 | Self::U4 => 4,
        }
    }
}

/// An element type and a static shape. An empty shape is a scalar.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Type {
    /// The type of each element.
    pub dtype: DType,
    /// Extents, outermost first.
    pub shape: Vec<usize>,
}

impl Type {
    /// The most elements that one tensor may have: MIL counts in int32.
    pub const MAX_ELEMENTS: usize = i32::MAX as usize;

    /// A tensor of `dtype`.
    pub fn new(dtype: DType, shape: impl Into<Vec<usize>>) -> Self {
        Self {
            dtype,
            shape: shape.into(),
        }
    }

    /// An fp16 tensor.
    pub fn f16(shape: impl Into<Vec<usize>>) -> Self {
        Self::new(DType::F16, shape)
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape
            .iter()
            .fold(1, |count, &extent| count.saturating_mul(extent))
    }

    /// The size of the dense, row-major data.
    pub fn byte_len(&self) -> usize {
        self.elements()
            .saturating_mul(self.dtype.bits())
            .div_ceil(8)
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        require!(self.elements() > 0, "{self} has a zero extent");
        let limit = Self::MAX_ELEMENTS;
        require!(
            self.elements() <= limit,
            "{self} has more than {limit} elements"
        );
        Ok(())
    }
}

/// Prints the type as MIL text does.
impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.rank() {
            0 => write!(f, "{}", self.dtype),
            _ => write!(f, "tensor<{}, {:?}>", self.dtype, self.shape),
        }
    }
}

/// A constant: dense, row-major, little-endian data. Cloning shares the data.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Tensor {
    ty: Type,
    bytes: Bytes,
}

impl Tensor {
    /// Wraps `bytes` without copying. Four-bit values are packed low half first.
    pub fn new(ty: Type, bytes: impl Into<Bytes>) -> Result<Self> {
        let bytes = bytes.into();
        ty.check()?;
        let (wanted, given) = (ty.byte_len(), bytes.len());
        require!(
            wanted == given,
            "a constant of type {ty} takes {wanted} bytes, not {given}"
        );
        Ok(Self { ty, bytes })
    }

    /// Rounds `values` to fp16.
    pub fn f16_from_f32(shape: impl Into<Vec<usize>>, values: &[f32]) -> Result<Self> {
        let mut halves = vec![f16::ZERO; values.len()];
        halves.convert_from_f32_slice(values);
        Self::new(
            Type::f16(shape),
            bytemuck::cast_slice::<_, u8>(&halves).to_vec(),
        )
    }

    /// Converts `values` to the element type of `ty`. Integers saturate.
    pub fn from_values(ty: Type, values: impl IntoIterator<Item = f64>) -> Result<Self> {
        let bytes = encode(ty.dtype, values);
        Self::new(ty, bytes)
    }

    /// One value of `dtype`, of rank 0.
    pub fn scalar(dtype: DType, value: f64) -> Self {
        Self::list(dtype, [], [value])
    }

    /// A parameter, whose values are known to fill `shape`.
    pub(crate) fn list(
        dtype: DType,
        shape: impl Into<Vec<usize>>,
        values: impl IntoIterator<Item = f64>,
    ) -> Self {
        Self {
            ty: Type::new(dtype, shape),
            bytes: encode(dtype, values).into(),
        }
    }

    /// The same data under another shape.
    pub fn reshaped(&self, shape: impl Into<Vec<usize>>) -> Result<Self> {
        Self::new(Type::new(self.ty.dtype, shape), self.bytes.clone())
    }

    /// The element type and shape.
    pub fn ty(&self) -> &Type {
        &self.ty
    }

    /// The data.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// Every element, exactly. Meant for small tensors.
    pub fn values(&self) -> impl Iterator<Item = f64> + '_ {
        (0..self.ty.elements()).map(|index| self.value(index))
    }

    fn value(&self, index: usize) -> f64 {
        let bytes = &self.bytes[index * self.ty.dtype.bits() / 8..];
        let nibble = bytes[0] >> (4 * (index % 2)) & 0xf;
        match self.ty.dtype {
            DType::F16 => f16::from_le_bytes([bytes[0], bytes[1]]).to_f64(),
            DType::F32 => bytemuck::pod_read_unaligned::<f32>(&bytes[..4]).into(),
            DType::I32 => bytemuck::pod_read_unaligned::<i32>(&bytes[..4]).into(),
            DType::I8 => (bytes[0] as i8).into(),
            DType::U8 | DType::Bool => bytes[0].into(),
            DType::I4 => ((nibble << 4) as i8 >> 4).into(),
            DType::U4 => nibble.into(),
        }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let more = if self.ty.elements() > 8 { "..." } else { "" };
        write!(
            f,
            "{}({:?}{more})",
            self.ty,
            self.values().take(8).collect::<Vec<_>>()
        )
    }
}

fn encode(dtype: DType, values: impl IntoIterator<Item = f64>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for value in values {
        match dtype {
            DType::F16 => bytes.extend_from_slice(&f16::from_f64(value).to_le_bytes()),
            DType::F32 => bytes.extend_from_slice(&(value as f32).to_le_bytes()),
            DType::I32 => bytes.extend_from_slice(&(value as i32).to_le_bytes()),
            DType::I8 => bytes.push(value as i8 as u8),
            DType::U8 => bytes.push(value as u8),
            DType::I4 => bytes.push((value as i8).clamp(-8, 7) as u8 & 0xf),
            DType::U4 => bytes.push((value as u8).min(15)),
            DType::Bool => bytes.push(u8::from(value != 0.0)),
        }
    }
    if dtype.bits() == 4 {
        let pack = |pair: &[u8]| pair[0] | pair.get(1).map_or(0, |high| high << 4);
        return bytes.chunks(2).map(pack).collect();
    }
    bytes
}
