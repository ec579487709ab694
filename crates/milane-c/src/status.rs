//! Error codes and messages. Nothing unwinds past [`guard`].

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// MILANE_OK, or the kind of a failure.
pub type MilaneStatus = i32;
/// The call succeeded.
pub const MILANE_OK: MilaneStatus = 0;
/// An argument breaks a rule: a null pointer, a wrong size, an unknown name.
pub const MILANE_INVALID_ARGUMENT: MilaneStatus = 1;
/// A handle has been freed, or its context closed.
pub const MILANE_CLOSED: MilaneStatus = 2;
/// The request is valid, but this machine, device or build cannot serve it.
pub const MILANE_NOT_SUPPORTED: MilaneStatus = 3;
/// A device failed while compiling or running.
pub const MILANE_DEVICE_FAILED: MilaneStatus = 4;
/// An allocation was refused.
pub const MILANE_OUT_OF_MEMORY: MilaneStatus = 5;
/// A file cannot be read or understood.
pub const MILANE_BAD_FILE: MilaneStatus = 6;
/// A fault in milane itself. Please report it, with its message.
pub const MILANE_INTERNAL: MilaneStatus = 7;

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

pub(crate) struct Failure(pub MilaneStatus, pub String);

pub(crate) fn invalid(message: impl Into<String>) -> Failure {
    Failure(MILANE_INVALID_ARGUMENT, message.into())
}

impl From<milane::Error> for Failure {
    fn from(error: milane::Error) -> Self {
        let status = match error {
            milane::Error::Type(_) => MILANE_INVALID_ARGUMENT,
            milane::Error::NotSupported(_) => MILANE_NOT_SUPPORTED,
            milane::Error::OutOfMemory { .. } => MILANE_OUT_OF_MEMORY,
            milane::Error::File { .. } => MILANE_BAD_FILE,
            _ => MILANE_DEVICE_FAILED,
        };
        Self(status, error.to_string())
    }
}

impl From<milane_llm::Error> for Failure {
    fn from(error: milane_llm::Error) -> Self {
        match error {
            milane_llm::Error::Device(error) => error.into(),
            milane_llm::Error::Invalid(message) => invalid(message),
            _ => Self(MILANE_BAD_FILE, error.to_string()),
        }
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs the body of a C function.
pub(crate) fn guard(body: impl FnOnce() -> Result) -> MilaneStatus {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(panic.downcast_ref().copied());
        Err(Failure(
            MILANE_INTERNAL,
            format!("milane panicked: {}", text.unwrap_or("no message")),
        ))
    });
    let Err(Failure(status, message)) = outcome else {
        return MILANE_OK;
    };
    // The message is lost only for a thread that is already ending.
    LAST_ERROR
        .try_with(|last| last.replace(c_string(&message)))
        .ok();
    status
}

/// `text`, with any NUL replaced.
pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\u{FFFD}")).unwrap_or_default()
}

/// The message of this thread's latest failure, or "". It lasts until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn milane_last_error() -> *const c_char {
    LAST_ERROR
        .try_with(|last| last.borrow().as_ptr())
        .unwrap_or(c"".as_ptr())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        assert_eq!(
            guard(|| panic!("at {}", String::from("one\0"))),
            MILANE_INTERNAL
        );
        LAST_ERROR
            .with_borrow(|last| assert_eq!(last.to_str(), Ok("milane panicked: at one\u{FFFD}")));
    }
}
