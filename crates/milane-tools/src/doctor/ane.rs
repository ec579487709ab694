//! The Neural Engine's probes.

use std::path::PathBuf;
use std::sync::Arc;

use milane::{Device, Options};
use milane_apple::ane::driver::{DeviceInfo, Driver};
use milane_apple::ane::probe::{self, Failure, Probe};
use milane_apple::ane::{Feature, Route, hardware};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Question, child::Examiner};

/// What the probes found.
#[derive(Clone, Debug, Serialize)]
pub struct AneReport {
    /// The results on the route that worked, or else on the last one that opened.
    #[serde(flatten)]
    pub probes: probe::Report,
    /// Why each other route was given up.
    pub abandoned: Vec<(Route, String)>,
    /// Where the results are stored for later runs.
    pub stored: Option<PathBuf>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Task {
    Identify,
    Probe(Probe),
    Measure,
}

/// Probes by the usual route, and by the other if that is unusable. Fails if neither opens.
pub(super) fn examine(examiner: &mut Examiner, may_store: bool) -> Result<AneReport, String> {
    let (mut abandoned, mut best) = (Vec::new(), None);
    for route in [Route::InMemory, Route::Client] {
        let outcome = examine_route(examiner, route).and_then(|report| {
            best.insert(report)
                .usable()
                .map_err(|error| error.to_string())
        });
        examiner.dismiss();
        match outcome {
            Ok(()) => break,
            Err(reason) => abandoned.push((route, reason)),
        }
    }
    let probes = best.ok_or_else(|| abandoned[0].1.clone())?;
    let stored = may_store.then(|| super::kept(probes.store())).flatten();
    Ok(AneReport {
        probes,
        abandoned,
        stored,
    })
}

fn examine_route(examiner: &mut Examiner, route: Route) -> Result<probe::Report, String> {
    let device: DeviceInfo = examiner.ask(&Question::Ane(route, Task::Identify))?;
    log::info!("probing the Neural Engine");
    let ask = |probe| Ok(examiner.ask(&Question::Ane(route, Task::Probe(probe)))?);
    let mut report = probe::Report::gather(device, route, ask);
    if !report.device.simulated && report.capabilities.has(Feature::SeparateInputs) {
        let timings = examiner.ask(&Question::Ane(route, Task::Measure));
        report.capabilities.timings = timings
            .inspect_err(|reason| log::warn!("the Neural Engine was not timed: {reason}"))
            .ok();
    }
    Ok(report)
}

/// The child's engine. A child is asked about one route only.
pub(super) fn open(
    options: &Options,
    route: Route,
) -> Result<Arc<dyn Driver>, Box<dyn std::error::Error>> {
    Ok(match options.device {
        Device::AneSim => Arc::new(milane_sim::Ane::new(milane_sim::Settings::from_env(
            options.chip,
        )?)),
        _ => hardware(route)?,
    })
}

pub(super) fn run(driver: &dyn Driver, task: Task) -> Result<Value, Failure> {
    Ok(match task {
        Task::Identify => json!(driver.device()),
        Task::Probe(probe) => json!(probe.run(driver)?),
        Task::Measure => json!(probe::measure(driver)?),
    })
}
