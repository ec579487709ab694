//! Checkpoints of llama2.c and maderix/ANE, read in place as Llama models.

pub(crate) mod llama2c;
mod maderix;

use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;

use crate::config::{Config, Linear, Parameter};
use crate::error::{Error, Result};
use crate::files;
use crate::weights::{Dtype, Stored, Weights};

/// AdamW's state from another trainer, in our layout and for our betas (0.9 and 0.95).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ImportedOptimizer {
    /// The updates made so far, which is our kind of step.
    pub adam_step: usize,
    /// The learning rate of the last one.
    pub lr: f32,
    /// The mean of the gradient, under each parameter's name.
    pub m: Weights,
    /// The mean of its square.
    pub v: Weights,
}

pub(crate) struct Imported {
    pub config: Config,
    pub weights: Weights,
    pub optimizer: Option<ImportedOptimizer>,
}

pub(crate) fn read(path: &Path) -> Result<Imported> {
    let file = Checkpoint {
        path,
        map: Arc::new(files::map(path)?),
        at: 0,
    };
    match file.map.first_chunk::<4>() {
        Some(b"GGUF") => {
            Err(file
                .error("GGUF files are written but not read; pass the model that it was made from"))
        }
        Some(b"PK\x03\x04") => Err(file.error(
            "is a PyTorch pickle, which can run code and is not read; convert it to safetensors",
        )),
        Some(&magic) if u32::from_le_bytes(magic) == maderix::MAGIC => maderix::read(file),
        _ => llama2c::read(file),
    }
}

/// A header of 32-bit words, then f32 tensors one after another.
struct Checkpoint<'a> {
    path: &'a Path,
    map: Arc<Mmap>,
    at: usize,
}

impl Checkpoint<'_> {
    fn error(&self, cause: impl std::fmt::Display) -> Error {
        Error::file(self.path, cause)
    }

    /// The first `N` words of the file.
    fn header<const N: usize>(&self) -> Result<[u32; N]> {
        let words = self.map.as_chunks().0.first_chunk::<N>();
        Ok(words
            .ok_or_else(|| self.error("is cut off inside its header"))?
            .map(u32::from_le_bytes))
    }

    /// Requires exactly `floats` numbers after a header of `header` bytes, and moves to the first.
    fn expect(&mut self, header: usize, floats: u128) -> Result<()> {
        let (found, needed) = (self.map.len(), header as u128 + 4 * floats);
        if found as u128 != needed {
            return Err(self.error(format!(
                "is cut off or damaged: it has {found} bytes, but its header describes {needed}"
            )));
        }
        self.at = header;
        Ok(())
    }

    fn next(&mut self, shape: Vec<usize>) -> Stored {
        let start = self.at;
        self.at += 4 * shape.iter().product::<usize>();
        Stored::mapped(Dtype::F32, shape, &self.map, start..self.at)
    }
}

/// Whether RoPE turns this parameter's outputs.
pub(crate) fn is_rotated(parameter: Parameter) -> bool {
    use Parameter::{Bias, Weight};
    matches!(
        parameter,
        Weight(_, Linear::Query | Linear::Key) | Bias(_, Linear::Query | Linear::Key)
    )
}

/// llama2.c, maderix/ANE and GGUF's Llama rotate rows `2i` and `2i + 1` of a head together, where
/// we rotate `i` and `i + head_dim / 2`. This is their row for one of ours.
fn paired_row(row: usize, head_dim: usize) -> usize {
    let (within, half) = (row % head_dim, head_dim / 2);
    row - within + 2 * (within % half) + within / half
}

/// Reorders a query or key projection from our rows to theirs.
pub(crate) fn to_paired_rows(tensor: &Stored, head_dim: usize) -> Stored {
    tensor.gather_rows(|row| {
        let within = row % head_dim;
        row - within + within / 2 + within % 2 * (head_dim / 2)
    })
}
