//! An `.npz` file. Any other input is zipped as one array, so that its checksum holds.

#![no_main]

use std::io::{Cursor, Write};

use milane_fuzz::{CONTEXT, with_file};
use zip::write::SimpleFileOptions;

// The rest of milane-tools would treble the build.
#[allow(dead_code)]
#[path = "../../../crates/milane-tools/src/npz.rs"]
mod npz;

fn zipped(array: &[u8]) -> zip::result::ZipResult<Vec<u8>> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let stored = SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
    archive.start_file("x.npy", stored)?;
    archive.write_all(array)?;
    Ok(archive.finish()?.into_inner())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let file = match input.starts_with(b"PK") {
        true => input.to_vec(),
        false => zipped(input).unwrap(),
    };
    drop(with_file(&file, |path| npz::read(path, CONTEXT.cpu())));
});
