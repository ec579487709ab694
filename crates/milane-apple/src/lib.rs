//! milane's two Apple backends, and the memory that they share.
//!
//! Each backend sits on a `Driver` trait that passes only bytes and [`Surface`]s. Apple's
//! frameworks implement the traits on a Mac or an iPhone, and `milane-sim` does anywhere, so all
//! decisions are made, and tested, in portable code.
//!
//! Only what the crate `milane` re-exports is stable; the rest may change in any release.

pub mod ane;
mod cache;
mod chip;
pub mod coreml;
mod element;
#[cfg(any(target_vendor = "apple", objc_standin))]
mod foundation;
mod power;
mod sharing;
pub mod store;
mod surface;

pub use chip::{Chip, UnknownChip};
pub use power::{PowerMeter, Watts};
pub use sharing::{surface_of, tensor_over};
pub use store::StoreError;
pub use surface::{Surface, SurfaceError, SurfaceRead, SurfaceWrite};
