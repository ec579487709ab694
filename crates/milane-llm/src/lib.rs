//! Llama and Qwen language models: their files, their data, training and generation.

pub mod config;
mod error;
mod files;

pub use config::{Config, GenerationConfig};
pub use error::{Error, Result};
