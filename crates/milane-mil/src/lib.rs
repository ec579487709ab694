//! MIL, the language of Core ML and of the Neural Engine's compiler.
//!
//! A [`Builder`] makes a typed [`Function`] and infers the type of every result. A [`Program`] of
//! functions is then written as [`Text`] for the Neural Engine or as a [`Package`] for Core ML.
//! The same program always gives the same bytes.
//!
//! This crate is a part of `milane`, and its own API may change in any release.
//!
//! ```
//! use milane_mil::{Builder, Program, Type};
//!
//! let mut b = Builder::new("main");
//! let x = b.input("i00", Type::f16([1, 1, 64, 32]))?;
//! let w = b.input("i01", Type::f16([1, 1, 128, 64]))?;
//! let y = b.matmul(w, x, false, false)?;
//! let y = b.mul(y, 0.125)?;
//! b.output("o00", y)?;
//! let text = Program::from(b.finish()?).to_text();
//! assert!(text.source.contains("tensor<fp16, [1, 1, 128, 32]> o00 = mul("));
//! # Ok::<(), milane_mil::Error>(())
//! ```

#![forbid(unsafe_code)]

pub mod blob;
mod builder;
mod error;
mod hash;
mod infer;
pub mod listing;
pub mod lower;
mod name;
mod op;
pub mod package;
mod parameter;
mod program;
mod text;
mod types;

pub use builder::{Builder, Operand, Window};
pub use error::{Error, Result};
pub use hash::content_hash;
pub use infer::{resolve_axis, slice_range};
pub use name::is_legal_name;
pub use op::{
    ArgReduce, Binary, Bounded, GeluMode, Guarded, Op, PadMode, PadType, Pool, Reduce, ScatterMode,
    Sloped, Unary,
};
pub use package::Package;
pub use parameter::{Argument, Literal};
pub use program::{Definition, Function, Port, Program, Value, Var};
pub use text::Text;
pub use types::{DType, Tensor, Type};
