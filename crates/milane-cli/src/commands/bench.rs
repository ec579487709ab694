//! `milane bench`

use std::path::PathBuf;

use milane_tools::bench::{self, Benchmark, Options};
use milane_tools::{Contents, Destination};

use crate::values::choice;
use crate::{Result, Shared};

const EXAMPLES: &str = "Examples:
  milane bench --device ane --report bench.md
  milane bench --only peak,sweep --precision f32";

/// Measure what a device can do, and how fast
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The benchmarks to run [default: all]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = choice::<Benchmark>())]
    only: Vec<Benchmark>,
    /// The models to train and run [default: the presets]
    #[arg(long, num_args = 1..)]
    model: Vec<String>,
    /// Take small sizes, to see in seconds that everything works
    #[arg(long)]
    quick: bool,
    /// Also write a Markdown report, which names no user or host
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

pub fn run(args: Args, shared: &Shared) -> Result {
    let file = args
        .report
        .map(|it| Destination::new(&it, Contents::Benchmarks));
    let file = file.transpose()?;
    let options = Options {
        hardware: shared.hardware(),
        only: args.only,
        models: args.model,
        quick: args.quick,
    };
    let spinner = indicatif::ProgressBar::new_spinner();
    let report = bench::run(&options, |case| spinner.set_message(case.to_owned()));
    spinner.finish_and_clear();
    let report = report?;
    shared.report(&report, &report)?;
    if let Some(file) = file {
        file.write_text(&report.markdown())?;
    }
    if report.has_failed() {
        return Err("a benchmark failed; its row says why".into());
    }
    Ok(())
}
