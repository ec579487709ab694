//! What a run reports: to a callback as it goes, and to `metrics.jsonl`, one event a line.

use std::fmt;
use std::path::PathBuf;
use std::time::{Instant, UNIX_EPOCH};

use milane::Counters;
use serde::{Deserialize, Serialize};

use super::usage::Usage;
use crate::units::{Bytes, Count};

/// Something that happened in a run. Steps count from 1; step 0 is the model before training.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// The run starts or resumes.
    Start(Box<Start>),
    /// The weights were updated.
    Step(Step),
    /// The model was measured on the held-out data.
    Validation(Validation),
    /// The run can now be resumed from this step.
    Checkpoint {
        /// Steps done.
        step: usize,
        /// The time to write and sync the state and the weights.
        save_ms: f64,
    },
    /// The model continued a prompt: at the end, and after each validation if that costs little.
    Sample {
        /// Steps done.
        step: usize,
        /// The start of some held-out data.
        prompt: String,
        /// What the model added.
        text: String,
    },
    /// The process has left the run.
    End {
        /// Steps done.
        step: usize,
        /// Why.
        outcome: Outcome,
        /// The message of a failure.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        error: Option<String>,
    },
}

impl Event {
    /// The name of the events' file in a run folder.
    pub const FILE: &str = "metrics.jsonl";
    /// The version of that file, which each [`Start`] states.
    pub const VERSION: u32 = 1;

    /// How many steps were done when it happened.
    pub fn step(&self) -> usize {
        match self {
            Self::Start(start) => start.step,
            Self::Step(Step { step, .. })
            | Self::Validation(Validation { step, .. })
            | Self::Checkpoint { step, .. }
            | Self::Sample { step, .. }
            | Self::End { step, .. } => *step,
        }
    }
}

pub(super) fn ms_since(start: Instant) -> f64 {
    start.elapsed().as_micros() as f64 / 1e3
}

/// Seconds since 1970.
pub(super) fn now() -> f64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// A run's resolved settings. It displays as a few lines for people.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Start {
    /// See [`Event::VERSION`].
    pub version: u32,
    /// When the process began the run, in seconds since 1970.
    pub time: Option<f64>,
    /// The time to read the data, the model and any saved state, until the run was ready.
    pub setup_ms: Option<f64>,
    /// Steps already done.
    pub step: usize,
    /// Steps in the whole run.
    pub steps: usize,
    /// The run folder.
    pub out: PathBuf,
    /// The model that the run began with.
    pub model: String,
    /// Numbers in the model, without any adapter.
    pub parameters: usize,
    /// Numbers being trained.
    pub trainable: usize,
    /// The rank of the adapter being trained.
    pub lora: Option<usize>,
    /// What data was read, in words.
    pub data: String,
    /// Where the model runs, in words.
    pub device: String,
    /// The precision of its products.
    pub precision: String,
    /// Sequences in a micro-batch.
    pub batch: usize,
    /// Tokens in a sequence, or in the longest row.
    pub seq: usize,
    /// Micro-batches in a step.
    pub accum: usize,
    /// The peak learning rate.
    pub lr: f64,
    /// Steps to the peak.
    pub warmup: usize,
    /// AdamW's decay of matrices.
    pub weight_decay: f64,
    /// The largest gradient norm that is applied; 0 for no limit.
    pub clip: f64,
    /// The seed of the random weights and of the data's order.
    pub seed: u64,
    /// Whether activations are computed again in the backward pass.
    pub recompute: bool,
    /// An estimate of the memory that the run takes.
    pub memory_bytes: u64,
    /// The folder with the programs that the device gets, where it has such.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub programs: Option<PathBuf>,
}

impl fmt::Display for Start {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            steps,
            batch,
            seq,
            accum,
            lr,
            warmup,
            weight_decay,
            clip,
            seed,
            ..
        } = self;
        write!(
            f,
            "model     {}, {} parameters",
            self.model,
            Count(self.parameters)
        )?;
        if let Some(rank) = self.lora {
            write!(f, "; LoRA of rank {rank} trains {}", Count(self.trainable))?;
        }
        write!(
            f,
            "\ndata      {}",
            self.data.trim_end().replace('\n', "\n          ")
        )?;
        write!(
            f,
            "\nsteps     {steps}, each of batch {batch} × seq {seq} × accum {accum}"
        )?;
        if self.step > 0 {
            write!(f, "; continuing after step {}", self.step)?;
        }
        write!(
            f,
            "\nAdamW     lr {lr:e}, warmup {warmup}, weight decay {weight_decay}"
        )?;
        write!(f, ", clip {clip}, seed {seed}")?;
        write!(f, "\ndevice    {}, {}", self.device, self.precision)?;
        write!(f, "\nmemory    about {}", Bytes(self.memory_bytes))?;
        if self.recompute {
            write!(f, ", recomputing activations")?;
        }
        write!(f, "\nout       {}", self.out.display())
    }
}

/// One update of the weights.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// Its number.
    pub step: usize,
    /// The mean over the step's target tokens, in nats, before the update.
    pub loss: f64,
    /// The learning rate.
    pub lr: f64,
    /// The gradient's norm before clipping.
    pub grad_norm: f64,
    /// Tokens read, without padding.
    pub tokens: usize,
    /// The time that it took.
    pub step_ms: f64,
    /// The part of it that the update took.
    pub optimizer_ms: Option<f64>,
    /// The multiplications and additions that the model needs for it.
    pub flops: Option<u64>,
    /// About once a second, the use of the machine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    /// On a device beside the CPU, the factor that kept the gradients in its range.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scale: Option<f32>,
    /// On such a device, the step's counts, and the process's compiles so far.
    #[serde(flatten)]
    pub counts: Option<Counters>,
}

/// A loss on the held-out data.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Validation {
    /// Steps done.
    pub step: usize,
    /// The mean over target tokens, in nats.
    pub loss: f64,
}

/// How a process left a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// Every step is done.
    Finished,
    /// It saved and stopped when asked to.
    Stopped,
    /// It met an error. The last checkpoint stands.
    Failed,
}
