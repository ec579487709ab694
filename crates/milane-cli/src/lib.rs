//! The `milane` command. It parses flags and prints results; the libraries do the work.
#![forbid(unsafe_code)]

mod commands;
mod flags;
mod interrupt;
mod monitor;
mod output;
mod progress;
mod shared;
mod usage;
mod values;

use std::ffi::OsString;

use clap::error::ErrorKind;

use shared::Shared;
use usage::Cli;

/// Every error's message is complete, so the command only prints it.
type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const DONE: u8 = 0;
const FAILED: u8 = 1;
const BAD_USAGE: u8 = 2;

/// Runs the command, and gives its exit status. `program` is the command line that starts milane
/// again, as a child process: its executable, or Python and its script.
pub fn run(program: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    let Cli { command, shared } = match usage::parse(&arguments) {
        Ok(cli) => cli,
        Err(error) => return refuse(&error, &arguments),
    };
    let shared = shared.started_by(program);
    output::show_logs();
    match command.run(&shared) {
        Ok(()) => DONE,
        Err(error) if output::is_closed_pipe(&*error) => DONE,
        Err(error) => {
            output::failure(&error.to_string(), shared.owes_json());
            FAILED
        }
    }
}

/// Ends a command line that runs nothing: a mistake, or a request for help.
fn refuse(error: &clap::Error, arguments: &[OsString]) -> u8 {
    if error.use_stderr() && error.kind() != ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        let wants_json = arguments.iter().any(|it| it == "--json");
        output::failure(&usage::explain(error, arguments), wants_json);
    } else {
        // Whoever has closed the pipe wants no more help.
        let _ = error.print();
    }
    if error.use_stderr() { BAD_USAGE } else { DONE }
}
