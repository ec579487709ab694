//! What to generate, and what came of it.

use std::path::Path;

use serde::Serialize;

use super::Sampling;
use crate::error::Result;
use crate::weights::{self, Dtype, Entry, Stored};

/// How to continue a prompt.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// The most tokens to generate; by default 2,048.
    pub max_tokens: usize,
    /// Generation ends before any of these texts.
    pub stop: Vec<String>,
    /// Goes on past the model's end tokens.
    pub ignore_eos: bool,
    /// Fills [`Completion::logits`].
    pub keep_logits: bool,
    /// How each token is chosen.
    pub sampling: Sampling,
}

impl Default for Request {
    fn default() -> Self {
        Self {
            max_tokens: 2048,
            stop: Vec::new(),
            ignore_eos: false,
            keep_logits: false,
            sampling: Sampling::default(),
        }
    }
}

/// Why generation ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Finish {
    /// At an end token or a stop string.
    Stop,
    /// At [`Request::max_tokens`], or at the end of the model's context.
    #[default]
    Length,
    /// The caller broke off.
    Cancelled,
}

/// A prompt's continuation.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Completion {
    /// The new text, without an end token or a stop string.
    pub text: String,
    /// The prompt's tokens.
    pub prompt_ids: Vec<u32>,
    /// The new tokens, without an end token.
    pub ids: Vec<u32>,
    /// Why it ended.
    pub finish_reason: Finish,
    /// How many of the prompt's tokens were already in the cache.
    pub cached_tokens: usize,
    /// The time to read the rest of the prompt and choose the first token.
    pub prefill_ms: f64,
    /// How many tokens were chosen after the first, with an end token.
    pub decode_tokens: usize,
    /// The time that those took.
    pub decode_ms: f64,
    /// If asked for, the logits that each token was chosen from.
    #[serde(skip)]
    pub logits: Vec<Vec<f32>>,
}

impl Completion {
    /// Writes [`Self::logits`] to a safetensors file, as `logits[tokens, vocabulary]`.
    pub fn save_logits(&self, path: &Path) -> Result<()> {
        let shape = vec![self.logits.len(), self.logits.first().map_or(0, Vec::len)];
        let entry = Entry {
            name: "logits".into(),
            dtype: Dtype::F32,
            shape: shape.clone(),
        };
        weights::write(path, &[entry], &[], |_| {
            Ok(Stored::from_f32(shape.clone(), self.logits.concat()))
        })
    }

    /// The counts and the speeds, as a line for people.
    pub fn speed(&self) -> String {
        let rate = |tokens: usize, ms: f64| {
            if ms > 0.0 {
                format!(" at {:.0}/s", tokens as f64 / ms * 1e3)
            } else {
                String::new()
            }
        };
        let read = self.prompt_ids.len() - self.cached_tokens;
        let (prefill, decode) = (
            rate(read, self.prefill_ms),
            rate(self.decode_tokens, self.decode_ms),
        );
        format!(
            "[read {read} tokens{prefill}, wrote {}{decode}]",
            self.ids.len()
        )
    }
}
