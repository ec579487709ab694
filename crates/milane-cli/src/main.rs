//! The `milane` command. It parses flags and prints results; the libraries do the work.
#![deny(unsafe_code)]

mod commands;
mod flags;
mod interrupt;
mod monitor;
mod output;
mod progress;
mod shared;
//! The `milane` executable.

use std::env;
use std::process::ExitCode;

fn main() -> ExitCode {
    let program = env::current_exe().map_or("milane".into(), Into::into);
    milane_cli::run(vec![program], env::args_os().skip(1).collect()).into()
}
