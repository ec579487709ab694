//! The `milane` executable.

use std::env;
use std::process::ExitCode;

fn main() -> ExitCode {
    let program = env::current_exe().map_or("milane".into(), Into::into);
    milane_cli::run(vec![program], env::args_os().skip(1).collect()).into()
}
