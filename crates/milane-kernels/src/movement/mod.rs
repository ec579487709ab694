//! Kernels that move elements. Most never read a value, and so know only its width.

mod border;
mod copy;
mod index;
mod plane;

pub use border::{Border, Pad, Triangular};
pub use copy::StridedCopy;
pub use index::{ElementIndex, Scatter, SliceIndex};
