//! Graph files: one safetensors file whose tensors are the constants, and whose metadata holds
//! the nodes and ports as versioned JSON. So a graph is saved in one atomic step.

use std::collections::HashMap;
use std::fmt::Display;
use std::io::Write;
use std::path::Path;

use bytes::Bytes;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};

use crate::error::require;
use crate::{Array, Builder, Error, Graph, Op, Operand, Port, Result, Type, Value};

const VERSION: u32 = 1;
const VERSION_KEY: &str = "milane.version";
const GRAPH_KEY: &str = "milane.graph";
/// The longest header that safetensors reads.
const MAX_HEADER_BYTES: usize = 100_000_000;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    /// Values are numbered in the order that the nodes make them.
    nodes: Vec<Entry>,
    inputs: Vec<Port>,
    states: Vec<Port>,
    outputs: Vec<Port>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    op: Stored,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    inputs: Vec<Option<Value>>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    label: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Stored {
    /// Its bytes are the tensor named after the node's position.
    Constant(Type),
    #[serde(untagged)]
    Other(Op),
}

/// A file's bytes, mapped into memory. They are read from disk when first used.
#[allow(unsafe_code)]
pub fn map_file(path: &Path) -> std::io::Result<Bytes> {
    // Asked first, since opening a named pipe would wait for a writer.
    if !path.metadata()?.is_file() {
        return Err(std::io::Error::other("this is not a file"));
    }
    let file = std::fs::File::open(path)?;
    // SAFETY: the map is read-only. milane replaces files by renaming and never writes in place;
    // as with every mapped model file, other programs must not rewrite it while it is in use.
    Ok(Bytes::from_owner(unsafe { memmap2::Mmap::map(&file) }?))
}

impl Error {
    /// An error in the file at `path`.
    pub fn in_file(path: &Path, cause: impl Display) -> Self {
        Self::File {
            path: path.to_owned(),
            cause: cause.to_string(),
        }
    }
}

impl Graph {
    /// Writes the graph to `path`, replacing any file there only once the new one is whole.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        self.write(path)
            .map_err(|cause| Error::in_file(path, cause))
    }

    fn write(&self, path: &Path) -> Result<(), Box<dyn std::error::Error>> {
        let graph = self.live_part(self.outputs.clone());
        let mut constants: Vec<_> = graph
            .nodes
            .iter()
            .enumerate()
            .filter_map(|(id, node)| Some((id, graph.constant(node.output())?)))
            .collect();
        // Widest first, so that each is aligned when the file is mapped.
        constants.sort_by_key(|(_, data)| std::cmp::Reverse(data.dtype().bits()));
        let mut end = 0;
        let tensors = constants.iter().map(|(id, data)| {
            let (start, len) = (end, data.bytes().len());
            end += len;
            (
                id.to_string(),
                TensorInfo {
                    dtype: Dtype::U8,
                    shape: vec![len],
                    data_offsets: (start, end),
                },
            )
        });
        // The library keeps metadata in a hash map, whose order would differ from save to save.
        let mut header = serde_json::to_value(Metadata::new(None, tensors.collect())?)?;
        header["__metadata__"] = serde_json::json!({
            VERSION_KEY: VERSION.to_string(),
            GRAPH_KEY: serde_json::to_string(&graph.document())?,
        });
        let mut header = serde_json::to_vec(&header)?;
        header.resize(header.len().next_multiple_of(8), b' ');
        if header.len() > MAX_HEADER_BYTES {
            return Err(
                format!("the nodes take more than {MAX_HEADER_BYTES} bytes as text").into(),
            );
        }
        let mut file = atomic_write_file::AtomicWriteFile::open(path)?;
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        constants
            .iter()
            .try_for_each(|(_, data)| file.write_all(data.bytes()))?;
        Ok(file.commit()?)
    }

    fn document(&self) -> Document {
        let nodes = self.nodes.iter().map(|node| Entry {
            op: match &node.op {
                Op::Constant(data) => Stored::Constant(data.0.ty().clone()),
                op => Stored::Other(op.clone()),
            },
            inputs: node.slots.clone(),
            label: node.label.to_string(),
        });
        Document {
            nodes: nodes.collect(),
            inputs: self.inputs.clone(),
            states: self.states.clone(),
            outputs: self.outputs.clone(),
        }
    }

    /// Reads a graph that [`Self::save`] wrote, and validates every node. Constants stay mapped.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let bytes = map_file(path).map_err(|cause| Error::in_file(path, cause))?;
        read(&bytes).map_err(|cause| Error::in_file(path, cause))
    }
}

fn read(bytes: &Bytes) -> Result<Graph> {
    let malformed =
        |cause: &dyn Display| Error::Type(format!("this is not a whole milane graph: {cause}"));
    let (header_len, metadata) =
        SafeTensors::read_metadata(bytes).map_err(|cause| malformed(&cause))?;
    let text = |key| {
        metadata
            .metadata()
            .as_ref()
            .and_then(|text| text.get(key))
            .ok_or_else(|| malformed(&format!("it has no {key}")))
    };
    let version: u32 = text(VERSION_KEY)?
        .parse()
        .map_err(|cause| malformed(&cause))?;
    require!(
        version <= VERSION,
        "its format is version {version}, but this milane reads up to {VERSION}; upgrade milane"
    );
    let document: Document =
        serde_json::from_str(text(GRAPH_KEY)?).map_err(|cause| malformed(&cause))?;
    let data = |id: usize| {
        let (start, end) = metadata
            .info(&id.to_string())
            .ok_or_else(|| malformed(&"a constant has no data"))?
            .data_offsets;
        Ok(bytes.slice(8 + header_len..).slice(start..end))
    };
    document.build(data)
}

impl Document {
    fn build(&self, data: impl Fn(usize) -> Result<Bytes>) -> Result<Graph> {
        let builder = Builder::allowing_empty_tensors();
        let ports: HashMap<_, _> = self
            .inputs
            .iter()
            .chain(&self.states)
            .map(|port| (port.value, port))
            .collect();
        let mut values: Vec<Operand<'_>> = Vec::new();
        for (id, entry) in self.nodes.iter().enumerate() {
            let port = || {
                ports
                    .get(&Value(values.len()))
                    .ok_or_else(|| Error::Type("its port is missing".into()))
            };
            let results = builder.labeled(&entry.label, || match &entry.op {
                Stored::Constant(ty) => Ok(vec![
                    builder.constant(Array::from_bytes(ty.clone(), data(id)?)?)?,
                ]),
                Stored::Other(Op::Input(input)) => Ok(vec![builder.input_as(
                    &port()?.name,
                    input.0.clone(),
                    port()?.role,
                )?]),
                Stored::Other(Op::State(state)) => Ok(vec![builder.state(
                    &port()?.name,
                    state.0.clone(),
                    port()?.role,
                )?]),
                Stored::Other(op) => {
                    let slots = entry
                        .inputs
                        .iter()
                        .map(|slot| slot.map(|value| earlier(&values, value)).transpose());
                    builder.op(op.clone(), &slots.collect::<Result<Vec<_>>>()?)
                }
            });
            values.extend(results.map_err(|cause| Error::Type(format!("node {id}: {cause}")))?);
        }
        let outputs = self
            .outputs
            .iter()
            .map(|port| Ok((&port.name, earlier(&values, port.value)?, port.role)));
        builder.build_as(outputs.collect::<Result<Vec<_>>>()?)
    }
}

fn earlier<'b>(values: &[Operand<'b>], value: Value) -> Result<Operand<'b>> {
    let missing = || {
        Error::Type(format!(
            "no earlier node makes value {}: the graph has a cycle or a gap",
            value.0
        ))
    };
    values.get(value.0).copied().ok_or_else(missing)
}
