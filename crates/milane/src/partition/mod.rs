//! Shares a graph between the CPU and a device, and owns every fallback.
//!
//! [`place`] gives each node a side, [`stages`] orders them into few pieces, [`link`] compiles the
//! pieces and the copies between them, and [`schedule`] runs those. A device that needs checking
//! changes no state until all its programs have run, so a failed dispatch can always be done again.

mod balance;
mod link;
mod memo;
mod place;
mod schedule;
mod stages;
mod transfer;
mod trial;
mod work;

use std::sync::Arc;

use milane_graph::{Accelerator, Buffer};
use parking_lot::Mutex;

use self::place::Choice;
pub(crate) use self::schedule::Deferred;
use self::schedule::{Failure, Schedule};
use crate::{Context, Error, Explanation, Graph, Precision, Result};

/// What a graph asks of a device's arithmetic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arithmetic {
    /// As narrow as the context allows.
    Narrowed,
    /// As the graph declares it.
    Declared,
    /// Narrowed, with no comparison and no fallback, so that a check sees the device's own results.
    Unguarded,
}

/// A static graph, compiled for the CPU and a device together.
pub(crate) struct Partitioned {
    context: Context,
    graph: Graph,
    is_guarded: bool,
    course: Mutex<Course>,
}

/// The plan in force, and how it came about.
struct Course {
    choice: Choice,
    schedule: Arc<Schedule>,
    /// For dispatches whose values the device declines.
    stand_in: Option<Arc<Schedule>>,
    fallbacks: Vec<String>,
}

impl Partitioned {
    pub fn new(
        context: &Context,
        device: &Arc<dyn Accelerator>,
        graph: &Graph,
        arithmetic: Arithmetic,
    ) -> Result<Self> {
        let is_guarded = device.needs_checking() && arithmetic != Arithmetic::Unguarded;
        let mut choice = match (arithmetic, context.options().precision) {
            (Arithmetic::Declared, Precision::F16 | Precision::Int8) => {
                Choice::Cpu("it needs its declared precision")
            }
            _ => Choice::Device(device.clone()),
        };
        let mut fallbacks = Vec::new();
        let schedule = compile(context, graph, &mut choice, is_guarded, &mut fallbacks)?;
        let course = Mutex::new(Course {
            choice,
            schedule,
            stand_in: None,
            fallbacks,
        });
        Ok(Self {
            context: context.clone(),
            graph: graph.clone(),
            is_guarded,
            course,
        })
    }

    /// Computes the outputs. Updates of host state may be left to run beside the next dispatch.
    pub fn run(
        &self,
        inputs: &[&Buffer],
        outputs: &mut [&mut Buffer],
        states: &mut [&mut Buffer],
    ) -> Result<Option<Deferred>> {
        self.context.0.overlap.check()?;
        let mut schedule = self.course.lock().schedule.clone();
        let mut has_retried = false;
        loop {
            schedule = match schedule.run(inputs, outputs, states) {
                Ok(deferred) => return Ok(deferred),
                Err(Failure::Device(Error::NotSupported(cause))) if self.is_guarded => {
                    self.stand_in(&cause)?
                }
                Err(Failure::Device(cause @ Error::Operation(_)))
                    if self.is_guarded && !has_retried =>
                {
                    log::warn!("{cause}; running the program again");
                    has_retried = true;
                    schedule
                }
                Err(Failure::Device(cause @ Error::Operation(_)) | Failure::Mismatch(cause))
                    if self.is_guarded =>
                {
                    has_retried = false;
                    self.give_up(&schedule, &cause)?
                }
                Err(failure) => return Err(failure.into()),
            };
        }
    }

    pub fn explain(&self) -> Explanation {
        let course = self.course.lock();
        Explanation {
            fallbacks: course.fallbacks.clone(),
            ..course.schedule.explanation.clone()
        }
    }

    /// Replaces `failed` by a simpler plan, unless another thread has.
    fn give_up(&self, failed: &Arc<Schedule>, cause: &Error) -> Result<Arc<Schedule>> {
        let Course {
            choice,
            schedule,
            fallbacks,
            ..
        } = &mut *self.course.lock();
        if Arc::ptr_eq(schedule, failed) {
            simplify(choice, cause, fallbacks);
            *schedule = compile(&self.context, &self.graph, choice, true, fallbacks)?;
        }
        Ok(schedule.clone())
    }

    fn stand_in(&self, cause: &str) -> Result<Arc<Schedule>> {
        let Course {
            stand_in,
            fallbacks,
            ..
        } = &mut *self.course.lock();
        if let Some(known) = stand_in {
            return Ok(known.clone());
        }
        note(
            format!("{cause}; the CPU computes such dispatches"),
            fallbacks,
        );
        let schedule = link::link(
            &self.context,
            &self.graph,
            &Choice::Cpu("the values do not suit the device"),
            false,
        )?;
        Ok(stand_in.insert(Arc::new(schedule)).clone())
    }
}

/// The schedule for `choice`, which becomes simpler until it compiles.
fn compile(
    context: &Context,
    graph: &Graph,
    choice: &mut Choice,
    is_guarded: bool,
    fallbacks: &mut Vec<String>,
) -> Result<Arc<Schedule>> {
    loop {
        match link::link(context, graph, choice, is_guarded) {
            Err(Failure::Device(cause @ (Error::Operation(_) | Error::NotSupported(_))))
                if is_guarded =>
            {
                simplify(choice, &cause, fallbacks)
            }
            linked => return Ok(Arc::new(linked?)),
        }
    }
}

fn simplify(choice: &mut Choice, cause: &Error, fallbacks: &mut Vec<String>) {
    let simpler = choice.device().and_then(|device| device.simpler());
    let next = if simpler.is_some() {
        "trying a simpler plan"
    } else {
        "the CPU runs this graph"
    };
    note(format!("{cause}; {next}"), fallbacks);
    *choice = simpler.map_or(
        Choice::Cpu("the device failed on this graph"),
        Choice::Device,
    );
}

fn note(fallback: String, fallbacks: &mut Vec<String>) {
    log::warn!("{fallback}");
    fallbacks.push(fallback);
}
