//! How a tensor stores its elements. This follows from the device, the type and the role alone.

use bytemuck::{cast_slice, cast_slice_mut};
use milane_graph::{DataType, Role, Type};
use milane_kernels::matmul::{Format, Precision, WeightLayout};
use milane_kernels::{Element, Floats, FloatsMut};

use crate::device::Device;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Form {
    /// Row-major, with no gaps.
    Dense(Element),
    /// A matrix packed for products.
    Staged(WeightLayout),
}

impl Form {
    pub fn of(device: &Device, ty: &Type, role: Role) -> Self {
        match (role, &ty.sizes()[..]) {
            (
                Role::Weight {
                    format,
                    transposed_too,
                },
                &[rows, columns],
            ) if ty.dtype.is_float() && ty.count() > 0 => {
                let (element, packed) = match format {
                    milane_graph::Format::F32 => (Some(Element::F32), Format::F32),
                    milane_graph::Format::F16 => (Some(Element::F16), Format::F32),
                    milane_graph::Format::Bf16 => (Some(Element::Bf16), Format::Bf16),
                    milane_graph::Format::Int8 => (None, Format::Int8),
                    milane_graph::Format::Int4 => (None, Format::Int4),
                };
                // With no backward pass, floats are multiplied as they lie, so a file's need no copy.
                match element.filter(|_| !transposed_too) {
                    Some(element) => Self::Dense(element),
                    None => Self::Staged(
                        device
                            .isa
                            .scope(|| WeightLayout::new(packed, rows, columns, transposed_too)),
                    ),
                }
            }
            (Role::Saved | Role::Cache, _)
                if ty.dtype == DataType::F32 && device.product_precision() == Precision::Bf16 =>
            {
                Self::Dense(Element::Bf16)
            }
            _ => Self::Dense(element(ty.dtype)),
        }
    }

    /// The size of a tensor of `count` elements.
    pub fn bytes(self, count: usize) -> usize {
        match self {
            Self::Dense(element) => element.bytes(count),
            Self::Staged(layout) => layout.bytes(),
        }
    }
}

/// `bytes` as the floats that they hold.
pub(crate) fn floats(element: Element, bytes: &[u8]) -> Floats<'_> {
    match element {
        Element::F32 => Floats::F32(cast_slice(bytes)),
        Element::Bf16 => Floats::Bf16(cast_slice(bytes)),
        Element::F16 => Floats::F16(cast_slice(bytes)),
        _ => unreachable!("{element:?} is not one of a graph's float types"),
    }
}

/// [`floats`], for writing.
pub(crate) fn floats_mut(element: Element, bytes: &mut [u8]) -> FloatsMut<'_> {
    match element {
        Element::F32 => FloatsMut::F32(cast_slice_mut(bytes)),
        Element::Bf16 => FloatsMut::Bf16(cast_slice_mut(bytes)),
        Element::F16 => FloatsMut::F16(cast_slice_mut(bytes)),
        _ => unreachable!("{element:?} is not one of a graph's float types"),
    }
}

/// The kernels' name for a graph's data type.
pub(crate) fn element(dtype: DataType) -> Element {
    match dtype {
        DataType::F32 => Element::F32,
        DataType::F16 => Element::F16,
        DataType::Bf16 => Element::Bf16,
        DataType::I64 => Element::I64,
        DataType::U64 => Element::U64,
        DataType::I32 => Element::I32,
        DataType::U32 => Element::U32,
        DataType::I8 => Element::I8,
        DataType::U8 => Element::U8,
        DataType::I4 => Element::I4,
        DataType::U4 => Element::U4,
    }
}
