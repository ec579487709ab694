//! Chooses and opens the devices of a context.

use std::sync::{Arc, Weak};

use milane_apple::ane::probe::{self, Report};
use milane_apple::ane::{Ane, Engine};
use milane_apple::coreml::{self, ComputeUnits, CoreMl};
use milane_cpu::Cpu;
use milane_graph::{Accelerator, Backend};
use milane_sim::Settings;
use parking_lot::Mutex;

use crate::overlap::Overlap;
use crate::{
    AnePlan, Capabilities, Counters, Device, Error, Options, PowerPreference, Precision, Result,
    Role, Type,
};

/// The CPU, and perhaps one device beside it.
pub(crate) struct Devices {
    pub options: Options,
    pub description: String,
    pub cpu: Cpu,
    pub accelerator: Option<Arc<dyn Accelerator>>,
    /// What the accelerator cannot count itself.
    pub tally: Arc<Mutex<Counters>>,
    pub overlap: Overlap,
}

/// A device beside the CPU, and its description.
type Opened = (Arc<dyn Accelerator>, String);

impl Devices {
    pub fn open(mut options: Options) -> Result<Self> {
        let cpu = Cpu::new(milane_cpu::Options {
            threads: options.threads,
            precision: options.precision,
        })?;
        options.threads = cpu.threads();
        let (accelerator, description) = match options.device {
            Device::Cpu => None,
            Device::Auto => best(&mut options),
            Device::Ane => Some(neural_engine(&mut options, false)?),
            Device::AneSim => Some(simulated_neural_engine(&mut options)?),
            Device::Coreml | Device::CoremlSim => Some(core_ml(&mut options)?),
        }
        .unzip();
        let description = description.unwrap_or_else(|| "CPU".into());
        Ok(Self {
            options,
            description,
            cpu,
            accelerator,
            tally: Arc::default(),
            overlap: Overlap::default(),
        })
    }

    /// Whether a user's tensor lives on the accelerator.
    pub fn is_held(&self, ty: &Type, role: Role) -> bool {
        self.accelerator
            .as_ref()
            .is_some_and(|device| device.holds(ty, role))
    }

    /// The backend on which a user's tensor lives.
    pub fn home(&self, ty: &Type, role: Role) -> &dyn Backend {
        match &self.accelerator {
            Some(device) if device.holds(ty, role) => &**device,
            _ => &self.cpu,
        }
    }
}

/// Whether `options` lead to a Neural Engine, once they allow fp16.
pub(crate) fn is_neural_engine(options: &Options) -> bool {
    let mut options = Options {
        precision: Precision::F16,
        ..options.clone()
    };
    if options.device == Device::Auto
        && cfg!(target_vendor = "apple")
        && candidates(&options).any(|device| device == Device::Ane)
    {
        let opened = neural_engine(&mut options, true);
        return opened
            .inspect_err(|reason| log::warn!("not using ane: {reason}"))
            .is_ok();
    }
    matches!(options.device, Device::Ane | Device::AneSim)
}

/// The first device worth trying that opens, or else the CPU.
fn best(options: &mut Options) -> Option<Opened> {
    for device in candidates(options).filter(|_| cfg!(target_vendor = "apple")) {
        options.device = device;
        let opened = if device == Device::Ane {
            neural_engine(options, true)
        } else {
            core_ml(options)
        };
        match opened {
            Ok(opened) => return Some(opened),
            Err(reason) => log::warn!("not using {device}: {reason}"),
        }
    }
    options.device = Device::Cpu;
    None
}

/// What `auto` tries on Apple's systems. The Neural Engine computes in fp16, so it is tried only
/// where that is allowed. Core ML is tried where a hint or a choice of processors asks for it.
fn candidates(options: &Options) -> impl Iterator<Item = Device> + use<> {
    let (has_units, accelerated) = (options.coreml.units.is_some(), options.accelerated);
    let is_narrow = cfg!(feature = "private-api") && options.precision == Precision::F16;
    let has_hint = options.power_preference != PowerPreference::Default;
    let ane = (accelerated && is_narrow && !has_units).then_some(Device::Ane);
    let coreml = (has_units || accelerated && has_hint).then_some(Device::Coreml);
    ane.into_iter().chain(coreml)
}

fn core_ml(options: &mut Options) -> Result<Opened> {
    let (driver, simulated): (Arc<dyn coreml::driver::Driver>, _) = match options.device {
        Device::CoremlSim => (
            Arc::new(milane_sim::CoreMl::new(simulation(options)?)),
            "simulated ",
        ),
        _ => (coreml::hardware()?, ""),
    };
    let units = *options.coreml.units.get_or_insert(
        match (options.accelerated, options.power_preference) {
            (false, _) => ComputeUnits::Cpu,
            (true, PowerPreference::LowPower) => ComputeUnits::Ane,
            (true, PowerPreference::Default | PowerPreference::HighPerformance) => {
                ComputeUnits::Gpu
            }
        },
    );
    let backend = CoreMl::new(driver, options.coreml.clone(), options.precision);
    Ok((Arc::new(backend), format!("{simulated}Core ML, {units}")))
}

fn neural_engine(options: &mut Options, needs_probes: bool) -> Result<Opened> {
    /// The budget of programs is the process's, so all its contexts share one engine. A static is
    /// never dropped, so only they own it: the last one unloads its programs and deletes their files.
    static ENGINE: Mutex<Weak<Engine>> = Mutex::new(Weak::new());
    let (driver, report) = probe::open()?;
    if report.is_none() {
        let advice = "it has not been probed on this system; run `milane doctor`";
        if needs_probes {
            return Err(Error::NotSupported(advice.into()));
        }
        log::warn!("the Neural Engine keeps to its safe plan, since {advice}");
    }
    options.device = Device::Ane;
    let mut shared = ENGINE.lock();
    let engine = shared.upgrade().unwrap_or_else(|| Engine::new(driver, 0));
    *shared = Arc::downgrade(&engine);
    let probed = report.map(|report| report.capabilities);
    Ok(with_plan(engine, probed.unwrap_or_default(), options))
}

fn simulated_neural_engine(options: &mut Options) -> Result<Opened> {
    /// Probes give the same answers for the same rules.
    static REPORTS: Mutex<Vec<(Settings, Report)>> = Mutex::new(Vec::new());
    let settings = simulation(options)?;
    let (rules, mut reports) = (settings.rules_only(), REPORTS.lock());
    let known = reports.iter().position(|(known, _)| *known == rules);
    let at = known.unwrap_or_else(|| {
        reports.push((rules.clone(), probe::run(&milane_sim::Ane::new(rules))));
        reports.len() - 1
    });
    reports[at].1.usable()?;
    let engine = Engine::new(Arc::new(milane_sim::Ane::new(settings)), options.threads);
    Ok(with_plan(
        engine,
        reports[at].1.capabilities.clone(),
        options,
    ))
}

/// What a simulator is to play.
fn simulation(options: &Options) -> Result<Settings> {
    let settings = match &options.simulate {
        Some(list) => list.parse(),
        None => Settings::from_env(options.chip),
    };
    let settings = settings.map_err(|cause| Error::Type(cause.to_string()))?;
    Ok(Settings {
        chip: options.chip,
        threads: options.threads,
        ..settings
    })
}

/// The backend for the plan that `options` ask for, which never goes beyond what was probed.
fn with_plan(engine: Arc<Engine>, probed: Capabilities, options: &mut Options) -> Opened {
    let capabilities = match &options.plan {
        AnePlan::Fast => probed,
        AnePlan::Safe => Capabilities {
            features: [].into(),
            ..probed
        },
        AnePlan::Stored(stored) => Capabilities {
            features: &stored.features & &probed.features,
            ..*stored
        },
    };
    let device = engine.device();
    let description = format!(
        "{}{} Neural Engine, {} plan",
        if device.simulated { "simulated " } else { "" },
        device
            .chip
            .map_or_else(|| device.architecture.clone(), |chip| chip.to_string()),
        if capabilities.features.is_empty() {
            "safe"
        } else {
            "fast"
        },
    );
    options.plan = AnePlan::Stored(capabilities.clone());
    let ane = Ane::new(engine, capabilities, options.precision);
    (Arc::new(ane), description)
}

#[cfg(all(test, feature = "private-api"))]
mod tests {
    use super::*;

    #[test]
    fn auto_never_narrows_and_takes_core_ml_only_when_asked() {
        let tried = |change: fn(&mut Options)| {
            let mut options = Options::default();
            change(&mut options);
            candidates(&options).collect::<Vec<_>>()
        };
        assert_eq!(tried(|_| {}), []);
        assert_eq!(tried(|it| it.precision = Precision::F16), [Device::Ane]);
        assert_eq!(
            tried(|it| (it.precision, it.accelerated) = (Precision::F16, false)),
            []
        );
        assert_eq!(
            tried(|it| it.power_preference = PowerPreference::HighPerformance),
            [Device::Coreml]
        );
        assert_eq!(
            tried(|it| (it.precision, it.power_preference) =
                (Precision::F16, PowerPreference::LowPower)),
            [Device::Ane, Device::Coreml]
        );
        assert_eq!(
            tried(|it| (it.precision, it.coreml.units) = (Precision::F16, Some(ComputeUnits::All))),
            [Device::Coreml]
        );
    }
}
