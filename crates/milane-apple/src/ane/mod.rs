//! The Apple Neural Engine, driven directly.

mod capabilities;
pub mod driver;

pub use capabilities::{Capabilities, Feature, Timings};
