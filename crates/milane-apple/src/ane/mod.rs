//! The Apple Neural Engine, driven directly.

mod capabilities;
pub mod driver;
mod hardware;
pub mod probe;

pub use capabilities::{Capabilities, Feature, Timings};
pub use hardware::{Route, hardware};
