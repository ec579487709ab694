//! Turns the framework's `NSError`s into typed errors.

use objc2::{rc::Retained, runtime::Bool};
use objc2_foundation::NSError;

use crate::{ane::driver::Error, foundation::describe};

/// The causes of driver statuses, which appear only in an error's text.
const EXHAUSTED: [(&str, &str); 2] = [
    ("status=0x2", "wired memory is used up"),
    (
        "0x20004",
        "the constants exceed the device's address window",
    ),
];
const SHORT_SURFACE: (&str, &str) = (
    "status=0x1d",
    "a surface may be smaller than the padded tensor bound to it",
);

/// Sends a message that returns a `BOOL` and may set an error. `stage` names a failure that has no
/// more specific kind.
pub(super) fn attempt(
    stage: fn(String) -> Error,
    send: impl FnOnce(&mut Option<Retained<NSError>>) -> Bool,
) -> Result<(), Error> {
    let mut error = None;
    if send(&mut error).as_bool() {
        return Ok(());
    }
    Err(error.map_or_else(
        || stage("the system gave no reason".into()),
        |e| decode(stage, &e),
    ))
}

fn decode(stage: fn(String) -> Error, error: &NSError) -> Error {
    let text = describe(error);
    let explained =
        |(status, cause): (&str, &str)| mentions(&text, status).then(|| format!("{cause}: {text}"));
    if let Some(text) = EXHAUSTED.into_iter().find_map(explained) {
        return Error::Exhausted(text);
    }
    if let Some(text) = explained(SHORT_SURFACE) {
        return stage(text);
    }
    if text.contains("InvalidMILProgram") {
        return Error::InvalidProgram(text);
    }
    match (error.domain().to_string().as_str(), error.code()) {
        ("com.apple.appleneuralengine", 1 | 2) => {
            Error::Unavailable(format!("an entitlement is missing: {text}"))
        }
        ("com.apple.appleneuralengine", 22 | 27 | 29) => {
            Error::Unavailable(format!("this is a virtual machine: {text}"))
        }
        ("com.apple.appleneuralengine", 3) => stage(format!("it timed out: {text}")),
        _ => stage(text),
    }
}

/// Whether `text` holds `status` as a whole number.
fn mentions(text: &str, status: &str) -> bool {
    let mut rests = text.split(status).skip(1);
    rests.any(|rest| !rest.starts_with(|c: char| c.is_ascii_hexdigit()))
}
