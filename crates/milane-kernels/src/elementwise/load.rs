//! How a chain gets one block of an operand: in place where it can, else through a register.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::{View, simd::dispatch, view::Axes};

/// Runs at least this long are worth ending a block for.
const LONG_RUN: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Origin {
    Input(usize),
    Output(usize),
    Constant(u64),
}

#[derive(Clone, Debug)]
pub(super) struct Load {
    pub origin: Origin,
    pub width: usize,
    offset: usize,
    axes: Axes<1>,
    /// The length of a run that no block crosses, if there is one.
    pub long_run: Option<usize>,
    /// The number of positions after which the values repeat.
    pub period: usize,
}

impl Load {
    pub fn new(origin: Origin, width: usize, shape: &[usize], view: &View) -> Self {
        let axes = Axes::of(shape, [view]);
        let run = axes.inner().size;
        let long_run = (run >= LONG_RUN || axes.0.len() < 2).then_some(run);
        let period = axes
            .0
            .iter()
            .skip_while(|axis| axis.strides == [0])
            .map(|axis| axis.size)
            .product();
        Self {
            origin,
            width,
            offset: view.offset,
            axes,
            long_run,
            period,
        }
    }

    /// The input from which blocks are read in place, if they are.
    pub fn borrows(&self) -> Option<usize> {
        match self.origin {
            Origin::Input(slot) if self.long_run.is_some() && self.axes.inner().strides == [1] => {
                Some(slot)
            }
            _ => None,
        }
    }

    /// The byte at which the element at `position` lies.
    pub fn address(&self, position: usize) -> usize {
        self.offset
            .wrapping_add_signed(self.axes.offsets(position)[0])
            * self.width
    }

    /// Whether a register that holds the block `held` holds `block` too.
    pub fn repeats(&self, held: &Range<usize>, block: &Range<usize>) -> bool {
        held.len() >= block.len()
            && match self.long_run {
                Some(_) => {
                    self.address(held.start) == self.address(block.start)
                        && self.axes.inner().strides == [0]
                }
                None => (block.start - held.start).is_multiple_of(self.period),
            }
    }

    /// Copies the elements at the positions `block` into `register`.
    pub fn gather(&self, source: &[u8], block: Range<usize>, register: &mut [u8]) {
        match self.width {
            1 => self.gather_as::<u8>(source, block, register),
            2 => self.gather_as::<u16>(source, block, register),
            4 => dispatch!(self.gather_as::<u32>(source, block, register)),
            _ => self.gather_as::<u64>(source, block, register),
        }
    }

    #[inline(always)]
    fn gather_as<T: Pod>(&self, source: &[u8], block: Range<usize>, register: &mut [u8]) {
        let source: &[T] = cast_slice(&source[..source.len() - source.len() % size_of::<T>()]);
        let mut rest: &mut [T] = cast_slice_mut(register);
        let [stride] = self.axes.inner().strides;
        for ([offset], len) in self.axes.runs(block) {
            let first = self.offset.wrapping_add_signed(offset);
            let run;
            (run, rest) = rest.split_at_mut(len);
            match stride {
                0 => run.fill(source[first]),
                1 => run.copy_from_slice(&source[first..][..len]),
                _ => (0..)
                    .zip(run)
                    .for_each(|(i, x)| *x = source[first.wrapping_add_signed(i * stride)]),
            }
        }
    }
}
