//! The gradient of attention.
//!
//! A task takes one block of queries against one block of keys. Longer sequences go in rounds, in
//! each of which no two tasks share a block, so gradients are summed in a fixed order with no lock.

mod by_query;
mod task;

use super::{
    Attention, Heads, HeadsMut, Shape,
    mask::{Sight, span},
    piece,
};
use crate::{
    Floats, FloatsMut, MatrixMut, Pool,
    matmul::direct::Direct,
    simd::{Vector, dispatch},
    with_scratch,
};
use task::Task;

/// The queries, and the keys, in a block.
const BLOCK: usize = 256;

/// What the gradient reads besides the operands.
#[derive(Clone, Copy, Debug)]
pub struct Saved<'a> {
    /// The gradient of the output.
    pub dout: Heads<'a>,
    /// The output.
    pub out: Heads<'a>,
    /// `[batch, heads, tokens]`.
    pub log_sums: &'a [f32],
}

pub(super) fn run(
    attention: &Attention,
    saved: Saved,
    sights: &[Sight],
    pool: &Pool,
    [dq, dk, dv]: [FloatsMut; 3],
) {
    let Shape {
        batch,
        tokens,
        keys,
        heads,
        kv_heads,
        width,
        value_width,
    } = attention.shape;
    let (group, rounds) = (attention.shape.group(), tokens.max(keys).div_ceil(BLOCK));
    // With few key heads, each query head is a task, and has sums of its own for the keys.
    let (lines, threads) = (batch * kv_heads, pool.threads());
    let plenty = lines >= 4 * threads || lines.is_multiple_of(threads);
    let members = if rounds == 1 && plenty { group } else { 1 };
    let (teams, direct) = (heads / members, Direct::new(attention.precision));
    let run_rounds = |gradients: [&HeadsMut; 3]| {
        let blocks = tokens.div_ceil(BLOCK);
        for round in 0..rounds {
            pool.run(batch * teams * blocks, |index| {
                let (batch, team, block) = (
                    index / blocks / teams,
                    index / blocks % teams,
                    index % blocks,
                );
                let queries = piece(tokens, BLOCK, block);
                let task = Task {
                    attention,
                    saved,
                    direct,
                    batch,
                    team,
                    heads: team * members..(team + 1) * members,
                    sights: &sights[batch * tokens..][queries.clone()],
                    queries,
                    keys: piece(keys, BLOCK, (block + rounds - round) % rounds),
                    accumulates: round > 0,
                };
                // Every block of each gradient is first written in round 0, if it has a task then.
                if !task.keys.is_empty() && (round == 0 || span(task.sights, &task.keys).is_some())
                {
                    task.run(gradients);
                }
            });
        }
    };
    let (copies, is_square) = (
        group / members,
        tokens.div_ceil(BLOCK) == keys.div_ceil(BLOCK),
    );
    let sums = |copies| Sums {
        pool,
        copies,
        is_repeated: rounds > 1,
        needs_zeros: !is_square,
    };
    sums(1).fill(dq, [batch, tokens, heads, width], |dq| {
        sums(copies).fill(dk, [batch, keys, kv_heads, width], |dk| {
            sums(copies).fill(dv, [batch, keys, kv_heads, value_width], |dv| {
                run_rounds([dq, dk, dv])
            });
        });
    });
}

/// How the tasks' parts of a gradient come together.
struct Sums<'a> {
    pool: &'a Pool,
    /// The neighbouring heads that tasks write for each head of the gradient.
    copies: usize,
    /// Whether tasks add to what others wrote, which must not be rounded in between.
    is_repeated: bool,
    needs_zeros: bool,
}

impl Sums<'_> {
    fn fill(
        &self,
        mut gradient: FloatsMut,
        [batch, tokens, heads, width]: [usize; 4],
        work: impl FnOnce(&HeadsMut),
    ) {
        let (rows, copies) = (batch * tokens * heads, self.copies);
        let run = |mut sums: FloatsMut| {
            if self.needs_zeros {
                sums.clear();
            }
            work(&HeadsMut::new(sums, [batch, tokens, heads * copies, width]));
        };
        if copies == 1 && (!self.is_repeated || matches!(gradient, FloatsMut::F32(_))) {
            return run(gradient);
        }
        with_scratch(rows * copies * width, |sums: &mut [f32]| {
            run(FloatsMut::F32(sums));
            let gradient = MatrixMut::new(gradient.slice(0..rows * width), rows, width);
            self.pool.for_ranges(rows, BLOCK, |rows| {
                // SAFETY: the tasks' rows do not overlap.
                let mut out = unsafe { gradient.share(rows.clone(), 0..width) };
                let parts = sums[rows.start * copies * width..].chunks(copies * width);
                dispatch!(bf16 V => for (row, parts) in (0..rows.len()).zip(parts) {
                    for at in (0..width).step_by(V::LANES) {
                        let mut sum = V::zero();
                        for copy in 0..copies {
                            sum = sum + Floats::F32(&parts[copy * width..][..width]).load(at);
                        }
                        out.row(row).store(at, sum);
                    }
                });
            });
        });
    }
}
