//! What all the programs and tensors of one backend share.

use std::sync::{Mutex, MutexGuard, PoisonError};

use milane_graph::{Error, Precision, Result};
use milane_kernels::{Aligned, Isa, Pool, Slab, matmul};

use crate::Options;
use crate::packed::PackedConstants;
use crate::profile::Profile;

/// More threads than any machine can use; a larger count is a mistake.
const MAX_THREADS: usize = 1024;

#[derive(Debug)]
pub(crate) struct Device {
    pub pool: Pool,
    /// Fixed for good, since packed layouts depend on it.
    pub isa: Isa,
    pub precision: Precision,
    pub profile: Profile,
    pub packed: PackedConstants,
    slab: Mutex<Slab>,
    /// Idle arenas: as many as dispatches have overlapped, whatever the number of programs.
    arenas: Mutex<Vec<Aligned>>,
}

impl Device {
    pub fn new(Options { threads, precision }: Options) -> Result<Self> {
        Isa::from_env().map_err(Error::NotSupported)?;
        if threads > MAX_THREADS {
            return Err(Error::Type(format!(
                "{threads} threads are above the limit of {MAX_THREADS}"
            )));
        }
        Ok(Self {
            pool: Pool::new(threads),
            isa: Isa::current(),
            precision,
            profile: Profile::default(),
            packed: PackedConstants::default(),
            slab: Mutex::default(),
            arenas: Mutex::default(),
        })
    }

    /// What the factors of products are rounded to.
    pub fn product_precision(&self) -> matmul::Precision {
        match self.precision {
            Precision::F32 | Precision::F16 => matmul::Precision::F32,
            Precision::Bf16 | Precision::Int8 => matmul::Precision::Bf16,
        }
    }

    /// Zeroed memory for a packed weight that never changes.
    pub fn for_constant(&self, bytes: usize) -> Result<Aligned> {
        lock(&self.slab)
            .try_zeroed(bytes)
            .ok_or(Error::OutOfMemory { bytes })
    }

    /// Lends `work` at least `bytes` of memory, with arbitrary contents.
    pub fn with_arena<T>(&self, bytes: usize, work: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
        if bytes == 0 {
            return Ok(work(&mut []));
        }
        let idle = lock(&self.arenas)
            .pop()
            .filter(|arena| arena.len() >= bytes);
        let mut arena = idle.map_or_else(|| zeroed(bytes), Ok)?;
        let result = work(&mut arena);
        lock(&self.arenas).push(arena);
        Ok(result)
    }
}

pub(crate) fn zeroed(bytes: usize) -> Result<Aligned> {
    Aligned::try_zeroed(bytes).ok_or(Error::OutOfMemory { bytes })
}

/// Nothing that this crate guards is left half-changed by a panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
