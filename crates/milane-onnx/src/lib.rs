//! Reads ONNX models as milane graphs.
//!
//! ```no_run
//! # fn load(cpu: &dyn milane_graph::Backend) -> milane_graph::Result<()> {
//! let model = milane_onnx::Model::open("minilm.onnx")?;
//! // `batch_size` is fixed here; the model's other named dimensions stay open.
//! let graph = model.graph(&[("batch_size".into(), 1)].into(), cpu)?;
//! # Ok(()) }
//! ```
#![forbid(unsafe_code)]

/// Returns a type error with the message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(milane_graph::Error::Type(format!($($message)+)));
        }
    };
}

mod evaluate;
mod import;
mod known;
mod model;
mod node;
mod ops;
mod ports;
mod proto;
mod tensor;
#[cfg(test)]
mod tests;

pub use model::{Model, NEWEST_OPSET};
pub use ops::supported_ops;
