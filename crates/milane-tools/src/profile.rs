//! Time by op, as a table and as a trace in the JSON format that Perfetto opens.

use std::fmt;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use milane::{Context, Counters, Result, StepTime};
use milane_llm::units::{Seconds, Si};
use serde_json::Value;

use crate::{Contents, Destination};

const TABLE_ROWS: usize = 20;

/// Times everything that a context runs.
pub struct Profiler {
    context: Context,
    file: Destination,
    start: Instant,
    counts: Option<Counters>,
}

/// Where the time went. It displays as a table.
#[derive(Debug)]
pub struct Profile {
    /// The kinds of step, longest first.
    steps: Vec<StepTime>,
    elapsed: Duration,
    counts: Option<Counters>,
    path: PathBuf,
}

impl Profiler {
    /// Starts, once it is sure that the trace can be written.
    pub fn start(context: &Context, path: &Path) -> Result<Self> {
        let file = Destination::new(path, Contents::Trace)?;
        context.start_profile();
        Ok(Self {
            context: context.clone(),
            file,
            start: Instant::now(),
            counts: context.counters(),
        })
    }

    /// Stops, and writes the trace.
    pub fn finish(self) -> Result<Profile> {
        let profile = Profile {
            elapsed: self.start.elapsed(),
            steps: self.context.finish_profile(),
            counts: self
                .context
                .counters()
                .zip(self.counts)
                .map(|(now, before)| now - before),
            path: self.file.path().into(),
        };
        self.file
            .write(|file| Ok(write_trace(file, &profile.steps)?))?;
        Ok(profile)
    }
}

/// The time in which these steps kept only one thread busy.
fn serial_seconds(steps: &[StepTime]) -> f64 {
    steps.iter().map(|it| it.serial.as_secs_f64()).sum()
}

/// A track's slices may not overlap, so steps that ran at once go on different tracks.
fn write_trace(mut out: impl Write, steps: &[StepTime]) -> io::Result<()> {
    let names: Vec<Value> = steps.iter().map(|it| it.name.as_str().into()).collect();
    let mut spans: Vec<_> = (0..)
        .zip(steps)
        .flat_map(|(kind, step)| step.spans.iter().map(move |it| (it, kind)))
        .collect();
    spans.sort_by_key(|it| it.0.start);
    write!(
        out,
        r#"{{"traceEvents":[{{"ph":"M","pid":1,"name":"process_name","args":{{"name":"milane"}}}}"#
    )?;
    let mut track_ends: Vec<Duration> = Vec::new();
    for (span, kind) in spans {
        let track = track_ends
            .iter()
            .position(|&end| end <= span.start)
            .unwrap_or(track_ends.len());
        track_ends.resize(track_ends.len().max(track + 1), Duration::ZERO);
        track_ends[track] = span.end;
        let [start, length] =
            [span.start, span.end - span.start].map(|it| it.as_nanos() as f64 / 1e3);
        let (name, track): (&Value, _) = (&names[kind], track + 1);
        write!(
            out,
            ",\n{{\"ph\":\"X\",\"pid\":1,\"tid\":{track},\"ts\":{start},\"dur\":{length},\"name\":{name}}}"
        )?;
    }
    let serial_ms = serial_seconds(steps) * 1e3;
    let flops: u64 = steps.iter().map(|step| step.flops).sum();
    writeln!(
        out,
        r#"],"otherData":{{"serial_ms":{serial_ms},"flops":{flops}}}}}"#
    )
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total = |steps: &[StepTime]| steps.iter().map(|it| it.time.as_secs_f64()).sum::<f64>();
        let (shown, rest) = self.steps.split_at(self.steps.len().min(TABLE_ROWS));
        let (all, elapsed) = (total(&self.steps), self.elapsed.as_secs_f64());
        writeln!(f, "Ops took {} of {}:", Seconds(all), Seconds(elapsed))?;
        for step in shown {
            writeln!(f, "{:5.1}% {step}", 100.0 * step.time.as_secs_f64() / all)?;
        }
        if !rest.is_empty() {
            writeln!(
                f,
                "{:5.1}% {:10.3} ms in {} more kinds",
                100.0 * total(rest) / all,
                1e3 * total(rest),
                rest.len()
            )?;
        }
        let serial = Seconds(serial_seconds(&self.steps));
        writeln!(f, "Of the ops' time, {serial} was on one thread.")?;
        if let Some(counts) = self.counts {
            let [device, transfer] =
                [counts.device_nanos, counts.transfer_nanos].map(|it| Seconds(it as f64 / 1e9));
            let (dispatches, bytes) = (counts.dispatches, Si(counts.host_bytes as f64, "B"));
            writeln!(
                f,
                "Waiting for the device's {dispatches} dispatches took {device}, and moving {bytes} took {transfer}."
            )?;
        }
        let is_cut = self
            .steps
            .iter()
            .any(|it| (it.spans.len() as u64) < it.calls);
        let part = if is_cut {
            ", of the first million ops,"
        } else {
            ""
        };
        write!(
            f,
            "The trace{part} is in {}; open it at https://ui.perfetto.dev",
            self.path.display()
        )
    }
}
