//! Where a model runs.

use milane::{AnePlan, Chip, Context, Counters, Device, Options, Precision};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// A choice of device and precision. What is left `None` is chosen to suit the work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Hardware {
    /// The device.
    pub device: Option<Device>,
    /// The chip that a simulator plays.
    pub chip: Option<Chip>,
    /// How many CPU threads to use.
    pub threads: Option<usize>,
    /// How far products may be narrowed.
    pub precision: Option<Precision>,
    /// Whether a Neural Engine keeps to the forms that all are reported to get right.
    pub safe_plan: Option<bool>,
}

impl Hardware {
    /// The settings of a context that narrows nothing unless asked to.
    pub fn options(&self) -> Options {
        Options {
            device: self.device.unwrap_or_default(),
            chip: self.chip.unwrap_or_default(),
            threads: self.threads.unwrap_or(0),
            precision: self.precision.unwrap_or_default(),
            plan: if self.safe_plan == Some(true) {
                AnePlan::Safe
            } else {
                AnePlan::Fast
            },
            ..Options::default()
        }
    }

    /// Opens the device. Work that `suits_bf16` gets it where it is the faster. On Apple silicon
    /// it is not, since f32 products go to the matrix units. Apple's devices compute in f16.
    pub fn open(&self, suits_bf16: bool) -> Result<Context> {
        self.open_as(self.options(), suits_bf16)
    }

    /// [`Self::open`], with these [`Self::options`] adjusted.
    pub(crate) fn open_as(&self, mut options: Options, suits_bf16: bool) -> Result<Context> {
        let is_faster = Context::cpu_has_fast_bf16() && !cfg!(target_vendor = "apple");
        options.precision = self.precision.unwrap_or(match options.device {
            Device::Auto | Device::Cpu if suits_bf16 && is_faster => Precision::Bf16,
            Device::Auto | Device::Cpu => Precision::F32,
            _ => Precision::F16,
        });
        match (Context::required_precision(&options), self.precision) {
            (Some(required), None) => options.precision = required,
            (Some(required), Some(asked))
                if asked != required && options.device != Device::Auto =>
            {
                let device = options.device;
                return Err(Error::Invalid(format!(
                    "--device {device} computes in {required}, not {asked}; leave out --precision"
                )));
            }
            _ => {}
        }
        Ok(Context::new(options)?)
    }

    /// The device in words, as a run's first event names it.
    pub fn describe(context: &Context) -> String {
        let &Options {
            device, threads, ..
        } = context.options();
        match device {
            Device::Cpu => format!(
                "cpu ({threads} thread{})",
                if threads == 1 { "" } else { "s" }
            ),
            _ => format!("{device} ({})", context.description()),
        }
    }

    /// These choices, and for those left open the `earlier` ones. A precision goes with its device.
    pub(crate) fn or(&self, earlier: &Self) -> Self {
        let device = self.device.or(earlier.device);
        Self {
            device,
            chip: self.chip.or(earlier.chip),
            threads: self.threads.or(earlier.threads),
            safe_plan: self.safe_plan.or(earlier.safe_plan),
            precision: self
                .precision
                .or(earlier.precision.filter(|_| device == earlier.device)),
        }
    }
}

/// Whether compiling costs so much that inputs are better padded to a few shapes.
pub(crate) fn wants_few_shapes(context: &Context) -> bool {
    context.options().device != Device::Cpu
}

/// What the device has done since its counters read `before`, and its compiles in all.
pub(crate) fn counts_since(context: &Context, before: Option<Counters>) -> Option<Counters> {
    let now = context.counters()?;
    Some(Counters {
        compiles: now.compiles,
        ..now - before?
    })
}
