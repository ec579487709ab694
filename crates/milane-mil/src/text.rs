//! MIL text, the form that the Neural Engine's compiler reads.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fmt, fs, io};

use bytes::Bytes;

use crate::listing::{Binding, Declared, Listing, Statement};
use crate::{DType, Literal, Program, Tensor, blob, content_hash};

/// The version and build information that programs known to run on macOS 15 and later carry.
const HEADER: &str = concat!(
    "program(1.3)\n",
    "[buildInfo = dict<string, string>({",
    r#"{"coremlc-component-MIL", "3510.2.1"}, {"coremlc-version", "3505.4.1"}, "#,
    r#"{"coremltools-component-milinternal", ""}, {"coremltools-version", "9.0"}"#,
    "})]\n",
);

/// A program as MIL text with its weight files.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Text {
    /// The content of `model.mil`.
    pub source: String,
    /// The files under `weights/`, by name. [`Program::to_text`] puts one tensor in each and names
    /// it by its content, so the source alone identifies the program.
    pub weights: BTreeMap<String, Bytes>,
}

impl Text {
    /// Writes `model.mil` and `weights/` into `directory`, which is created if need be.
    pub fn write(&self, directory: &Path) -> io::Result<()> {
        let weights = directory.join("weights");
        fs::create_dir_all(&weights)?;
        for (name, bytes) in &self.weights {
            fs::write(weights.join(name), bytes)?;
        }
        fs::write(directory.join("model.mil"), &self.source)
    }
}

impl Program {
    /// Prints the program.
    pub fn to_text(&self) -> Text {
        let mut text = Text {
            source: format!("{HEADER}{{\n"),
            weights: BTreeMap::new(),
        };
        for function in self.functions() {
            text.print_function(&function.into());
        }
        text.source += "}\n";
        text
    }
}

impl Text {
    fn print_function(&mut self, listing: &Listing) {
        let inputs = join(
            listing
                .inputs
                .iter()
                .map(|(name, ty)| format!("{ty} {name}")),
        );
        self.source += &format!("    func {}<ios18>({inputs}) {{\n", listing.name);
        for statement in &listing.statements {
            self.print_statement(statement);
        }
        self.source += &format!("    }} -> ({});\n", listing.outputs.join(", "));
    }

    fn print_statement(&mut self, statement: &Statement) {
        let Statement {
            name,
            ty,
            op,
            arguments,
            attributes,
        } = statement;
        let result = ty
            .as_ref()
            .map(|ty| format!("{ty} {name} = "))
            .unwrap_or_default();
        let arguments = join(arguments.iter().map(|(key, bindings)| {
            let bound = join(bindings.iter().map(|binding| match binding {
                Binding::Name(name) => name.clone(),
                Binding::Literal(literal) => self.literal(literal),
            }));
            if key == "values" {
                format!("{key} = ({bound})")
            } else {
                format!("{key} = {bound}")
            }
        }));
        let mut attributes: BTreeMap<_, _> = attributes
            .iter()
            .map(|(key, value)| (key.as_str(), self.literal(value)))
            .collect();
        attributes.insert("name", format!("string(\"{name}\")"));
        let attributes = join(
            attributes
                .iter()
                .map(|(key, value)| format!("{key} = {value}")),
        );
        self.source += &format!("        {result}{op}({arguments})[{attributes}];\n");
    }

    fn literal(&mut self, literal: &Literal) -> String {
        match literal {
            Literal::String(text) => format!("string(\"{text}\")"),
            Literal::Tensor(tensor) => {
                let ty = tensor.ty();
                let is_inline = ty.rank() == 0 || (ty.dtype == DType::I32 && ty.elements() <= 16);
                let data = if is_inline { None } else { self.blob(tensor) };
                let data = data.unwrap_or_else(|| {
                    nested(
                        &ty.shape,
                        &mut tensor.values().map(|value| number(ty.dtype, value)),
                    )
                });
                format!("{ty}({data})")
            }
        }
    }

    /// One tensor to a file is the form reported to work on every chip.
    fn blob(&mut self, tensor: &Tensor) -> Option<String> {
        let mut writer = blob::Writer::default();
        let offset = writer.push(tensor)?;
        let file = writer.finish();
        let name = format!("w{}.bin", content_hash([&file[..]]));
        let path = format!("{}{name}", blob::PATH_PREFIX);
        self.weights.insert(name, file);
        Some(format!(
            "BLOBFILE(path = string(\"{path}\"), offset = uint64({offset}))"
        ))
    }
}

impl fmt::Display for Declared {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::String => f.write_str("string"),
            Self::State(ty) => write!(f, "state<{ty}>"),
            Self::Tensor(dtype, extents) if extents.is_empty() => write!(f, "{dtype}"),
            Self::Tensor(dtype, extents) => {
                let extents = extents
                    .iter()
                    .map(|extent| extent.map_or("?".into(), |n| n.to_string()));
                write!(f, "tensor<{dtype}, [{}]>", join(extents))
            }
        }
    }
}

fn join(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}

fn nested(shape: &[usize], items: &mut dyn Iterator<Item = String>) -> String {
    match shape.split_first() {
        None => items.next().unwrap_or_default(),
        Some((&extent, rest)) => format!("[{}]", join((0..extent).map(|_| nested(rest, items)))),
    }
}

fn number(dtype: DType, value: f64) -> String {
    match dtype {
        DType::Bool => (value != 0.0).to_string(),
        DType::F16 | DType::F32 => hexadecimal(value),
        _ => (value as i64).to_string(),
    }
}

/// C's `%a`, which is exact. Every fp16 and fp32 value is zero or a normal f64.
fn hexadecimal(value: f64) -> String {
    let sign = if value.is_sign_negative() { "-" } else { "" };
    match value.abs() {
        magnitude if magnitude.is_nan() => "nan".into(),
        f64::INFINITY => format!("{sign}inf"),
        0.0 => format!("{sign}0x0p+0"),
        magnitude => {
            let bits = magnitude.to_bits();
            let fraction = format!(".{:013x}", bits & ((1 << 52) - 1));
            let fraction = fraction.trim_end_matches('0').trim_end_matches('.');
            format!("{sign}0x1{fraction}p{:+}", (bits >> 52) as i64 - 1023)
        }
    }
}
