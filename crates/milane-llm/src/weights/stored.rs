//! One tensor as a file holds it.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use memmap2::Mmap;
use milane_kernels::Element;

/// The number types of weight files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum Dtype {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an f32.
    Bf16,
}

impl Dtype {
    /// Bytes in one number.
    pub fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }

    fn element(self) -> Element {
        match self {
            Self::F32 => Element::F32,
            Self::F16 => Element::F16,
            Self::Bf16 => Element::Bf16,
        }
    }

    /// PyTorch's name for it, as `config.json` states it.
    pub(crate) fn torch_name(self) -> &'static str {
        match self {
            Self::F32 => "float32",
            Self::F16 => "float16",
            Self::Bf16 => "bfloat16",
        }
    }
}

/// A row-major tensor in memory or in a mapped file. Cloning shares the bytes.
#[derive(Clone)]
pub struct Stored {
    /// The type of its numbers.
    pub dtype: Dtype,
    /// Its dimensions.
    pub shape: Vec<usize>,
    /// Its numbers, little-endian.
    pub bytes: Bytes,
    map: Option<Arc<Mmap>>,
}

/// Lets `Bytes` own a vector of numbers without a copy.
struct Numbers<T>(Vec<T>);

impl<T: bytemuck::Pod> AsRef<[u8]> for Numbers<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

struct SharedMap(Arc<Mmap>);

impl AsRef<[u8]> for SharedMap {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Stored {
    /// Wraps bytes that already have this type and shape.
    pub(crate) fn new(dtype: Dtype, shape: Vec<usize>, bytes: Bytes) -> Self {
        assert_eq!(bytes.len(), shape.iter().product::<usize>() * dtype.size());
        Self {
            dtype,
            shape,
            bytes,
            map: None,
        }
    }

    /// Wraps values, without a copy.
    pub fn from_f32(shape: Vec<usize>, values: Vec<f32>) -> Self {
        Self::new(Dtype::F32, shape, Bytes::from_owner(Numbers(values)))
    }

    pub(crate) fn mapped(
        dtype: Dtype,
        shape: Vec<usize>,
        map: &Arc<Mmap>,
        at: Range<usize>,
    ) -> Self {
        let bytes = Bytes::from_owner(SharedMap(map.clone())).slice(at);
        Self {
            map: Some(map.clone()),
            ..Self::new(dtype, shape, bytes)
        }
    }

    /// The same tensor at an address that suits its type, which a file need not give it.
    pub(super) fn aligned(self) -> Self {
        if self.bytes.as_ptr().addr().is_multiple_of(self.dtype.size()) {
            return self;
        }
        let words: Vec<u32> = bytemuck::pod_collect_to_vec(&self.bytes);
        let bytes = Bytes::from_owner(Numbers(words)).slice(..self.bytes.len());
        Self::new(self.dtype, self.shape, bytes)
    }

    /// How many numbers it holds.
    pub fn elements(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    /// Some of its numbers as a vector, without a copy.
    pub(crate) fn flat_slice(&self, range: Range<usize>) -> Self {
        let size = self.dtype.size();
        let bytes = self.bytes.slice(range.start * size..range.end * size);
        Self {
            map: self.map.clone(),
            ..Self::new(self.dtype, vec![range.len()], bytes)
        }
    }

    /// A copy of its numbers.
    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.elements()];
        self.convert_into(Dtype::F32, bytemuck::cast_slice_mut(&mut values));
        values
    }

    /// The same tensor in another type, rounded to nearest.
    pub fn convert(&self, dtype: Dtype) -> Self {
        if dtype == self.dtype {
            return self.clone();
        }
        let mut bytes = vec![0; self.elements() * dtype.size()];
        self.convert_into(dtype, &mut bytes);
        Self::new(dtype, self.shape.clone(), bytes.into()).aligned()
    }

    fn convert_into(&self, dtype: Dtype, bytes: &mut [u8]) {
        milane_kernels::convert(
            self.elements(),
            self.dtype.element(),
            &self.bytes,
            dtype.element(),
            bytes,
        );
    }

    /// A copy in which row `i` is this tensor's row `source(i)`. A vector's rows are its numbers.
    pub(crate) fn gather_rows(&self, source: impl Fn(usize) -> usize) -> Self {
        self.gather_runs(self.bytes.len() / self.shape[0], source)
    }

    /// A copy in which run `i` of `size` bytes is this tensor's run `source(i)`.
    pub(crate) fn gather_runs(&self, size: usize, source: impl Fn(usize) -> usize) -> Self {
        let mut bytes = Vec::with_capacity(self.bytes.len());
        for run in 0..self.bytes.len() / size {
            bytes.extend_from_slice(&self.bytes[source(run) * size..][..size]);
        }
        Self::new(self.dtype, self.shape.clone(), bytes.into()).aligned()
    }

    /// Stops counting a mapped tensor against the process's memory. It can still be read.
    pub(crate) fn release(&self) {
        if let Some(map) = &self.map {
            crate::files::release(map, &self.bytes);
        }
    }
}

impl fmt::Debug for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}{:?}", self.dtype, self.shape)
    }
}
