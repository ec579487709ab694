//! What to generate, and what came of it.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use milane::{Context, CoreMl, CoreMlStatistics, Counters};
use serde::Serialize;

use super::Sampling;
use crate::error::{Error, Result};
use crate::weights::{self, Dtype, Entry, Stored, Weights};

/// How to continue a prompt.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    /// The most tokens to generate; by default 2,048, or up to the model's usual length.
    pub max_tokens: Option<usize>,
    /// Generation ends before any of these texts.
    pub stop: Vec<String>,
    /// Goes on past the model's end tokens.
    pub ignore_eos: bool,
    /// Fills [`Completion::logits`].
    pub keep_logits: bool,
    /// How each token is chosen.
    pub sampling: Sampling,
}

/// What ended a text that the model would have continued. It displays as a note for people.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Limit {
    /// This many new tokens.
    MaxTokens(usize),
    /// The `max_length` of `generation_config.json`, which a run sets to the length that it trains on.
    UsualLength(usize),
    /// The model's context.
    Context(usize),
}

impl Limit {
    /// The new tokens that it allows after a prompt of this length.
    pub(super) fn tokens(self, prompt: usize) -> usize {
        match self {
            Self::MaxTokens(tokens) => tokens,
            Self::UsualLength(length) | Self::Context(length) => length.saturating_sub(prompt),
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MaxTokens(tokens) => write!(f, "[stopped at --max-tokens {tokens}]"),
            Self::UsualLength(length) => write!(
                f,
                "[stopped at the model's usual length, {length} tokens; --max-tokens goes further]"
            ),
            Self::Context(length) => write!(
                f,
                "[stopped at the end of the model's context, {length} tokens]"
            ),
        }
    }
}

/// Why generation ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Finish {
    /// At an end token or a stop string.
    Stop,
    /// At a [`Limit`].
    #[default]
    Length,
    /// The caller broke off.
    Cancelled,
}

/// A prompt's continuation.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Completion {
    /// The new text, without an end token or a stop string.
    pub text: String,
    /// The prompt's tokens.
    pub prompt_ids: Vec<u32>,
    /// The new tokens, without an end token.
    pub ids: Vec<u32>,
    /// Why it ended.
    pub finish_reason: Finish,
    /// The limit that it met, if that is why.
    #[serde(skip)]
    pub limit: Option<Limit>,
    /// How many of the prompt's tokens were already in the cache.
    pub cached_tokens: usize,
    /// The time to read the rest of the prompt and choose the first token.
    pub prefill_ms: f64,
    /// How many tokens were chosen after the first, with an end token.
    pub decode_tokens: usize,
    /// The time that those took.
    pub decode_ms: f64,
    /// The totals so far of the device that decodes, then of any that reads prompts. The CPU has none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<DeviceUse>,
    /// On a device beside the CPU, the counts of the last of them, and the compiles so far.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_counts: Option<Counters>,
    /// If asked for, the logits that each token was chosen from.
    #[serde(skip)]
    pub logits: Vec<Vec<f32>>,
}

/// What one of Apple's devices has done since the model was loaded.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct DeviceUse {
    /// The device, in words.
    pub device: String,
    /// Its dispatches, compiles and traffic.
    #[serde(flatten)]
    pub counters: Counters,
    /// Core ML's own counts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub coreml: Option<CoreMlStatistics>,
}

impl DeviceUse {
    pub(super) fn of(context: &Context) -> Option<Self> {
        let (device, coreml) = (
            context.description().into(),
            context.coreml().map(CoreMl::statistics),
        );
        Some(Self {
            device,
            counters: context.counters()?,
            coreml,
        })
    }
}

impl Completion {
    /// Adds the time of work that followed `made` new tokens.
    pub(super) fn count_time(&mut self, made: usize, time: Duration) {
        let total = if made == 0 {
            &mut self.prefill_ms
        } else {
            &mut self.decode_ms
        };
        *total += time.as_secs_f64() * 1e3;
        self.decode_tokens = made;
    }

    /// Writes [`Self::logits`] to a safetensors file, as `logits[tokens, vocabulary]`. It
    /// replaces earlier logits, and nothing else.
    pub fn save_logits(&self, path: &Path) -> Result<()> {
        let holds_logits = || Weights::open(path).is_ok_and(|it| it.names().eq(["logits"]));
        if path.metadata().is_ok_and(|it| it.len() > 0) && !holds_logits() {
            return Err(Error::file(
                path,
                "holds something other than logits; choose another file",
            ));
        }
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
            "[tokens: read {read}{prefill}, wrote {}{decode}]",
            self.ids.len()
        )
    }
}
