//! What this machine can do: its devices, the Neural Engine's probes, and Core ML against the CPU.
//!
//! Whatever could crash runs in a child process. The caller supplies the command that starts one,
//! and that command must call [`serve`] with the same options.

mod ane;
mod cases;
mod child;
mod coreml;
mod text;

use std::error::Error;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{env, io};

use milane::{Context, Device, Options, Precision};
use milane_apple::StoreError;
use milane_apple::ane::{Route, hardware, probe};
use milane_kernels::Isa;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::child::Examiner;
pub use self::{
    ane::AneReport,
    coreml::{CoreMlReport, Trial},
};

/// How long one probe may take. After a failed compile, the driver first rests for 15 s.
const PATIENCE: Duration = Duration::from_secs(90);

/// Everything that `milane doctor` prints.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// milane's version.
    pub version: &'static str,
    /// The system and its CPU.
    pub machine: Machine,
    /// The probes, if a Neural Engine was examined.
    pub ane: Option<AneReport>,
    /// The comparison, if Core ML was examined.
    pub coreml: Option<CoreMlReport>,
    /// Each device, and why it cannot be used if it cannot.
    pub devices: Vec<Availability>,
    /// What `auto` takes at each precision.
    pub auto: Vec<Choice>,
}

/// The system and its CPU.
#[derive(Clone, Debug, Serialize)]
pub struct Machine {
    /// The operating system.
    pub os: &'static str,
    /// The CPU's architecture.
    pub arch: &'static str,
    /// The instructions that the kernels use.
    pub isa: &'static str,
    /// The threads that work on a dispatch.
    pub threads: usize,
}

/// Whether a device opens.
#[derive(Clone, Debug, Serialize)]
pub struct Availability {
    /// The device.
    pub device: Device,
    /// Why it does not, if it does not.
    pub unavailable: Option<String>,
}

/// The device that `auto` stands for.
#[derive(Clone, Debug, Serialize)]
pub struct Choice {
    /// The precision asked for.
    pub precision: Precision,
    /// The device taken.
    pub device: Device,
}

#[derive(Serialize, Deserialize)]
enum Question {
    Ane(Route, ane::Task),
    Op(coreml::Task),
}

impl Report {
    /// Examines the device that `options` names, or with `auto` all of this machine's hardware.
    /// What is found is stored for later contexts.
    pub fn gather(options: &Options, child: Command) -> Result<Self, Box<dyn Error>> {
        let open = |device, precision| {
            Context::new(Options {
                device,
                precision,
                ..options.clone()
            })
        };
        let cpu = open(Device::Cpu, Precision::F32)?;
        let machine = Machine {
            os: env::consts::OS,
            arch: env::consts::ARCH,
            isa: Isa::current().name(),
            threads: cpu.options().threads,
        };
        // An injected fault says nothing about the next run.
        let may_store = !options.device.is_simulated()
            || milane_sim::Settings::from_env(options.chip)?
                .faults
                .is_empty();
        let mut examiner = Examiner::new(child, PATIENCE);
        let ane = match options.device {
            Device::Auto => ane::examine(&mut examiner, may_store).ok(),
            Device::Ane | Device::AneSim => Some(ane::examine(&mut examiner, may_store)?),
            _ => None,
        };
        let context = match options.device {
            Device::Auto => open(Device::Coreml, Precision::F32).ok(),
            Device::Coreml | Device::CoremlSim => Some(open(options.device, Precision::F32)?),
            _ => None,
        };
        let coreml = context
            .map(|context| coreml::examine(&context, &mut examiner, may_store))
            .transpose();
        examiner.dismiss();
        let availability = |device| Availability {
            device,
            unavailable: open(device, Precision::F16)
                .err()
                .map(|error| error.to_string()),
        };
        let devices = [
            Device::Cpu,
            Device::Coreml,
            Device::Ane,
            Device::CoremlSim,
            Device::AneSim,
        ]
        .map(availability)
        .into();
        let choice = |precision| {
            Ok(Choice {
                precision,
                device: open(Device::Auto, precision)?.options().device,
            })
        };
        let auto = [Precision::F32, Precision::F16]
            .map(choice)
            .into_iter()
            .collect::<milane::Result<_>>()?;
        Ok(Self {
            version: env!("CARGO_PKG_VERSION"),
            machine,
            ane,
            coreml: coreml?,
            devices,
            auto,
        })
    }

    /// Fails if a device that is present computes wrongly. A probe that only rules out a faster
    /// form is no failure.
    pub fn verdict(&self) -> Result<(), String> {
        if let Some(ane) = &self.ane {
            ane.probes.usable().map_err(|error| error.to_string())?;
        }
        let trials = self.coreml.iter().flat_map(|report| &report.trials);
        match trials
            .clone()
            .filter(|trial| trial.failure.is_some())
            .count()
        {
            0 => Ok(()),
            failed => Err(format!(
                "Core ML failed {failed} of {} comparisons with the CPU",
                trials.count()
            )),
        }
    }
}

/// Probes this machine's Neural Engine, if it has one and no results are stored for it yet.
pub fn probe_once(child: Command) {
    let driver = hardware(Route::InMemory).or_else(|_| hardware(Route::Client));
    if driver.is_ok_and(|driver| matches!(probe::Report::stored(driver.device()), Ok(None)))
        && let Err(reason) = ane::examine(&mut Examiner::new(child, PATIENCE), true)
    {
        log::warn!("the Neural Engine was not probed: {reason}");
    }
}

/// Answers a parent's questions on standard input, until that ends.
pub fn serve(options: &Options) -> io::Result<()> {
    let (mut engine, mut bench) = (None, None);
    let coreml = if options.device == Device::CoremlSim {
        Device::CoremlSim
    } else {
        Device::Coreml
    };
    let mut answer = |question| -> Result<Value, Box<dyn Error>> {
        match question {
            Question::Ane(route, task) => {
                let driver = engine
                    .take()
                    .map_or_else(|| ane::open(options, route), Ok)?;
                Ok(ane::run(&**engine.insert(driver), task).map_err(|failure| failure.reason)?)
            }
            Question::Op(task) => {
                let ready = bench
                    .take()
                    .map_or_else(|| coreml::Bench::new(options), Ok)?;
                bench.insert(ready).run(coreml, task).map(|()| Value::Null)
            }
        }
    };
    child::serve(|question| answer(question).map_err(|error| error.to_string()))
}

/// A report is of use even if it cannot be stored.
fn kept(stored: Result<PathBuf, StoreError>) -> Option<PathBuf> {
    stored
        .inspect_err(|error| log::warn!("the results are not stored: {error}"))
        .ok()
}
