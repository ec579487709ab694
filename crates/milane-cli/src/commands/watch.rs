//! `milane watch`

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use milane_tools::dashboard::Dashboard;
use serde_json::json;

use crate::{Result, Shared, interrupt};

const EXAMPLES: &str = "Examples:
  milane watch runs/book
  milane watch runs/a runs/b
  milane watch runs";

/// Show a live or finished run on a dashboard, or compare several
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Run folders, or a folder of them
    #[arg(value_name = "DIR", required = true)]
    runs: Vec<PathBuf>,
    /// Begin as the runs were after this step
    #[arg(long)]
    step: Option<usize>,
    /// Print one frame and end [default: when the output is not a terminal]
    #[arg(long)]
    once: bool,
}

pub fn run(args: Args, shared: &Shared) -> Result {
    let mut dashboard = Dashboard::open(&args.runs)?;
    dashboard.seek(args.step);
    if args.once || shared.json || !io::stdout().is_terminal() || !io::stderr().is_terminal() {
        return shared.report(
            &json!({"runs": dashboard.statuses()}),
            dashboard.frame(80, 24),
        );
    }
    let stop = interrupt::on_any_signal()?;
    dashboard.show("q quit", &stop)?;
    interrupt::exit_if_set(&stop);
    Ok(())
}
