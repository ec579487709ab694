//! `milane completions`

use clap_complete::Shell;
use serde_json::json;

use crate::{Result, Shared, usage};

/// Print a completion script for a shell
#[derive(clap::Args)]
#[command(after_help = "Example:\n  source <(milane completions zsh)")]
pub struct Args {
    /// The shell
    shell: Shell,
}

pub fn run(args: Args, shared: &Shared) -> Result {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut usage::grammar(), "milane", &mut script);
    let script = String::from_utf8(script)?;
    shared.report(&json!({ "script": script }), script.trim_end())
}
