//! Skips the host's work on ids that have not changed.
//!
//! Every layer of a model turns the same segments into the same mask. The scratch tensors still
//! hold it from the last dispatch, so the device need not wait for the host between layers.

use std::collections::HashSet;
use std::slice;

use milane_graph::Buffer;

use super::schedule::{Slot, Step};
use crate::Result;

pub(super) struct Memo {
    /// For each step, whether it only fills scratch tensors from `inputs`.
    pub covers: Vec<bool>,
    inputs: Vec<usize>,
}

impl Memo {
    /// `is_ids` tells, for each input, whether it is a tensor of integers on the host.
    pub fn new(steps: &[Step], is_ids: &[bool]) -> Self {
        let (mut memo, mut filled) = (
            Self {
                covers: Vec::new(),
                inputs: Vec::new(),
            },
            HashSet::<Slot>::new(),
        );
        for step in steps {
            let (reads, writes) = match step {
                Step::Cpu { ports, .. } if ports.states.is_empty() => {
                    (&ports.inputs[..], &ports.outputs[..])
                }
                Step::Copy { from, to, .. } => (slice::from_ref(from), slice::from_ref(to)),
                _ => (&[][..], &[][..]),
            };
            let is_known = |slot: &Slot| {
                matches!(*slot, Slot::Input(at) if is_ids[at]) || filled.contains(slot)
            };
            let is_covered = !reads.is_empty()
                && reads.iter().all(is_known)
                && writes.iter().all(|slot| matches!(slot, Slot::Scratch(_)));
            if is_covered {
                filled.extend(writes);
                memo.inputs.extend(reads.iter().filter_map(|slot| {
                    if let Slot::Input(at) = slot {
                        Some(at)
                    } else {
                        None
                    }
                }));
            }
            memo.covers.push(is_covered);
        }
        memo
    }

    /// Puts the bytes of the ids in `seen`, and says whether it held them already.
    pub fn refresh(&self, inputs: &[&Buffer], seen: &mut Vec<u8>) -> Result<bool> {
        let (mut start, mut is_same) = (0, true);
        for &at in &self.inputs {
            inputs[at].map(&mut |view| {
                is_same &= seen.get(start..start + view.bytes.len()) == Some(view.bytes);
                if !is_same {
                    seen.truncate(start);
                    seen.extend(view.bytes);
                }
                start += view.bytes.len();
            })?;
        }
        Ok(is_same && start > 0)
    }
}
