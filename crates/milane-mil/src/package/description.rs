//! The description of a model's ports, which Core ML keeps beside the program.

use super::proto::{self, ArrayFeatureType, FeatureDescription, FeatureType, FunctionDescription};
use crate::error::require;
use crate::{DType, Function, Port, Result};

/// A lone `main` is described at the top level, and anything else function by function.
pub(super) fn model(functions: Vec<FunctionDescription>) -> proto::ModelDescription {
    match &functions[..] {
        [only] if only.name == "main" => {
            let FunctionDescription {
                input,
                output,
                state,
                ..
            } = only.clone();
            proto::ModelDescription {
                input,
                output,
                state,
                ..Default::default()
            }
        }
        _ => proto::ModelDescription {
            default_function_name: functions[0].name.clone(),
            functions,
            ..Default::default()
        },
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Input,
    Output,
    State,
}

/// Describes one function, given at each of its sizes.
pub(super) fn describe(sizes: &[Function]) -> Result<FunctionDescription> {
    let features = |kind, ports_of: fn(&Function) -> Vec<Port<'_>>| {
        let ports: Vec<_> = sizes.iter().map(ports_of).collect();
        let at_each_size = |index: usize| ports.iter().map(|all| all[index]).collect::<Vec<_>>();
        (0..ports[0].len())
            .map(|index| feature(kind, &at_each_size(index)))
            .collect::<Result<_>>()
    };
    Ok(FunctionDescription {
        name: sizes[0].name().into(),
        input: features(Kind::Input, Function::inputs)?,
        output: features(Kind::Output, Function::outputs)?,
        state: features(Kind::State, Function::states)?,
    })
}

fn feature(kind: Kind, sizes: &[Port]) -> Result<FeatureDescription> {
    let Port { name, ty, .. } = sizes[0];
    let code = proto::ARRAY_TYPES
        .iter()
        .find(|(dtype, _)| *dtype == ty.dtype);
    let Some(&(_, data_type)) = code.filter(|_| (1..=5).contains(&ty.rank())) else {
        return Err(format!(
            "port '{name}' is {ty}; Core ML takes fp16, fp32 and int32 of rank 1 to 5"
        )
        .into());
    };
    let is_flexible = sizes.iter().any(|port| port.ty != ty);
    let shape = |port: &Port| port.ty.shape.iter().map(|&extent| extent as i64).collect();
    let mut array = ArrayFeatureType {
        shape: shape(&sizes[0]),
        data_type,
        enumerated_shapes: None,
    };
    match kind {
        Kind::State => require!(
            ty.dtype == DType::F16 && !is_flexible,
            "state '{name}' must be fp16 of one fixed shape"
        ),
        Kind::Input if is_flexible => {
            let shapes = sizes
                .iter()
                .map(|port| proto::Shape { shape: shape(port) })
                .collect();
            array.enumerated_shapes = Some(proto::EnumeratedShapes { shapes });
        }
        Kind::Output if is_flexible => array.shape.clear(),
        Kind::Input | Kind::Output => {}
    }
    let mut feature = FeatureType::default();
    match kind {
        Kind::State => {
            feature.state_type = Some(proto::StateFeatureType {
                array_type: Some(array),
            })
        }
        Kind::Input | Kind::Output => feature.multi_array_type = Some(array),
    }
    Ok(FeatureDescription {
        name: name.into(),
        r#type: Some(feature),
    })
}
