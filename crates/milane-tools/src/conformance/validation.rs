//! Validation cases: one builder call, and the types or the error that it must give.

use milane::{Array, Builder, DataType, Error, Operand, Type};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::Status;
use super::tensor::Descriptor;
use crate::webnn::{Arguments, Refusal, Result, call, typed};

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Validation {
    pub op: String,
    arguments: Vec<Map<String, Value>>,
    /// Absent where the call must be refused.
    outputs: Option<Vec<Descriptor>>,
    #[serde(default)]
    label_in_message: bool,
    #[serde(default)]
    assumes: Limits,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Limits {
    max_tensor_byte_length: Option<usize>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Placeholder {
    operand: Descriptor,
    #[serde(default)]
    other_builder: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Buffer {
    #[serde(rename = "type")]
    class: String,
    byte_length: usize,
}

impl Validation {
    pub fn check(&self) -> Status {
        let limit = self.assumes.max_tensor_byte_length.unwrap_or(usize::MAX);
        let builders = [Builder::new().with_max_tensor_bytes(limit), Builder::new()];
        let resolve = |value: &Value| {
            let Placeholder {
                operand,
                other_builder,
            } = typed("an operand", value)?;
            let builder = &builders[usize::from(other_builder)];
            let name = builder.graph().inputs().len().to_string();
            Ok(builder.input(&name, operand.ty())?)
        };
        let with = Arguments {
            list: &self.arguments,
            resolve: &resolve,
        };
        let label = format!(
            "[{}]",
            with.raw("label")
                .and_then(Value::as_str)
                .unwrap_or_default()
        );
        match (self.call(&builders[0], &with), &self.outputs) {
            (Ok(results), Some(expected)) => {
                let expected: Vec<Type> = expected.iter().map(Descriptor::ty).collect();
                let actual: Vec<Type> = results.iter().map(|result| result.ty()).collect();
                if actual == expected {
                    return Status::Passed;
                }
                Status::Failed(format!("it gives {actual:?}, not {expected:?}"))
            }
            (Ok(results), None) => {
                Status::Failed(format!("it gives {results:?}, not a type error"))
            }
            (Err(Refusal::Builder(Error::Type(message))), None) => {
                if self.label_in_message && !message.contains(&label) {
                    return Status::Failed(format!("{label} is not in the message: {message}"));
                }
                Status::Passed
            }
            (Err(refusal @ Refusal::IllTyped(_)), None) => Status::Skipped(refusal.to_string()),
            (Err(refusal), _) => Status::Failed(refusal.to_string()),
        }
    }

    fn call<'b>(&self, builder: &'b Builder, with: &Arguments<'_, 'b>) -> Result<Vec<Operand<'b>>> {
        let descriptor = || {
            with.required("descriptor")
                .map(|descriptor: Descriptor| descriptor.ty())
        };
        Ok(vec![match (&self.op[..], with.raw("buffer")) {
            ("input", _) => builder.input(&with.required::<String>("name")?, descriptor()?)?,
            ("constant", Some(buffer)) => {
                builder.constant(array(descriptor()?, typed("buffer", &buffer["buffer"])?)?)?
            }
            ("constant", None) => {
                let dtype = with.required("dataType")?;
                builder.scalar(dtype, with.number("value", dtype, 0.0)?)?
            }
            (name, _) => return call(builder, name, with),
        }])
    }
}

/// An array from bytes. Any other class of buffer gives an array its own element type.
fn array(ty: Type, Buffer { class, byte_length }: Buffer) -> Result<Array> {
    let own = match ty.dtype {
        DataType::F32 => "Float32Array",
        DataType::F16 if class == "Uint16Array" => &class,
        DataType::F16 => "Float16Array",
        DataType::I64 => "BigInt64Array",
        DataType::U64 => "BigUint64Array",
        DataType::I32 => "Int32Array",
        DataType::U32 => "Uint32Array",
        DataType::I8 => "Int8Array",
        _ => "Uint8Array",
    };
    if ![own, "Uint8Array", "ArrayBuffer", "SharedArrayBuffer"].contains(&&class[..]) {
        return Err(Refusal::IllTyped(format!(
            "{class} does not hold {}",
            ty.dtype
        )));
    }
    let bytes = Array::filled_by(Type::new(DataType::U8, [byte_length]), |_| Ok(()))?;
    Ok(Array::from_bytes(ty, bytes.bytes().clone())?)
}
