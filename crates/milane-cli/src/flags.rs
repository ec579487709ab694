//! Groups of flags that several subcommands take.

use std::path::PathBuf;

use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser, TypedValueParser};
use milane::Device;
use milane_llm::chat::ChatOptions;
use milane_llm::generate::{Generator, Request, Sampling};
use milane_llm::{Loading, Quantization, Source};

use crate::values::choice;
use crate::{Result, Shared};

/// A trained model to run.
#[derive(clap::Args)]
pub struct ModelFlags {
    /// A run folder, model folder, Hub id or checkpoint
    #[arg(long)]
    model: String,
    /// A LoRA adapter's folder
    #[arg(long, value_name = "DIR", visible_alias = "adapter-path")]
    adapter: Option<PathBuf>,
    /// A tokenizer's file, folder or Hub id [default: the model's]
    #[arg(long, value_name = "PATH|ID")]
    tokenizer: Option<String>,
    /// Hold the matrices in fewer bits
    #[arg(long, value_parser = choice::<Quantization>())]
    quantize: Option<Quantization>,
    /// Text to calibrate int8 activations on, for Apple's devices [default: a built-in sample]
    #[arg(long, value_name = "FILE", requires = "quantize")]
    calibration: Option<PathBuf>,
    /// Allow a preset or a config.json, whose weights are random
    #[arg(long)]
    scratch: bool,
}

impl ModelFlags {
    pub fn open(&self, shared: &Shared) -> Result<(Source, Loading)> {
        let loading = Loading {
            hardware: shared.hardware(),
            tokenizer: self.tokenizer.clone(),
            quantize: self.quantize,
            calibration: self.calibration.clone(),
            scratch: self.scratch,
        };
        Ok((Source::open(&self.model, self.adapter.as_deref())?, loading))
    }
}

/// A model that generates.
#[derive(clap::Args)]
pub struct GeneratorFlags {
    #[command(flatten)]
    model: ModelFlags,
    /// Read prompts on this device, into a cache that it shares with --device
    #[arg(long, value_name = "DEVICE", value_parser = choice::<Device>())]
    prefill_device: Option<Device>,
}

impl GeneratorFlags {
    pub fn generator(&self, shared: &Shared) -> Result<Generator> {
        let (source, loading) = self.model.open(shared)?;
        let mut generator = Generator::new(&source, &loading)?;
        if let Some(device) = self.prefill_device {
            generator.prefill_on(&source, device)?;
        }
        Ok(generator)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Chat template")]
pub struct ChatFlags {
    /// The system message [default: the run's, or the template's]
    #[arg(long, value_name = "TEXT", visible_alias = "system-prompt")]
    system: Option<String>,
    /// Whether a model that can think does so
    #[arg(long, value_parser = PossibleValuesParser::new(["on", "off"]).map(|it| it == "on"))]
    think: Option<bool>,
}

impl ChatFlags {
    pub fn options(&self) -> ChatOptions {
        ChatOptions {
            system: self.system.clone(),
            think: self.think,
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling (by default as the model's generation_config.json says)")]
pub struct SamplingFlags {
    /// The most tokens to generate [default: 2048, or up to the length that a run trained on]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Higher is more varied; 0 always takes the likeliest token
    #[arg(
        long,
        value_name = "T",
        visible_alias = "temp",
        allow_negative_numbers = true
    )]
    temperature: Option<f64>,
    /// Keep the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Keep the likeliest tokens whose probabilities add up to P
    #[arg(long, value_name = "P")]
    top_p: Option<f64>,
    /// Drop tokens that are less than P times as likely as the likeliest
    #[arg(long, value_name = "P")]
    min_p: Option<f64>,
    /// Discourage tokens that have already appeared; 1 does not
    #[arg(long, value_name = "X")]
    repetition_penalty: Option<f64>,
    /// End before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    /// Go on past the model's end tokens
    #[arg(long)]
    ignore_eos: bool,
}

impl SamplingFlags {
    pub fn request(&self, shared: &Shared) -> Request {
        Request {
            max_tokens: self.max_tokens,
            stop: self.stop.clone(),
            ignore_eos: self.ignore_eos,
            keep_logits: false,
            sampling: Sampling {
                temperature: self.temperature,
                top_k: self.top_k,
                top_p: self.top_p,
                min_p: self.min_p,
                repetition_penalty: self.repetition_penalty,
                seed: shared.seed,
            },
        }
    }
}
