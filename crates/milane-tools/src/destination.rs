//! Files that a command writes beside its result, such as a report or a trace.

use std::error::Error as StdError;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;
use milane::{Error, Result};

/// What such a file holds.
#[derive(Clone, Copy, Debug, strum::Display)]
pub enum Contents {
    /// An `.npz` archive.
    #[strum(to_string = "arrays")]
    Arrays,
    /// A trace for Perfetto.
    #[strum(to_string = "a trace")]
    Trace,
    /// The Markdown of a benchmark.
    #[strum(to_string = "a report of benchmarks")]
    Benchmarks,
    /// The page of a conformance run.
    #[strum(to_string = "a report of conformance")]
    Conformance,
}

impl Contents {
    /// Whether a file that begins so holds these.
    fn fit(self, start: &[u8]) -> bool {
        let start = String::from_utf8_lossy(start);
        match self {
            Self::Arrays => start.starts_with("PK") && start.contains(".npy"),
            Self::Trace => start.starts_with(r#"{"traceEvents":"#),
            Self::Benchmarks => start.starts_with("## milane bench"),
            Self::Conformance => start.contains("<title>WebNN conformance of milane"),
        }
    }
}

/// A path that has been checked before the work, so that a mistake in it costs no time or data.
#[derive(Debug)]
pub struct Destination(PathBuf);

impl Destination {
    /// Makes any missing folders. A file may be there only if it holds the same kind of thing.
    pub fn new(path: &Path, contents: Contents) -> Result<Self> {
        prepare(path, contents).map_err(|cause| Error::in_file(path, cause))?;
        Ok(Self(path.into()))
    }

    /// Writes the file, replacing an earlier one only once the new one is whole.
    pub fn write_text(&self, text: &str) -> Result<()> {
        self.write(|file| Ok(file.write_all(text.as_bytes())?))
    }

    pub(crate) fn write(
        &self,
        fill: impl FnOnce(&mut BufWriter<&mut AtomicWriteFile>) -> Result<(), Box<dyn StdError>>,
    ) -> Result<()> {
        let write = || -> Result<(), Box<dyn StdError>> {
            let mut file = AtomicWriteFile::open(&self.0)?;
            let mut buffered = BufWriter::new(&mut file);
            fill(&mut buffered)?;
            buffered.flush()?;
            drop(buffered);
            Ok(file.commit()?)
        };
        write().map_err(|cause| Error::in_file(&self.0, cause))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }
}

fn prepare(path: &Path, contents: Contents) -> io::Result<()> {
    if path.exists() && !is_replaceable(path, contents)? {
        return Err(io::Error::other(format!(
            "holds something other than {contents}; choose another file"
        )));
    }
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    AtomicWriteFile::open(path)?.discard()
}

fn is_replaceable(path: &Path, contents: Contents) -> io::Result<bool> {
    if !path.is_file() {
        return Ok(false);
    }
    let mut start = Vec::new();
    File::open(path)?.take(1024).read_to_end(&mut start)?;
    Ok(start.is_empty() || contents.fit(&start))
}
