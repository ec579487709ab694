//! `milane export`

use std::path::PathBuf;

use clap::ValueEnum;
use milane_llm::Source;
use milane_llm::export::{self, ExportOptions, Storage};
use milane_llm::weights::Dtype;

use crate::flags::ChatFlags;
use crate::{Result, Shared};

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
    /// What to write
    #[arg(long)]
    format: Format,
    /// The file to write, or for hf the folder
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
    /// Store the matrices in fewer bits
    #[arg(long, conflicts_with = "dtype")]
    quantize: Option<Quantize>,
    /// Store the matrices in this type [default: the model's, or a finer one that keeps an adapter]
    #[arg(long)]
    dtype: Option<Float>,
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

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// A folder for transformers, mlx-lm and vLLM
    Hf,
    /// A file for llama.cpp, and a Modelfile for Ollama
    Gguf,
    /// A checkpoint and a tokenizer for llama2.c
    Llama2c,
    /// A stateful package for Apple apps, and its tokenizer
    Coreml,
}

#[derive(Clone, Copy, ValueEnum)]
enum Quantize {
    Int8,
    Int4,
}

#[derive(Clone, Copy, ValueEnum)]
enum Float {
    F32,
    F16,
    Bf16,
}

pub fn run(args: Args, shared: &Shared) -> Result {
    if args.context.is_some() && !matches!(args.format, Format::Coreml) {
        return Err("--context is only for --format coreml".into());
    }
    let source = Source::open(&args.model, args.adapter.as_deref())?;
    let quantized = args.quantize.map(|it| match it {
        Quantize::Int8 => Storage::Int8,
        Quantize::Int4 => Storage::Int4,
    });
    let dtype = args.dtype.map(|it| match it {
        Float::F32 => Dtype::F32,
        Float::F16 => Dtype::F16,
        Float::Bf16 => Dtype::Bf16,
    });
    let options = ExportOptions {
        format: match args.format {
            Format::Hf => export::Format::Hf,
            Format::Gguf => export::Format::Gguf,
            Format::Coreml => export::Format::Coreml,
            Format::Llama2c => export::Format::Llama2c,
        },
        out: args.out,
        storage: quantized.or(dtype.map(Storage::Float)),
        tokenizer: args.tokenizer,
        chat: args.chat.options(),
        context: args.context,
        scratch: args.scratch,
        force: args.force,
    };
    let bar = indicatif::ProgressBar::no_length().with_style(
        indicatif::ProgressStyle::with_template("{wide_bar} {percent}%")?,
    );
    let exported = export::export(&source, &options, |done, total| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    });
    bar.finish_and_clear();
    let exported = exported?;
    shared.report(&exported, &exported)
}
