//! An ONNX file: imported, and run on zeros.

#![no_main]

use milane::Sizes;
use milane_fuzz::{CONTEXT, run_on_zeros, with_file};
use milane_onnx::Model;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    drop(with_file(input, |path| {
        run_on_zeros(&Model::open(path)?.graph(&Sizes::new(), CONTEXT.cpu())?)
    }));
});
