//! The dashboard, benchmarks, doctor and conformance runner behind the `milane` command.
#![forbid(unsafe_code)]

pub mod conformance;
