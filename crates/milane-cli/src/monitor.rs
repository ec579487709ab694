//! What `--profile` and `--dashboard` add to a command.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use milane::Context;
use milane_llm::train::{Event, Run};
use milane_tools::dashboard::{Dashboard, Exit};
use milane_tools::profile::Profiler;

use crate::progress::Progress;
use crate::{Result, output};

#[derive(Clone, clap::Args)]
pub struct ProfileFlag {
    /// Print the time by op, and write a trace that Perfetto opens
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
}

impl ProfileFlag {
    /// Does `work`, under the profiler if that was asked for.
    pub fn around<T>(&self, context: Context, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(path) = &self.profile else {
            return work();
        };
        let profiler = Profiler::start(&context, path)?;
        let result = work()?;
        output::note(format_args!("\n{}", profiler.finish()?));
        Ok(result)
    }
}

/// The dashboard on a thread beside a run. It is closed when this is dropped.
#[derive(Default)]
pub struct Watcher {
    /// The first event, which the progress bar has not had yet.
    start: Option<Event>,
    close: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Watcher {
    /// Its Ctrl-C sets `stop`. Without a terminal there is none.
    pub fn open(&mut self, run: &Run, stop: Arc<AtomicBool>) -> Result {
        if !io::stderr().is_terminal() {
            log::warn!("--dashboard needs a terminal; `milane watch` can follow this run from one");
            return Ok(());
        }
        milane_tools::bench::learn_peak(run.context());
        let mut dashboard = Dashboard::open(std::slice::from_ref(&run.settings().out))?;
        let (closing, held) = (self.close.clone(), output::hold_notes());
        let thread = thread::spawn(move || {
            let exit = dashboard.show("q hide  ctrl-c save and stop", &closing);
            drop(held);
            match exit {
                Ok(Exit::Closed) => {}
                Ok(Exit::Interrupted) => stop.store(true, Ordering::Relaxed),
                Err(cause) => log::warn!("the dashboard has closed: {cause}"),
            }
        });
        self.thread = Some(thread);
        Ok(())
    }

    /// Hands an event to the progress bar, unless the dashboard is open.
    pub fn pass(&mut self, event: &Event, progress: &mut Progress) {
        if self.thread.as_ref().is_some_and(|it| !it.is_finished()) {
            self.start.get_or_insert_with(|| event.clone());
        } else {
            self.start
                .take()
                .iter()
                .chain([event])
                .for_each(|it| progress.show(it));
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.close.store(true, Ordering::Relaxed);
        // A panic there has been printed, and does not concern the run.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
