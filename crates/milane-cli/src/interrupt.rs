//! Turns Ctrl-C, SIGTERM and SIGHUP into a request to stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{io, process};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// What shells report for a command that Ctrl-C ended.
const INTERRUPTED: i32 = 130;

/// A flag that Ctrl-C sets. Another Ctrl-C while it is set ends the process.
pub fn on_ctrl_c() -> io::Result<Arc<AtomicBool>> {
    let stop = Arc::new(AtomicBool::new(false));
    flag::register_conditional_shutdown(SIGINT, INTERRUPTED, stop.clone())?;
    flag::register(SIGINT, stop.clone())?;
    Ok(stop)
}

/// A flag that any signal to end sets. More signals change nothing, so a save is never cut short:
/// a closing terminal sends two, and so does `timeout`.
pub fn on_any_signal() -> io::Result<Arc<AtomicBool>> {
    let stop = Arc::new(AtomicBool::new(false));
    flag::register(SIGINT, stop.clone())?;
    flag::register(SIGTERM, stop.clone())?;
    #[cfg(unix)]
    if !is_under_nohup() {
        flag::register(signal_hook::consts::SIGHUP, stop.clone())?;
    }
    Ok(stop)
}

/// A child inherits the signals that we ignore, so under `nohup` it survives its own hang-up.
#[cfg(unix)]
fn is_under_nohup() -> bool {
    let child = process::Command::new("/bin/sh")
        .args(["-c", "kill -HUP $$"])
        .status();
    child.is_ok_and(|status| status.success())
}

/// Ends the process with a failing status if a signal came, so that a script does not go on.
pub fn exit_if_set(stop: &AtomicBool) {
    if stop.load(Ordering::Relaxed) {
        process::exit(INTERRUPTED);
    }
}
