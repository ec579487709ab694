//! Llama and Qwen language models: their files, their data, training and generation.

mod adapter;
pub mod chat;
pub mod config;
pub mod data;
mod error;
pub mod eval;
pub mod export;
mod files;
mod folder;
pub mod generate;
mod hardware;
mod hub;
mod import;
mod loading;
mod location;
mod memory;
mod model;
mod parallel;
mod source;
mod text;
pub mod tokenizer;
pub mod train;
pub mod units;
pub mod weights;

pub use config::{Config, GenerationConfig};
pub use error::{Error, Result};
pub use hardware::Hardware;
pub use import::ImportedOptimizer;
pub use loading::{Loading, Quantization};
pub use source::Source;
pub use tokenizer::Tokenizer;

// The tests of private modules share the fixtures of those of the public interface.
#[cfg(test)]
extern crate self as milane_llm;
#[cfg(test)]
#[path = "../tests/llm/fixtures.rs"]
mod fixtures;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/training.md")]
#[doc = include_str!("../../../docs/generation.md")]
struct Manual;
