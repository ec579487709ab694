//! Memory that the host, the Neural Engine and the GPU can all reach.

mod heap;

use std::{
    fmt,
    ops::{Deref, DerefMut},
    slice,
    sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard},
};

use heap::Heap;

/// A surface could not be allocated.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot allocate a surface of {bytes} bytes")]
pub struct SurfaceError {
    bytes: usize,
}

/// A shared handle to zero-initialised device memory: an IOSurface on Apple systems, and aligned
/// memory elsewhere.
///
/// Clones are the same memory, and compare equal. [`read`](Self::read) and [`write`](Self::write)
/// behave as a `RwLock` that devices also take while they run, so drop each guard before
/// dispatching work that uses the surface.
#[derive(Clone)]
pub struct Surface(Arc<Shared>);

struct Shared {
    memory: Heap,
    len: usize,
    image: Option<(usize, usize)>,
    access: RwLock<()>,
}

// SAFETY: the memory belongs to no thread, and `access` guards every use of it.
unsafe impl Send for Shared {}
// SAFETY: as above.
unsafe impl Sync for Shared {}

impl Surface {
    /// The size of the pages that Apple's devices map.
    pub const PAGE: usize = 16384;
    /// The Neural Engine starts each row of a tensor at a multiple of this many bytes.
    pub const ROW_ALIGN: usize = 64;

    /// A flat surface of at least `bytes` bytes, in whole pages.
    pub fn new(bytes: usize) -> Result<Surface, SurfaceError> {
        Self::on_heap(whole_pages(bytes)?, Self::PAGE, None)
    }

    /// A surface of `rows` rows of `width` fp16 values, each row padded to [`Self::ROW_ALIGN`],
    /// and of at least `min_bytes` bytes, in whole pages.
    ///
    /// The Neural Engine reads it as it does a flat surface, and Core ML can also take it as a
    /// pixel buffer.
    pub fn image(width: usize, rows: usize, min_bytes: usize) -> Result<Surface, SurfaceError> {
        let bytes = image_row_bytes(width).saturating_mul(rows).max(min_bytes);
        Self::on_heap(whole_pages(bytes)?, Self::PAGE, Some((width, rows)))
    }

    /// Exactly `bytes` bytes of ordinary memory, for Core ML only: aligned to a page from one page
    /// up, and to 16 bytes below.
    pub fn plain(bytes: usize) -> Result<Surface, SurfaceError> {
        Self::on_heap(
            bytes,
            if bytes >= Self::PAGE { Self::PAGE } else { 16 },
            None,
        )
    }

    fn on_heap(
        len: usize,
        align: usize,
        image: Option<(usize, usize)>,
    ) -> Result<Surface, SurfaceError> {
        let memory = Heap::zeroed(len, align).ok_or(SurfaceError { bytes: len })?;
        Ok(Surface(Arc::new(Shared {
            memory,
            len,
            image,
            access: RwLock::new(()),
        })))
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.0.len
    }

    /// The width and the number of rows, for a surface made by [`Self::image`].
    pub fn image_size(&self) -> Option<(usize, usize)> {
        self.0.image
    }

    /// A number that no other live surface has.
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// The bytes, for reading. Waits for any writer.
    pub fn read(&self) -> SurfaceRead<'_> {
        let _access = self.0.access.read().unwrap_or_else(PoisonError::into_inner);
        SurfaceRead {
            shared: &self.0,
            _access,
        }
    }

    /// The bytes, for writing. Waits for every other user.
    pub fn write(&self) -> SurfaceWrite<'_> {
        let _access = self
            .0
            .access
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        SurfaceWrite {
            shared: &self.0,
            _access,
        }
    }
}

fn whole_pages(bytes: usize) -> Result<usize, SurfaceError> {
    bytes
        .max(1)
        .checked_next_multiple_of(Surface::PAGE)
        .ok_or(SurfaceError { bytes })
}

fn image_row_bytes(width: usize) -> usize {
    width
        .div_ceil(Surface::ROW_ALIGN / 2)
        .saturating_mul(Surface::ROW_ALIGN)
}

impl PartialEq for Surface {
    fn eq(&self, other: &Surface) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Surface {}

impl fmt::Debug for Surface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Surface({} bytes)", self.size())
    }
}

/// A surface's bytes, locked for reading.
pub struct SurfaceRead<'a> {
    shared: &'a Shared,
    _access: RwLockReadGuard<'a, ()>,
}

/// A surface's bytes, locked for writing.
pub struct SurfaceWrite<'a> {
    shared: &'a Shared,
    _access: RwLockWriteGuard<'a, ()>,
}

impl Deref for SurfaceRead<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `len` bytes are initialised, and the guard keeps writers out.
        unsafe { slice::from_raw_parts(self.shared.memory.base().as_ptr(), self.shared.len) }
    }
}

impl Deref for SurfaceWrite<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `len` bytes are initialised, and the guard keeps all others out.
        unsafe { slice::from_raw_parts(self.shared.memory.base().as_ptr(), self.shared.len) }
    }
}

impl DerefMut for SurfaceWrite<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { slice::from_raw_parts_mut(self.shared.memory.base().as_ptr(), self.shared.len) }
    }
}
