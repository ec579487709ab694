//! Core ML, the public route to Apple's GPU and Neural Engine.

pub mod driver;
