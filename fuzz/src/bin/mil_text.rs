//! MIL text and a weight file, through the simulated Neural Engine's compiler.

#![no_main]

use milane_fuzz::{compile_mil, program_and_weights};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (text, weights) = program_and_weights(input);
    compile_mil(&String::from_utf8_lossy(text), weights);
});
