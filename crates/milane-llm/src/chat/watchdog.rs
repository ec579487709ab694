//! Gives up on a template that runs away.
//!
//! The engine's fuel bounds its own work, but not compiling, nor the many renderings of one
//! conversation. So templates run on a thread of their own, and the caller stops waiting when time
//! or memory runs out.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use crate::error::{Error, Result};

const MAX_SECONDS: u64 = 10;
const MAX_GROWTH_MIB: usize = 1024;
/// The engine recurses over long expressions and nested values. This holds the deepest that a
/// template of the largest size can make with its fuel; only the part in use takes memory.
const STACK_BYTES: usize = 256 << 20;

pub(super) fn run<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let stopped = Error::Runaway;
    let (sender, receiver) = mpsc::channel();
    let worker = thread::Builder::new().stack_size(STACK_BYTES);
    worker
        .spawn(move || drop(sender.send(work())))
        .map_err(|e| stopped(e.to_string()))?;
    let start = Instant::now();
    let mut first_resident = None;
    loop {
        match receiver.recv_timeout(Duration::from_millis(20)) {
            Ok(result) => return result,
            Err(RecvTimeoutError::Disconnected) => return Err(stopped("it crashed".into())),
            Err(RecvTimeoutError::Timeout) => {}
        }
        let resident = memory_stats::memory_stats().map_or(0, |it| it.physical_mem >> 20);
        if resident > *first_resident.get_or_insert(resident) + MAX_GROWTH_MIB {
            return Err(stopped(format!("it used over {MAX_GROWTH_MIB} MiB")));
        }
        if start.elapsed().as_secs() >= MAX_SECONDS {
            return Err(stopped(format!("it ran for over {MAX_SECONDS} seconds")));
        }
    }
}
