//! What both drivers are built on: threads, working memory, faults and counts.

use std::collections::HashMap;
use std::sync::Arc;

use milane_kernels::Pool;
use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;

use crate::eval::Memory;
use crate::{Failure, Fault, Settings};

/// What a simulated driver has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Statistics {
    /// Compiles started, failed ones included. A program that the system's cache holds needs none.
    pub compiles: u64,
    /// Programs that are loaded now.
    pub loaded: u64,
    /// Evaluations that ran.
    pub dispatches: u64,
    /// Bytes of inputs that they read, row padding included.
    pub input_bytes: u64,
    /// Bytes of outputs that they wrote, likewise.
    pub output_bytes: u64,
    /// Bytes of constants that they read.
    pub constant_bytes: u64,
    /// Operations in their matrix products and convolutions, two for each term.
    pub flops: u64,
    /// Evaluations in which the sum of a product overflowed.
    pub overflows: u64,
}

pub(crate) struct Machine {
    pub settings: Settings,
    pub pool: Pool,
    memory: Mutex<Memory>,
    statistics: Mutex<Statistics>,
    schedule: Mutex<Schedule>,
}

struct Schedule {
    faults: Vec<Fault>,
    occasions: HashMap<Failure, u64>,
}

impl Machine {
    pub fn new(settings: Settings) -> Arc<Self> {
        let pool = Pool::new(settings.threads);
        let schedule = Schedule {
            faults: settings.faults.clone(),
            occasions: HashMap::new(),
        };
        Arc::new(Self {
            settings,
            pool,
            memory: Mutex::default(),
            statistics: Mutex::default(),
            schedule: schedule.into(),
        })
    }

    /// The working memory. Holding it is the right to run: a die does one thing at a time.
    pub fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock()
    }

    pub fn statistics(&self) -> MutexGuard<'_, Statistics> {
        self.statistics.lock()
    }

    /// Counts one occasion for `failure`, and says whether it happens now.
    pub fn suffers(&self, failure: Failure) -> bool {
        let Schedule { faults, occasions } = &mut *self.schedule.lock();
        let occasion = occasions.entry(failure).or_default();
        *occasion += 1;
        faults
            .iter()
            .any(|fault| fault.failure == failure && fault.occasions.contains(occasion))
    }

    /// Adds `fault`, whose occasions count from the next one.
    pub fn inject(&self, Fault { failure, occasions }: Fault) {
        let mut schedule = self.schedule.lock();
        let past = schedule.occasions.get(&failure).copied().unwrap_or(0);
        let occasions =
            occasions.start().saturating_add(past)..=occasions.end().saturating_add(past);
        schedule.faults.push(Fault { failure, occasions });
    }
}

/// Counts as one loaded program for as long as it lives.
pub(crate) struct Residence(Arc<Machine>);

impl Residence {
    pub fn new(machine: &Arc<Machine>) -> Self {
        machine.statistics().loaded += 1;
        Self(machine.clone())
    }
}

impl std::ops::Deref for Residence {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.0
    }
}

impl Drop for Residence {
    fn drop(&mut self) {
        self.statistics().loaded -= 1;
    }
}
