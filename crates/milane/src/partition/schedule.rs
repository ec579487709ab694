//! The steps of a partitioned graph, and the loop that runs them.

use std::sync::Arc;
use std::time::Instant;

use milane_cpu::Cpu;
use milane_graph::{Accelerator, Backend, Buffer, Program};
use parking_lot::Mutex;

use super::memo::Memo;
use super::place::Side;
use super::transfer::{RowShape, Spare};
use super::trial::Trial;
use crate::locks::PerPort;
use crate::{Counters, Error, Explanation, Result, Role, Type};

/// A tensor of one dispatch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Slot {
    Input(usize),
    Output(usize),
    State(usize),
    Scratch(usize),
    Constant(usize),
}

/// The tensors of one program.
#[derive(Default)]
pub(super) struct Ports {
    pub inputs: Vec<Slot>,
    pub outputs: Vec<Slot>,
    pub states: Vec<Slot>,
}

pub(super) enum Step {
    Cpu {
        program: Box<dyn Program>,
        ports: Ports,
    },
    Device {
        program: Box<dyn Program>,
        ports: Ports,
        trial: Option<Trial>,
    },
    Copy {
        from: Slot,
        to: Slot,
        sides: [Side; 2],
        ty: Type,
    },
    /// `to = table[ids]`, for a table on the device.
    FetchRows {
        table: Slot,
        ids: Slot,
        to: Slot,
        shape: RowShape,
    },
    /// `table[ids] = from`, likewise.
    StoreRows {
        from: Slot,
        ids: Slot,
        table: Slot,
        shape: RowShape,
    },
}

/// An error, by who can do something about it.
pub(super) enum Failure {
    /// The device's, before any state has changed.
    Device(Error),
    /// A program's first results were not the CPU's.
    Mismatch(Error),
    Other(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<Failure> for Error {
    fn from(
        (Failure::Device(error) | Failure::Mismatch(error) | Failure::Other(error)): Failure,
    ) -> Self {
        error
    }
}

pub(super) struct Schedule {
    pub steps: Vec<Step>,
    /// How many of them a dispatch waits for.
    pub immediate: usize,
    pub memo: Memo,
    pub scratch: Vec<(Side, Type)>,
    pub constants: Vec<Buffer>,
    /// As many as dispatches have overlapped.
    pub idle: Mutex<Vec<Scratch>>,
    pub cpu: Cpu,
    pub device: Arc<dyn Accelerator>,
    /// What a dispatch adds to `tally`.
    pub unseen: Counters,
    pub tally: Arc<Mutex<Counters>>,
    pub explanation: Explanation,
}

/// The tensors between the steps of one dispatch.
pub(super) struct Scratch {
    buffers: Vec<Buffer>,
    spare: Spare,
    /// What [`Memo`] last saw, if the steps that it covers have run on that.
    ids: Option<Vec<u8>>,
}

/// The steps that only host state depends on.
pub(crate) struct Deferred {
    schedule: Arc<Schedule>,
    scratch: Scratch,
}

impl Deferred {
    pub fn run(mut self, states: &mut [&mut Buffer]) -> Result<()> {
        let schedule = &self.schedule;
        let result = schedule.run_steps(
            schedule.steps[schedule.immediate..].iter(),
            &[],
            &mut [],
            states,
            &mut self.scratch,
        );
        schedule.idle.lock().push(self.scratch);
        Ok(result?)
    }
}

impl Schedule {
    pub fn run(
        self: &Arc<Self>,
        inputs: &[&Buffer],
        outputs: &mut [&mut Buffer],
        states: &mut [&mut Buffer],
    ) -> Result<Option<Deferred>, Failure> {
        let idle = self.idle.lock().pop();
        let mut scratch = idle.map_or_else(|| self.new_scratch(), Ok)?;
        let mut ids = scratch.ids.take().unwrap_or_default();
        let is_known = self.memo.refresh(inputs, &mut ids)?;
        let steps = self.steps[..self.immediate].iter().zip(&self.memo.covers);
        let steps = steps
            .filter(|(_, is_covered)| !(is_known && **is_covered))
            .map(|(step, _)| step);
        let result = self.run_steps(steps, inputs, outputs, states, &mut scratch);
        if result.is_ok() {
            scratch.ids = Some(ids);
            self.count(self.unseen);
            if self.immediate < self.steps.len() {
                return Ok(Some(Deferred {
                    schedule: self.clone(),
                    scratch,
                }));
            }
        }
        self.idle.lock().push(scratch);
        result.map(|()| None)
    }

    fn new_scratch(&self) -> Result<Scratch> {
        let alloc = |(side, ty): &(Side, Type)| match side {
            Side::Host => self.cpu.alloc(ty, Role::Plain),
            Side::Device => self.device.alloc(ty, Role::Plain),
        };
        Ok(Scratch {
            buffers: self.scratch.iter().map(alloc).collect::<Result<_>>()?,
            spare: Spare::default(),
            ids: None,
        })
    }

    fn count(&self, counts: Counters) {
        let mut tally = self.tally.lock();
        *tally = *tally + counts;
    }

    fn run_steps<'s>(
        &self,
        steps: impl Iterator<Item = &'s Step>,
        inputs: &[&Buffer],
        outputs: &mut [&mut Buffer],
        states: &mut [&mut Buffer],
        scratch: &mut Scratch,
    ) -> Result<(), Failure> {
        let (spare, starts) = (
            &mut scratch.spare,
            [outputs.len(), outputs.len() + states.len()],
        );
        let users = outputs
            .iter_mut()
            .map(|buffer| &mut **buffer)
            .chain(states.iter_mut().map(|buffer| &mut **buffer));
        let writable = users.chain(&mut scratch.buffers).map(Some).collect();
        let (mut frame, mut times) = (
            Frame {
                inputs,
                constants: &self.constants,
                writable,
                starts,
            },
            Counters::default(),
        );
        for step in steps {
            let start = Instant::now();
            match step {
                Step::Cpu { program, ports } => frame.lend(ports, |inputs, outputs, states| {
                    program.run(inputs, outputs, states)
                })?,
                Step::Device {
                    program,
                    ports,
                    trial,
                } => frame.lend(ports, |inputs, outputs, _| {
                    program
                        .run(inputs, outputs, &mut [])
                        .map_err(Failure::Device)?;
                    times.device_nanos += start.elapsed().as_nanos() as u64;
                    trial
                        .as_ref()
                        .map_or(Ok(()), |trial| trial.judge(inputs, outputs))
                })?,
                Step::Copy {
                    from,
                    to,
                    sides,
                    ty,
                } => frame.write(*to, |frame, to| {
                    spare.copy(frame.read(*from), to, *sides, ty)
                })?,
                Step::FetchRows {
                    table,
                    ids,
                    to,
                    shape,
                } => frame.write(*to, |frame, to| {
                    spare.fetch_rows(frame.read(*table), frame.read(*ids), to, *shape)
                })?,
                Step::StoreRows {
                    from,
                    ids,
                    table,
                    shape,
                } => frame.write(*table, |frame, table| {
                    spare.store_rows(frame.read(*from), frame.read(*ids), table, *shape)
                })?,
            }
            if !matches!(step, Step::Cpu { .. } | Step::Device { .. }) {
                times.transfer_nanos += start.elapsed().as_nanos() as u64;
            }
        }
        self.count(times);
        Ok(())
    }
}

/// The tensors of one dispatch. One that a step writes is taken out until the step ends.
struct Frame<'a> {
    inputs: &'a [&'a Buffer],
    constants: &'a [Buffer],
    /// The outputs, the states and the scratch tensors.
    writable: PerPort<Option<&'a mut Buffer>>,
    /// Where the last two begin.
    starts: [usize; 2],
}

impl<'a> Frame<'a> {
    fn position(&self, slot: Slot) -> usize {
        match slot {
            Slot::Output(at) => at,
            Slot::State(at) => self.starts[0] + at,
            Slot::Scratch(at) => self.starts[1] + at,
            Slot::Input(_) | Slot::Constant(_) => unreachable!("no step writes {slot:?}"),
        }
    }

    fn read(&self, slot: Slot) -> &Buffer {
        match slot {
            Slot::Input(at) => self.inputs[at],
            Slot::Constant(at) => &self.constants[at],
            _ => self.writable[self.position(slot)]
                .as_deref()
                .expect("no step reads what it writes"),
        }
    }

    fn take(&mut self, slot: Slot) -> &'a mut Buffer {
        let at = self.position(slot);
        self.writable[at]
            .take()
            .expect("no step writes a tensor twice")
    }

    fn put_back(&mut self, slot: Slot, buffer: &'a mut Buffer) {
        let at = self.position(slot);
        self.writable[at] = Some(buffer);
    }

    fn write<T>(&mut self, slot: Slot, work: impl FnOnce(&Self, &mut Buffer) -> T) -> T {
        let buffer = self.take(slot);
        let result = work(self, buffer);
        self.put_back(slot, buffer);
        result
    }

    fn lend<T>(
        &mut self,
        ports: &Ports,
        work: impl FnOnce(&[&Buffer], &mut [&mut Buffer], &mut [&mut Buffer]) -> T,
    ) -> T {
        let slots = || ports.outputs.iter().chain(&ports.states).copied();
        let mut written: PerPort<_> = slots().map(|slot| self.take(slot)).collect();
        let (outputs, states) = written.split_at_mut(ports.outputs.len());
        let result = work(
            &ports
                .inputs
                .iter()
                .map(|&slot| self.read(slot))
                .collect::<PerPort<_>>(),
            outputs,
            states,
        );
        slots()
            .zip(written)
            .for_each(|(slot, buffer)| self.put_back(slot, buffer));
        result
    }
}
