//! Results go to standard output, and everything else to standard error.

use std::error::Error;
use std::fmt::Display;
use std::io::{self, Write};

/// Replaces the control characters that could drive a terminal. Newlines and tabs stay.
pub fn printable(text: &str) -> String {
    let shown = |c: char| match c {
        '\r' => None,
        '\n' | '\t' => Some(c),
        _ if c.is_control() => Some(char::REPLACEMENT_CHARACTER),
        _ => Some(c),
    };
    text.chars().filter_map(shown).collect()
}

/// Writes text to standard output at once, with no newline.
pub fn print(text: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(printable(text).as_bytes())?;
    out.flush()
}

/// Writes a line to standard error. A run must outlive its terminal, so a failure is ignored.
pub fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable(&line.to_string()));
}

/// Whether the reader of our output has left, as `head` does.
pub fn is_closed_pipe(error: &(dyn Error + 'static)) -> bool {
    let error = error.downcast_ref::<io::Error>();
    error.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Shows what milane's libraries log at the levels `info` and above.
pub fn show_logs() {
    if log::set_logger(&Notes).is_ok() {
        log::set_max_level(log::LevelFilter::Info);
    }
}

struct Notes;

impl log::Log for Notes {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with("milane")
    }

    fn log(&self, record: &log::Record) {
        match record.level() {
            _ if !self.enabled(record.metadata()) => {}
            log::Level::Error | log::Level::Warn => {
                note(format_args!("warning: {}", record.args()))
            }
            _ => note(record.args()),
        }
    }

    fn flush(&self) {}
}
