//! The dashboard, benchmarks, doctor and conformance runner behind the `milane` command.
#![forbid(unsafe_code)]

pub mod bench;
pub mod conformance;
pub mod convert;
pub mod dashboard;
mod destination;
pub mod doctor;
mod graph_file;
mod npz;
pub mod profile;
pub mod run;
pub mod webnn;

pub use destination::{Contents, Destination};
pub use graph_file::GraphFile;
