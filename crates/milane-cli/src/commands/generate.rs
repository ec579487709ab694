//! `milane generate`

use std::io;
use std::ops::ControlFlow;
use std::path::PathBuf;

use milane_llm::generate::{Request, read_prompt};

use crate::flags::{ChatFlags, GeneratorFlags, SamplingFlags};
use crate::monitor::ProfileFlag;
use crate::{Result, Shared, output};

const EXAMPLES: &str = "Examples:
  milane generate --model runs/book --prompt \"It was\"
  milane generate --model HuggingFaceTB/SmolLM2-135M-Instruct --prompt - < question.txt";

/// Continue a prompt, or answer it if the model has a chat template
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    model: GeneratorFlags,
    /// The text to continue or answer; `-` reads standard input
    #[arg(
        long,
        value_name = "TEXT",
        default_value = "",
        hide_default_value = true,
        allow_hyphen_values = true
    )]
    prompt: String,
    /// Continue the prompt as it is, with no chat template
    #[arg(long, visible_alias = "ignore-chat-template", conflicts_with_all = ["system", "think"])]
    raw: bool,
    /// Also write each generated token's logits to a safetensors file
    #[arg(long, value_name = "FILE")]
    logits: Option<PathBuf>,
    #[command(flatten)]
    profile: ProfileFlag,
    #[command(flatten)]
    chat: ChatFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
}

pub fn run(args: Args, shared: &Shared) -> Result {
    let text = if args.prompt == "-" {
        read_prompt(io::stdin())?
    } else {
        args.prompt
    };
    let mut generator = args.model.generator(shared)?;
    let prompt = generator.prompt(&text, args.raw, &args.chat.options())?;
    let request = Request {
        keep_logits: args.logits.is_some(),
        ..args.sampling.request(shared)
    };

    // A continuation reads best after its beginning.
    let is_answer = !args.raw && generator.has_chat_template();
    let mut lead = if is_answer { String::new() } else { text };
    let mut written = Ok(());
    let print = |piece: &str| {
        if !shared.json {
            written = output::print(&(std::mem::take(&mut lead) + piece));
        }
        if written.is_ok() {
            ControlFlow::Continue(())
        } else {
            ControlFlow::Break(())
        }
    };
    let completion = args.profile.around(generator.context().clone(), || {
        Ok(generator.generate(&prompt, &request, print)?)
    })?;
    written?;
    if !shared.json {
        output::print("\n")?;
    }
    if let Some(path) = &args.logits {
        completion.save_logits(path)?;
    }
    if shared.json {
        shared.report(&completion, "")?;
    }
    completion.limit.into_iter().for_each(output::note);
    output::note(completion.speed());
    Ok(())
}
