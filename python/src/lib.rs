//! The native half of the Python package. `milane/_native.pyi` holds its types, and the Python
//! modules beside it give the builder and the language-model functions their signatures.
#![deny(unsafe_code)]

mod arrays;
mod builder;
mod context;
mod errors;
mod graph;
mod json;
mod llm;
mod raw;
mod tensor;

use pyo3::prelude::*;

/// Runs the `milane` command, and gives its exit status.
#[pyfunction]
fn command(
    py: Python<'_>,
    program: Vec<std::ffi::OsString>,
    arguments: Vec<std::ffi::OsString>,
) -> u8 {
    py.detach(|| milane_cli::run(program, arguments))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        builder::{Builder, Dim},
        command,
        context::Context,
        errors::{Error, FileError, NotSupportedError, OperationError},
        graph::Graph,
        llm::{Generator, evaluate, export, train},
        raw::{Engine, Kernel, blob_f16, blob_int8, quantize_int8},
        tensor::Tensor,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
