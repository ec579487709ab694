//! Memory that has no address yet, and the steps that use it.

use std::mem::take;

use bytes::Bytes;
use milane_graph::{Array, Result};
use milane_kernels::{Aligned, Pool};

use super::Planner;
use crate::device::zeroed;
use crate::profile::Work;
use crate::program::Kernel;

/// Bytes that steps read or write. They are aligned for the elements that they hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Slot {
    pub(super) block: usize,
    pub(super) start: usize,
    pub(super) len: usize,
}

impl Slot {
    /// An absent operand or an unwanted result. The kernel gets an empty slice.
    pub const NONE: Self = Self {
        block: usize::MAX,
        start: 0,
        len: 0,
    };

    /// The `len` bytes from `start` on.
    pub fn part(self, start: usize, len: usize) -> Self {
        if len == 0 {
            return Self::NONE;
        }
        assert!(start + len <= self.len, "a part must lie inside its slot");
        Self {
            start: self.start + start,
            len,
            ..self
        }
    }

    pub fn is_empty(self) -> bool {
        self.len == 0
    }
}

/// One piece of memory with one meaning. Each version of a state is a block of its own.
pub(super) struct Block {
    pub place: Place,
    pub len: usize,
    /// How many steps come before the first that may write it.
    pub born: usize,
    /// Whether it is a state that a later update changes.
    pub is_overwritten: bool,
    /// The constant that it holds, until a step needs that aligned.
    pub misaligned: Option<Array>,
}

#[derive(Clone, Debug)]
pub(super) enum Place {
    Arena,
    Input(usize),
    Output(usize),
    State(usize),
    Constant(Bytes),
}

/// A step whose slots have no addresses yet.
pub(super) struct Draft {
    pub kernel: Kernel,
    pub work: Work,
    pub reads: Vec<Slot>,
    pub writes: Vec<Slot>,
}

struct Computed(Aligned);

impl AsRef<[u8]> for Computed {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Planner<'_> {
    pub(super) fn block(&mut self, place: Place, len: usize) -> Slot {
        if len == 0 {
            return Slot::NONE;
        }
        self.blocks.push(Block {
            place,
            len,
            born: self.drafts.len(),
            is_overwritten: false,
            misaligned: None,
        });
        Slot {
            block: self.blocks.len() - 1,
            start: 0,
            len,
        }
    }

    /// Working memory with arbitrary contents, which lasts from the first step that uses it to the last.
    pub fn temp(&mut self, bytes: usize) -> Slot {
        self.block(Place::Arena, bytes)
    }

    /// The contents of `slot`, if they are known at compile time. They may be misaligned.
    pub fn known(&self, slot: Slot) -> Option<Bytes> {
        match &self.blocks.get(slot.block)?.place {
            Place::Constant(bytes) => Some(bytes.slice(slot.start..slot.start + slot.len)),
            _ => None,
        }
    }

    /// `bytes` that `kernel` makes from `source`: now if that is constant, else by a step called `name`.
    pub fn derive(
        &mut self,
        name: &str,
        source: Slot,
        bytes: usize,
        kernel: impl Fn(&Pool, &[u8], &mut [u8]) + Send + Sync + 'static,
    ) -> Slot {
        if let Some(known) = self.known(source).filter(|_| bytes > 0) {
            let is_aligned = self.blocks[source.block].misaligned.is_none();
            match self.compute(&known, is_aligned, bytes, &kernel) {
                Ok(made) => return self.block(Place::Constant(made), bytes),
                Err(error) => self.failure = Some(error),
            }
        }
        let target = self.temp(bytes);
        let work = self.step([source], [target], move |pool, [source], [target]| {
            kernel(pool, source, target)
        });
        work.name = format!("{name} for {}", work.name);
        target
    }

    fn compute(
        &mut self,
        source: &[u8],
        is_aligned: bool,
        bytes: usize,
        kernel: impl Fn(&Pool, &[u8], &mut [u8]),
    ) -> Result<Bytes> {
        let (pool, mut made) = (&self.device.pool, self.device.for_constant(bytes)?);
        if is_aligned {
            kernel(pool, source, &mut made);
        } else {
            if self.aligned.len() < source.len() {
                self.aligned = zeroed(source.len())?;
            }
            let aligned = &mut self.aligned[..source.len()];
            copy(pool, source, aligned);
            kernel(pool, aligned, &mut made);
        }
        Ok(Bytes::from_owner(Computed(made)))
    }

    /// `slot`, for a kernel that only moves bytes and so needs no alignment.
    pub fn unaligned(&mut self, slot: Slot) -> Slot {
        match self.known(slot) {
            Some(bytes) => self.block(Place::Constant(bytes), slot.len),
            None => slot,
        }
    }

    /// Adds a step, and gives its entry in profiles. Written slots start with arbitrary contents,
    /// or with what earlier steps left in them; a kernel may read those too.
    pub fn step<const R: usize, const W: usize>(
        &mut self,
        reads: [Slot; R],
        writes: [Slot; W],
        kernel: impl Fn(&Pool, [&[u8]; R], [&mut [u8]; W]) + Send + Sync + 'static,
    ) -> &mut Work {
        self.step_many(&reads, &writes, move |pool, reads, writes| {
            let reads = reads.try_into().expect("one slice for each slot");
            kernel(
                pool,
                reads,
                std::array::from_fn(|index| take(&mut writes[index])),
            );
        })
    }

    /// [`Self::step`] for any number of slots. Up to 16 of each kind cost no allocation.
    pub fn step_many(
        &mut self,
        reads: &[Slot],
        writes: &[Slot],
        kernel: impl Fn(&Pool, &[&[u8]], &mut [&mut [u8]]) + Send + Sync + 'static,
    ) -> &mut Work {
        let reads: Vec<_> = reads
            .iter()
            .map(|&read| self.apart_from(writes, read))
            .collect();
        for &slot in reads.iter().chain(writes) {
            if let Some(block) = self.blocks.get_mut(slot.block)
                && let Some(constant) = block.misaligned.take()
            {
                block.place = Place::Constant(constant.bytes().clone());
            }
            if let Some(port) = self.state_port(slot) {
                self.state_used_until[port] = self.drafts.len() + 1;
            }
        }
        let work = Work {
            name: self.describe_current(),
            flops: 0,
        };
        self.drafts.push(Draft {
            kernel: Box::new(kernel),
            work,
            reads,
            writes: writes.to_vec(),
        });
        &mut self.drafts.last_mut().expect("just pushed").work
    }

    /// `read`, or a copy of it if it is a state that the same step updates.
    fn apart_from(&mut self, writes: &[Slot], read: Slot) -> Slot {
        let port = self.state_port(read);
        let clashes = port.is_some() && writes.iter().any(|&write| self.state_port(write) == port);
        if clashes { self.duplicate(read) } else { read }
    }

    pub(super) fn state_port(&self, slot: Slot) -> Option<usize> {
        match self.blocks.get(slot.block)?.place {
            Place::State(port) => Some(port),
            _ => None,
        }
    }

    /// A copy of `slot`.
    pub fn duplicate(&mut self, slot: Slot) -> Slot {
        self.derive("copy", slot, slot.len, copy)
    }

    fn describe_current(&self) -> String {
        let node = &self.graph.nodes()[self.current];
        let shapes: Vec<_> = node
            .inputs()
            .take(3)
            .map(|value| format!("{:?}", self.shape(value)))
            .collect();
        format!("{} {}", node.op.name(), shapes.join(" "))
    }
}

/// A threaded copy between slices of one length.
pub(super) fn copy(pool: &Pool, source: &[u8], target: &mut [u8]) {
    pool.for_chunks(target, 128 << 10, |start, chunk| {
        chunk.copy_from_slice(&source[start..][..chunk.len()])
    });
}
