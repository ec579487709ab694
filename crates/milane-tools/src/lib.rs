//! What the `milane` command does beside language models: `run`, `convert`, the dashboard,
//! benchmarks, doctor and conformance. It serves milane's own faces, and is no stable interface.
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
