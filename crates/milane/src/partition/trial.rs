//! Compares a new program with the CPU, since a device's word that it succeeded proves nothing.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use milane_cpu::Cpu;
use milane_graph::{Backend, Buffer};

use super::schedule::Failure;
use crate::{Array, Builder, Difference, Error, Graph, Port, Result, Role};

/// The relative error allowed. Rounding gives a tenth of it, and a wrong program far more.
const TOLERANCE: f64 = 0.1;

pub(super) struct Trial {
    piece: Graph,
    threads: usize,
    has_passed: AtomicBool,
}

impl Trial {
    pub fn new(piece: Graph, threads: usize) -> Self {
        Self {
            piece,
            threads,
            has_passed: AtomicBool::new(false),
        }
    }

    /// Judges a run, unless an earlier one has passed. One that gives only zeros settles nothing.
    pub fn judge(&self, inputs: &[&Buffer], outputs: &[&mut Buffer]) -> Result<(), Failure> {
        if self.has_passed.load(Relaxed) {
            return Ok(());
        }
        let mut is_telling = false;
        for ((port, result), expected) in self
            .piece
            .outputs()
            .iter()
            .zip(outputs)
            .zip(self.on_cpu(inputs)?)
        {
            let difference =
                Difference::between(&self.read(port, result)?, &self.read(port, &expected)?);
            if !difference.is_within(TOLERANCE) {
                let op = self.piece.producer(port.value);
                return Err(Failure::Mismatch(Error::Operation(format!(
                    "a new program differs from the CPU in the result of {op}: {difference}"
                ))));
            }
            is_telling |= !difference.is_of_zeros;
        }
        self.has_passed.store(is_telling, Relaxed);
        Ok(())
    }

    /// On a CPU backend of its own and with plain tensors, so that no memory stays behind.
    fn on_cpu(&self, inputs: &[&Buffer]) -> Result<Vec<Buffer>> {
        let (piece, builder) = (&self.piece, Builder::allowing_empty_tensors());
        let ports = piece
            .inputs()
            .iter()
            .map(|port| builder.input(&port.name, piece.ty(port.value).clone()));
        let results = builder.inline(piece, &ports.collect::<Result<Vec<_>>>()?, &[])?;
        let plain = builder.build(piece.outputs().iter().map(|port| &port.name).zip(results))?;

        let cpu = Cpu::new(milane_cpu::Options {
            threads: self.threads,
            ..Default::default()
        })?;
        let copy = |(port, buffer): (&Port, &&Buffer)| {
            let data = self.read(port, buffer)?;
            cpu.constant(&data, data.dtype(), Role::Plain)
        };
        let inputs = piece
            .inputs()
            .iter()
            .zip(inputs)
            .map(copy)
            .collect::<Result<Vec<_>>>()?;
        let mut outputs = piece
            .outputs()
            .iter()
            .map(|port| cpu.alloc(piece.ty(port.value), Role::Plain))
            .collect::<Result<Vec<_>>>()?;
        cpu.compile(&plain)?.run(
            &inputs.iter().collect::<Vec<_>>(),
            &mut outputs.iter_mut().collect::<Vec<_>>(),
            &mut [],
        )?;
        Ok(outputs)
    }

    fn read(&self, port: &Port, buffer: &Buffer) -> Result<Array> {
        let ty = self.piece.ty(port.value);
        Array::filled_by(ty.clone(), |bytes| buffer.read(ty.dtype, bytes))
    }
}
