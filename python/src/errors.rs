//! milane's errors as Python's exceptions, and its log as Python's.

use pyo3::exceptions::{PyException, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::{create_exception, intern};

create_exception!(
    milane,
    Error,
    PyException,
    "The base of milane's own exceptions."
);
create_exception!(
    milane,
    FileError,
    Error,
    "A file cannot be read, written or understood."
);
create_exception!(
    milane,
    NotSupportedError,
    Error,
    "This device or build cannot serve a valid request."
);
create_exception!(
    milane,
    OperationError,
    Error,
    "A device failed, or memory ran out."
);

/// Any failure on its way to Python, so that `?` takes each kind.
pub struct Failure(PyErr);

pub type Result<T> = std::result::Result<T, Failure>;

pub fn invalid(cause: impl std::fmt::Display) -> Failure {
    Failure(PyValueError::new_err(cause.to_string()))
}

pub fn ill_typed(cause: impl std::fmt::Display) -> Failure {
    Failure(PyTypeError::new_err(cause.to_string()))
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<milane::Error> for Failure {
    fn from(error: milane::Error) -> Self {
        let message = error.to_string();
        Self(match error {
            milane::Error::Type(_) => PyTypeError::new_err(message),
            milane::Error::NotSupported(_) => NotSupportedError::new_err(message),
            milane::Error::File { .. } => FileError::new_err(message),
            _ => OperationError::new_err(message),
        })
    }
}

impl From<milane_llm::Error> for Failure {
    fn from(error: milane_llm::Error) -> Self {
        match error {
            milane_llm::Error::Device(error) => error.into(),
            milane_llm::Error::Invalid(message) => invalid(message),
            _ => Self(FileError::new_err(error.to_string())),
        }
    }
}

/// Sends what the libraries log, such as a fallback to the CPU, to the logger `milane`.
pub fn forward_logs() {
    if log::set_logger(&PythonLog).is_ok() {
        log::set_max_level(log::LevelFilter::Info);
    }
}

struct PythonLog;

impl log::Log for PythonLog {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.target().starts_with("milane")
    }

    fn log(&self, record: &log::Record<'_>) {
        let method = if record.level() <= log::Level::Warn {
            "warning"
        } else {
            "info"
        };
        let send = |py: Python<'_>| {
            let logger = py
                .import(intern!(py, "logging"))?
                .call_method1("getLogger", ("milane",))?;
            logger
                .call_method1(method, (record.args().to_string(),))
                .map(drop)
        };
        if self.enabled(record.metadata()) {
            Python::try_attach(|py| {
                send(py).unwrap_or_else(|error| error.write_unraisable(py, None))
            });
        }
    }

    fn flush(&self) {}
}
