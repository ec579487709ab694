//! The container: typed metadata, then each tensor's name, shape, type and offset.

use super::quantize::BLOCK;
use crate::export::Storage;
use crate::weights::Dtype;

pub(super) const ALIGNMENT: usize = 32;
const VERSION: u32 = 3;

pub(super) enum Field {
    U32(u32),
    F32(f32),
    Bool(bool),
    Text(String),
    I32s(Vec<i32>),
    F32s(Vec<f32>),
    Texts(Vec<String>),
}

pub(super) struct TensorInfo {
    pub name: String,
    pub shape: Vec<usize>,
    pub storage: Storage,
}

impl TensorInfo {
    pub fn size(&self) -> usize {
        let elements: usize = self.shape.iter().product();
        match self.storage {
            Storage::Float(dtype) => elements * dtype.size(),
            Storage::Int8 => elements / BLOCK * (2 + BLOCK),
            Storage::Int4 => elements / BLOCK * (2 + BLOCK / 2),
        }
    }

    /// The `ggml_type`.
    fn type_code(&self) -> u32 {
        match self.storage {
            Storage::Float(Dtype::F32) => 0,
            Storage::Float(Dtype::F16) => 1,
            Storage::Int4 => 2,
            Storage::Int8 => 8,
            Storage::Float(Dtype::Bf16) => 30,
        }
    }
}

/// Everything before the first tensor.
pub(super) fn encode(metadata: &[(String, Field)], tensors: &[TensorInfo]) -> Vec<u8> {
    let mut out = Encoder(b"GGUF".to_vec());
    out.u32(VERSION).count(tensors.len()).count(metadata.len());
    for (key, field) in metadata {
        out.text(key).field(field);
    }
    let mut offset = 0;
    for tensor in tensors {
        out.text(&tensor.name).u32(tensor.shape.len() as u32);
        // ggml lists the fastest dimension first.
        for &size in tensor.shape.iter().rev() {
            out.count(size);
        }
        out.u32(tensor.type_code()).count(offset);
        offset += tensor.size().next_multiple_of(ALIGNMENT);
    }
    out.0.resize(out.0.len().next_multiple_of(ALIGNMENT), 0);
    out.0
}

struct Encoder(Vec<u8>);

impl Encoder {
    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn u32(&mut self, value: u32) -> &mut Self {
        self.bytes(&value.to_le_bytes())
    }

    fn count(&mut self, value: usize) -> &mut Self {
        self.bytes(&(value as u64).to_le_bytes())
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.count(text.len()).bytes(text.as_bytes())
    }

    fn field(&mut self, field: &Field) -> &mut Self {
        const U32: u32 = 4;
        const I32: u32 = 5;
        const F32: u32 = 6;
        const BOOL: u32 = 7;
        const TEXT: u32 = 8;
        const ARRAY: u32 = 9;
        match field {
            Field::U32(value) => self.u32(U32).u32(*value),
            Field::F32(value) => self.u32(F32).u32(value.to_bits()),
            Field::Bool(value) => self.u32(BOOL).bytes(&[u8::from(*value)]),
            Field::Text(text) => self.u32(TEXT).text(text),
            Field::I32s(items) => self
                .u32(ARRAY)
                .u32(I32)
                .count(items.len())
                .bytes(bytemuck::cast_slice(items)),
            Field::F32s(items) => self
                .u32(ARRAY)
                .u32(F32)
                .count(items.len())
                .bytes(bytemuck::cast_slice(items)),
            Field::Texts(items) => {
                let out = self.u32(ARRAY).u32(TEXT).count(items.len());
                items.iter().fold(out, |out, it| out.text(it))
            }
        }
    }
}
