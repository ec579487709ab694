//! Kernels that slide a window over images.

mod pooling;
mod window;

pub use pooling::{Pooling, Statistic};
pub use window::Window;
