//! The dashboard, benchmarks, doctor and conformance runner behind the `milane` command.
#![forbid(unsafe_code)]

pub mod conformance;
mod graph_file;
pub mod npz;
pub mod run;

pub use graph_file::GraphFile;
pub mod convert;
pub mod doctor;
