//! Bounded reads and atomic writes.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use atomic_write_file::AtomicWriteFile;
use memmap2::Mmap;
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
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).at(path)?;
    decode_text(path, bytes)
}

/// Gives the same text however it was saved: UTF-8 or UTF-16, with a byte-order mark, with CRLF.
pub(crate) fn decode_text(path: &Path, bytes: Vec<u8>) -> Result<String> {
    let mut text = match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => decode_utf16(path, rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => decode_utf16(path, rest, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).map_err(|error| {
            let before = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            let line = before.split(|&byte| byte == b'\n').count();
            Error::line(path, line, "not valid UTF-8; save the file as UTF-8")
        })?,
    };
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    if let Some(at) = text.find('\0') {
        let cause = "holds a NUL byte, so it is not text; save the file as UTF-8";
        return Err(Error::line(path, text[..at].split('\n').count(), cause));
    }
    if text.contains('\r') {
        text = text.replace("\r\n", "\n");
    }
    Ok(text)
}

fn decode_utf16(path: &Path, bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String> {
    let (pairs, odd) = bytes.as_chunks();
    let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
    let text = text.ok().filter(|_| odd.is_empty());
    text.ok_or_else(|| {
        Error::file(
            path,
            "begins like UTF-16 but is not; save the file as UTF-8",
        )
    })
}

/// Maps a file read-only.
pub(crate) fn map(path: &Path) -> Result<Mmap> {
    // SAFETY: a map changes if its file is rewritten in place. We only ever replace files by
    // renaming, and the manual asks the same of other programs while a file is in use.
    unsafe { Mmap::map(&open(path)?) }.at(path)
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
