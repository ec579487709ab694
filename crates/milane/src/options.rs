//! What a user may ask of a context.

use serde::{Deserialize, Serialize};

use crate::{Chip, Precision};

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

/// The settings of a [`Context`](crate::Context).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options {
    /// The device. One that is named and unavailable is an error.
    pub device: Device,
    /// The chip that a simulator plays.
    pub chip: Chip,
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
