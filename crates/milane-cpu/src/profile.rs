//! Where a dispatch's time goes.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{cmp::Reverse, fmt};

use crate::device::lock;

/// All the runs of the steps that share a name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StepTime {
    /// The ops that the step computes, and the shapes of their operands.
    pub name: String,
    /// How often it ran.
    pub calls: u64,
    /// The time of all the calls.
    pub time: Duration,
    /// The multiplications and additions of all the calls' matrix products.
    pub flops: u64,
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
    is_on: AtomicBool,
    totals: Mutex<HashMap<String, StepTime>>,
}

impl Profile {
    pub fn start(&self) {
        lock(&self.totals).clear();
        self.is_on.store(true, Relaxed);
    }

    pub fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    pub fn record(&self, work: &Work, time: Duration) {
        let mut totals = lock(&self.totals);
        let total = totals.entry(work.name.clone()).or_default();
        total.calls += 1;
        total.time += time;
        total.flops += work.flops as u64;
    }

    pub fn finish(&self) -> Vec<StepTime> {
        self.is_on.store(false, Relaxed);
        let mut totals = lock(&self.totals);
        let mut steps: Vec<_> = totals
            .drain()
            .map(|(name, total)| StepTime { name, ..total })
            .collect();
        steps.sort_by_key(|step| Reverse(step.time));
        steps
    }
}
