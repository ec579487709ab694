//! Counts of what the backend moved, so that "no copy" can be checked.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;

/// What the backend has done so far. Whatever Core ML copies inside is not seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Statistics {
    /// Times that the host read or mapped a tensor.
    pub host_reads: u64,
    /// Times that the host wrote a tensor, or mapped one for writing.
    pub host_writes: u64,
    /// Bytes that the host copied in those reads and writes.
    pub host_bytes: u64,
    /// Blocks of memory allocated, for tensors and for staging.
    pub allocations: u64,
    /// `MLMultiArray`s made over that memory.
    pub views: u64,
    /// Models loaded.
    pub loads: u64,
    /// Predictions started.
    pub predictions: u64,
    /// Inputs that Core ML read in place.
    pub direct_bindings: u64,
    /// Outputs that Core ML was asked to write in place.
    pub backings_proposed: u64,
    /// Outputs that it did write in place.
    pub backings_accepted: u64,
    /// Bytes that dispatches copied to and from Core ML's arrays.
    pub bytes_copied: u64,
}

#[derive(Clone, Default)]
pub(super) struct Counters(Arc<Mutex<Statistics>>);

impl Counters {
    pub(super) fn with<T>(&self, visit: impl FnOnce(&mut Statistics) -> T) -> T {
        visit(&mut self.0.lock())
    }
}
