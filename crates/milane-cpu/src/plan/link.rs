//! Gives every slot its address.

use std::ops::Range;

use super::arena::Arena;
use super::slots::{Block, Draft, Place, Slot};
use crate::program::{Home, Read, Span, Step, Users};

/// The steps that matter, and the size of the arena that they need.
pub(super) fn link(blocks: &[Block], drafts: Vec<Draft>) -> (Vec<Step>, usize) {
    let drafts = live_drafts(blocks, drafts);
    let (offsets, arena_bytes) = assign_offsets(blocks, &drafts);
    let linker = Linker { blocks, offsets };
    (
        drafts.into_iter().map(|draft| linker.step(draft)).collect(),
        arena_bytes,
    )
}

fn used_blocks(draft: &Draft) -> impl Iterator<Item = usize> {
    draft
        .reads
        .iter()
        .chain(&draft.writes)
        .filter(|slot| !slot.is_empty())
        .map(|slot| slot.block)
}

/// Drops the steps whose results reach no port.
fn live_drafts(blocks: &[Block], drafts: Vec<Draft>) -> Vec<Draft> {
    let mut is_wanted: Vec<bool> = blocks
        .iter()
        .map(|block| !matches!(block.place, Place::Arena))
        .collect();
    let mut live = Vec::new();
    for draft in drafts.into_iter().rev() {
        if draft
            .writes
            .iter()
            .any(|slot| !slot.is_empty() && is_wanted[slot.block])
        {
            used_blocks(&draft).for_each(|block| is_wanted[block] = true);
            live.push(draft);
        }
    }
    live.reverse();
    live
}

/// Each block's offset in its home, and the size of the arena.
fn assign_offsets(blocks: &[Block], drafts: &[Draft]) -> (Vec<usize>, usize) {
    let in_arena = |block: &usize| matches!(blocks[*block].place, Place::Arena);
    let mut uses_left = vec![0usize; blocks.len()];
    drafts
        .iter()
        .flat_map(used_blocks)
        .for_each(|block| uses_left[block] += 1);
    let (mut arena, mut offsets) = (Arena::default(), vec![None; blocks.len()]);
    for draft in drafts {
        for block in used_blocks(draft).filter(in_arena) {
            offsets[block].get_or_insert_with(|| arena.allocate(blocks[block].len));
        }
        for block in used_blocks(draft).filter(in_arena) {
            uses_left[block] -= 1;
            if let (0, Some(offset)) = (uses_left[block], offsets[block]) {
                arena.free(offset, blocks[block].len);
            }
        }
    }
    (
        offsets
            .into_iter()
            .map(|offset| offset.unwrap_or(0))
            .collect(),
        arena.peak,
    )
}

struct Linker<'a> {
    blocks: &'a [Block],
    offsets: Vec<usize>,
}

/// One slot of a step, in memory that may be written.
struct Access {
    home: Home,
    bytes: Range<usize>,
    index: usize,
    is_write: bool,
}

impl Linker<'_> {
    fn step(
        &self,
        Draft {
            kernel,
            work,
            reads,
            writes,
        }: Draft,
    ) -> Step {
        let mut accesses: Vec<_> = self
            .accesses(&reads, false)
            .chain(self.accesses(&writes, true))
            .collect();
        accesses.sort_by_key(|access| (access.home, access.bytes.start));
        let homes = accesses.chunk_by(|a, b| a.home == b.home);
        let regions = homes
            .map(|accesses| (accesses[0].home, spans(accesses)))
            .collect();
        let reads = reads.iter().map(|&slot| self.read(slot)).collect();
        Step {
            kernel,
            work,
            reads,
            writes: writes.len(),
            regions,
        }
    }

    fn read(&self, slot: Slot) -> Read {
        let bytes = slot.start..slot.start + slot.len;
        match self.blocks.get(slot.block).map(|block| &block.place) {
            Some(Place::Input(port)) => Read::Input(*port, bytes),
            Some(Place::Constant(constant)) => Read::Constant(constant.slice(bytes)),
            _ => Read::Other,
        }
    }

    fn accesses(&self, slots: &[Slot], is_write: bool) -> impl Iterator<Item = Access> {
        slots.iter().enumerate().filter_map(move |(index, slot)| {
            let home = match self.blocks.get(slot.block)?.place {
                Place::Arena => Home::Arena,
                Place::Output(port) => Home::Output(port),
                Place::State(port) => Home::State(port),
                Place::Input(_) | Place::Constant(_) => {
                    assert!(!is_write, "a step writes an input or a constant");
                    return None;
                }
            };
            let start = self.offsets[slot.block] + slot.start;
            Some(Access {
                home,
                bytes: start..start + slot.len,
                index,
                is_write,
            })
        })
    }
}

/// Joins the reads that overlap. The accesses share a home, and are in order.
fn spans(accesses: &[Access]) -> Vec<Span> {
    let mut spans: Vec<Span> = Vec::new();
    for Access {
        bytes,
        index,
        is_write,
        ..
    } in accesses
    {
        match spans.last_mut().filter(|span| span.bytes.end > bytes.start) {
            Some(Span {
                bytes: span,
                users: Users::Reads(parts),
            }) if !is_write => {
                span.end = span.end.max(bytes.end);
                parts.push((*index, bytes.start - span.start..bytes.end - span.start));
            }
            Some(_) => panic!("a step writes memory that it also reaches through another slot"),
            None if *is_write => spans.push(Span {
                bytes: bytes.clone(),
                users: Users::Write(*index),
            }),
            None => spans.push(Span {
                bytes: bytes.clone(),
                users: Users::Reads(vec![(*index, 0..bytes.len())]),
            }),
        }
    }
    spans
}
