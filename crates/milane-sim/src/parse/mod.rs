//! From the bytes that Apple would get to typed functions.

mod assemble;
mod lexer;
pub(crate) mod model;
pub(crate) mod text;
mod weights;

pub(crate) use assemble::assemble;
pub(crate) use weights::Weights;

use crate::{Result, require};

/// The longest program, without its weights.
const MAX_MEBIBYTES: usize = 256;
/// This also bounds the nesting of a literal's brackets.
const MAX_RANK: usize = 16;

fn check_size(file: &str, bytes: usize) -> Result<()> {
    require!(
        bytes <= MAX_MEBIBYTES << 20,
        "{file} is larger than {MAX_MEBIBYTES} MiB"
    );
    Ok(())
}
