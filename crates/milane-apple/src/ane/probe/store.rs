//! Keeps one report for each architecture and system build.

use std::{path::PathBuf, sync::Arc};

use super::Report;
use crate::{
    ane::{
        Route,
        driver::{DeviceInfo, Driver, Error},
        hardware,
    },
    store::{StoreError, store, stored},
};

impl Report {
    /// Stores the report in the user's cache, and tells where.
    pub fn store(&self) -> Result<PathBuf, StoreError> {
        store(&[&self.device.architecture, &self.device.build], self)
    }

    /// The report that was stored for `device`, if any.
    pub fn stored(device: &DeviceInfo) -> Result<Option<Report>, StoreError> {
        stored(&[&device.architecture, &device.build])
    }
}

/// Opens this machine's engine by the route that its stored report found to work.
///
/// With no report, only the safe plan may be used. An engine that failed a basic probe is an error.
pub fn open() -> Result<(Arc<dyn Driver>, Option<Report>), Error> {
    let driver =
        hardware(Route::InMemory).or_else(|error| hardware(Route::Client).or(Err(error)))?;
    match Report::stored(driver.device()) {
        Ok(Some(report)) => {
            report.usable()?;
            Ok((hardware(report.route)?, Some(report)))
        }
        Ok(None) => Ok((driver, None)),
        Err(error) => {
            log::warn!("the Neural Engine's probe results are ignored: {error}");
            Ok((driver, None))
        }
    }
}
