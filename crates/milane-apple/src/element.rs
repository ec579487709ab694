//! The kernels' names for a graph's types.

use milane_graph::DataType;
use milane_kernels::Element;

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
