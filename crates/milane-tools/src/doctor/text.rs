//! The report, for people.

use std::fmt::{self, Display, Formatter};
use std::path::PathBuf;

use milane_apple::ane::{Route, probe::Probe};

use super::{AneReport, CoreMlReport, Machine, Report};

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Machine {
            os,
            arch,
            isa,
            threads,
        } = self.machine;
        write!(
            f,
            "milane {} on {os} {arch}, {isa}, {threads} threads\n\nDevices",
            self.version
        )?;
        for entry in &self.devices {
            write!(
                f,
                "\n  {:<11} {}",
                entry.device,
                entry.unavailable.as_deref().unwrap_or("available")
            )?;
        }
        let choices: Vec<_> = self
            .auto
            .iter()
            .map(|choice| format!("{} for {}", choice.device, choice.precision))
            .collect();
        write!(f, "\n  {:<11} {}", "auto", choices.join(", "))?;
        self.ane.iter().try_for_each(|ane| write!(f, "\n\n{ane}"))?;
        self.coreml
            .iter()
            .try_for_each(|coreml| write!(f, "\n\n{coreml}"))?;
        if self.ane.is_none() && self.coreml.is_none() {
            write!(
                f,
                "\n\nNo Apple device was examined. To examine a simulated one, add --device ane-sim or coreml-sim."
            )?;
        }
        Ok(())
    }
}

impl Display for AneReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (device, findings) = (&self.probes.device, &self.probes.findings);
        let chip = device
            .chip
            .map_or("an unknown chip".into(), |chip| chip.to_string());
        write!(
            f,
            "Neural Engine{}: {chip}, {}, {}",
            simulated(device.simulated),
            device.architecture,
            device.build
        )?;
        let passed = findings
            .iter()
            .filter(|finding| finding.failure.is_none())
            .count();
        write!(
            f,
            "\n  {passed} of {} probes passed, by {}",
            findings.len(),
            route(self.probes.route)
        )?;
        for finding in findings {
            let Some(reason) = &finding.failure else {
                continue;
            };
            let consequence = match finding.probe {
                Probe::Basic(_) => "the engine is not used",
                Probe::Feature(_) => "the safe form is used",
            };
            write!(f, "\n  {}: {consequence}, since {reason}", finding.probe)?;
        }
        self.abandoned
            .iter()
            .try_for_each(|(way, reason)| write!(f, "\n  gave up {}: {reason}", route(*way)))?;
        if let Some(timings) = self.probes.capabilities.timings {
            let (ms, tflops, gb) = (
                timings.dispatch_seconds * 1e3,
                timings.flops_per_second / 1e12,
                timings.bytes_per_second / 1e9,
            );
            write!(
                f,
                "\n  measured: {ms:.3} ms a dispatch, {tflops:.2} TFLOP/s, {gb:.1} GB/s"
            )?;
        }
        stored(&self.stored, f)
    }
}

impl Display for CoreMlReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "Core ML{}, against the CPU", simulated(self.simulated))?;
        for trials in self
            .trials
            .chunk_by(|a, b| (a.units, a.dtype) == (b.units, b.dtype))
        {
            let passed = trials
                .iter()
                .filter(|trial| trial.failure.is_none())
                .count();
            write!(
                f,
                "\n  {}, {}: {passed} of {} cases agree",
                trials[0].units,
                trials[0].dtype,
                trials.len()
            )?;
            for trial in trials {
                let Some(reason) = &trial.failure else {
                    continue;
                };
                let form = if trial.form.is_empty() {
                    String::new()
                } else {
                    format!(" ({})", trial.form)
                };
                write!(
                    f,
                    "\n    {}{form}: {}",
                    trial.op,
                    reason.replace('\n', "\n    ")
                )?;
            }
        }
        if self.stored.is_some() && self.trials.iter().any(|trial| trial.failure.is_some()) {
            write!(f, "\n  from now on, these ops run on milane's CPU backend")?;
        }
        stored(&self.stored, f)
    }
}

fn simulated(is_simulated: bool) -> &'static str {
    if is_simulated { " (simulated)" } else { "" }
}

fn route(route: Route) -> &'static str {
    match route {
        Route::InMemory => "the in-memory route",
        Route::Client => "the client route",
    }
}

fn stored(path: &Option<PathBuf>, f: &mut Formatter<'_>) -> fmt::Result {
    path.iter()
        .try_for_each(|path| write!(f, "\n  stored in {}", path.display()))
}
