//! Core ML, the public route to Apple's GPU and Neural Engine.

pub mod driver;
#[cfg(target_vendor = "apple")]
mod framework;

use std::sync::Arc;

/// Opens this system's Core ML.
pub fn hardware() -> Result<Arc<dyn driver::Driver>, driver::Error> {
    #[cfg(target_vendor = "apple")]
    return Ok(Arc::new(framework::CoreMl::open()?));
    #[cfg(not(target_vendor = "apple"))]
    Err(driver::Error::Unavailable(format!(
        "it needs macOS 15 or iOS 18, and this system is {}",
        std::env::consts::OS
    )))
}
