//! What a user who sets nothing gets.

use serde::{Deserialize, Serialize};

use super::settings::Recipe;
use crate::config::{Config, GenerationConfig};
use crate::data::Corpus;

pub(super) const MODEL: &str = "tiny";
pub(super) const SAMPLE_TOKENS: usize = 100;
const PASSES: usize = 3;
const MAX_STEPS: usize = 10_000;
const MAX_WARMUP: usize = 100;

/// The three kinds of run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    Scratch,
    Full,
    Lora,
}

/// The length of a window of text, or the limit on an example's.
pub(crate) fn default_seq(corpus: &Corpus, config: &Config) -> usize {
    config
        .context
        .min(if corpus.has_rows() { 2048 } else { 256 })
}

pub(super) fn steps(rows_per_pass: usize, rows_per_step: usize) -> usize {
    (PASSES * rows_per_pass)
        .div_ceil(rows_per_step)
        .min(MAX_STEPS)
}

pub(super) fn warmup(steps: usize) -> usize {
    (steps / 20).min(MAX_WARMUP)
}

/// The best rate falls with a model's width, from 3e-3 at 128 to 3e-4 at 768 and beyond.
fn scratch_rate(width: usize) -> f64 {
    match width {
        ..=192 => 3e-3,
        193..=384 => 1e-3,
        385..=640 => 6e-4,
        _ => 3e-4,
    }
}

/// The numbers that a step follows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Hyper {
    pub batch: usize,
    pub accum: usize,
    pub lr: f64,
    pub clip: f64,
    pub weight_decay: f64,
    pub seed: u64,
}

impl Hyper {
    /// Fills in what `recipe` leaves open, there too.
    pub fn resolve(recipe: &mut Recipe, kind: Kind, config: &Config) -> Self {
        let (batch, lr, weight_decay) = match kind {
            Kind::Scratch => (10, scratch_rate(config.width), 0.1),
            Kind::Full => (8, 2e-5, 0.0),
            Kind::Lora => (8, 2e-4, 0.0),
        };
        Self {
            batch: *recipe.batch.get_or_insert(batch),
            accum: *recipe.accum.get_or_insert(1),
            lr: *recipe.lr.get_or_insert(lr),
            clip: *recipe.clip.get_or_insert(1.0),
            weight_decay: *recipe.weight_decay.get_or_insert(weight_decay),
            seed: *recipe.seed.get_or_insert(0),
        }
    }

    /// The rows in a step.
    pub fn rows(self) -> usize {
        self.batch * self.accum
    }
}

/// How a model trained from scratch is sampled. A small one repeats itself when greedy, and any
/// writes nonsense beyond the `seq` that it was trained on.
pub(super) fn generation(config: &Config, seq: usize) -> GenerationConfig {
    GenerationConfig {
        do_sample: Some(true),
        temperature: Some(0.8),
        top_k: Some(50),
        max_length: Some(seq),
        eos: config.eos.clone(),
        ..GenerationConfig::default()
    }
}
