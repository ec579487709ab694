//! `milane train`

use std::path::PathBuf;

use milane_llm::train::{Conduct, Outcome, Recipe, Run, Settings};

use crate::flags::ChatFlags;
use crate::monitor::{ProfileFlag, Watcher};
use crate::progress::Progress;
use crate::values::{amount, bytes, count, model_path};
use crate::{Result, Shared, interrupt};

const EXAMPLES: &str = "Examples:
  milane train --data book.txt --out runs/book
  milane train --model HuggingFaceTB/SmolLM2-135M-Instruct --lora 8 --data chat.jsonl
  milane train --resume --out runs/book";

/// Train a language model from scratch, or fine-tune one
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub struct Args {
    /// Text, JSONL or token (.bin) files, or folders of them
    #[arg(long, value_name = "PATH", num_args = 1.., required_unless_present = "resume")]
    data: Vec<PathBuf>,
    /// A preset (tiny, stories15m, stories110m, qwen3-0.6b), config.json, folder, Hub id or checkpoint [default: tiny]
    #[arg(long)]
    model: Option<String>,
    /// A tokenizer's file, folder or Hub id [default: the model's, or one trained on the data]
    #[arg(long, value_name = "PATH|ID")]
    tokenizer: Option<String>,
    /// Start from random weights
    #[arg(long)]
    scratch: bool,
    /// The run folder [default: a new one under runs/]
    #[arg(long, value_name = "DIR", value_parser = model_path())]
    out: Option<PathBuf>,
    /// Continue the run in --out
    #[arg(long, requires = "out", conflicts_with = "force")]
    resume: bool,
    /// Replace the run in --out
    #[arg(long)]
    force: bool,
    /// Show the settings, and where each op of a step would run and what it would cost; train nothing
    #[arg(long, conflicts_with = "resume")]
    dry_run: bool,

    /// Updates in the whole run, also on resume [default: three passes, at most 10000]
    #[arg(long, visible_alias = "iters", value_parser = count(), help_heading = "Steps")]
    steps: Option<usize>,
    /// Sequences in a micro-batch [default: 10 from scratch, else 8, split to fit memory]
    #[arg(long, visible_alias = "batch-size", value_parser = count(), help_heading = "Steps")]
    batch: Option<usize>,
    /// Tokens in a sequence, or in the longest row [default: 256; for JSONL up to 2048]
    #[arg(long, value_parser = count(), help_heading = "Steps")]
    seq: Option<usize>,
    /// Micro-batches in a step [default: 1]
    #[arg(long, value_parser = count(), help_heading = "Steps")]
    accum: Option<usize>,
    /// Peak learning rate [default: from scratch by the model's width; 2e-5 to fine-tune; 2e-4 for LoRA]
    #[arg(long, visible_alias = "learning-rate", value_parser = amount, help_heading = "Steps")]
    lr: Option<f64>,
    /// Steps to the peak rate [default: 5%, at most 100]
    #[arg(long, help_heading = "Steps")]
    warmup: Option<usize>,
    /// Largest gradient norm; 0 turns clipping off [default: 1]
    #[arg(long, value_parser = amount, help_heading = "Steps")]
    clip: Option<f64>,
    /// Decay of matrices [default: 0.1 from scratch, else 0]
    #[arg(long, value_parser = amount, help_heading = "Steps")]
    weight_decay: Option<f64>,

    /// Freeze the model and train an adapter of this rank
    #[arg(long, value_name = "RANK", value_parser = count(), help_heading = "LoRA")]
    lora: Option<usize>,
    /// Train this adapter of --model further
    #[arg(long, value_name = "DIR", requires = "model", help_heading = "LoRA")]
    adapter: Option<String>,
    /// The adapter's scale is alpha / rank [default: twice the rank]
    #[arg(long, value_name = "ALPHA", value_parser = amount, help_heading = "LoRA")]
    lora_alpha: Option<f64>,
    /// Projections to adapt, such as q,v [default: q,k,v,o,gate,up,down]
    #[arg(
        long,
        value_name = "NAMES",
        value_delimiter = ',',
        help_heading = "LoRA"
    )]
    lora_targets: Option<Vec<String>>,
    /// Adapt only the last N layers
    #[arg(long, value_name = "N", value_parser = count(), help_heading = "LoRA")]
    lora_layers: Option<usize>,

    /// Steps between checkpoints; 0 saves only at the end [default: every ten minutes]
    #[arg(long, value_name = "STEPS", help_heading = "Running")]
    save_every: Option<usize>,
    /// Steps between validations; 0 for none [default: ten times a run]
    #[arg(long, value_name = "STEPS", help_heading = "Running")]
    eval_every: Option<usize>,
    /// Save and stop after this step, to resume later
    #[arg(long, value_name = "STEP", help_heading = "Running")]
    stop_after: Option<usize>,
    /// Length of the sample at the end; 0 for none [default: 100]
    #[arg(long, value_name = "N", help_heading = "Running")]
    sample_tokens: Option<usize>,
    /// Memory to stay within, such as 4GB [default: half of the machine's, if that can be done]
    #[arg(long, value_name = "SIZE", value_parser = bytes, help_heading = "Running")]
    max_memory: Option<u64>,
    /// Compute activations again in the backward pass [default: when memory is short]
    #[arg(long, visible_alias = "grad-checkpoint", help_heading = "Running")]
    recompute: bool,
    /// Show the run on a dashboard, as `milane watch` does
    #[arg(long, help_heading = "Running")]
    dashboard: bool,
    #[command(flatten)]
    profile: ProfileFlag,

    #[command(flatten)]
    chat: ChatFlags,
}

impl Args {
    fn settings(self, shared: &Shared) -> Settings {
        Settings {
            data: self.data,
            out: self.out,
            steps: self.steps,
            resume: self.resume,
            force: self.force,
            stop_after: self.stop_after,
            recipe: Recipe {
                model: self.model,
                adapter: self.adapter,
                tokenizer: self.tokenizer,
                scratch: self.scratch,
                batch: self.batch,
                seq: self.seq,
                accum: self.accum,
                lr: self.lr,
                warmup: self.warmup,
                clip: self.clip,
                weight_decay: self.weight_decay,
                seed: shared.seed,
                lora: self.lora,
                lora_alpha: self.lora_alpha,
                lora_targets: self.lora_targets,
                lora_layers: self.lora_layers,
                chat: self.chat.options(),
            },
            conduct: Conduct {
                hardware: shared.hardware(),
                max_memory: self.max_memory,
                recompute: self.recompute.then_some(true),
                save_every: self.save_every,
                eval_every: self.eval_every,
                sample_tokens: self.sample_tokens,
            },
        }
    }
}

pub fn run(args: Args, shared: &Shared) -> Result {
    if args.dry_run {
        let forecast = Run::forecast(&args.settings(shared))?;
        return shared.report(&forecast, &forecast);
    }
    let (dashboard, profile) = (args.dashboard, args.profile.clone());
    let run = Run::prepare(&args.settings(shared))?;
    let stop = interrupt::on_any_signal()?;
    let mut progress = Progress::new();
    let mut watcher = Watcher::default();
    if dashboard {
        watcher.open(&run, stop.clone())?;
    }
    let summary = profile.around(run.context().clone(), || {
        Ok(run.train(&stop, |event| watcher.pass(event, &mut progress))?)
    });
    drop(watcher);
    let summary = summary?;
    shared.report(&summary, &summary)?;
    if summary.outcome == Outcome::Stopped {
        interrupt::exit_if_set(&stop);
    }
    Ok(())
}
