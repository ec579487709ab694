//! What the fuzz targets share.

use milane_sim::Settings;

/// Cuts an input into a program and its weight file, where `WEIGHTS` first stands.
pub fn program_and_weights(input: &[u8]) -> (&[u8], &[u8]) {
    const MARK: &[u8] = b"WEIGHTS";
    match input.windows(MARK.len()).position(|part| part == MARK) {
        Some(at) => (&input[..at], &input[at + MARK.len()..]),
        None => (input, &[]),
    }
}

/// A simulated machine that starts no thread.
pub fn one_thread() -> Settings {
    Settings {
        threads: 1,
        ..Settings::default()
    }
}
