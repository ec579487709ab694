//! Training data. [`inspect()`] shows it as a run would read it.

// A `Corpus` is the files, and a `Dataset` is their tokens, split for validation. Its rows for a
// step depend on the seed and the step alone, so a resumed run sees the same data with no saved
// position. `pack` lays rows out as a model's inputs.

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
#[cfg(test)]
mod tests;

pub(crate) use corpus::Corpus;
pub(crate) use dataset::{DataOptions, Dataset};
pub use inspect::{InspectOptions, Inspection, Passage, inspect};
pub(crate) use pack::{Batch, Packing, pack};
pub(crate) use row::{Fit, Row};
pub use summary::Summary;
