use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, and where. Each message is complete: there is no chain of sources to print.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The system refused to read or write a file.
    #[error("{}: {cause}", path.display())]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// The system's reason.
        cause: io::Error,
    },
    /// A file holds something wrong or unsupported.
    #[error("{}: {cause}", path.display())]
    File {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// One line of a file is wrong.
    #[error("{}:{line}: {cause}", path.display())]
    Line {
        /// The file.
        path: PathBuf,
        /// The line, counted from 1.
        line: usize,
        /// What is wrong with it.
        cause: String,
    },
    /// A device refused a graph or a tensor, or failed to run it.
    #[error(transparent)]
    Device(#[from] milane::Error),
    /// A chat template passed its limit of time or memory. Its thread cannot be ended, so the
    /// process should be.
    #[error("the chat template was stopped: {0}")]
    Runaway(String),
    /// A request cannot be met as it stands.
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    pub(crate) fn file(path: impl AsRef<Path>, cause: impl Display) -> Self {
        Self::File {
            path: path.as_ref().to_owned(),
            cause: cause.to_string(),
        }
    }

    pub(crate) fn line(path: &Path, line: usize, cause: impl Display) -> Self {
        Self::Line {
            path: path.to_owned(),
            line,
            cause: cause.to_string(),
        }
    }

    pub(crate) fn not_finite(what: &str) -> Self {
        let causes = "its weights are damaged, or it overflows in this precision (try --device cpu --precision f32)";
        Self::Invalid(format!("the model's {what} is not finite: {causes}"))
    }

    pub(crate) fn beyond_context(seq: usize, context: usize) -> Self {
        Self::Invalid(format!(
            "--seq is {seq}, but the model's context is {context} tokens"
        ))
    }

    pub(crate) fn invalid(cause: impl Display) -> Self {
        Self::Invalid(cause.to_string())
    }
}

/// Adds the path to an I/O error: `fs::read(path).at(path)?`.
pub(crate) trait At<T> {
    fn at(self, path: impl AsRef<Path>) -> Result<T>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|cause| Error::Io {
            path: path.as_ref().to_owned(),
            cause,
        })
    }
}
