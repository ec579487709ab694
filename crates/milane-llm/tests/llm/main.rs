//! Tests of milane-llm through its public interface.

mod config;
mod fixtures;
mod model_files;
mod mutations;
mod templates;
mod tokenizer;
