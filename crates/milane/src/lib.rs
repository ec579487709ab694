//! Runs and trains WebNN graphs on the Apple Neural Engine, through Core ML, or on any CPU.
//!
//! Describe a [`Graph`] with a [`Builder`], compile it once with a [`Context`], and dispatch it
//! on [`Tensor`]s, which stay on their device between dispatches.
//!
//! ```
//! use milane::{Builder, Context, Options, Type};
//!
//! let builder = Builder::new();
//! let a = builder.input("a", Type::f32([4]))?;
//! let b = builder.input("b", Type::f32([4]))?;
//! let graph = builder.build([("sum", (a + b)?.relu()?)])?;
//!
//! let context = Context::new(Options::default())?;
//! let executable = context.build(&graph)?;
//! let (a, b, sum) = (
//!     context.tensor(Type::f32([4]))?,
//!     context.tensor(Type::f32([4]))?,
//!     context.tensor(Type::f32([4]))?,
//! );
//! a.write(&[1.0f32, 2.0, 3.0, 4.0])?;
//! b.write(&[-2.0f32; 4])?;
//! executable.dispatch(&[&a, &b], &[&sum], &[])?;
//! assert_eq!(sum.read::<f32>()?, [0.0, 0.0, 1.0, 2.0]);
//! # Ok::<(), milane::Error>(())
//! ```
#![forbid(unsafe_code)]

mod check;
mod context;
pub mod convert;
mod copy;
mod devices;
mod difference;
mod executable;
mod explain;
mod locks;
mod options;
mod overlap;
mod partition;
pub mod raw;
mod scale;
mod sharing;
mod tensor;
mod w8a8;

pub use check::{Check, Culprit, OutputCheck};
pub use context::Context;
pub use difference::Difference;
pub use executable::Executable;
pub use explain::{Estimate, Explanation, Piece, Placed};
pub use half::{bf16, f16};
pub use milane_apple::ane::{Capabilities, Feature, Timings};
pub use milane_apple::coreml::{
    ComputeUnits, CoreMl, Diagnostics as CoreMlLoad, Options as CoreMlOptions, Processor,
    Route as CoreMlRoute, Statistics as CoreMlStatistics,
};
pub use milane_apple::{Chip, PowerMeter, Surface, Watts};
pub use milane_cpu::{Cpu, StepTime};
pub use milane_graph::{
    Array, Builder, Costs, Counters, DataType, Delivery, Dim, Element, Error, Format, Graph,
    MAX_ELEMENTS, MAX_RANK, Number, Op, Operand, Passes, Port, Precision, Result, Role, Saving,
    Sizes, Type, Update, Value, gradient_name, ops,
};
pub use options::{AnePlan, Device, Options, PowerPreference};
pub use scale::GradientScale;
pub use tensor::Tensor;
pub use w8a8::W8a8;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/graphs.md")]
struct GraphsPage;
