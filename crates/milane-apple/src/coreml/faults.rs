//! The ops that `milane doctor` saw this system's Core ML get wrong.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::driver::{ComputeUnits, Driver};
use crate::store::{StoreError, store, stored};

/// WebNN op names, each with the processors under which it failed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Faults(BTreeSet<(String, ComputeUnits)>);

impl Faults {
    /// Stores the list for `driver`'s system, and tells where.
    pub fn store(&self, driver: &dyn Driver) -> Result<PathBuf, StoreError> {
        store(&["Core ML", driver.build()], self)
    }

    /// The list that was stored for `driver`'s system. It is empty if there is none.
    pub(super) fn stored(driver: &dyn Driver) -> Self {
        let list = stored(&["Core ML", driver.build()])
            .inspect_err(|error| log::warn!("Core ML's test results are ignored: {error}"));
        list.ok().flatten().unwrap_or_default()
    }

    pub(super) fn includes(&self, op: &str, units: ComputeUnits) -> bool {
        self.0
            .iter()
            .any(|(name, under)| name == op && (*under == units || units == ComputeUnits::All))
    }
}

impl FromIterator<(String, ComputeUnits)> for Faults {
    fn from_iter<I: IntoIterator<Item = (String, ComputeUnits)>>(faults: I) -> Self {
        Self(faults.into_iter().collect())
    }
}
