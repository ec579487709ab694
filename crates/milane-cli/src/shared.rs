//! The flags that every subcommand takes.

use std::error::Error;
use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Write};
use std::str::FromStr;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use milane::{Chip, Device, Precision};
use milane_llm::Hardware;
use serde::Serialize;
use strum::VariantNames;

use crate::{Result, output};

#[derive(clap::Args)]
#[command(next_help_heading = "Shared options", next_display_order = 100)]
pub struct Shared {
    /// Where to compute [default: auto]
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
}

/// Parses an enum, and lists its variants in the help.
pub fn choice<T>() -> impl TypedValueParser<Value = T>
where
    T: VariantNames + FromStr<Err: Error + Send + Sync + 'static> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|name| name.parse::<T>())
}

impl Shared {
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
