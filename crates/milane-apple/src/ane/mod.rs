//! The Apple Neural Engine, driven directly.
//!
//! [`Ane`] turns a graph into fp16 MIL whose every product guards its own range, and runs it on an
//! [`Engine`], which keeps the process's programs. [`probe`] finds out which faster forms it may use.

mod backend;
mod capabilities;
pub mod driver;
mod emit;
mod engine;
mod hardware;
mod layout;
mod lower;
mod ports;
mod prepare;
pub mod probe;
mod program;
mod tensor;

pub use backend::Ane;
pub use capabilities::{Capabilities, Feature, Timings};
pub use engine::Engine;
pub use hardware::{Route, hardware};
pub(crate) use tensor::{Tensor, dense_surface};
