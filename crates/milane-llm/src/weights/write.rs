//! Writes a safetensors file one tensor at a time.

use std::io::Write;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::{Dtype, Stored};
use crate::error::{At, Error, Result};
use crate::files;

/// A tensor's line in a file's header.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Its name.
    pub name: String,
    /// The type that it is stored in.
    pub dtype: Dtype,
    /// Its dimensions.
    pub shape: Vec<usize>,
}

impl Entry {
    /// The bytes that its numbers take.
    pub(crate) fn size(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }
}

/// Writes `entries` to a safetensors file, asking `fetch` for each by its index, so that only one
/// is in memory at a time. A tensor of another type is converted. The file appears whole and
/// synced, or not at all.
pub fn write(
    path: &Path,
    entries: &[Entry],
    metadata: &[(&str, String)],
    mut fetch: impl FnMut(usize) -> Result<Stored>,
) -> Result<()> {
    write_streamed(path, entries, metadata, |index, out| {
        let (Entry { name, dtype, shape }, tensor) = (&entries[index], fetch(index)?);
        if tensor.shape != *shape {
            let cause = format!("{name} has shape {:?}, not {shape:?}", tensor.shape);
            return Err(Error::file(path, cause));
        }
        out.write_all(&tensor.convert(*dtype).bytes).at(path)?;
        tensor.release();
        Ok(())
    })
}

/// [`write`], where `put` writes each entry's bytes itself, with no copy.
pub(crate) fn write_streamed(
    path: &Path,
    entries: &[Entry],
    metadata: &[(&str, String)],
    mut put: impl FnMut(usize, &mut dyn Write) -> Result<()>,
) -> Result<()> {
    let header = header(entries, metadata);
    files::write_atomic(path, |out| {
        out.write_all(&(header.len() as u64).to_le_bytes())
            .at(path)?;
        out.write_all(&header).at(path)?;
        (0..entries.len()).try_for_each(|index| put(index, out))
    })
}

fn header(entries: &[Entry], metadata: &[(&str, String)]) -> Vec<u8> {
    // transformers refuses a file that does not say which framework's layout it has.
    let mut notes = json!({"format": "pt"});
    for (key, value) in metadata {
        notes[*key] = value.as_str().into();
    }
    let mut header = Map::from_iter([("__metadata__".to_owned(), notes)]);
    let mut start = 0;
    for entry in entries {
        let dtype = match entry.dtype {
            Dtype::F32 => safetensors::Dtype::F32,
            Dtype::F16 => safetensors::Dtype::F16,
            Dtype::Bf16 => safetensors::Dtype::BF16,
        };
        let end = start + entry.size();
        let info = json!({"dtype": dtype, "shape": entry.shape, "data_offsets": [start, end]});
        header.insert(entry.name.clone(), info);
        start = end;
    }
    // Spaces put the first tensor on a cache line.
    let mut bytes = Value::Object(header).to_string().into_bytes();
    bytes.resize((bytes.len() + 8).next_multiple_of(64) - 8, b' ');
    bytes
}
