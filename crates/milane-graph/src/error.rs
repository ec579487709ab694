use std::path::PathBuf;

/// The result of anything that builds or runs a graph.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What can go wrong with a graph. The first three follow WebNN's exceptions.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument breaks a rule: WebNN's `TypeError`.
    #[error("{0}")]
    Type(String),
    /// The request is valid, but this device or build cannot serve it.
    #[error("{0}")]
    NotSupported(String),
    /// A device failed while compiling or running.
    #[error("{0}")]
    Operation(String),
    /// A value is outside the range of the type that a device computes in.
    #[error("{0}")]
    Range(String),
    /// An allocation was refused.
    #[error("cannot allocate {bytes} bytes")]
    OutOfMemory {
        /// The size asked for.
        bytes: usize,
    },
    /// A file cannot be read, written or understood.
    #[error("{}: {cause}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong, and where in it.
        cause: String,
    },
}

/// Returns an [`Error::Type`] with the message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::Type(format!($($message)+)));
        }
    };
}
pub(crate) use require;
