//! `milane run`

use std::path::PathBuf;

use milane::{Context, CoreMlOptions, Device, Options};
use milane_tools::run::{self, Request};

use crate::monitor::ProfileFlag;
use crate::values::count;
use crate::{Result, Shared};

const EACH: &str = "each";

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
    #[arg(long, value_name = "N", default_value = "1", value_parser = count())]
    repeat: usize,
    /// List where each op runs, and why
    #[arg(long)]
    explain: bool,
    /// Compare the device with the CPU, and name the first op that differs
    #[arg(long)]
    check: bool,
    /// The processors that Core ML may use; `each` tries every choice in turn [default: gpu]
    #[arg(long, value_parser = ["cpu", "gpu", "ane", "all", EACH])]
    compute_units: Option<String>,
    /// Keep Core ML's compiled models in this folder, and reuse those that are there
    #[arg(long, value_name = "DIR")]
    compiled: Option<PathBuf>,
    /// Do not offer Core ML the output tensors to write into
    #[arg(long)]
    no_backings: bool,
    /// Copy tensors to and from Core ML at each run
    #[arg(long)]
    no_reuse: bool,
    #[command(flatten)]
    profile: ProfileFlag,
}

pub fn run(args: Args, shared: &Shared) -> Result {
    let request = Request {
        file: &args.file,
        inputs: args.inputs.as_deref(),
        outputs: args.outputs.as_deref(),
        repeat: args.repeat,
        explain: args.explain,
        check: args.check,
    };
    let options = options(&args, shared)?;
    if args.compute_units.as_deref() == Some(EACH) {
        let sweep = run::sweep(&options, request)?;
        shared.report(&sweep, &sweep)?;
        return Ok(sweep.verdict()?);
    }
    let context = Context::new(options)?;
    let work = || Ok(run::run(&context, request)?);
    let report = args.profile.around(context.clone(), work)?;
    shared.report(&report, &report)?;
    Ok(report.verdict()?)
}

/// A flag that only Core ML has also chooses it as the device.
fn options(args: &Args, shared: &Shared) -> Result<Options> {
    let mut options = shared.hardware().options();
    if args.compute_units.is_some() || args.compiled.is_some() || args.no_backings || args.no_reuse
    {
        options.device = match options.device {
            Device::Auto | Device::Coreml => Device::Coreml,
            Device::CoremlSim => Device::CoremlSim,
            other => {
                return Err(format!(
                    "Core ML's flags need --device coreml or coreml-sim, not {other}"
                )
                .into());
            }
        };
    }
    options.coreml = CoreMlOptions {
        units: args
            .compute_units
            .as_deref()
            .filter(|&units| units != EACH)
            .map(str::parse)
            .transpose()?,
        compiled: args.compiled.clone(),
        placement: args.explain,
        backings: !args.no_backings,
        reuse: !args.no_reuse,
        ..options.coreml
    };
    Ok(options)
}
