//! Working memory that outlives a run, since touching fresh pages costs more than most ops.

use milane_kernels::Aligned;

use crate::Result;

/// Idle blocks, smallest first.
#[derive(Default)]
pub(crate) struct Memory(Vec<Aligned>);

impl Memory {
    /// A block of at least `len` arbitrary bytes.
    pub(super) fn take(&mut self, len: usize) -> Result<Aligned> {
        let fit = self.0.partition_point(|block| block.len() < len);
        if self.0.get(fit).is_some_and(|block| block.len() / 4 <= len) {
            return Ok(self.0.remove(fit));
        }
        allocate(len.next_power_of_two())
    }

    pub(super) fn give_back(&mut self, blocks: impl Iterator<Item = Aligned>) {
        for block in blocks {
            // Before its equals, so that it is taken again while it is still in the cache.
            let place = self.0.partition_point(|idle| idle.len() < block.len());
            self.0.insert(place, block);
        }
    }
}

pub(crate) fn allocate(len: usize) -> Result<Aligned> {
    Aligned::try_zeroed(len).ok_or_else(|| format!("the simulator cannot allocate {len} bytes"))
}
