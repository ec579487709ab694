//! `milane export`

use std::path::PathBuf;

use milane_llm::export::{self, ExportOptions, Format, Storage};
use milane_llm::weights::Dtype;
use milane_llm::{Quantization, Source};

use crate::flags::ChatFlags;
use crate::values::{choice, model_path};
use crate::{Result, Shared, progress};

const EXAMPLES: &str = "Examples:
  milane export --model runs/mine --format gguf --quantize int8 --out mine.gguf
  milane export --model runs/mine --format hf --out merged";

/// Write a model, with its adapter merged in, for other tools
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A run folder, model folder, Hub id or checkpoint
    #[arg(long)]
    model: String,
    /// A LoRA adapter's folder
    #[arg(long, value_name = "DIR", visible_alias = "adapter-path")]
    adapter: Option<PathBuf>,
    /// A tokenizer's file, folder or Hub id [default: the model's]
    #[arg(long, value_name = "PATH|ID")]
    tokenizer: Option<String>,
    /// hf for transformers, mlx-lm and vLLM; gguf for llama.cpp and Ollama; llama2c; coreml for apps
    #[arg(long, value_parser = choice::<Format>())]
    format: Format,
    /// The file to write, or for hf the folder
    #[arg(long, value_name = "PATH", value_parser = model_path())]
    out: PathBuf,
    /// Store the matrices in fewer bits
    #[arg(long, conflicts_with = "dtype", value_parser = choice::<Quantization>())]
    quantize: Option<Quantization>,
    /// Store the matrices in this type [default: the model's, or a finer one that keeps an adapter]
    #[arg(long, value_parser = choice::<Dtype>())]
    dtype: Option<Dtype>,
    /// For coreml, the tokens that the cache holds [default: the model's context, up to 2048]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// Allow a preset or a config.json, whose weights are random
    #[arg(long)]
    scratch: bool,
    /// Replace an earlier export
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    chat: ChatFlags,
}

pub fn run(args: Args, shared: &Shared) -> Result {
    if shared.hardware().precision.is_some() {
        return Err(
            "an export computes nothing: use --dtype or --quantize, not --precision".into(),
        );
    }
    let source = Source::open(&args.model, args.adapter.as_deref())?;
    let options = ExportOptions {
        format: args.format,
        out: args.out,
        storage: Storage::chosen(args.quantize, args.dtype)?,
        tokenizer: args.tokenizer,
        chat: args.chat.options(),
        context: args.context,
        scratch: args.scratch,
        force: args.force,
    };
    let exported = export::export(&source, &options, progress::bar())?;
    shared.report(&exported, &exported)
}
