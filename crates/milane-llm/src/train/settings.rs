//! What the user asks of a run.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::chat::ChatOptions;
use crate::error::{Error, Result};
use crate::hardware::Hardware;

/// The settings of a run. Only `data` is needed; on resume, only `out`.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Text, JSONL or token files, or folders of them.
    pub data: Vec<PathBuf>,
    /// The run folder; by default a new one under `runs/`.
    pub out: Option<PathBuf>,
    /// Steps in the whole run, also on resume; by default three passes, at most 10,000.
    pub steps: Option<usize>,
    /// What decides the result.
    pub recipe: Recipe,
    /// What may change when a run resumes.
    pub conduct: Conduct,
    /// Continues the run in `out`.
    pub resume: bool,
    /// Replaces the run in `out`.
    pub force: bool,
    /// Saves and stops after this step, leaving the schedule as it is.
    pub stop_after: Option<usize>,
}

/// The model and the hyperparameters. What is left `None` gets a default that suits the model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Recipe {
    /// A preset, a `config.json`, a folder, a Hub id or a checkpoint; by default `tiny`.
    pub model: Option<String>,
    /// The folder or Hub id of an adapter of that model, to train further.
    pub adapter: Option<String>,
    /// A path or a Hub id; by default the model's own, or else one trained on the data.
    pub tokenizer: Option<String>,
    /// Starts from random weights.
    pub scratch: bool,
    /// Sequences in a micro-batch; by default the step is split to fit memory.
    pub batch: Option<usize>,
    /// Tokens in a sequence, or in the longest row allowed.
    pub seq: Option<usize>,
    /// Micro-batches in a step.
    pub accum: Option<usize>,
    /// The peak learning rate.
    pub lr: Option<f64>,
    /// Steps to the peak.
    pub warmup: Option<usize>,
    /// The largest gradient norm that is applied; 0 for no limit.
    pub clip: Option<f64>,
    /// AdamW's decay of matrices.
    pub weight_decay: Option<f64>,
    /// The seed of the random weights and of the data's order.
    pub seed: Option<u64>,
    /// Trains only an adapter of this rank.
    pub lora: Option<usize>,
    /// The adapter's scale is this over the rank; by default twice the rank.
    pub lora_alpha: Option<f64>,
    /// The projections to adapt, such as `q_proj`; by default all.
    pub lora_targets: Option<Vec<String>>,
    /// Adapts only this many of the last layers.
    pub lora_layers: Option<usize>,
    /// How chats are rendered.
    #[serde(flatten)]
    pub chat: ChatOptions,
}

/// Where a run computes, and how often it reports. A resumed run keeps what is not set again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Conduct {
    /// The device and the precision.
    #[serde(flatten)]
    pub hardware: Hardware,
    /// The bytes of memory to stay within; by default half of the machine's, if that can be done.
    pub max_memory: Option<u64>,
    /// Whether to compute activations again in the backward pass; by default, if memory is short.
    pub recompute: Option<bool>,
    /// Steps between checkpoints, or 0 for one only at the end; by default every ten minutes.
    pub save_every: Option<usize>,
    /// Steps between validations, or 0 for none; by default ten times a run.
    pub eval_every: Option<usize>,
    /// The length of the sample at the end, or 0 for none.
    pub sample_tokens: Option<usize>,
}

/// The most tokens in a step.
const MAX_STEP_TOKENS: usize = 1 << 24;
const MAX_RANK: usize = 4096;

impl Settings {
    /// Refuses values that no run can have.
    pub(super) fn validate(&self) -> Result<()> {
        let Recipe {
            batch,
            seq,
            accum,
            lora,
            lora_layers,
            ..
        } = self.recipe;
        let counts = [
            ("steps", self.steps),
            ("batch", batch),
            ("seq", seq),
            ("accum", accum),
            ("lora", lora),
            ("lora-layers", lora_layers),
        ];
        if let Some((flag, _)) = counts.iter().find(|(_, count)| *count == Some(0)) {
            return Err(Error::Invalid(format!("--{flag} must be at least 1")));
        }
        let Recipe {
            lr,
            clip,
            weight_decay,
            lora_alpha,
            ..
        } = self.recipe;
        for (flag, value) in [
            ("lr", lr),
            ("clip", clip),
            ("weight-decay", weight_decay),
            ("lora-alpha", lora_alpha),
        ] {
            if let Some(value) = value.filter(|&it| it < 0.0 || !(it as f32).is_finite()) {
                return Err(Error::Invalid(format!(
                    "--{flag} is {value:?}, but must be a finite number, 0 or more"
                )));
            }
        }
        let tokens = [batch, seq, accum]
            .into_iter()
            .flatten()
            .fold(1, usize::saturating_mul);
        if tokens > MAX_STEP_TOKENS {
            return Err(Error::Invalid(format!(
                "batch × seq × accum is {tokens} tokens, and the limit for a step is {MAX_STEP_TOKENS}"
            )));
        }
        if let Some(rank) = lora.filter(|&rank| rank > MAX_RANK) {
            return Err(Error::Invalid(format!(
                "--lora is {rank}, and the limit is {MAX_RANK}"
            )));
        }
        if self.resume && self.force {
            return Err(Error::invalid(
                "--resume continues a run and --force replaces it: choose one",
            ));
        }
        Ok(())
    }
}

impl Recipe {
    /// Refuses any setting of `self` that differs from the one that the run was `begun` with.
    pub(super) fn check_against(&self, begun: &Self) -> Result<()> {
        let fields = |recipe| serde_json::to_value(recipe).map_err(Error::invalid);
        let (asked, unset, begun) = (fields(self)?, fields(&Self::default())?, fields(begun)?);
        let shown = |value: &Value| {
            if value.is_null() {
                "none".into()
            } else {
                value.to_string()
            }
        };
        for (name, value) in asked.as_object().into_iter().flatten() {
            if *value != unset[name] && *value != begun[name] {
                let (flag, old) = (name.replace('_', "-"), shown(&begun[name]));
                return Err(Error::Invalid(format!(
                    "--{flag} is {value}, but the run began with {old}; leave it out to resume, or start a new run from this one with --model"
                )));
            }
        }
        Ok(())
    }
}

impl Conduct {
    /// These settings, and for those left open the `earlier` ones.
    pub(super) fn or(&self, earlier: &Self) -> Self {
        Self {
            hardware: self.hardware.or(&earlier.hardware),
            max_memory: self.max_memory.or(earlier.max_memory),
            recompute: self.recompute.or(earlier.recompute),
            save_every: self.save_every.or(earlier.save_every),
            eval_every: self.eval_every.or(earlier.eval_every),
            sample_tokens: self.sample_tokens.or(earlier.sample_tokens),
        }
    }
}
