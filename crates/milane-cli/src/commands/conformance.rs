//! `milane conformance`

use std::path::PathBuf;

use milane::{Context, Device};
use milane_tools::{Contents, Destination, conformance};

use crate::values::choice;
use crate::{Result, Shared};

/// Run WebNN's test cases from Web Platform Tests
#[derive(clap::Args)]
#[command(after_help = "Examples:
  milane conformance wpt
  milane conformance wpt --device cpu --also coreml-sim,ane-sim --report status.html
  milane conformance wpt --device ane-sim --filter 'conv2d: depthwise' --keep graphs")]
pub struct Args {
    /// A folder of JSON cases, or one file
    #[arg(value_name = "DIR")]
    cases: PathBuf,
    /// Write a page with the status by op and device
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// More devices to run the cases on
    #[arg(long, value_name = "DEVICES", value_delimiter = ',', value_parser = choice::<Device>())]
    also: Vec<Device>,
    /// Run only the cases whose "file: name" holds this text; may be repeated
    #[arg(long, value_name = "TEXT")]
    filter: Vec<String>,
    /// Skip the cases whose "file: name" holds this text; may be repeated
    #[arg(long, value_name = "TEXT")]
    skip: Vec<String>,
    /// Save each case's graph in this folder, for `milane run` and `milane convert`
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
}

pub fn run(args: Args, shared: &Shared) -> Result {
    let page = args
        .report
        .map(|it| Destination::new(&it, Contents::Conformance));
    let page = page.transpose()?;
    let mut first = shared.hardware().options();
    // Thousands of tiny models would push the user's own out of the cache.
    first.coreml.cache_bytes = 0;
    let devices = [first.device].into_iter().chain(args.also);
    let contexts = devices.map(|device| {
        Context::new(milane::Options {
            device,
            ..first.clone()
        })
    });
    let options = conformance::Options {
        filters: args.filter,
        skips: args.skip,
        keep: args.keep,
    };
    let report = conformance::run(
        &args.cases,
        &contexts.collect::<milane::Result<Vec<_>>>()?,
        &options,
    )?;
    shared.report(&report, &report)?;
    if let Some(page) = page {
        page.write_text(&report.to_html())?;
    }
    match report.failed() {
        0 => Ok(()),
        failed => Err(format!("{failed} of the cases failed").into()),
    }
}
