//! Weight files, in version 2 of Core ML's blob storage.
//!
//! A 64-byte header holds the count and the version. Each tensor then has a 64-byte record, aligned
//! to 64 bytes, followed by its dense data. Programs refer to the record.

use bytes::Bytes;

use crate::{DType, Tensor};

/// The size and alignment of the header and of each record.
pub const RECORD_LEN: usize = 64;
/// The storage version in the header.
pub const VERSION: u32 = 2;
/// The first field of each record.
pub const SENTINEL: u32 = 0xDEAD_BEEF;
/// What a program puts before the name of a weight file.
pub const PATH_PREFIX: &str = "@model_path/weights/";

/// The code of `dtype` in a record. A bool cannot be stored.
pub fn type_code(dtype: DType) -> Option<u32> {
    match dtype {
        DType::F16 => Some(1),
        DType::F32 => Some(2),
        DType::U8 => Some(3),
        DType::I8 => Some(4),
        DType::I4 => Some(8),
        DType::U4 => Some(11),
        DType::I32 => Some(14),
        DType::Bool => None,
    }
}

/// Writes one weight file.
#[derive(Debug)]
pub struct Writer {
    file: Vec<u8>,
    count: u32,
}

impl Default for Writer {
    fn default() -> Self {
        Self {
            file: vec![0; RECORD_LEN],
            count: 0,
        }
    }
}

impl Writer {
    /// Appends `tensor` and returns its record's offset, or `None` if its type cannot be stored.
    pub fn push(&mut self, tensor: &Tensor) -> Option<u64> {
        let (ty, data) = (tensor.ty(), tensor.bytes());
        let code = type_code(ty.dtype)?;
        let offset = self.file.len().next_multiple_of(RECORD_LEN);
        self.file.resize(offset, 0);
        self.file
            .extend([SENTINEL, code].map(u32::to_le_bytes).as_flattened());
        let unused_bits = data.len() * 8 - ty.elements() * ty.dtype.bits();
        for field in [data.len(), offset + RECORD_LEN, unused_bits] {
            self.file.extend((field as u64).to_le_bytes());
        }
        self.file.resize(offset + RECORD_LEN, 0);
        self.file.extend_from_slice(data);
        self.count += 1;
        Some(offset as u64)
    }

    /// The whole file.
    pub fn finish(mut self) -> Bytes {
        self.file[..8].copy_from_slice([self.count, VERSION].map(u32::to_le_bytes).as_flattened());
        self.file.into()
    }
}
