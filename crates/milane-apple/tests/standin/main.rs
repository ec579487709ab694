//! Runs the Neural Engine driver's own Objective-C messages against stand-ins for Apple's classes.
//!
//! This shows that the driver agrees with our reading of those classes, in selectors, types,
//! ownership and order of calls. It cannot show that the reading is right. `.ci/cross` runs it.

#![cfg(objc_standin)]
#![expect(
    clippy::undocumented_unsafe_blocks,
    reason = "the stand-ins are foreign code throughout"
)]

mod classes;
mod daemon;
mod driver;
mod io_surface;
mod runtime;
