//! Where a dispatch's time goes.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{cmp::Reverse, fmt, ops::Range};

use crate::device::lock;

/// The most calls whose times are kept one by one. Later calls still count in the totals.
const MAX_SPANS: usize = 1 << 20;

/// All the runs of the steps that share a name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StepTime {
    /// The ops that the step computes, and the shapes of their operands.
    pub name: String,
    /// How often it ran.
    pub calls: u64,
    /// The time of all the calls.
    pub time: Duration,
    /// The part of that time which was not shared among threads.
    pub serial: Duration,
    /// The multiplications and additions of all the calls' matrix products.
    pub flops: u64,
    /// When each call began and ended, from the start of the profile, for its first million calls.
    pub spans: Vec<Range<Duration>>,
}

impl fmt::Display for StepTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = self.time.as_secs_f64();
        let rate = match self.flops {
            0 => String::new(),
            flops => format!("{:.0} GFLOP/s", flops as f64 / seconds / 1e9),
        };
        write!(
            f,
            "{:10.3} ms {:7} calls {rate:>13}  {}",
            seconds * 1e3,
            self.calls,
            self.name
        )
    }
}

/// What a profile says about a step.
#[derive(Debug)]
pub(crate) struct Work {
    pub name: String,
    pub flops: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Profile {
    /// Whether there is a recording, which a dispatch asks without taking the lock.
    is_on: AtomicBool,
    recording: Mutex<Option<Recording>>,
}

#[derive(Debug)]
struct Recording {
    began: Instant,
    calls: usize,
    totals: HashMap<String, StepTime>,
}

impl Profile {
    pub fn start(&self) {
        *lock(&self.recording) = Some(Recording {
            began: Instant::now(),
            calls: 0,
            totals: HashMap::new(),
        });
        self.is_on.store(true, Relaxed);
    }

    pub fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    /// Counts a call that began at `start` and has just ended, of which threads shared `parallel`.
    pub fn record(&self, work: &Work, start: Instant, parallel: Duration) {
        let end = Instant::now();
        let Some(Recording {
            began,
            calls,
            totals,
        }) = &mut *lock(&self.recording)
        else {
            return;
        };
        let total = totals.entry(work.name.clone()).or_default();
        total.calls += 1;
        total.time += end - start;
        total.serial += (end - start).saturating_sub(parallel);
        total.flops += work.flops as u64;
        *calls += 1;
        if *calls <= MAX_SPANS {
            total.spans.push(start - *began..end - *began);
        }
    }

    pub fn finish(&self) -> Vec<StepTime> {
        self.is_on.store(false, Relaxed);
        let recording = lock(&self.recording).take();
        let totals = recording.into_iter().flat_map(|recording| recording.totals);
        let mut steps: Vec<_> = totals
            .map(|(name, total)| StepTime { name, ..total })
            .collect();
        steps.sort_by_key(|step| Reverse(step.time));
        steps
    }
}
