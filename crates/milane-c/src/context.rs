//! Contexts.

use std::ffi::{CString, c_char};

use milane::{Chip, Context, CoreMlOptions, Device, Options, PowerPreference, Precision};
use milane_llm::Hardware;
use strum::VariantNames;

use crate::arguments::{list, out, setting};
use crate::handles::{self, Handle};
use crate::status::{MilaneStatus, Result, c_string, guard};

/// A device, and the graphs and tensors made on it.
pub struct MilaneContext {
    pub(crate) context: Context,
    device: CString,
}

impl Handle for MilaneContext {
    const KIND: &str = "context";
    const IS_OWNER: bool = true;
}

/// Where and how to compute. Zero or null is the default of each field.
#[repr(C)]
pub struct MilaneOptions {
    /// "auto", "cpu", "coreml", "ane", "coreml-sim" or "ane-sim".
    pub device: *const c_char,
    /// How far the arithmetic may be narrowed: "f32", "bf16", "f16" or "int8".
    pub precision: *const c_char,
    /// The chip that a simulator plays: "m1" to "m5".
    pub chip: *const c_char,
    /// For graphs, the processors that Core ML may use: "cpu", "gpu", "ane" or "all".
    pub compute_units: *const c_char,
    /// For graphs, WebNN's hint: "default", "high-performance" or "low-power".
    pub power_preference: *const c_char,
    /// CPU threads.
    pub threads: usize,
}

impl MilaneOptions {
    /// `None` for null.
    pub(crate) unsafe fn at<'a>(pointer: *const Self) -> Result<Option<&'a Self>> {
        // SAFETY: the caller vouches for the pointer.
        Ok(unsafe { list("options", pointer, usize::from(!pointer.is_null())) }?.first())
    }

    pub(crate) unsafe fn hardware(&self) -> Result<Hardware> {
        // SAFETY: the caller vouches for the strings.
        unsafe {
            Ok(Hardware {
                device: setting("device", self.device, Device::VARIANTS)?,
                precision: setting("precision", self.precision, Precision::VARIANTS)?,
                chip: setting::<Chip>("chip", self.chip, &["m1", "m2", "m3", "m4", "m5"])?,
                threads: Some(self.threads).filter(|&threads| threads > 0),
                ..Hardware::default()
            })
        }
    }

    unsafe fn for_context(&self) -> Result<Options> {
        // SAFETY: the caller vouches for the strings.
        unsafe {
            let units = setting(
                "compute_units",
                self.compute_units,
                &["cpu", "gpu", "ane", "all"],
            )?;
            let power = setting(
                "power_preference",
                self.power_preference,
                PowerPreference::VARIANTS,
            )?;
            let coreml = CoreMlOptions {
                units,
                ..CoreMlOptions::default()
            };
            Ok(Options {
                coreml,
                power_preference: power.unwrap_or_default(),
                ..self.hardware()?.options()
            })
        }
    }
}

/// Opens a device. `options` may be null. A named device that this machine lacks is
/// MILANE_NOT_SUPPORTED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn milane_context_open(
    options: *const MilaneOptions,
    context: *mut *mut MilaneContext,
) -> MilaneStatus {
    // SAFETY: see the crate's note.
    guard(|| unsafe {
        let result = out("context", context)?;
        let options = MilaneOptions::at(options)?
            .map(|options| options.for_context())
            .transpose()?;
        let context = Context::new(options.unwrap_or_default())?;
        let device = c_string(&context.options().device.to_string());
        result.write(handles::create(MilaneContext { context, device }, None)?);
        Ok(())
    })
}

/// The name of the device in use, which is never "auto". It lasts as long as the context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn milane_context_device(
    context: *const MilaneContext,
    name: *mut *const c_char,
) -> MilaneStatus {
    // SAFETY: see the crate's note.
    guard(|| unsafe {
        out("name", name)?.write(handles::get(context)?.device.as_ptr());
        Ok(())
    })
}

/// Closes a context, and frees its graphs and tensors. Calls that are under way run to their end.
#[unsafe(no_mangle)]
pub extern "C" fn milane_context_close(context: *mut MilaneContext) -> MilaneStatus {
    handles::free(context)
}
