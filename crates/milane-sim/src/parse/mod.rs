//! From the bytes that Apple would get to typed functions.

mod assemble;
mod lexer;
pub(crate) mod model;
pub(crate) mod text;
mod weights;

pub(crate) use assemble::assemble;
pub(crate) use weights::Weights;
