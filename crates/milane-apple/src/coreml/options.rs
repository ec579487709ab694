//! What a user may ask of the Core ML backend.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::driver::ComputeUnits;

/// The settings of the Core ML backend.
///
/// Any release may add a field, so end a literal with `..Default::default()`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    /// The processors that Core ML may use. `None` follows the context's hints.
    pub units: Option<ComputeUnits>,
    /// Whether Core ML reads and writes tensors in place. If not, each dispatch copies them.
    pub reuse: bool,
    /// Whether, with `reuse`, output tensors are proposed to Core ML as backings.
    pub backings: bool,
    /// The cache of compiled models; by default a folder in `$MILANE_CACHE` or the user's cache.
    /// The simulator never uses the latter.
    pub cache: Option<PathBuf>,
    /// The size to which the cache is trimmed; 0 means no cache.
    pub cache_bytes: u64,
    /// A folder that keeps every `.mlmodelc` in place of the cache, and is never trimmed.
    pub compiled: Option<PathBuf>,
    /// Whether each load also asks where Core ML expects to run each op.
    pub placement: bool,
    /// Whether ops that failed `milane doctor` on this system go to the CPU.
    pub avoid_faults: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            units: None,
            reuse: true,
            backings: true,
            cache: None,
            cache_bytes: 4 << 30,
            compiled: None,
            placement: false,
            avoid_faults: true,
        }
    }
}
