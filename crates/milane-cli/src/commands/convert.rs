//! `milane convert`

use std::path::PathBuf;

use milane::Precision;
use milane::convert::Choices;
use milane_tools::convert::{self, Request};

use crate::values::{dimension, model_path};
use crate::{Result, Shared};

const EXAMPLES: &str = "Examples:
  milane convert resnet.onnx --out resnet.mlpackage
  milane convert minilm.onnx --out minilm.mlpackage --dim batch_size=1 --dim sequence_length=32,128

The package computes in f16, as the Neural Engine needs, unless you give --precision f32.";

/// Write an ONNX model or a milane graph as a Core ML package
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The model: FILE.onnx, or a graph that milane saved
    file: PathBuf,
    /// The package to write
    #[arg(long, value_name = "X.mlpackage", value_parser = model_path())]
    out: PathBuf,
    /// The size of a named dimension, or several; may be repeated [default: that of --inputs]
    #[arg(long, value_name = "NAME=N[,N...]", value_parser = dimension)]
    dim: Vec<(String, Vec<usize>)>,
    /// Arrays on which to compare the package with the model [default: seeded ones]
    #[arg(long, value_name = "IN.npz")]
    inputs: Option<PathBuf>,
    /// Also compile the package into this folder, which needs a Mac
    #[arg(long, value_name = "DIR", value_parser = model_path())]
    compiled: Option<PathBuf>,
    /// Replace an earlier package
    #[arg(long)]
    force: bool,
}

pub fn run(args: Args, shared: &Shared) -> Result {
    let (hardware, mut sizes) = (shared.hardware(), Choices::new());
    for (name, more) in args.dim {
        sizes.entry(name).or_default().extend(more);
    }
    let request = Request {
        file: &args.file,
        out: &args.out,
        sizes,
        inputs: args.inputs.as_deref(),
        seed: shared.seed.unwrap_or(0),
        precision: hardware.precision.unwrap_or(Precision::F16),
        compiled: args.compiled.as_deref(),
        force: args.force,
    };
    let report = convert::convert(hardware.options(), request)?;
    shared.report(&report, &report)
}
