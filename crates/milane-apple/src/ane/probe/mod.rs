//! Small programs with known answers, which find out what an engine really does.
//!
//! A probe can crash its process, so on hardware the `milane` command runs each in a child and
//! stores the [`Report`]. Libraries never probe hardware: they [`open`] it with the stored report.

mod programs;
mod store;
mod timing;
mod trial;
mod windows;

use std::fmt;

use serde::{Deserialize, Serialize};

use self::programs::{BASICS, FEATURES};
pub use self::{store::open, timing::measure};
use super::{
    Capabilities, Route,
    driver::{DeviceInfo, Driver, Error},
};

/// One question to an engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Probe {
    /// Something that even the safe plan needs.
    Basic(Basic),
    /// A form that the fast plan may use.
    Feature(super::Feature),
}

/// What must work for the engine to be used at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Basic {
    /// A convolution reads its weight from a blob.
    BlobConstant,
    /// Rows, planes and reported strides are where we put them.
    RowLayout,
    /// Two operands packed in one input are sliced and multiplied.
    PackedProduct,
    /// `softmax`, `reduce_sum`, `pow` and `tanh` compute what they should.
    CoreOps,
}

/// Why a probe did not pass.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    /// What happened.
    pub reason: String,
}

impl From<String> for Failure {
    fn from(reason: String) -> Failure {
        Failure { reason }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        error.to_string().into()
    }
}

impl Probe {
    /// Every probe, in the order in which they run.
    pub fn all() -> impl Iterator<Item = Probe> {
        Self::table().map(|(probe, _)| probe)
    }

    /// Runs the probe in this process.
    pub fn run(self, driver: &dyn Driver) -> Result<(), Failure> {
        let (_, run) = Self::table()
            .find(|entry| entry.0 == self)
            .expect("every probe is listed");
        run(driver)
    }

    fn table() -> impl Iterator<Item = (Probe, programs::Run)> {
        let basics = BASICS
            .into_iter()
            .map(|(basic, run)| (Probe::Basic(basic), run));
        basics.chain(
            FEATURES
                .into_iter()
                .map(|(feature, run)| (Probe::Feature(feature), run)),
        )
    }
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A probe's result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    /// The question.
    pub probe: Probe,
    /// Why it did not pass, if it did not.
    pub failure: Option<String>,
}

/// All that the probes found on one engine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// The engine.
    pub device: DeviceInfo,
    /// The route by which it was reached.
    pub route: Route,
    /// Each probe that ran. They stop at the first [`Basic`] one that fails.
    pub findings: Vec<Finding>,
    /// What the backend may therefore rely on.
    pub capabilities: Capabilities,
}

impl Report {
    /// Asks each probe through `ask`. The timings are left for the caller to [`measure`].
    pub fn gather(
        device: DeviceInfo,
        route: Route,
        mut ask: impl FnMut(Probe) -> Result<(), Failure>,
    ) -> Report {
        let mut report = Report {
            device,
            route,
            findings: Vec::new(),
            capabilities: Capabilities::default(),
        };
        for probe in Probe::all() {
            let failure = ask(probe).err().map(|failure| failure.reason);
            if let (Probe::Feature(feature), None) = (probe, &failure) {
                report.capabilities.features.insert(feature);
            }
            report.findings.push(Finding { probe, failure });
            if report.usable().is_err() {
                break;
            }
        }
        report
    }

    /// Whether the engine may be used at all, or why not.
    pub fn usable(&self) -> Result<(), Error> {
        let broken = self.findings.iter().find_map(|finding| match finding {
            Finding {
                probe: probe @ Probe::Basic(_),
                failure: Some(reason),
            } => Some(format!("it failed the probe {probe}: {reason}")),
            _ => None,
        });
        broken.map_or(Ok(()), |reason| Err(Error::Unavailable(reason)))
    }
}

/// Runs every probe in this process, which suits a simulator. It spends about 40 compiles.
pub fn run(driver: &dyn Driver) -> Report {
    Report::gather(driver.device().clone(), Route::default(), |probe| {
        probe.run(driver)
    })
}
