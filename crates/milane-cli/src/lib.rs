//! The `milane` command. It parses flags and prints results; the libraries do the work.
#![deny(unsafe_code)]

mod commands;
mod flags;
mod interrupt;
mod monitor;
mod output;
mod progress;
mod shared;

use std::ffi::OsString;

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

/// Runs the command, and gives its exit status. `program` is the command line that starts milane
/// again, as a child process: its executable, or Python and its script.
pub fn run(program: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    let Cli {
        command,
        mut shared,
    } = Cli::parse_from(["milane".into()].into_iter().chain(arguments));
    shared.program = program;
    output::show_logs();
    match command.run(&shared) {
        Ok(()) => 0,
        Err(error) if output::is_closed_pipe(&*error) => 0,
        Err(error) => {
            output::note(format_args!("error: {error}"));
            1
        }
    }
}
