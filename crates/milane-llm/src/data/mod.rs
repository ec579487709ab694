//! Training data: from files to batches.
//!
//! A [`Corpus`] is the files, read and checked. A [`Dataset`] is their tokens, split for
//! validation. Its rows for a step depend on the seed and the step alone, so a resumed run sees
//! the same data with no saved position. [`pack`] lays rows out as a model's inputs.

mod corpus;
mod dataset;
mod discover;
mod example;
mod inspect;
mod pack;
mod row;
mod shuffle;
mod split;
mod stream;
mod summary;

pub use corpus::Corpus;
pub use dataset::{DataOptions, Dataset};
pub use inspect::{InspectOptions, Inspection, Passage, inspect};
pub use pack::{Batch, Packing, pack};
pub(crate) use row::Fit;
pub use row::Row;

pub use summary::Summary;
