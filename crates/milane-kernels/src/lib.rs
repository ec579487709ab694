//! SIMD loops, matrix products and the thread pool behind milane's CPU backend.
//!
//! Kernels work on slices and know nothing of graphs. They panic when a slice does not have the
//! size that its shape states, so callers validate users' input first. Results depend on the
//! instruction set, but never on how tasks fall to threads.

mod aligned;
mod arithmetic;
pub mod attention;
mod convert;
mod elementwise;
mod floats;
mod isa;
mod lossy;
pub mod matmul;
mod movement;
mod pool;
mod reduce;
mod row_update;
mod simd;
mod spatial;
pub mod transformer;
mod view;

pub use aligned::{Aligned, Slab, with_scratch};
pub use convert::{
    Element, Number, Rows, convert, convert_rows, convert_rows_measured, convert_slice,
};
pub use elementwise::{Binary, Chain, ChainBuilder, Unary, Value};
pub use floats::{Floats, FloatsMut, Matrix, MatrixMut};
pub use half::{bf16, f16};
pub use isa::Isa;
pub use lossy::{Losses, LossyProduct};
pub use movement::{Border, ElementIndex, Pad, Scatter, SliceIndex, StridedCopy, Triangular};
pub use pool::{Disjoint, Pool};
pub use reduce::{Along, ArgExtreme, CumulativeSum, LayerNorm, Reduce, Reduction, softmax};
pub use row_update::RowUpdate;
pub use spatial::{ConvShape, Convolution, Pooling, Statistic, Window};
pub use view::View;
