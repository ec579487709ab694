//! Kernels that slide a window over channels-last images.

mod convolution;
mod depthwise;
mod direct;
mod filter;
mod pooling;
mod sliding;
#[cfg(test)]
mod tests;
mod window;
mod winograd;

pub use convolution::{ConvShape, Convolution};
pub use pooling::{Pooling, Statistic};
pub use window::Window;
