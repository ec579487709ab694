//! Immutable tensors in host memory.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use half::{bf16, f16};

use crate::error::require;
use crate::{DataType, Element, Number, Result, Type};

/// Misaligned data up to this size is copied at once.
const SMALL_BYTES: usize = 1 << 14;

/// A dense, row-major tensor in host memory. Cloning shares the data.
#[derive(Clone)]
pub struct Array {
    ty: Type,
    given: Bytes,
    /// Stands in for misaligned bytes once they are asked for. ONNX files leave most weights so, and
    /// a backend that packs them never needs this copy.
    aligned: Option<Arc<OnceLock<Bytes>>>,
}

impl PartialEq for Array {
    fn eq(&self, other: &Self) -> bool {
        (&self.ty, &self.given) == (&other.ty, &other.given)
    }
}

impl Eq for Array {}

impl Hash for Array {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.ty, &self.given).hash(state);
    }
}

struct Elements<T>(Vec<T>);

impl<T: Element> AsRef<[u8]> for Elements<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

fn aligned_copy(bytes: &[u8]) -> Bytes {
    let words = bytemuck::pod_collect_to_vec::<u8, u64>(bytes);
    Bytes::from_owner(Elements(words)).slice(..bytes.len())
}

impl Array {
    /// Takes `values` without copying them.
    pub fn new<T: Element>(shape: &[usize], values: Vec<T>) -> Result<Self> {
        Self::from_bytes(
            Type::new(T::DTYPE, shape),
            Bytes::from_owner(Elements(values)),
        )
    }

    /// Takes little-endian bytes, such as part of a mapped file. They need not be aligned.
    pub fn from_bytes(ty: Type, bytes: impl Into<Bytes>) -> Result<Self> {
        let mut bytes: Bytes = bytes.into();
        ty.validate()?;
        require!(ty.is_static(), "data needs a fixed shape, not {ty}");
        require!(
            bytes.len() == ty.bytes(),
            "{ty} takes {} bytes, but {} were given",
            ty.bytes(),
            bytes.len()
        );
        let mut aligned = None;
        if !bytes.as_ptr().addr().is_multiple_of(ty.dtype.bytes(1)) {
            if bytes.len() <= SMALL_BYTES {
                bytes = aligned_copy(&bytes);
            } else {
                aligned = Some(Arc::default());
            }
        }
        Ok(Self {
            ty,
            given: bytes,
            aligned,
        })
    }

    /// A new array, whose zeroed and aligned bytes `fill` writes.
    pub fn filled_by(ty: Type, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Self> {
        ty.validate()?;
        let bytes = ty.bytes();
        let words = bytemuck::try_zeroed_vec::<u64>(bytes.div_ceil(8));
        let mut words = words.map_err(|()| crate::Error::OutOfMemory { bytes })?;
        fill(&mut bytemuck::cast_slice_mut(&mut words)[..bytes])?;
        Self::from_bytes(ty, Bytes::from_owner(Elements(words)).slice(..bytes))
    }

    /// An array of rank 0 that holds `value`, cast to `dtype`.
    pub fn scalar(dtype: DataType, value: impl Into<Number>) -> Self {
        Self::from_bytes(Type::scalar(dtype), value.into().to_bytes(dtype))
            .expect("one element fits a scalar")
    }

    /// The type, which is always static.
    pub fn ty(&self) -> &Type {
        &self.ty
    }

    /// The element type.
    pub fn dtype(&self) -> DataType {
        self.ty.dtype
    }

    /// The little-endian bytes, aligned for the element type.
    pub fn bytes(&self) -> &Bytes {
        match &self.aligned {
            Some(copy) => copy.get_or_init(|| aligned_copy(&self.given)),
            None => &self.given,
        }
    }

    /// The same bytes wherever they lie, which never costs a copy.
    pub fn unaligned_bytes(&self) -> &Bytes {
        &self.given
    }

    /// The elements, if they are of type `T`.
    pub fn values<T: Element>(&self) -> Result<&[T]> {
        require!(
            self.dtype() == T::DTYPE,
            "the array is {}, not {}",
            self.ty,
            T::DTYPE
        );
        Ok(if self.given.is_empty() {
            &[]
        } else {
            bytemuck::cast_slice(self.bytes())
        })
    }

    /// The same data under another shape.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let ty = self.ty.with_shape(shape);
        require!(
            ty.count() == self.ty.count(),
            "cannot reshape {} to {shape:?}",
            self.ty
        );
        ty.validate()?;
        Ok(Self { ty, ..self.clone() })
    }

    /// Each element, exactly. For small arrays: bulk conversion belongs to the kernels.
    pub fn numbers(&self) -> impl ExactSizeIterator<Item = Number> {
        (0..self.ty.count()).map(|index| self.number(index))
    }

    fn number(&self, index: usize) -> Number {
        fn at<T: Element>(bytes: &[u8], index: usize) -> T {
            bytemuck::pod_read_unaligned(&bytes[index * size_of::<T>()..][..size_of::<T>()])
        }
        let bytes = &self.given[..];
        let high_nibble = || bytes[index / 2] << (4 * (1 - index % 2));
        match self.dtype() {
            DataType::F32 => at::<f32>(bytes, index).into(),
            DataType::F16 => at::<f16>(bytes, index).to_f32().into(),
            DataType::Bf16 => at::<bf16>(bytes, index).to_f32().into(),
            DataType::I64 => at::<i64>(bytes, index).into(),
            DataType::U64 => at::<u64>(bytes, index).into(),
            DataType::I32 => at::<i32>(bytes, index).into(),
            DataType::U32 => at::<u32>(bytes, index).into(),
            DataType::I8 => Number::Int(at::<i8>(bytes, index).into()),
            DataType::U8 => Number::Int(bytes[index].into()),
            DataType::I4 => Number::Int((high_nibble() as i8 >> 4).into()),
            DataType::U4 => Number::Int((high_nibble() >> 4).into()),
        }
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let first: Vec<String> = self.numbers().take(8).map(String::from).collect();
        let more = if self.ty.count() > first.len() {
            ", ..."
        } else {
            ""
        };
        write!(f, "{} {{{}{more}}}", self.ty, first.join(", "))
    }
}
