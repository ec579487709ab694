//! `IOSurfaceRef`s, which only Apple's systems have.

use std::ffi::c_void;
use std::ptr::NonNull;

use milane::Surface;

use crate::status::{Failure, MILANE_NOT_SUPPORTED, Result};

fn unsupported(message: &str) -> Failure {
    Failure(MILANE_NOT_SUPPORTED, message.into())
}

#[cfg(target_vendor = "apple")]
pub(crate) fn reference(surface: &Surface) -> Result<*mut c_void> {
    let raw = surface.io_surface().map(NonNull::as_ptr);
    raw.ok_or_else(|| unsupported("a tensor under 16 KiB has no IOSurface; adopt one of your own"))
}

/// `raw` must be a live `IOSurfaceRef`.
#[cfg(target_vendor = "apple")]
pub(crate) unsafe fn adopt(raw: NonNull<c_void>) -> Result<Surface> {
    // SAFETY: the caller vouches for the surface, and the header tells when it may be touched.
    unsafe { Surface::from_io_surface(raw) }
        .ok_or_else(|| unsupported("the CPU cannot map this IOSurface"))
}

#[cfg(not(target_vendor = "apple"))]
pub(crate) fn reference(_: &Surface) -> Result<*mut c_void> {
    Err(unsupported("only Apple's systems have IOSurfaces"))
}

#[cfg(not(target_vendor = "apple"))]
pub(crate) unsafe fn adopt(_: NonNull<c_void>) -> Result<Surface> {
    Err(unsupported("only Apple's systems have IOSurfaces"))
}
