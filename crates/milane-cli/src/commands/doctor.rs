//! `milane doctor`

use std::process::Command;

use milane::Device;
use milane_tools::doctor::{self, Report};

use crate::{Result, Shared};

const EXAMPLES: &str = "Examples:
  milane doctor
  milane doctor --json > report.json
  milane doctor --device ane-sim --chip m1";

/// Test this machine's Neural Engine and Core ML, and store what works
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Be the child process that runs the probes
    #[arg(long, hide = true)]
    serve: bool,
}

pub fn run(args: Args, shared: &Shared) -> Result {
    let options = shared.hardware().options();
    if args.serve {
        return Ok(doctor::serve(&options)?);
    }
    let report = Report::gather(&options, child(shared))?;
    shared.report(&report, &report)?;
    Ok(report.verdict()?)
}

/// Before any other command uses the Neural Engine for the first time, probes it.
pub fn probe_if_new(shared: &Shared) -> Result {
    if shared.device == Some(Device::Ane) {
        doctor::probe_once(child(shared));
    }
    Ok(())
}

fn child(shared: &Shared) -> Command {
    let options = shared.hardware().options();
    let mut command = Command::new(&shared.program[0]);
    command.args(&shared.program[1..]);
    command.args([
        "doctor",
        "--serve",
        "--device",
        &options.device.to_string(),
        "--chip",
        &options.chip.to_string(),
    ]);
    command
}
