//! `milane eval`

use std::ops::ControlFlow;
use std::path::PathBuf;

use milane_llm::eval::{EvalOptions, evaluate};

use crate::flags::{ChatFlags, ModelFlags};
use crate::{Result, Shared, progress};

/// Measure a model's loss and perplexity on some data
#[derive(clap::Args)]
#[command(after_help = "Example:\n  milane eval --model runs/book --data other-book.txt")]
pub struct Args {
    #[command(flatten)]
    model: ModelFlags,
    /// Text, JSONL or token (.bin) files, or folders of them
    #[arg(long, value_name = "PATH", num_args = 1.., required = true)]
    data: Vec<PathBuf>,
    /// Tokens in a window of text, or in the longest row [default: 256, or a run's own if less; for JSONL up to 2048]
    #[arg(long)]
    seq: Option<usize>,
    #[command(flatten)]
    chat: ChatFlags,
}

pub fn run(args: Args, shared: &Shared) -> Result {
    let (source, loading) = args.model.open(shared)?;
    let options = EvalOptions {
        data: args.data,
        seq: args.seq,
        chat: args.chat.options(),
    };
    let show = progress::bar();
    let score = evaluate(&source, &loading, &options, move |done, total| {
        show(done, total);
        ControlFlow::Continue(())
    })?;
    shared.report(&score, score)
}
