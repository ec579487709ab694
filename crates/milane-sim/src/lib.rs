//! A simulated Neural Engine and a simulated Core ML, for any machine.
//!
//! [`Ane`] and [`CoreMl`] implement the driver traits of `milane-apple`. They parse the very bytes
//! that Apple's frameworks would get, enforce the rules that have been published for each chip, and
//! compute the results, fp16 losses included. They say nothing about speed.
//!
//! This crate is a part of `milane`, and its own API may change in any release.

#![forbid(unsafe_code)]

mod ane;
mod coreml;
mod eval;
mod machine;
mod parse;
mod record;
mod settings;

pub use ane::Ane;
pub use coreml::{CoreMl, Session};
pub use machine::Statistics;
pub use settings::{Failure, Fault, Rule, Settings, SettingsError};

/// Inside the crate an error is its message. Each driver wraps it as Apple's framework would.
type Result<T, E = String> = std::result::Result<T, E>;

/// Returns the formatted message as an `Err` unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        match $condition {
            true => {}
            false => return Err(format!($($message)+)),
        }
    };
}
use require;
