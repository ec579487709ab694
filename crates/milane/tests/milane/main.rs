//! The public API, as a program that imports `milane` sees it.

mod context;
mod conversion;
mod convert;
mod coreml;
mod dynamic_shapes;
mod half_precision;
mod large;
mod neural_engine;
mod partition;
mod raw;
mod sharing;
