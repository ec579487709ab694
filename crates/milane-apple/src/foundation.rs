//! The boundary with Objective-C, shared by both drivers.

use std::path::Path;

use objc2::rc::{Retained, autoreleasepool};
use objc2_foundation::{NSArray, NSError, NSNumber, NSProcessInfo, NSString, NSURL};

/// Runs `body` inside an autorelease pool. With the feature `catch-exceptions`, an Objective-C
/// exception becomes the error that `raised` makes of its text; otherwise it aborts the process.
pub(crate) fn contained<T, E>(
    raised: impl FnOnce(String) -> E,
    body: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    autoreleasepool(|_| catch(body).unwrap_or_else(|text| Err(raised(text))))
}

#[cfg(feature = "catch-exceptions")]
fn catch<T>(body: impl FnOnce() -> T) -> Result<T, String> {
    objc2::exception::catch(std::panic::AssertUnwindSafe(body)).map_err(|exception| {
        let reason = exception.map_or("no reason".into(), |exception| exception.to_string());
        format!("an exception was raised: {reason}")
    })
}

#[cfg(not(feature = "catch-exceptions"))]
fn catch<T>(body: impl FnOnce() -> T) -> Result<T, String> {
    Ok(body())
}

/// An error's text, domain and code, followed by those of its causes.
pub(crate) fn describe(error: &NSError) -> String {
    const MAX_CAUSES: usize = 8;
    let cause = |error: &Retained<NSError>| {
        let key = NSString::from_str("NSUnderlyingError");
        error
            .userInfo()
            .objectForKey(&key)?
            .downcast::<NSError>()
            .ok()
    };
    let chain = std::iter::successors(Some(objc2::Message::retain(error)), cause);
    let texts = chain.take(MAX_CAUSES).map(|error| {
        format!(
            "{} ({} {})",
            error.localizedDescription(),
            error.domain(),
            error.code()
        )
    });
    texts.collect::<Vec<_>>().join(", because ")
}

/// The system's version and build, such as `Version 15.5 (Build 24F74)`.
pub(crate) fn system_build() -> String {
    autoreleasepool(|_| {
        NSProcessInfo::processInfo()
            .operatingSystemVersionString()
            .to_string()
    })
}

/// Older systems cannot compile the MIL that we write, on either route.
pub(crate) fn require_recent_system() -> Result<(), String> {
    if objc2::available!(macos = 15.0, ios = 18.0, ..) {
        return Ok(());
    }
    Err(format!(
        "it needs macOS 15 or iOS 18, not {}",
        system_build()
    ))
}

pub(crate) fn file_url(path: &Path) -> Retained<NSURL> {
    NSURL::fileURLWithPath(&NSString::from_str(&path.to_string_lossy()))
}

pub(crate) fn numbers(values: impl IntoIterator<Item = usize>) -> Retained<NSArray<NSNumber>> {
    let values: Vec<_> = values.into_iter().map(NSNumber::new_usize).collect();
    NSArray::from_retained_slice(&values)
}
