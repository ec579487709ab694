//! The `milane` command. It parses flags and prints results; the libraries do the work.
#![deny(unsafe_code)]

mod commands;
mod flags;
mod interrupt;
mod monitor;
mod output;
mod progress;
mod shared;

use std::process::ExitCode;

use clap::Parser;

use commands::Command;
use shared::Shared;

/// Every error's message is complete, so the command only prints it.
type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Train and run neural networks on the Apple Neural Engine, through Core ML, and on any CPU.
#[derive(Parser)]
#[command(name = "milane", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    shared: Shared,
}

fn main() -> ExitCode {
    let Cli { command, shared } = Cli::parse();
    output::show_logs();
    match command.run(&shared) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if output::is_closed_pipe(&*error) => ExitCode::SUCCESS,
        Err(error) => {
            output::note(format_args!("error: {error}"));
            ExitCode::FAILURE
        }
    }
}
