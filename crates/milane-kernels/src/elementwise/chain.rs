//! Running a chain, block by block.

use std::ops::Range;

use super::{
    Binary, Unary,
    load::{Load, Origin},
    loops,
};
use crate::{Disjoint, Element, Pool, simd::prefetch_bytes, with_scratch};

pub(super) const MAX_OUTPUTS: usize = 8;
/// Elements in a block: a few f32 registers of this size fit any first-level cache.
const BLOCK: usize = 1024;
const REGISTER_BYTES: usize = BLOCK * size_of::<u64>();
/// Longer tensors are unlikely to be in a core's own cache.
const COLD_ELEMENTS: usize = 128 << 10;
/// The fewest element-operations that are worth a task.
const TASK_WORK: usize = 32 << 10;

/// What an instruction does, and to which type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Operation {
    Cast(Element, Element),
    Unary(Unary, Element),
    Binary(Binary, Element),
    /// `second(first(a, b), c)` in f32, for two of the four basic operations.
    Pair(Binary, Binary),
    /// `round(a / b) + c` in f32, as f32 or as a byte: a quantized value's level.
    Level(Element),
    Compare(Binary, Element),
    Logical(Binary),
    Select(Element),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Place {
    Load(usize),
    Register(usize),
    Output(usize),
}

#[derive(Clone, Debug)]
pub(super) struct Instruction {
    operation: Operation,
    /// Each with its elements' width.
    operands: Vec<(Place, usize)>,
    /// Never one of the operands.
    result: Place,
}

impl Instruction {
    pub fn new(
        operation: Operation,
        operands: impl IntoIterator<Item = (Place, Element)>,
        result: Place,
    ) -> Self {
        let operands = operands
            .into_iter()
            .map(|(place, element)| (place, element.bytes(1)))
            .collect();
        Self {
            operation,
            operands,
            result,
        }
    }
}

/// Planned element-wise work, made by a [`ChainBuilder`](super::ChainBuilder).
#[derive(Clone, Debug)]
pub struct Chain {
    len: usize,
    /// Blocks have up to `block` elements, and do not cross multiples of `row`.
    row: usize,
    block: usize,
    /// Load `i` owns register `registers + i`.
    loads: Vec<Load>,
    instructions: Vec<Instruction>,
    registers: usize,
    output_widths: Vec<usize>,
}

/// The memory of one task.
struct Memory<'a> {
    inputs: &'a [&'a [u8]],
    outputs: &'a [Disjoint<'a, u8>],
    registers: Disjoint<'a, u8>,
}

impl Chain {
    /// The most tensors that one chain writes.
    pub const MAX_OUTPUTS: usize = MAX_OUTPUTS;

    pub(super) fn new(
        len: usize,
        loads: Vec<Load>,
        instructions: Vec<Instruction>,
        registers: usize,
        output_widths: Vec<usize>,
    ) -> Self {
        // Runs and periods are products of the shape's last sizes, so each divides every larger one.
        let row = loads
            .iter()
            .filter_map(|load| load.long_run)
            .min()
            .unwrap_or(len)
            .max(1);
        let periods = loads
            .iter()
            .filter(|load| load.long_run.is_none())
            .map(|load| load.period);
        let period = periods
            .filter(|period| (1..=BLOCK).contains(period))
            .max()
            .unwrap_or(1);
        // With no value to keep between instructions, a block can fill the registers that loads use.
        let is_bytes = instructions
            .iter()
            .all(|it| matches!(it.operation, Operation::Logical(_)));
        let most = if instructions.len() == 1 || is_bytes {
            let gathered = loads.iter().filter(|load| load.borrows().is_none());
            REGISTER_BYTES / gathered.map(|load| load.width).max().unwrap_or(1)
        } else {
            BLOCK
        };
        let block = most - most % period;
        Self {
            len,
            row,
            block,
            loads,
            instructions,
            registers,
            output_widths,
        }
    }

    /// Computes the outputs. Every slice must be aligned for its type, and may be longer than needed.
    pub fn run(&self, pool: &Pool, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) {
        assert_eq!(outputs.len(), self.output_widths.len());
        let mut outputs = outputs.iter_mut();
        let outputs: [_; MAX_OUTPUTS] = std::array::from_fn(|_| {
            Disjoint::new(outputs.next().map_or(&mut [][..], |output| output))
        });
        let grain = (TASK_WORK / self.instructions.len().max(1))
            .next_multiple_of(BLOCK)
            .max(BLOCK);
        pool.for_ranges(self.len, grain, |positions| {
            with_scratch(
                (self.registers + self.loads.len()) * REGISTER_BYTES,
                |registers| {
                    self.run_task(
                        &Memory {
                            inputs,
                            outputs: &outputs,
                            registers: Disjoint::new(registers),
                        },
                        positions,
                    );
                },
            );
        });
    }

    fn run_task(&self, memory: &Memory, positions: Range<usize>) {
        let mut held = positions.start..positions.start;
        while held.end < positions.end {
            let start = held.end;
            let block = start
                ..positions
                    .end
                    .min(start + self.block.min(self.row - start % self.row));
            self.fill_registers(memory, &held, &block);
            for (index, instruction) in self.instructions.iter().enumerate() {
                self.prefetch(memory, &block, index);
                let mut operands = [&[][..]; 3];
                for (operand, &(place, width)) in operands.iter_mut().zip(&instruction.operands) {
                    *operand = &self.read(memory, place, &block)[..block.len() * width];
                }
                // SAFETY: the result is none of the operands, and no other task has this block.
                let result = unsafe { self.write(memory, instruction.result, &block) };
                loops::apply(instruction.operation, block.len(), operands, result);
            }
            held = block;
        }
    }

    /// Asks for one instruction's share of the block after `block`. Only the first instructions
    /// read memory and only the last write it, so it would stand idle between them.
    #[inline(always)]
    fn prefetch(&self, memory: &Memory, block: &Range<usize>, instruction: usize) {
        if self.instructions.len() == 1 || self.len < COLD_ELEMENTS {
            return;
        }
        let share = block.len().div_ceil(self.instructions.len());
        let ahead = block.len() + instruction * share;
        for load in &self.loads {
            if let Some(slot) = load.borrows() {
                let at = load.address(block.start) + ahead * load.width;
                prefetch_bytes(
                    memory.inputs[slot].as_ptr().wrapping_add(at),
                    share * load.width,
                );
            }
        }
        for (output, width) in memory.outputs.iter().zip(&self.output_widths) {
            prefetch_bytes(
                output.as_ptr().wrapping_add((block.start + ahead) * width),
                share * width,
            );
        }
    }

    fn fill_registers(&self, memory: &Memory, held: &Range<usize>, block: &Range<usize>) {
        for (index, load) in self.loads.iter().enumerate() {
            if load.borrows().is_some() || load.repeats(held, block) {
                continue;
            }
            // SAFETY: no slice of any register is live between instructions.
            let register = unsafe { self.write(memory, Place::Load(index), block) };
            match &load.origin {
                Origin::Input(slot) => load.gather(memory.inputs[*slot], block.clone(), register),
                Origin::Constant(bits) => {
                    load.gather(bytemuck::bytes_of(bits), block.clone(), register)
                }
                Origin::Output(slot) => {
                    assert_eq!(
                        load.width, self.output_widths[*slot],
                        "work in place keeps the width"
                    );
                    let previous = self.read(memory, Place::Output(*slot), block);
                    register[..previous.len()].copy_from_slice(previous);
                }
            }
        }
    }

    /// The memory that holds `place` for this block, and where in it.
    #[inline(always)]
    fn locate<'a>(
        &self,
        memory: &'a Memory,
        place: Place,
        block: &Range<usize>,
    ) -> (&'a Disjoint<'a, u8>, Range<usize>) {
        let register = |index: usize| {
            (
                &memory.registers,
                index * REGISTER_BYTES..(index + 1) * REGISTER_BYTES,
            )
        };
        match place {
            Place::Register(index) => register(index),
            Place::Load(index) => register(self.registers + index),
            Place::Output(slot) => {
                let width = self.output_widths[slot];
                (
                    &memory.outputs[slot],
                    block.start * width..block.end * width,
                )
            }
        }
    }

    #[inline(always)]
    fn read<'a>(&self, memory: &'a Memory, place: Place, block: &Range<usize>) -> &'a [u8] {
        if let Place::Load(index) = place
            && let Some(slot) = self.loads[index].borrows()
        {
            return &memory.inputs[slot][self.loads[index].address(block.start)..];
        }
        let (shared, range) = self.locate(memory, place, block);
        // SAFETY: callers of `write` promise not to hold its slice while this one is live.
        unsafe { shared.view(range) }
    }

    /// # Safety
    /// No other slice of `place` may be live.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    unsafe fn write<'a>(
        &self,
        memory: &'a Memory,
        place: Place,
        block: &Range<usize>,
    ) -> &'a mut [u8] {
        let (shared, range) = self.locate(memory, place, block);
        // SAFETY: the caller's promise.
        unsafe { shared.slice(range) }
    }
}
