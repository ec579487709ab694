//! What can go wrong while making a program.

/// A fault in a MIL program.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An operation's arguments do not fit its definition.
    #[error("MIL op {op}: {cause}")]
    Op {
        /// The operation's MIL name.
        op: String,
        /// What was wanted, and what came.
        cause: String,
    },
    /// A port, a constant or the program as a whole is malformed.
    #[error("{0}")]
    Invalid(String),
}

/// The result of making a program.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Returns the formatted message as an `Err` unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+).into());
        }
    };
}
pub(crate) use require;

impl From<String> for Error {
    fn from(message: String) -> Self {
        Self::Invalid(message)
    }
}
