//! Lets the CPU finish one dispatch's updates while the device runs the next.
//!
//! The thread that does so holds the locks of the states, so whatever touches them next waits.

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;

use crate::locks::{PerPort, lock};
use crate::partition::Deferred;
use crate::{Error, Result, Tensor};

#[derive(Default)]
pub(crate) struct Overlap {
    running: Mutex<Option<JoinHandle<()>>>,
    /// Once an update is lost, no later dispatch can be trusted.
    failure: Arc<Mutex<Option<Error>>>,
}

impl Overlap {
    /// Waits for the work before, and returns once this work holds `states`.
    pub fn start(&self, work: Deferred, states: &[&Tensor]) -> Result<()> {
        let states: Vec<Tensor> = states.iter().copied().cloned().collect();
        let (failure, (holds, is_holding)) = (self.failure.clone(), mpsc::sync_channel(1));
        let mut running = self.running.lock();
        if let Some(Err(panic)) = running.take().map(JoinHandle::join) {
            std::panic::resume_unwind(panic);
        }
        let finish = move || {
            let mut locks = lock(&states.iter().collect::<PerPort<_>>(), 0)
                .expect("the dispatch has locked the same tensors");
            _ = holds.send(());
            let written = locks.written.iter_mut().flatten();
            if let Err(cause) = work.run(
                &mut written
                    .map(|contents| &mut contents.buffer)
                    .collect::<PerPort<_>>(),
            ) {
                *failure.lock() = Some(cause);
            }
        };
        let thread = thread::Builder::new()
            .name("milane-overlap".into())
            .spawn(finish);
        *running = Some(
            thread.map_err(|cause| Error::Operation(format!("cannot start a thread: {cause}")))?,
        );
        _ = is_holding.recv();
        Ok(())
    }

    /// Fails if earlier work has.
    pub fn check(&self) -> Result<()> {
        let lost = |cause: &Error| {
            Err(Error::Operation(format!(
                "an earlier dispatch failed to update its state: {cause}"
            )))
        };
        self.failure.lock().as_ref().map_or(Ok(()), lost)
    }
}
