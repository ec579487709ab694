//! The flags that every subcommand takes.

use std::cell::Cell;
use std::ffi::OsString;
use std::fmt::Display;

use clap::builder::PossibleValuesParser;
use milane::{Chip, Device, Precision};
use milane_llm::Hardware;
use serde::Serialize;
use strum::VariantNames;

use crate::values::choice;
use crate::{Result, output};

#[derive(clap::Args)]
#[command(next_help_heading = "Shared options", next_display_order = 100)]
pub struct Shared {
    /// Where to compute; coreml reaches Apple's GPU [default: auto]
    #[arg(long, global = true, value_parser = choice::<Device>())]
    pub device: Option<Device>,
    /// The chip that a simulator plays [default: m4]
    #[arg(long, global = true, value_name = "m1..m5")]
    pub chip: Option<Chip>,
    /// The Neural Engine's plan: all that its probes allow, or only the safest forms [default: fast]
    #[arg(long, global = true, value_parser = ["fast", "safe"])]
    plan: Option<String>,
    /// CPU threads [default: every fast core]
    #[arg(long, global = true, value_name = "N")]
    pub threads: Option<usize>,
    /// How far products may be narrowed [default: auto]
    #[arg(long, global = true, value_parser = PossibleValuesParser::new([&["auto"], Precision::VARIANTS].concat()))]
    precision: Option<String>,
    /// The seed of random weights, of the data's order and of sampling
    #[arg(long, global = true, value_name = "N")]
    pub seed: Option<u64>,
    /// Print the result as one JSON object on standard output
    #[arg(long, global = true)]
    pub json: bool,
    /// The command line that starts milane again.
    #[arg(skip)]
    pub program: Vec<OsString>,
    #[arg(skip)]
    has_reported: Cell<bool>,
}

impl Shared {
    pub fn started_by(self, program: Vec<OsString>) -> Self {
        Self { program, ..self }
    }

    /// The device and the precision that were asked for.
    pub fn hardware(&self) -> Hardware {
        Hardware {
            device: self.device,
            chip: self.chip,
            threads: self.threads,
            safe_plan: self.plan.as_ref().map(|it| it == "safe"),
            precision: self.precision.as_ref().and_then(|it| it.parse().ok()),
        }
    }

    /// Prints a command's result: `value` with `--json`, or else `text`. A reader that has left
    /// changes neither the files that the command goes on to write nor its exit status.
    pub fn report(&self, value: &impl Serialize, text: impl Display) -> Result {
        let printed = match self.json {
            true => output::print_json(value),
            false => output::print(&format!("{text}\n")),
        };
        self.has_reported.set(printed.is_ok());
        match printed {
            Err(error) if !output::is_closed_pipe(&error) => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Whether `--json` still waits for its one object.
    pub fn owes_json(&self) -> bool {
        self.json && !self.has_reported.get()
    }
}
