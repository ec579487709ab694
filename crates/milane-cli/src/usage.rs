//! The command line as a whole: its grammar, and what a mistake in it prints.

use std::ffi::OsString;

use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser};

use crate::commands::Command;
use crate::shared::Shared;

/// The commands that compute nothing. They take the flags of devices, but do not list them.
const DEVICELESS: [&str; 4] = ["completions", "data", "export", "watch"];

/// Train and run neural networks on the Apple Neural Engine, through Core ML, and on any CPU.
#[derive(Parser)]
#[command(name = "milane", version, max_term_width = 100)]
#[command(after_help = "`milane COMMAND --help` gives a command's flags and examples.")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub shared: Shared,
}

pub fn grammar() -> clap::Command {
    let whole = Cli::command();
    let of_devices = whole.get_arguments().filter(|it| it.get_id() != "json");
    let hidden: Vec<_> = of_devices.map(|it| it.clone().hide(true)).collect();
    DEVICELESS.into_iter().fold(whole, |whole, name| {
        whole.mut_subcommand(name, |command| command.args(&hidden))
    })
}

pub fn parse(arguments: &[OsString]) -> clap::error::Result<Cli> {
    let line = ["milane".into()].into_iter().chain(arguments.to_vec());
    Cli::from_arg_matches(&grammar().try_get_matches_from(line)?)
}

/// What was wrong. A flag that is missing or unknown also gets the command's examples.
pub fn explain(error: &clap::Error, arguments: &[OsString]) -> String {
    let (text, whole) = (error.to_string(), grammar());
    let text = text.trim_start_matches("error: ").trim_end();
    let command = arguments.iter().find_map(|it| whole.find_subcommand(it));
    match (error.kind(), command.and_then(|it| it.get_after_help())) {
        (ErrorKind::UnknownArgument | ErrorKind::MissingRequiredArgument, Some(examples)) => {
            format!("{text}\n\n{examples}")
        }
        _ => text.into(),
    }
}
