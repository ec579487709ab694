//! `milane data`

use std::path::PathBuf;

use milane_llm::data::{InspectOptions, inspect};

use crate::flags::ChatFlags;
use crate::{Result, Shared};

/// Check data as `train` would read it, and show what the loss falls on
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  milane data --data chat.jsonl --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct"
)]
pub struct Args {
    /// Text, JSONL or token (.bin) files, or folders of them
    #[arg(long, value_name = "PATH", num_args = 1.., required = true)]
    data: Vec<PathBuf>,
    /// The model to be trained [default: tiny, unless --tokenizer is given]
    #[arg(long)]
    model: Option<String>,
    /// A tokenizer's file, folder or Hub id [default: the model's, or one trained on the data]
    #[arg(long, value_name = "PATH|ID")]
    tokenizer: Option<String>,
    /// Tokens in a window of text, or in the longest row [default: 256; for JSONL up to 2048]
    #[arg(long)]
    seq: Option<usize>,
    /// How many rows to show
    #[arg(long, value_name = "N", default_value_t = 2)]
    rows: usize,
    #[command(flatten)]
    chat: ChatFlags,
}

pub fn run(args: Args, shared: &Shared) -> Result {
    let inspection = inspect(&InspectOptions {
        data: args.data,
        model: args.model,
        tokenizer: args.tokenizer,
        seq: args.seq,
        rows: args.rows,
        chat: args.chat.options(),
    })?;
    shared.report(&inspection, &inspection)
}
