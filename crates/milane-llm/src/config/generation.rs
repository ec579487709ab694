//! Hugging Face's `generation_config.json`.

use std::path::Path;

use serde_json::{Map, Value, json};

use super::fields::{Fields, ids_to_json};
use crate::error::{Error, Result};
use crate::files;

/// How a model's authors want it sampled. `None` is a setting that they left open.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GenerationConfig {
    /// Whether to sample. transformers decodes greedily unless this is `Some(true)`.
    pub do_sample: Option<bool>,
    /// The divisor of the logits.
    pub temperature: Option<f64>,
    /// How many of the likeliest tokens to keep; 0 keeps all.
    pub top_k: Option<usize>,
    /// How much of the probability to keep.
    pub top_p: Option<f64>,
    /// The least probability to keep, as a share of the likeliest token's.
    pub min_p: Option<f64>,
    /// The penalty on tokens that have already appeared; 1 is none.
    pub repetition_penalty: Option<f64>,
    /// The length of prompt and new text together at which to stop, unless the user asks for more.
    pub max_length: Option<usize>,
    /// Tokens that end generation.
    pub eos: Vec<u32>,
}

impl GenerationConfig {
    /// The file's name in a model folder.
    pub(crate) const FILE: &str = "generation_config.json";

    /// Reads a `generation_config.json`.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        Self::from_fields(&files::read_json(path)?).map_err(|e| Error::file(path, e))
    }

    fn from_fields(fields: &Fields) -> Result<Self> {
        Ok(Self {
            do_sample: fields.get("do_sample")?,
            temperature: fields.get("temperature")?,
            top_k: fields.get("top_k")?,
            top_p: fields.get("top_p")?,
            min_p: fields.get("min_p")?,
            repetition_penalty: fields.get("repetition_penalty")?,
            max_length: fields.get("max_length")?,
            eos: fields.ids("eos_token_id")?,
        })
    }

    /// Writes `generation_config.json` into a folder.
    pub(crate) fn save(&self, dir: &Path) -> Result<()> {
        let set: Map<String, Value> = [
            ("do_sample", json!(self.do_sample)),
            ("temperature", json!(self.temperature)),
            ("top_k", json!(self.top_k)),
            ("top_p", json!(self.top_p)),
            ("min_p", json!(self.min_p)),
            ("repetition_penalty", json!(self.repetition_penalty)),
            ("max_length", json!(self.max_length)),
            ("eos_token_id", ids_to_json(&self.eos)),
        ]
        .into_iter()
        .filter(|(_, value)| !value.is_null())
        .map(|(name, value)| (name.to_owned(), value))
        .collect();
        files::write_json(&dir.join(Self::FILE), &set)
    }
}
