//! Rewrites a float32 graph in float16, the only precision in which Core ML uses the Neural Engine.
//!
//! There are two steps. [`rescale`] changes only the spelling, so that what is known to overflow no
//! longer does; its result can be run in float32 to find what still would. [`retype`] then narrows
//! every op but those that [`wide_nodes`] names.

mod rescale;
mod retype;
mod wide;

use milane_graph::{Array, DataType};
use milane_kernels::{Element, Pool, Rows, convert_rows_measured};

pub use self::{
    rescale::rescale,
    retype::{Widths, retype},
    wide::wide_nodes,
};

/// The largest finite float16.
pub const HALF_MAX: f64 = 65504.0;
/// The smallest normal float16. Some devices flush anything smaller to zero.
const HALF_NORMAL: f64 = 1.0 / (1 << 14) as f64;

/// The elements of a float32 array that has any beyond float16's range, infinities included.
fn beyond_half(array: &Array) -> Option<&[f32]> {
    let values = array.values::<f32>().ok()?;
    let mut halves = vec![0; DataType::F16.bytes(values.len())];
    let rows = Rows::one(values.len());
    let largest = convert_rows_measured(
        Pool::serial(),
        rows,
        Element::F32,
        array.bytes(),
        Element::F16,
        &mut halves,
    );
    (largest.is_nan() || f64::from(largest) > HALF_MAX).then_some(values)
}

/// The value of a float32 array of one element.
fn lone_value(array: &Array) -> Option<f64> {
    match array.values::<f32>() {
        Ok(&[value]) => Some(value.into()),
        _ => None,
    }
}
