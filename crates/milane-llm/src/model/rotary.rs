//! RoPE's cosines and sines, computed once for each position that is used.

use super::{Tensors, port};
use crate::config::Config;
use crate::error::Result;

pub(crate) struct Rotary {
    frequencies: Vec<f32>,
    /// Cosines and sines, each `[positions, head_dim / 2]`.
    tables: [Vec<f32>; 2],
}

impl Rotary {
    pub fn new(config: &Config) -> Self {
        Self {
            frequencies: config.rope.inverse_frequencies(config.head_dim),
            tables: Default::default(),
        }
    }

    /// Cosines and sines, for at least the first `positions`.
    pub fn tables(&mut self, positions: usize) -> &[Vec<f32>; 2] {
        for position in self.tables[0].len() / self.frequencies.len()..positions {
            // The angle is rounded to f32, as in transformers.
            let angles = self
                .frequencies
                .iter()
                .map(|frequency| position as f32 * frequency);
            self.tables[0].extend(angles.clone().map(f32::cos));
            self.tables[1].extend(angles.map(f32::sin));
        }
        &self.tables
    }

    /// Fills the tensors [`port::COS`] and [`port::SIN`] for tokens at these positions.
    pub fn write(&mut self, positions: &[i32], tensors: &Tensors) -> Result<()> {
        let pairs = self.frequencies.len();
        let needed = positions.iter().max().map_or(0, |&last| last as usize + 1);
        for (name, table) in [port::COS, port::SIN].into_iter().zip(self.tables(needed)) {
            let rows: Vec<&[f32]> = positions
                .iter()
                .map(|&at| &table[at as usize * pairs..][..pairs])
                .collect();
            tensors.write(name, &rows.concat())?;
        }
        Ok(())
    }
}
