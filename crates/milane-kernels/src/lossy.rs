//! A matrix product that loses what the Neural Engine's multiply-accumulate units are reported to
//! lose, for the simulator. Every term is judged alone, so no ordinary product can stand in for it.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;

use crate::simd::{MAX_LANES, Vector, dispatch};
use crate::{Disjoint, Element, Pool, convert, with_scratch};

/// Rows of one task. Packing the right operand again for each task then costs about 3%.
const TASK_ROWS: usize = 512;
/// Columns of a task are a multiple of this, which is a whole number of panels on every CPU.
const COLUMN_GRAIN: usize = 2 * MAX_LANES;
/// A task packs about this many elements of the right operand, which fit the second-level cache.
const PACKED_ELEMENTS: usize = 32 << 10;
/// Stands in for an infinite operand: it overflows with any fp16 factor but zero.
const HUGE: f32 = 1e18;

/// How a [`LossyProduct`] departs from IEEE arithmetic with f32 sums.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Losses {
    /// Terms of smaller magnitude are dropped.
    pub least_term: f32,
    /// A sum that reaches this magnitude, after any term, has overflowed.
    pub sum_limit: f32,
    /// Whether an overflowed sum gives zero, and not infinity.
    pub overflow_is_zero: bool,
    /// Whether the sum is rounded to fp16 after each term.
    pub half_sums: bool,
}

impl Losses {
    /// IEEE arithmetic.
    pub const NONE: Self = Self {
        least_term: 0.0,
        sum_limit: f32::INFINITY,
        overflow_is_zero: false,
        half_sums: false,
    };
}

/// Products of row-major matrices: `a[rows, depth] · b[depth, columns]`.
#[derive(Clone, Debug)]
pub struct LossyProduct {
    /// Rows of `a` and of the result.
    pub rows: usize,
    /// Terms in each sum; at least 1.
    pub depth: usize,
    /// Columns of `b` and of the result.
    pub columns: usize,
    /// For each matrix of the result, the numbers of its matrices in `a` and in `b`.
    pub batches: Vec<[usize; 2]>,
    /// The type of `a` and `b`.
    pub operands: Element,
    /// The type of the result.
    pub result: Element,
    /// What is lost.
    pub losses: Losses,
}

struct Task<'a> {
    a: &'a [u8],
    b: &'a [u8],
    out: &'a Disjoint<'a, u8>,
    batch: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl LossyProduct {
    /// Computes the products, and returns whether any sum overflowed.
    pub fn run(&self, pool: &Pool, a: &[u8], b: &[u8], out: &mut [u8]) -> bool {
        let width = (PACKED_ELEMENTS / self.depth / COLUMN_GRAIN).max(1) * COLUMN_GRAIN;
        let (across, down) = (self.columns.div_ceil(width), self.rows.div_ceil(TASK_ROWS));
        let (out, overflowed) = (Disjoint::new(out), AtomicBool::new(false));
        pool.run(self.batches.len() * down * across, |index| {
            let (row, column) = (index / across % down * TASK_ROWS, index % across * width);
            let batch = index / across / down;
            let [left, right] = self.batches[batch];
            let task = Task {
                a: &a[self.operands.bytes(left * self.rows * self.depth)..],
                b: &b[self.operands.bytes(right * self.depth * self.columns)..],
                out: &out,
                batch,
                rows: row..self.rows.min(row + TASK_ROWS),
                columns: column..self.columns.min(column + width),
            };
            let width = task.columns.len().next_multiple_of(COLUMN_GRAIN);
            let scratch = (2 * self.depth + 9) * width + 8 * self.depth;
            let overflows = with_scratch(scratch, |scratch: &mut [f32]| {
                dispatch!(V => match V::LANES {
                    16 => self.run_task::<V, 8>(&task, scratch),
                    _ => self.run_task::<V, 4>(&task, scratch),
                })
            });
            overflowed.fetch_or(overflows, Ordering::Relaxed);
        });
        overflowed.into_inner()
    }

    /// Works in tiles of `ROWS` rows by one panel, which is two vectors wide.
    #[inline(always)]
    fn run_task<V: Vector, const ROWS: usize>(&self, task: &Task, scratch: &mut [f32]) -> bool {
        let (depth, losses) = (self.depth, self.losses);
        let width = task.columns.len().next_multiple_of(2 * V::LANES);
        let (panels, scratch) = scratch.split_at_mut(2 * depth * width);
        let (sums, scratch) = scratch.split_at_mut(ROWS * width);
        let (line, scratch) = scratch.split_at_mut(width);
        let b_norm = self.pack::<V>(task, panels, line);
        let mut overflowed = false;
        for row in task.rows.clone().step_by(ROWS) {
            let (count, a) = (ROWS.min(task.rows.end - row), &mut scratch[..ROWS * depth]);
            self.widen(
                &task.a[self.operands.bytes(row * depth)..],
                count * depth,
                a,
            );
            // By Cauchy and Schwarz, no partial sum exceeds the product of the operands' norms.
            let is_safe = !losses.sum_limit.is_finite()
                || largest_norm::<V>(a, depth) * b_norm < losses.sum_limit;
            for (index, panel) in panels.chunks_exact(4 * V::LANES * depth).enumerate() {
                let tile = match (is_safe && !losses.half_sums, losses.least_term > 0.0) {
                    (true, false) => tile::<V, ROWS, false, false>(a, panel, losses),
                    (true, true) => tile::<V, ROWS, true, false>(a, panel, losses),
                    (false, _) => settle(
                        tile::<V, ROWS, true, true>(a, panel, losses),
                        losses,
                        &mut overflowed,
                    ),
                };
                for (line, pair) in sums.chunks_exact_mut(width).zip(tile) {
                    pair[0].store(&mut line[2 * index * V::LANES..]);
                    pair[1].store(&mut line[(2 * index + 1) * V::LANES..]);
                }
            }
            for (row, line) in (row..row + count).zip(sums.chunks_exact(width)) {
                let start = (task.batch * self.rows + row) * self.columns;
                let bytes = |column| self.result.bytes(start + column);
                // SAFETY: no other task has these columns of this row.
                let target = unsafe {
                    task.out
                        .slice(bytes(task.columns.start)..bytes(task.columns.end))
                };
                convert(
                    task.columns.len(),
                    Element::F32,
                    cast_slice(line),
                    self.result,
                    target,
                );
            }
        }
        overflowed
    }

    /// For each term, a panel holds two vectors of `b`, then the least magnitudes of `a` whose
    /// products with them survive. Returns the largest norm of a column.
    #[inline(always)]
    fn pack<V: Vector>(&self, task: &Task, panels: &mut [f32], line: &mut [f32]) -> f32 {
        let (lanes, least) = (V::LANES, V::splat(self.losses.least_term));
        for term in 0..self.depth {
            let start = self
                .operands
                .bytes(term * self.columns + task.columns.start);
            self.widen(&task.b[start..], task.columns.len(), line);
            for (index, values) in line.chunks_exact(lanes).enumerate() {
                let (b, at) = (
                    V::load(values),
                    ((index / 2 * self.depth + term) * 4 + index % 2) * lanes,
                );
                b.store(&mut panels[at..]);
                (least / b.abs()).store(&mut panels[at + 2 * lanes..]);
            }
        }
        let mut largest = V::zero();
        for panel in panels.chunks_exact(4 * lanes * self.depth) {
            let mut squares = [V::zero(); 2];
            for term in panel.chunks_exact(4 * lanes) {
                let (first, second) = (V::load(term), V::load(&term[lanes..]));
                squares = [
                    first.mul_add(first, squares[0]),
                    second.mul_add(second, squares[1]),
                ];
            }
            largest = largest.max(squares[0]).max(squares[1]);
        }
        largest.max_lane().sqrt()
    }

    /// Fills `target` with `count` operands, then zeros.
    #[inline(always)]
    fn widen(&self, source: &[u8], count: usize, target: &mut [f32]) {
        convert(
            count,
            self.operands,
            source,
            Element::F32,
            cast_slice_mut(target),
        );
        target[count..].fill(0.0);
    }
}

#[inline(always)]
fn largest_norm<V: Vector>(rows: &[f32], depth: usize) -> f32 {
    let mut largest = 0.0_f32;
    for row in rows.chunks_exact(depth) {
        let mut squares = V::zero();
        for values in row.chunks(V::LANES) {
            let x = V::load_or(values, 0.0);
            squares = x.mul_add(x, squares);
        }
        largest = largest.max(squares.sum());
    }
    largest.sqrt()
}

/// With `WATCH`, a sum that overflows turns infinite, and stays so.
#[inline(always)]
fn tile<V: Vector, const ROWS: usize, const DROP: bool, const WATCH: bool>(
    a: &[f32],
    panel: &[f32],
    losses: Losses,
) -> [[V; 2]; ROWS] {
    let depth = a.len() / ROWS;
    let mut rows = [a; ROWS];
    for (index, row) in rows.iter_mut().enumerate() {
        *row = &a[index * depth..][..depth];
    }
    let mut sums = [[V::zero(); 2]; ROWS];
    for (term, packed) in (0..depth).zip(panel.chunks_exact(4 * V::LANES)) {
        for (row, sums) in rows.iter().zip(&mut sums) {
            let a = finite::<V, WATCH>(V::splat(row[term]));
            for (half, sum) in sums.iter_mut().enumerate() {
                let next = a.mul_add(
                    finite::<V, WATCH>(V::load(&packed[half * V::LANES..])),
                    *sum,
                );
                let survives = V::load(&packed[(2 + half) * V::LANES..]).le(a.abs());
                *sum = if DROP {
                    V::select(survives, next, *sum)
                } else {
                    next
                };
                if WATCH {
                    *sum = watched(*sum, losses);
                }
            }
        }
    }
    sums
}

#[inline(always)]
fn finite<V: Vector, const WATCH: bool>(x: V) -> V {
    if WATCH {
        x.min(V::splat(HUGE)).max(V::splat(-HUGE))
    } else {
        x
    }
}

#[inline(always)]
fn watched<V: Vector>(mut sum: V, losses: Losses) -> V {
    if losses.half_sums {
        let mut halves = [f16::ZERO; MAX_LANES];
        sum.store_f16(&mut halves);
        sum = V::load_f16(&halves);
    }
    V::select(
        sum.abs().lt(V::splat(losses.sum_limit)),
        sum,
        sum * V::splat(f32::INFINITY),
    )
}

/// Gives overflowed sums their final value.
#[inline(always)]
fn settle<V: Vector, const ROWS: usize>(
    mut sums: [[V; 2]; ROWS],
    losses: Losses,
    overflowed: &mut bool,
) -> [[V; 2]; ROWS] {
    for sum in sums.as_flattened_mut() {
        *overflowed |= sum.abs().max_lane() == f32::INFINITY;
        if losses.overflow_is_zero {
            *sum = V::select(sum.abs().lt(V::splat(f32::INFINITY)), *sum, V::zero());
        }
    }
    sums
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Isa;

    fn dot(terms: impl Iterator<Item = (f32, f32)>, losses: Losses) -> f32 {
        let mut sum = 0.0;
        for (a, b) in terms.filter(|(a, b)| (a * b).abs() >= losses.least_term) {
            sum += a * b;
            sum = if losses.half_sums {
                f16::from_f32(sum).to_f32()
            } else {
                sum
            };
            if sum.abs() >= losses.sum_limit {
                return if losses.overflow_is_zero {
                    0.0
                } else {
                    sum * f32::INFINITY
                };
            }
        }
        sum
    }

    #[test]
    fn equals_one_term_at_a_time() {
        let mut rng = fastrand::Rng::with_seed(3);
        for (case, isa) in Isa::available().flat_map(|isa| (0..12).map(move |case| (case, isa))) {
            let (rows, depth, columns) = (rng.usize(1..600), rng.usize(1..40), rng.usize(1..70));
            let scale = [0.02, 1.0, 150.0][case % 3];
            let mut random = |len| -> Vec<f16> {
                (0..len)
                    .map(|_| f16::from_f32((rng.f32() * 2.0 - 1.0) * scale))
                    .collect()
            };
            let (a, b) = (random(2 * rows * depth), random(depth * columns));
            let losses = match case / 3 {
                0 => Losses::NONE,
                kind => Losses {
                    least_term: 1.0 / 16384.0,
                    sum_limit: 32768.0,
                    overflow_is_zero: kind == 2,
                    half_sums: kind == 3,
                },
            };
            let (operands, result) = (Element::F16, Element::F32);
            let product = LossyProduct {
                rows,
                depth,
                columns,
                batches: vec![[0, 0], [1, 0]],
                operands,
                result,
                losses,
            };
            let mut out = vec![f32::NAN; 2 * rows * columns];
            isa.scope(|| {
                product.run(
                    Pool::serial(),
                    cast_slice(&a),
                    cast_slice(&b),
                    cast_slice_mut(&mut out),
                )
            });
            for (index, &got) in out.iter().enumerate() {
                let (row, column) = (index / columns, index % columns);
                let terms = (0..depth).map(|k| {
                    (
                        a[row * depth + k].to_f32(),
                        b[k * columns + column].to_f32(),
                    )
                });
                assert_eq!(
                    got,
                    dot(terms, losses),
                    "{isa:?}, {losses:?}, element {index}"
                );
            }
        }
    }
}
