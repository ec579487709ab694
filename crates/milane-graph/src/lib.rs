//! Typed WebNN graphs: builder, validation, composite ops, rewrites and autodiff.
//!
//! A [`Builder`] hands out [`Operand`]s, whose methods are the WebNN operators. Each call is
//! validated at once. The finished [`Graph`] is plain data that any [`Backend`] can compile.
//!
//! ```
//! use milane_graph::{Builder, Dim, Type};
//!
//! let builder = Builder::new();
//! let x = builder.input("x", Type::f32([Dim::named("batch", 64), 3.into()]))?;
//! let w = builder.input("w", Type::f32([3, 2]))?;
//! let y = (x.matmul(w)? + 1.0)?.relu()?;
//! assert_eq!(y.ty().to_string(), "float32[batch, 2]");
//! let graph = builder.build([("y", y)])?;
//! assert!(!graph.is_static());
//! # Ok::<(), milane_graph::Error>(())
//! ```
#![deny(unsafe_code)]

mod accelerator;
mod array;
mod autodiff;
mod backend;
mod builder;
mod dim;
mod dtype;
mod error;
mod file;
mod graph;
mod operand;
pub mod ops;
mod optimize;
mod passes;
mod prune;
mod rewrite;
mod ty;

pub use accelerator::{Accelerator, Costs, Counters, Limits};
pub use array::Array;
pub use backend::{
    Backend, Buffer, Format, HostView, Layout, Precision, Program, Reason, Role, Storage,
};
pub use builder::Builder;
pub use dim::{Dim, Sizes};
pub use dtype::{DataType, Element, Number};
pub use error::{Error, Result};
pub use file::map_file;
pub use graph::{Graph, Node, NodeId, Port, Value};
pub use operand::Operand;
pub use ops::{Op, Update};
pub use passes::{Delivery, Passes, Saving, gradient_name};
pub use rewrite::Site;
pub use ty::{MAX_ELEMENTS, MAX_RANK, Type};
