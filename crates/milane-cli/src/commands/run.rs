//! `milane run`

use std::num::NonZeroUsize;
use std::path::PathBuf;

use milane::Context;
use milane_tools::run::Request;

use crate::{Result, Shared};

/// Run an ONNX model or a milane graph
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  milane run model.onnx --inputs in.npz --outputs out.npz --repeat 20"
)]
pub struct Args {
    /// The model: FILE.onnx, or a graph that milane saved
    file: PathBuf,
    /// An array for each input, by name, as numpy.savez writes them
    #[arg(long, value_name = "IN.npz")]
    inputs: Option<PathBuf>,
    /// Write the outputs here
    #[arg(long, value_name = "OUT.npz")]
    outputs: Option<PathBuf>,
    /// Time this many runs, and report the median
    #[arg(long, value_name = "N", default_value = "1")]
    repeat: NonZeroUsize,
    /// List where each op runs, and why
    #[arg(long)]
    explain: bool,
    /// Compare the device with the CPU, and name the first op that differs
    #[arg(long)]
    check: bool,
}

pub fn run(args: Args, shared: &Shared) -> Result {
    let target = args
        .outputs
        .as_ref()
        .and_then(|path| path.canonicalize().ok());
    for source in args.inputs.iter().chain([&args.file]) {
        if target.is_some() && source.canonicalize().ok() == target {
            return Err(format!(
                "--outputs would replace {}: choose another name",
                source.display()
            )
            .into());
        }
    }
    let request = Request {
        file: &args.file,
        inputs: args.inputs.as_deref(),
        outputs: args.outputs.as_deref(),
        repeat: args.repeat.get(),
        explain: args.explain,
        check: args.check,
    };
    let report = milane_tools::run::run(&Context::new(shared.hardware().options())?, request)?;
    shared.report(&report, &report)?;
    match report.check {
        Some(check) if !check.passed => Err("the device's results differ from the CPU's".into()),
        _ => Ok(()),
    }
}
