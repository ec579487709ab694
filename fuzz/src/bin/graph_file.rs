//! A graph file's header and constants: loaded, and run on zeros. The header's length is added
//! here, so that a mutation may change it.

#![no_main]

use milane::Graph;
use milane_fuzz::{program_and_weights, run_on_zeros, with_file};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (header, constants) = program_and_weights(input);
    let file = [&(header.len() as u64).to_le_bytes(), header, constants].concat();
    drop(with_file(&file, |path| run_on_zeros(&Graph::load(path)?)));
});
