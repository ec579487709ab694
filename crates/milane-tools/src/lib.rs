//! The dashboard, benchmarks, doctor and conformance runner behind the `milane` command.
#![forbid(unsafe_code)]

pub mod bench;
pub mod conformance;
pub mod dashboard;
mod graph_file;
pub mod npz;
pub mod profile;
pub mod run;
pub mod webnn;

pub use graph_file::GraphFile;
pub mod convert;
pub mod doctor;
