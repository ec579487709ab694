//! What became of each case.

use std::fmt;

use milane::{Context, Device, Error};
use serde::Serialize;

/// How many failures a report's text lists.
const LISTED: usize = 20;

/// A case's verdict.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "status", content = "reason", rename_all = "snake_case")]
pub enum Status {
    /// Right, with no op on the CPU.
    OnDevice,
    /// Right.
    Passed,
    /// Wrong, and why.
    Failed(String),
    /// Not run, and why.
    Skipped(String),
}

impl From<Result<bool, Error>> for Status {
    fn from(stayed_on_device: Result<bool, Error>) -> Self {
        match stayed_on_device {
            Ok(true) => Self::OnDevice,
            Ok(false) => Self::Passed,
            Err(error) => Self::Failed(error.to_string()),
        }
    }
}

/// One case, and its verdict.
#[derive(Clone, Debug, Serialize)]
pub struct Outcome {
    /// Its file's name, without `.json`.
    pub file: String,
    /// Its place in the file, from 1.
    pub number: usize,
    /// Its own name.
    pub name: String,
    /// Its operator, or `subgraph` if it has several.
    pub op: String,
    /// Whether every implementation must pass it.
    pub required: bool,
    /// The verdict.
    #[serde(flatten)]
    pub status: Status,
}

/// How many cases had each verdict.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[allow(missing_docs)]
pub struct Counts {
    pub passed: usize,
    pub failed: usize,
    pub skipped: usize,
    /// Those of `passed` that ran no op on the CPU.
    pub on_device: usize,
}

impl Counts {
    /// Counts some outcomes.
    pub fn of<'a>(outcomes: impl IntoIterator<Item = &'a Outcome>) -> Self {
        let mut counts = Self::default();
        for Outcome { status, .. } in outcomes {
            counts.on_device += usize::from(*status == Status::OnDevice);
            match status {
                Status::OnDevice | Status::Passed => counts.passed += 1,
                Status::Failed(_) => counts.failed += 1,
                Status::Skipped(_) => counts.skipped += 1,
            }
        }
        counts
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} passed", self.passed)?;
        if self.on_device > 0 {
            write!(f, " ({} with no op on the CPU)", self.on_device)?;
        }
        write!(f, ", {} failed, {} skipped", self.failed, self.skipped)
    }
}

/// The conformance cases on one device.
#[derive(Clone, Debug)]
pub struct Run {
    /// The device.
    pub device: Device,
    /// Each case, in the order of the files.
    pub outcomes: Vec<Outcome>,
}

impl Run {
    fn title(&self) -> String {
        match self.device.is_simulated() {
            true => format!("{} (simulated)", self.device),
            false => self.device.to_string(),
        }
    }
}

/// Every verdict. As JSON, the first device's counts stand at the top level.
#[derive(Clone, Debug)]
pub struct Report {
    /// One for each device.
    pub runs: Vec<Run>,
    /// The validation cases, which no device takes part in.
    pub validation: Vec<Outcome>,
}

impl Report {
    pub(super) fn new(contexts: &[Context]) -> Self {
        let run = |context: &Context| Run {
            device: context.options().device,
            outcomes: Vec::new(),
        };
        Self {
            runs: contexts.iter().map(run).collect(),
            validation: Vec::new(),
        }
    }

    /// The outcomes on each device and then those of validation, with a title for each.
    pub(super) fn columns(&self) -> Vec<(String, &[Outcome])> {
        let runs = self.runs.iter().map(|run| (run.title(), &run.outcomes[..]));
        runs.chain([("validation".to_owned(), &self.validation[..])])
            .filter(|(_, outcomes)| !outcomes.is_empty())
            .collect()
    }

    /// How many cases failed, on all devices and in validation.
    pub fn failed(&self) -> usize {
        Counts::of(self.columns().iter().flat_map(|(_, outcomes)| *outcomes)).failed
    }
}

fn failures(outcomes: &[Outcome]) -> impl Iterator<Item = (&Outcome, &str)> {
    outcomes.iter().filter_map(|outcome| match &outcome.status {
        Status::Failed(reason) => Some((outcome, &reason[..])),
        _ => None,
    })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = Vec::new();
        for (title, outcomes) in self.columns() {
            lines.push(format!("{title}: {}", Counts::of(outcomes)));
            for (
                Outcome {
                    file, number, name, ..
                },
                reason,
            ) in failures(outcomes).take(LISTED)
            {
                lines.push(format!("  {file} #{number}: {name}\n    {reason}"));
            }
            if let more @ 1.. = failures(outcomes).skip(LISTED).count() {
                lines.push(format!("  and {more} more, which --json and --report list"));
            }
        }
        f.write_str(&lines.join("\n"))
    }
}

#[derive(Serialize)]
struct Summary<'a> {
    #[serde(flatten)]
    counts: Counts,
    required: Counts,
    failures: Vec<&'a Outcome>,
}

impl<'a> Summary<'a> {
    fn of(outcomes: &'a [Outcome]) -> Self {
        Self {
            counts: Counts::of(outcomes),
            required: Counts::of(outcomes.iter().filter(|outcome| outcome.required)),
            failures: failures(outcomes).map(|(outcome, _)| outcome).collect(),
        }
    }
}

impl Serialize for Report {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct OnDevice<'a> {
            device: Device,
            simulated: bool,
            #[serde(flatten)]
            summary: Summary<'a>,
        }
        #[derive(Serialize)]
        struct Whole<'a> {
            #[serde(flatten)]
            first: Option<OnDevice<'a>>,
            validation: Summary<'a>,
            other_devices: Vec<OnDevice<'a>>,
        }
        let mut devices = self.runs.iter().map(|run| OnDevice {
            device: run.device,
            simulated: run.device.is_simulated(),
            summary: Summary::of(&run.outcomes),
        });
        let whole = Whole {
            first: devices.next(),
            validation: Summary::of(&self.validation),
            other_devices: devices.collect(),
        };
        whole.serialize(serializer)
    }
}
