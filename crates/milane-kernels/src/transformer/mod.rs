//! The fused parts of a transformer and of its training, other than attention.

mod adamw;
mod cross_entropy;
mod gate;
mod norm;
mod rope;

use std::ops::Range;

pub use adamw::{AdamW, Trained, sum_of_squares};
pub use cross_entropy::{Classifier, CrossEntropy, LossGradients};
pub use gate::{swiglu, swiglu_gradient};
pub use norm::{NormGradients, RmsNorm};
pub use rope::Rope;

use crate::{FloatsMut, MatrixMut, Pool};

/// The fewest values that are worth a task.
const TASK_VALUES: usize = 1 << 13;

/// Shares out rows of `len` values. `work` gets a range of them, and that part of each output.
fn for_rows<const N: usize>(
    pool: &Pool,
    len: usize,
    outputs: [FloatsMut; N],
    work: impl Fn(Range<usize>, [FloatsMut; N]) + Sync,
) {
    let count = outputs[0].as_floats().len();
    let outputs = outputs.map(|values| MatrixMut::new(values, 1, count));
    let grain = TASK_VALUES.div_ceil(len);
    pool.for_ranges(count / len, grain, |rows| {
        // SAFETY: the tasks' rows do not overlap.
        let mut parts = outputs
            .each_ref()
            .map(|all| unsafe { all.share(0..1, rows.start * len..rows.end * len) });
        work(rows, parts.each_mut().map(|part| part.row(0)));
    });
}
