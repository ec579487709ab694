//! Running text as one long sequence of tokens. They lie in mapped files, so that their number is
//! not limited by memory.

use std::env;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;

use memmap2::Mmap;
use sha2::{Digest, Sha256};

use crate::error::{Error, Result};
use crate::files;

/// A pass over a file keeps this much of it in memory.
const SCAN_BYTES: usize = 8 << 20;

/// A headerless file of little-endian ids.
#[derive(Debug)]
pub(super) struct TokenFile {
    map: Mmap,
    /// Whether an id takes 32 bits, and not 16.
    wide: bool,
}

impl TokenFile {
    /// Maps a user's file of 16-bit ids, which must all lie in the vocabulary.
    pub fn open(path: &Path, vocab: usize) -> Result<Self> {
        let file = Self {
            map: files::map(path)?,
            wide: false,
        };
        let size = file.map.len();
        if !size.is_multiple_of(2) {
            let cause =
                format!("has an odd size ({size} bytes), so it is not a file of 16-bit tokens");
            return Err(Error::file(path, cause));
        }
        for (index, part) in file.scan().enumerate() {
            let ids: &[u16] = bytemuck::cast_slice(part);
            let is_outside = |id: u16| usize::from(id) >= vocab;
            // The maximum is the loop that vectorizes; the place is sought only for the message.
            if is_outside(ids.iter().fold(0, |highest, &id| id.max(highest)))
                && let Some(at) = ids.iter().position(|&id| is_outside(id))
            {
                let (number, id) = (index * SCAN_BYTES / 2 + at, ids[at]);
                let cause =
                    format!("token {number} is {id}, outside the model's vocabulary of {vocab}");
                return Err(Error::file(path, cause));
            }
        }
        Ok(file)
    }

    pub fn len(&self) -> usize {
        self.map.len() / if self.wide { 4 } else { 2 }
    }

    pub fn read(&self, range: Range<usize>, tokens: &mut Vec<u32>) {
        match self.wide {
            _ if range.is_empty() => {}
            true => tokens.extend_from_slice(&bytemuck::cast_slice(&self.map)[range]),
            false => {
                let ids: &[u16] = &bytemuck::cast_slice(&self.map)[range];
                tokens.extend(ids.iter().map(|&id| u32::from(id)));
            }
        }
    }

    /// Its bytes in parts, each of which leaves memory when the next is taken.
    fn scan(&self) -> impl Iterator<Item = &[u8]> {
        let mut last = &self.map[..0];
        let parts = self.map.chunks(SCAN_BYTES);
        parts.inspect(move |&part| files::release(&self.map, std::mem::replace(&mut last, part)))
    }
}

/// Writes tokens to a temporary file with no name, which goes away however the process ends.
pub(super) struct TokenWriter {
    file: File,
    wide: bool,
}

impl TokenWriter {
    pub fn new(vocab: usize) -> Result<Self> {
        let file = tempfile::tempfile().map_err(no_room)?;
        Ok(Self {
            file,
            wide: vocab > 1 << 16,
        })
    }

    pub fn write(&mut self, ids: &[u32]) -> Result<()> {
        if self.wide {
            return self
                .file
                .write_all(bytemuck::cast_slice(ids))
                .map_err(no_room);
        }
        let narrow: Vec<u16> = ids.iter().map(|&id| id as u16).collect();
        self.file
            .write_all(bytemuck::cast_slice(&narrow))
            .map_err(no_room)
    }

    pub fn finish(self) -> Result<TokenFile> {
        let map = files::map_open(&self.file).map_err(no_room)?;
        Ok(TokenFile {
            map,
            wide: self.wide,
        })
    }
}

fn no_room(cause: io::Error) -> Error {
    let cause =
        format!("cannot keep the text's tokens here ({cause}); set TMPDIR to another folder");
    Error::file(env::temp_dir(), cause)
}

#[derive(Debug, Default)]
pub(super) struct Stream {
    /// Each file with the stream's length at its end.
    parts: Vec<(TokenFile, usize)>,
}

impl Stream {
    pub fn push(&mut self, file: TokenFile) {
        let end = self.len() + file.len();
        self.parts.push((file, end));
    }

    pub fn len(&self) -> usize {
        self.parts.last().map_or(0, |it| it.1)
    }

    pub fn read(&self, range: Range<usize>) -> Vec<u32> {
        let mut tokens = Vec::with_capacity(range.len());
        let first = self.parts.partition_point(|it| it.1 <= range.start);
        for (file, end) in &self.parts[first..] {
            let start = end - file.len();
            if start >= range.end {
                break;
            }
            file.read(
                range.start.saturating_sub(start)..range.end.min(*end) - start,
                &mut tokens,
            );
        }
        tokens
    }

    pub fn hash(&self, hash: &mut Sha256) {
        self.parts
            .iter()
            .flat_map(|it| it.0.scan())
            .for_each(|it| hash.update(it));
    }
}
