//! Builder calls by their WebNN names, with arguments in JSON. The conformance cases are written
//! this way, and so is the Python package's builder.

mod arguments;
mod call;
mod extensions;

pub use arguments::{Arguments, Refusal, typed};
pub(crate) use arguments::{Result, number};
pub use call::call;
