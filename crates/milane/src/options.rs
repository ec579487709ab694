//! What a user may ask of a context.

use serde::{Deserialize, Serialize};

use crate::{Capabilities, Chip, CoreMlOptions, Precision};

/// Where graphs run.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Device {
    /// The best device that works here, by the hints and the precision.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// Core ML.
    Coreml,
    /// The Neural Engine, through Apple's private classes.
    Ane,
    /// A simulation of Core ML, on any machine.
    CoremlSim,
    /// A simulation of the Neural Engine, on any machine.
    AneSim,
}

impl Device {
    /// Whether it is a simulator, whose times say nothing of the hardware's.
    pub fn is_simulated(self) -> bool {
        matches!(self, Self::AneSim | Self::CoremlSim)
    }
}

/// WebNN's hint on what matters most.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[allow(missing_docs)]
pub enum PowerPreference {
    #[default]
    Default,
    HighPerformance,
    LowPower,
}

/// Which forms a Neural Engine's programs may use.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum AnePlan {
    /// All that this engine's probes have passed.
    #[default]
    Fast,
    /// Only those that every engine is reported to get right.
    Safe,
    /// Those of an earlier context, so that the results are the same. The options of a context on
    /// a Neural Engine always hold this.
    Stored(Capabilities),
}

/// The settings of a [`Context`](crate::Context).
///
/// Any release may add a field, so end a literal with `..Default::default()`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Options {
    /// The device. One that is named and unavailable is an error.
    pub device: Device,
    /// The chip that a simulator plays.
    pub chip: Chip,
    /// The disputed rules and the faults that a simulator plays; by default, those in `MILANE_SIM`.
    pub simulate: Option<String>,
    /// Which forms a Neural Engine's programs may use.
    pub plan: AnePlan,
    /// How Core ML loads models and binds tensors.
    pub coreml: CoreMlOptions,
    /// How many CPU threads work on a dispatch; 0 means every fast core.
    pub threads: usize,
    /// How far the declared arithmetic may be narrowed.
    pub precision: Precision,
    /// Whether graphs are [optimized](crate::Graph::optimize) before they are compiled.
    pub rewrites: bool,
    /// WebNN's hint: whether anything but the CPU may be used.
    pub accelerated: bool,
    /// WebNN's hint: speed or power.
    pub power_preference: PowerPreference,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            device: Device::Auto,
            chip: Chip::default(),
            simulate: None,
            plan: AnePlan::Fast,
            coreml: CoreMlOptions::default(),
            threads: 0,
            precision: Precision::F32,
            rewrites: true,
            accelerated: true,
            power_preference: PowerPreference::Default,
        }
    }
}

impl From<Device> for Options {
    fn from(device: Device) -> Self {
        Self {
            device,
            ..Self::default()
        }
    }
}
