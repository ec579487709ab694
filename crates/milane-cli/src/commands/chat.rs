//! `milane chat`

use std::ops::ControlFlow;
use std::sync::atomic::Ordering;

use milane_llm::generate::Chat;
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use serde_json::json;

use crate::flags::{ChatFlags, GeneratorFlags, SamplingFlags};
use crate::{Result, Shared, interrupt, output};

const HELP: &str = "/reset starts again, Ctrl-C cuts an answer short, and /quit or Ctrl-D leaves.";

/// Talk to a model
#[derive(clap::Args)]
#[command(after_help = "Example:\n  milane chat --model HuggingFaceTB/SmolLM2-135M-Instruct")]
pub struct Args {
    #[command(flatten)]
    model: GeneratorFlags,
    #[command(flatten)]
    chat: ChatFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
}

pub fn run(args: Args, shared: &Shared) -> Result {
    let mut conversation = Chat::new(args.model.generator(shared)?, &args.chat.options())?;
    let request = args.sampling.request(shared);
    let is_typed = std::io::IsTerminal::is_terminal(&std::io::stdin());
    let behavior = if is_typed {
        Behavior::PreferTerm
    } else {
        Behavior::Stdio
    };
    let mut editor = DefaultEditor::with_config(
        Config::builder()
            .auto_add_history(true)
            .behavior(behavior)
            .build(),
    )?;
    let stop = interrupt::on_ctrl_c()?;
    let mut turns = Vec::new();
    output::note(HELP);
    loop {
        let line = match editor.readline(if is_typed { ">> " } else { "" }) {
            Err(ReadlineError::Eof) => break,
            Err(ReadlineError::Interrupted) => continue,
            line => line?,
        };
        match line.trim_start_matches('\u{feff}').trim() {
            "" => {}
            "/quit" | "/exit" => break,
            "/reset" => conversation.reset(),
            "/help" => output::note(HELP),
            text => {
                let mut written = Ok(());
                let reply = conversation.reply(text, &request, |piece| {
                    if !shared.json {
                        written = output::print(piece);
                    }
                    let goes_on = written.is_ok() && !stop.load(Ordering::Relaxed);
                    if goes_on {
                        ControlFlow::Continue(())
                    } else {
                        ControlFlow::Break(())
                    }
                });
                written?;
                stop.store(false, Ordering::Relaxed);
                match reply {
                    Ok(reply) if shared.json => turns.push(reply),
                    Ok(reply) => {
                        output::print("\n")?;
                        reply.limit.into_iter().for_each(output::note);
                    }
                    Err(error) if is_typed => output::note(format_args!("error: {error}")),
                    Err(error) => return Err(error.into()),
                }
            }
        }
    }
    if shared.json {
        shared.report(&json!({ "turns": turns }), "")
    } else {
        Ok(())
    }
}
