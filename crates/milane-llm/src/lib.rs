//! Llama and Qwen language models: their files, their data, training and generation.

pub mod adapter;
pub mod chat;
pub mod config;
pub mod data;
mod error;
mod files;
mod folder;
mod hub;
mod import;
mod location;
mod parallel;
mod source;
pub mod tokenizer;
pub mod weights;

pub use config::{Config, GenerationConfig};
pub use error::{Error, Result};
pub use import::ImportedOptimizer;
pub use source::Source;
pub use tokenizer::Tokenizer;
