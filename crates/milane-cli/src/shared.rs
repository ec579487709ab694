//! The flags that every subcommand takes.

use std::fmt::Display;
use std::io::{self, Write};

use serde::Serialize;

use crate::{Result, output};

#[derive(clap::Args)]
#[command(next_help_heading = "Shared options", next_display_order = 100)]
pub struct Shared {
    /// Print the result as one JSON object on standard output
    #[arg(long, global = true)]
    pub json: bool,
}

impl Shared {
    /// Prints a command's result: `value` with `--json`, or else `text`.
    pub fn report(&self, value: &impl Serialize, text: impl Display) -> Result {
        if self.json {
            writeln!(io::stdout(), "{}", serde_json::to_string(value)?)?;
        } else {
            output::print(&format!("{text}\n"))?;
        }
        Ok(())
    }
}
