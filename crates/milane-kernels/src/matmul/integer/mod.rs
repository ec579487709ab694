//! Products in integers: `b` in 8 or 4 bits, and `a` in 8.
//!
//! A step is a *block* of 64 along the depth, with a scale for each row of `a` and each column of
//! `b`. Both factors' blocks are turned by one Hadamard matrix before they are rounded. That leaves
//! their products as they were, and spreads an outlier over its block (as in QuaRot, Ashkboos et
//! al., 2024), so one scale serves 64 values with less error than it would serve 32 without.
//!
//! A *span* of consecutive blocks shares its scales, and is summed in integers as a whole. Weights
//! for inference have spans of one block. Those for training have longer ones, which are faster.
//!
//! Word `j` of a block holds the turned values `j`, `j + 16`, `j + 32` and `j + 48`. In 4 bits, words
//! `j` and `j + 8` are the low and the high halves of the same bytes. A panel's step is its
//! columns' words, one word after another, and then their scales in bf16.

mod block;
mod columns;
mod dots;
mod rows;
mod tile;

pub(super) use columns::{choose_damping, read_block, write_columns};
pub(super) use rows::write_rows;
pub(super) use tile::kernel;

/// The depth of a step.
pub(super) const BLOCK: usize = 64;
/// The blocks in a long span. Scaling its sums takes a twentieth of the time, and not a fifth.
pub(super) const LONG_SPAN: usize = 4;
/// The words that a block takes in 8 bits.
const WORDS: usize = BLOCK / 4;
/// A row's step: its words, its scale, and what cancels the bias of its span's unsigned weights.
pub(super) const ROW_WORDS: usize = WORDS + 2;

/// Is added to each stored byte of `b`, since x86 multiplies unsigned bytes by signed ones.
const BIAS: u8 = if cfg!(target_arch = "x86_64") { 128 } else { 0 };

/// What the 4-bit codes stand for: closer together near zero, where normal values crowd.
const LEVELS: [i8; 16] = [
    -127, -103, -83, -65, -50, -36, -23, -11, 0, 11, 23, 36, 50, 65, 83, 103,
];
