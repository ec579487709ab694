//! Kernels that move elements without reading their values, and so know only their width.

mod copy;
mod plane;

pub use copy::StridedCopy;
