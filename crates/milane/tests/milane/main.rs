//! The public API, as a program that imports `milane` sees it.

mod context;
mod conversion;
mod dynamic_shapes;
mod raw;
