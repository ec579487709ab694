//! Listings as protobuf messages, with their large constants moved to the weight file.

use std::collections::HashMap;

use bytes::Bytes;

use super::{WEIGHTS_NAME, proto};
use crate::listing::{Binding, Declared, Listing, Statement};
use crate::{DType, Literal, Tensor, blob, content_hash};

/// Core ML compiles large inline values very slowly. coremltools draws the line here too.
const LEAST_BLOB_ELEMENTS: usize = 10;

pub(super) fn program(listings: &[Listing]) -> (proto::Program, Bytes) {
    let mut encoder = Encoder::default();
    let functions = listings
        .iter()
        .map(|f| (f.name.clone(), encoder.function(f)))
        .collect();
    (
        proto::Program {
            version: 1,
            functions,
        },
        encoder.weights.finish(),
    )
}

#[derive(Default)]
struct Encoder {
    weights: blob::Writer,
    /// Record offsets, by element type, element count and content.
    records: HashMap<(DType, usize, String), u64>,
}

impl Encoder {
    fn function(&mut self, listing: &Listing) -> proto::Function {
        let block = proto::Block {
            outputs: listing.outputs.clone(),
            operations: listing
                .statements
                .iter()
                .map(|s| self.operation(s))
                .collect(),
        };
        proto::Function {
            inputs: listing
                .inputs
                .iter()
                .map(|(name, ty)| named_type(name, ty))
                .collect(),
            opset: proto::OPSET.into(),
            block_specializations: [(proto::OPSET.into(), block)].into(),
        }
    }

    fn operation(&mut self, statement: &Statement) -> proto::Operation {
        let Statement {
            name,
            ty,
            op,
            arguments,
            attributes,
        } = statement;
        let mut operation = proto::Operation {
            r#type: op.clone(),
            outputs: ty.iter().map(|ty| named_type(name, ty)).collect(),
            ..Default::default()
        };
        for (key, bindings) in arguments {
            let arguments = bindings
                .iter()
                .map(|binding| self.binding(binding))
                .collect();
            operation
                .inputs
                .insert(key.clone(), proto::Argument { arguments });
        }
        for (key, literal) in attributes
            .iter()
            .chain([&("name".into(), Literal::String(name.clone()))])
        {
            operation
                .attributes
                .insert(key.clone(), self.value(literal));
        }
        operation
    }

    fn binding(&mut self, binding: &Binding) -> proto::Binding {
        match binding {
            Binding::Name(name) => proto::Binding {
                name: Some(name.clone()),
                value: None,
            },
            Binding::Literal(literal) => proto::Binding {
                name: None,
                value: Some(self.value(literal)),
            },
        }
    }

    fn value(&mut self, literal: &Literal) -> proto::Value {
        let blob_file_value = match literal {
            Literal::Tensor(tensor) if tensor.ty().elements() >= LEAST_BLOB_ELEMENTS => {
                self.blob(tensor)
            }
            _ => None,
        };
        let inline = || proto::ImmediateValue {
            tensor: Some(immediate(literal)),
        };
        proto::Value {
            r#type: Some(value_type(&literal.into())),
            immediate_value: blob_file_value.is_none().then(inline),
            blob_file_value,
        }
    }

    fn blob(&mut self, tensor: &Tensor) -> Option<proto::BlobFileValue> {
        let key = (
            tensor.ty().dtype,
            tensor.ty().elements(),
            content_hash([&tensor.bytes()[..]]),
        );
        let offset = self
            .records
            .get(&key)
            .copied()
            .or_else(|| self.weights.push(tensor))?;
        self.records.insert(key, offset);
        Some(proto::BlobFileValue {
            file_name: format!("{}{WEIGHTS_NAME}", blob::PATH_PREFIX),
            offset,
        })
    }
}

fn immediate(literal: &Literal) -> proto::TensorValue {
    let mut value = proto::TensorValue::default();
    match literal {
        Literal::String(text) => {
            value.strings = Some(proto::RepeatedStrings {
                values: vec![text.clone()],
            })
        }
        Literal::Tensor(tensor) => {
            let all = tensor.values();
            match tensor.ty().dtype {
                DType::F32 => {
                    value.floats = Some(proto::RepeatedFloats {
                        values: all.map(|v| v as f32).collect(),
                    })
                }
                DType::I32 => {
                    value.ints = Some(proto::RepeatedInts {
                        values: all.map(|v| v as i32).collect(),
                    })
                }
                DType::Bool => {
                    value.bools = Some(proto::RepeatedBools {
                        values: all.map(|v| v != 0.0).collect(),
                    })
                }
                _ => {
                    value.bytes = Some(proto::RepeatedBytes {
                        values: tensor.bytes().to_vec(),
                    })
                }
            }
        }
    }
    value
}

fn named_type(name: &str, ty: &Declared) -> proto::NamedValueType {
    proto::NamedValueType {
        name: name.into(),
        r#type: Some(value_type(ty)),
    }
}

fn value_type(ty: &Declared) -> proto::ValueType {
    let (data_type, extents) = match ty {
        Declared::State(inner) => {
            let state = proto::StateType {
                wrapped_type: Some(value_type(&inner.into())),
            };
            return proto::ValueType {
                tensor_type: None,
                state_type: Some(state.into()),
            };
        }
        Declared::String => (proto::STRING, &[][..]),
        Declared::Tensor(dtype, extents) => {
            let entry = proto::DATA_TYPES.iter().find(|(known, _)| known == dtype);
            (
                entry.expect("the table lists every element type").1,
                &extents[..],
            )
        }
    };
    let dimension = |extent: &Option<usize>| proto::Dimension {
        constant: extent.map(|size| proto::ConstantDimension { size: size as u64 }),
        unknown: extent.is_none().then(Default::default),
    };
    let dimensions = extents.iter().map(dimension).collect();
    let tensor = proto::TensorType {
        data_type,
        rank: extents.len() as i64,
        dimensions,
    };
    proto::ValueType {
        tensor_type: Some(tensor),
        state_type: None,
    }
}
