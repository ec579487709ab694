//! Running text as one long sequence of tokens, in memory or in mapped files.

use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use sha2::{Digest, Sha256};

use crate::error::{Error, Result};
use crate::files;

/// A headerless file of little-endian u16 ids.
#[derive(Debug)]
pub(super) struct TokenFile {
    path: PathBuf,
    map: Mmap,
}

impl TokenFile {
    pub fn open(path: &Path) -> Result<Self> {
        let map = files::map(path)?;
        if !map.len().is_multiple_of(2) {
            let cause = format!(
                "has an odd size ({} bytes), so it is not a file of 16-bit tokens",
                map.len()
            );
            return Err(Error::file(path, cause));
        }
        Ok(Self {
            path: path.to_owned(),
            map,
        })
    }

    pub fn ids(&self) -> &[u16] {
        if self.map.is_empty() {
            &[]
        } else {
            bytemuck::cast_slice(&self.map)
        }
    }

    pub fn check(&self, vocab: usize) -> Result<()> {
        // The maximum is the loop that vectorizes; the place is sought only for the message.
        let highest = self.ids().iter().fold(0, |highest, &id| id.max(highest));
        if usize::from(highest) < vocab {
            return Ok(());
        }
        let at = self
            .ids()
            .iter()
            .position(|&id| usize::from(id) >= vocab)
            .unwrap_or(0);
        let cause = format!(
            "token {at} is {}, outside the model's vocabulary of {vocab}",
            self.ids()[at]
        );
        Err(Error::file(&self.path, cause))
    }
}

#[derive(Debug)]
pub(super) enum Part {
    Encoded(Vec<u32>),
    Mapped(TokenFile),
}

#[derive(Debug, Default)]
pub(super) struct Stream {
    /// Each part with the stream's length at its end.
    parts: Vec<(Part, usize)>,
}

impl Stream {
    pub fn push(&mut self, part: Part) {
        let len = match &part {
            Part::Encoded(ids) => ids.len(),
            Part::Mapped(file) => file.ids().len(),
        };
        self.parts.push((part, self.len() + len));
    }

    pub fn len(&self) -> usize {
        self.parts.last().map_or(0, |it| it.1)
    }

    pub fn read(&self, range: Range<usize>) -> Vec<u32> {
        let mut tokens = Vec::with_capacity(range.len());
        let first = self.parts.partition_point(|it| it.1 <= range.start);
        let mut start = first.checked_sub(1).map_or(0, |it| self.parts[it].1);
        for (part, end) in &self.parts[first..] {
            if start >= range.end {
                break;
            }
            let within = range.start.saturating_sub(start)..range.end.min(*end) - start;
            match part {
                Part::Encoded(ids) => tokens.extend_from_slice(&ids[within]),
                Part::Mapped(file) => {
                    tokens.extend(file.ids()[within].iter().map(|&id| u32::from(id)))
                }
            }
            start = *end;
        }
        tokens
    }

    pub fn hash(&self, hash: &mut Sha256) {
        for (part, _) in &self.parts {
            match part {
                Part::Encoded(ids) => hash.update(bytemuck::cast_slice::<u32, u8>(ids)),
                Part::Mapped(file) => hash.update(&file.map[..]),
            }
        }
    }
}
