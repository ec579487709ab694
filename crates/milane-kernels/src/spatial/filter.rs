//! A filter, in strips of outputs that stay in a core's cache while they are reordered and packed.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::{Pool, StridedCopy, View, reduce::TASK_ELEMENTS, simd::MAX_LANES, with_scratch};

/// The outputs in a whole strip: whole vectors of every instruction set.
pub(super) const STRIP: usize = MAX_LANES;

/// Some outputs of one group.
pub(super) struct Strip<'a> {
    pub group: usize,
    /// They start at a multiple of [`STRIP`].
    pub outputs: Range<usize>,
    /// `[outputs, height, width, inputs]`.
    pub values: &'a [f32],
}

/// How to cut a filter of `[groups, outputs, height, width, inputs]` into strips.
#[derive(Clone, Debug)]
pub(super) struct Strips {
    sizes: [usize; 5],
    /// How many neighbouring groups count as one. If several do, they fit one strip.
    joined: usize,
    offset: usize,
    /// What puts each strip in order. A filter that is in order has none.
    copies: Vec<StridedCopy>,
}

impl Strips {
    pub fn new(sizes: [usize; 5], filter: &View, joined: usize) -> Self {
        let mut strips = Self {
            sizes,
            joined,
            offset: filter.offset,
            copies: Vec::new(),
        };
        let dense = View::dense(&sizes).strides;
        if (0..5).any(|axis| sizes[axis] > 1 && filter.strides[axis] != dense[axis]) {
            let copy = |index: usize| {
                let (group, outputs) = strips.place(index);
                let view = filter
                    .clone()
                    .sliced(0, group * joined, 1)
                    .sliced(1, outputs.start, 1);
                let shape = [joined, outputs.len(), sizes[2], sizes[3], sizes[4]];
                StridedCopy::gather(size_of::<f32>(), &shape, &view)
            };
            strips.copies = (0..strips.count()).map(copy).collect();
        }
        strips
    }

    fn count(&self) -> usize {
        self.sizes[0] / self.joined * self.sizes[1].div_ceil(STRIP)
    }

    /// A strip's group, as joined, and its outputs in each group that was.
    fn place(&self, index: usize) -> (usize, Range<usize>) {
        let each = self.sizes[1].div_ceil(STRIP);
        let first = index % each * STRIP;
        (index / each, first..self.sizes[1].min(first + STRIP))
    }

    /// Calls `work` once on each strip of `filter`, in parallel.
    pub fn for_each(&self, pool: &Pool, filter: &[f32], work: impl Fn(Strip) + Sync) {
        let (joined, depth) = (self.joined, self.sizes[2..].iter().product::<usize>());
        pool.for_ranges(self.count(), TASK_ELEMENTS / (STRIP * depth), |indices| {
            for index in indices {
                let (group, outputs) = self.place(index);
                let count = joined * outputs.len();
                let start = (group * joined * self.sizes[1] + outputs.start) * depth;
                let lend = |values: &[f32]| {
                    let outputs = outputs.start..outputs.start + count;
                    self.with_joined(values, |values| {
                        work(Strip {
                            group,
                            outputs,
                            values,
                        })
                    });
                };
                match self.copies.get(index) {
                    None => lend(&filter[self.offset + start..][..count * depth]),
                    Some(copy) => with_scratch(count * depth, |ordered: &mut [f32]| {
                        copy.run(Pool::serial(), cast_slice(filter), cast_slice_mut(ordered));
                        lend(ordered);
                    }),
                }
            }
        });
    }

    /// Lends `work` a strip's groups as one, with zeros where an output meets another's inputs.
    fn with_joined(&self, values: &[f32], work: impl FnOnce(&[f32])) {
        let (joined, inputs) = (self.joined, self.sizes[4]);
        if joined == 1 {
            return work(values);
        }
        with_scratch(values.len() * joined, |wide: &mut [f32]| {
            wide.fill(0.0);
            let runs_in_group = values.len() / joined / inputs;
            let runs = values.chunks(inputs).zip(wide.chunks_mut(joined * inputs));
            for (index, (run, wide)) in runs.enumerate() {
                wide[index / runs_in_group * inputs..][..inputs].copy_from_slice(run);
            }
            work(wide);
        });
    }
}
