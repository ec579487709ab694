//! Bounded reads and atomic writes.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use atomic_write_file::AtomicWriteFile;
use memmap2::Mmap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{At, Error, Result};
use crate::text::TextReader;

/// The largest settings file (`config.json` and its like) that is read.
const MAX_JSON_BYTES: u64 = 16 << 20;

/// Opens a regular file. A pipe or a device could block for ever, or never end.
pub(crate) fn open(path: &Path) -> Result<File> {
    if !fs::metadata(path).at(path)?.is_file() {
        return Err(Error::file(path, "not a regular file"));
    }
    File::open(path).at(path)
}

/// Maps a file read-only.
pub(crate) fn map(path: &Path) -> Result<Mmap> {
    map_open(&open(path)?).at(path)
}

pub(crate) fn map_open(file: &File) -> io::Result<Mmap> {
    // SAFETY: a map changes if its file is rewritten in place. We only ever replace files by
    // renaming, and the manual asks the same of other programs while a file is in use.
    unsafe { Mmap::map(file) }
}

/// Stops counting a part of a map against the process's memory. It can still be read.
#[cfg_attr(not(unix), expect(unused_variables))]
pub(crate) fn release(map: &Mmap, part: &[u8]) {
    #[cfg(unix)]
    if let Some(start) = part.as_ptr().addr().checked_sub(map.as_ptr().addr())
        && start + part.len() <= map.len()
    {
        let advice = memmap2::UncheckedAdvice::DontNeed;
        // SAFETY: the range lies in a read-only map of a file, so dropped pages come back with
        // the same content. A refusal only leaves them in memory.
        let _ = unsafe { map.unchecked_advise_range(advice, start, part.len()) };
    }
}

/// Refuses a format that a later release wrote.
pub(crate) fn check_version(path: &Path, found: u32, newest: u32) -> Result<()> {
    if found <= newest {
        return Ok(());
    }
    let cause =
        format!("has format version {found}, and this milane reads up to {newest}; upgrade milane");
    Err(Error::file(path, cause))
}

/// A digest as lower-case hexadecimal.
pub(crate) fn hex(digest: &[u8]) -> String {
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Reads a settings file.
pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = TextReader::read_all(path, MAX_JSON_BYTES)?;
    serde_json::from_str(&text).map_err(|cause| match cause.is_data() {
        true => Error::file(path, cause),
        false => Error::file(path, format!("not valid JSON: {cause}")),
    })
}

/// Reads a settings file of ours. Its version comes first, since a later layout may not parse.
pub(crate) fn read_versioned<T: DeserializeOwned>(path: &Path, newest: u32) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    check_version(path, read_json::<Versioned>(path)?.version, newest)?;
    read_json(path)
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
