//! MIL text and a weight file, through the simulated Neural Engine's compiler.

#![no_main]

use milane_apple::ane::driver::{Blob, Driver};
use milane_fuzz::{one_thread, program_and_weights};
use milane_sim::Ane;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (text, bytes) = program_and_weights(input);
    let blobs = [Blob {
        name: "w.bin",
        bytes,
    }];
    drop(Ane::new(one_thread()).load(&String::from_utf8_lossy(text), &blobs));
});
