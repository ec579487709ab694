//! Reading a package's `model.mlmodel`.

use milane_mil::listing::{Binding, Declared, Listing, Statement};
use milane_mil::package::proto;
use milane_mil::{DType, Literal, Tensor, Type};
use prost::Message;

use super::{MAX_RANK, Weights, check_size};
use crate::{Result, require};

/// A function, and what the model's description says of its ports.
pub(crate) struct Described {
    pub listing: Listing,
    pub inputs: Vec<Feature>,
    pub outputs: Vec<Feature>,
    pub states: Vec<Feature>,
}

pub(crate) struct Feature {
    pub name: String,
    pub dtype: DType,
    /// The shapes that it may have, the default first. None for a flexible output.
    pub shapes: Vec<Vec<usize>>,
}

/// The functions of a model, the default first.
pub(crate) fn parse(bytes: &[u8], weights: &Weights) -> Result<Vec<Described>> {
    check_size("model.mlmodel", bytes.len())?;
    let model = proto::Model::decode(bytes).map_err(|error| error.to_string())?;
    let version = model.specification_version;
    require!(
        version == proto::SPECIFICATION,
        "specification version {version} is not simulated"
    );
    let program = model.ml_program.filter(|program| program.version == 1);
    let functions = program.ok_or("it is not a version 1 ML Program")?.functions;
    let descriptions = descriptions(model.description.unwrap_or_default())?;
    let mut described: Vec<_> = descriptions.iter().map(|each| &each.name).collect();
    described.sort();
    require!(
        described.iter().copied().eq(functions.keys()),
        "the description lists the functions {described:?}, and the program others"
    );
    let features = |list: &[proto::FeatureDescription], is_state| -> Result<Vec<_>> {
        let parse = |given: &proto::FeatureDescription| {
            feature(given, is_state).map_err(|why| format!("feature {:?}: {why}", given.name))
        };
        list.iter().map(parse).collect()
    };
    let describe = |each: &proto::FunctionDescription| {
        Ok(Described {
            listing: listing(&each.name, &functions[&each.name], weights)?,
            inputs: features(&each.input, false)?,
            outputs: features(&each.output, false)?,
            states: features(&each.state, true)?,
        })
    };
    descriptions.iter().map(describe).collect()
}

fn descriptions(model: proto::ModelDescription) -> Result<Vec<proto::FunctionDescription>> {
    let proto::ModelDescription {
        input,
        output,
        state,
        mut functions,
        default_function_name,
    } = model;
    if functions.is_empty() {
        return Ok(vec![proto::FunctionDescription {
            name: "main".into(),
            input,
            output,
            state,
        }]);
    }
    require!(
        input.is_empty() && output.is_empty() && state.is_empty(),
        "features are listed both for each function and for the model"
    );
    let default = functions
        .iter()
        .position(|each| each.name == default_function_name);
    functions.swap(0, default.ok_or("the default function does not exist")?);
    Ok(functions)
}

fn feature(given: &proto::FeatureDescription, is_state: bool) -> Result<Feature> {
    let array = given.r#type.as_ref().and_then(|ty| match is_state {
        true => ty.state_type.as_ref()?.array_type.as_ref(),
        false => ty.multi_array_type.as_ref(),
    });
    let array = array.ok_or("it is not the kind of feature that its list holds")?;
    let listed = array.enumerated_shapes.iter().flat_map(|list| &list.shapes);
    let listed: Vec<_> = listed.map(|entry| &entry.shape).collect();
    require!(listed.len() <= 128, "it enumerates more than 128 shapes");
    require!(
        listed.is_empty() || listed.contains(&&array.shape),
        "its default shape is not among its shapes"
    );
    let shape = |shape: &Vec<i64>| {
        let extents = shape.iter().map(|&extent| usize::try_from(extent));
        extents
            .collect::<Result<_, _>>()
            .map_err(|_| format!("{shape:?} is no shape"))
    };
    let shapes = Some(&array.shape)
        .filter(|shape| !shape.is_empty())
        .into_iter()
        .chain(listed);
    Ok(Feature {
        name: given.name.clone(),
        dtype: decode(&proto::ARRAY_TYPES, array.data_type)?,
        shapes: shapes.map(shape).collect::<Result<_>>()?,
    })
}

fn decode(table: &[(DType, i32)], code: i32) -> Result<DType> {
    let entry = table.iter().find(|entry| entry.1 == code);
    Ok(entry
        .ok_or_else(|| format!("data type {code} is not allowed here"))?
        .0)
}

fn listing(name: &str, function: &proto::Function, weights: &Weights) -> Result<Listing> {
    let opset = &function.opset;
    require!(opset == proto::OPSET, "opset {opset:?} is not simulated");
    let block = function.block_specializations.get(opset);
    let block = block.ok_or_else(|| format!("{name:?} has no block for its opset"))?;
    let input = |input: &proto::NamedValueType| Ok((input.name.clone(), declared(&input.r#type)?));
    let operation = |(index, operation): (usize, &proto::Operation)| {
        statement(operation, weights)
            .map_err(|why| format!("op {index}, {:?}: {why}", operation.r#type))
    };
    Ok(Listing {
        name: name.into(),
        inputs: function.inputs.iter().map(input).collect::<Result<_>>()?,
        statements: block
            .operations
            .iter()
            .enumerate()
            .map(operation)
            .collect::<Result<_>>()?,
        outputs: block.outputs.clone(),
    })
}

fn statement(operation: &proto::Operation, weights: &Weights) -> Result<Statement> {
    require!(
        operation.outputs.len() <= 1,
        "ops with several results are not simulated"
    );
    let result = operation.outputs.first();
    let binding = |binding: &proto::Binding| match (&binding.name, &binding.value) {
        (Some(name), None) => Ok(Binding::Name(name.clone())),
        (None, Some(value)) => literal(value, weights).map(Binding::Literal),
        _ => Err("an argument binds either a name or a value".into()),
    };
    let arguments = operation.inputs.iter().map(|(key, argument)| {
        Ok((
            key.clone(),
            argument
                .arguments
                .iter()
                .map(binding)
                .collect::<Result<_>>()?,
        ))
    });
    let attributes = operation
        .attributes
        .iter()
        .filter(|(key, _)| *key != "name");
    let attributes = attributes.map(|(key, value)| Ok((key.clone(), literal(value, weights)?)));
    Ok(Statement {
        name: result.map(|result| result.name.clone()).unwrap_or_default(),
        ty: result.map(|result| declared(&result.r#type)).transpose()?,
        op: operation.r#type.clone(),
        arguments: arguments.collect::<Result<_>>()?,
        attributes: attributes.collect::<Result<_>>()?,
    })
}

fn declared(ty: &Option<proto::ValueType>) -> Result<Declared> {
    let tensor = match ty.as_ref().map(|ty| (&ty.tensor_type, &ty.state_type)) {
        Some((Some(tensor), None)) => tensor,
        Some((None, Some(state))) => {
            return fixed(declared(&state.wrapped_type)?).map(Declared::State);
        }
        _ => return Err("a type is neither a tensor nor a state".into()),
    };
    let (rank, count) = (tensor.rank, tensor.dimensions.len());
    require!(
        rank == count as i64,
        "a type of rank {rank} has {count} dimensions"
    );
    require!(count <= MAX_RANK, "a tensor has more than {MAX_RANK} axes");
    if tensor.data_type == proto::STRING && rank == 0 {
        return Ok(Declared::String);
    }
    let extent = |dimension: &proto::Dimension| match (&dimension.constant, &dimension.unknown) {
        (Some(constant), None) => Ok(Some(constant.size.try_into().unwrap_or(usize::MAX))),
        (None, Some(unknown)) if !unknown.variadic => Ok(None),
        _ => Err("a dimension is neither fixed nor unknown".to_owned()),
    };
    let extents = tensor
        .dimensions
        .iter()
        .map(extent)
        .collect::<Result<_>>()?;
    Ok(Declared::Tensor(
        decode(&proto::DATA_TYPES, tensor.data_type)?,
        extents,
    ))
}

fn fixed(declared: Declared) -> Result<Type> {
    let ty = match &declared {
        Declared::Tensor(dtype, extents) => {
            let shape: Option<Vec<_>> = extents.iter().copied().collect();
            shape.map(|shape| Type::new(*dtype, shape))
        }
        _ => None,
    };
    ty.ok_or_else(|| format!("{declared} is not a tensor of fixed shape"))
}

fn literal(value: &proto::Value, weights: &Weights) -> Result<Literal> {
    let immediate = value
        .immediate_value
        .as_ref()
        .and_then(|value| value.tensor.as_ref());
    match (declared(&value.r#type)?, immediate, &value.blob_file_value) {
        (Declared::String, Some(inline), None) => {
            match inline.strings.as_ref().map(|list| &list.values[..]) {
                Some([text]) => Ok(Literal::String(text.clone())),
                _ => Err("a string value must hold one string".into()),
            }
        }
        (ty, Some(inline), None) => tensor(fixed(ty)?, inline).map(Literal::Tensor),
        (ty, None, Some(blob)) => weights
            .tensor(&blob.file_name, blob.offset, fixed(ty)?)
            .map(Literal::Tensor),
        _ => Err("a value is either inline or in a weight file".into()),
    }
}

/// Each element type has one field that may hold it.
fn tensor(ty: Type, inline: &proto::TensorValue) -> Result<Tensor> {
    let bytes: Option<Vec<u8>> = match ty.dtype {
        DType::F32 => inline
            .floats
            .as_ref()
            .map(|list| bytemuck::cast_slice(&list.values).into()),
        DType::I32 => inline
            .ints
            .as_ref()
            .map(|list| bytemuck::cast_slice(&list.values).into()),
        DType::Bool => inline
            .bools
            .as_ref()
            .map(|list| bytemuck::cast_slice(&list.values).into()),
        _ => inline.bytes.as_ref().map(|list| list.values.clone()),
    };
    let bytes = bytes.ok_or_else(|| format!("an inline {ty} is stored in the wrong field"))?;
    Tensor::new(ty, bytes).map_err(|error| error.to_string())
}
