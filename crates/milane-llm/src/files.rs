//! Bounded reads and atomic writes.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use atomic_write_file::AtomicWriteFile;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{At, Error, Result};

/// The largest settings file (`config.json` and its like) that is read.
const MAX_JSON_BYTES: u64 = 16 << 20;

/// Opens a regular file. A pipe or a device could block for ever, or never end.
pub(crate) fn open(path: &Path) -> Result<File> {
    if !fs::metadata(path).at(path)?.is_file() {
        return Err(Error::file(path, "not a regular file"));
    }
    File::open(path).at(path)
}

/// Reads a whole text file of at most `limit` bytes.
pub(crate) fn read_text(path: &Path, limit: u64) -> Result<String> {
    let mut file = open(path)?;
    let size = file.metadata().at(path)?.len();
    if size > limit {
        let cause = format!("has {size} bytes, and the limit for such a file is {limit}");
        return Err(Error::file(path, cause));
    }
    let mut text = String::new();
    file.read_to_string(&mut text).at(path)?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Reads a settings file.
pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path, MAX_JSON_BYTES)?).map_err(|e| Error::file(path, e))
}

/// Replaces `path` with what `fill` writes, once all of it is on disk. On an error or a crash the
/// old file stays whole.
pub(crate) fn write_atomic(
    path: &Path,
    fill: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let mut out = BufWriter::with_capacity(1 << 20, AtomicWriteFile::open(path).at(path)?);
    fill(&mut out)?;
    let file = out.into_inner().map_err(io::IntoInnerError::into_error);
    file.and_then(AtomicWriteFile::commit).at(path)
}

/// Writes a small file atomically.
pub(crate) fn write_bytes(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    write_atomic(path, |out| out.write_all(bytes.as_ref()).at(path))
}

/// Writes a settings file atomically.
pub(crate) fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    let text = serde_json::to_string_pretty(value).map_err(|e| Error::file(path, e))?;
    write_bytes(path, text + "\n")
}
