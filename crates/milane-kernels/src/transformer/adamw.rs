//! The optimizer's step, in one pass over memory, and the norm of a gradient.

use std::ops::Range;

use super::TASK_VALUES;
use crate::{
    Disjoint, Matrix, Pool,
    matmul::WeightLayout,
    simd::{Vector, dispatch},
    with_scratch,
};

/// One step of AdamW.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct AdamW {
    pub betas: [f64; 2],
    pub epsilon: f32,
    pub rate: f32,
    pub weight_decay: f32,
    /// Multiplies the gradient: clipping, and the inverse of a loss scale.
    pub factor: f32,
    /// `1 - beta^step`, for each moment.
    pub corrections: [f32; 2],
}

/// What a step changes.
#[derive(Debug)]
pub struct Trained<'a> {
    /// The weight in f32.
    pub master: &'a mut [f32],
    /// Its first and second moments.
    pub moments: [&'a mut [f32]; 2],
    /// Its form for products, which is rewritten while each strip of the master is in cache.
    pub staged: Option<(WeightLayout, &'a mut [u8])>,
}

impl AdamW {
    /// Takes the step.
    pub fn run(&self, pool: &Pool, gradient: &[f32], trained: Trained) {
        let Trained {
            master,
            moments: [first, second],
            staged,
        } = trained;
        assert!(
            [&master, &first, &second]
                .iter()
                .all(|it| it.len() == gradient.len())
        );
        let shared = [master, first, second].map(Disjoint::new);
        let update = |range: Range<usize>| {
            // SAFETY: the ranges below do not overlap.
            let [master, first, second] = shared
                .each_ref()
                .map(|all| unsafe { all.slice(range.clone()) });
            dispatch!(V => self.update::<V>(&gradient[range], master, first, second));
        };
        let Some((layout, bytes)) = staged else {
            return pool.for_ranges(gradient.len(), TASK_VALUES, update);
        };
        let (width, staging) = (layout.shape().1, layout.staging(bytes));
        layout.for_blocks(pool, |rows, columns| {
            let line = |row: usize| row * width + columns.start..row * width + columns.end;
            let all = line(rows.start).start..line(rows.end - 1).end;
            if columns.len() == width {
                update(all.clone());
                // SAFETY: the blocks do not overlap.
                return unsafe {
                    staging.write(
                        Matrix::new(shared[0].view(all), rows.len(), width),
                        rows.start,
                        0,
                    )
                };
            }
            // Other tasks are writing between these rows, so they are gathered.
            with_scratch(rows.len() * columns.len(), |block: &mut [f32]| {
                for (row, copy) in rows.clone().zip(block.chunks_mut(columns.len())) {
                    update(line(row));
                    // SAFETY: as above.
                    copy.copy_from_slice(unsafe { shared[0].view(line(row)) });
                }
                // SAFETY: as above.
                unsafe {
                    staging.write(
                        Matrix::new(&*block, rows.len(), columns.len()),
                        rows.start,
                        columns.start,
                    )
                };
            });
        });
    }

    #[inline(always)]
    fn update<V: Vector>(
        &self,
        gradient: &[f32],
        master: &mut [f32],
        first: &mut [f32],
        second: &mut [f32],
    ) {
        let [keep_first, keep_second] = self.betas.map(|beta| beta as f32);
        let [take_first, take_second] = self.betas.map(|beta| (1.0 - beta) as f32);
        let (stride, unbias) = (self.rate / self.corrections[0], self.corrections[1].recip());
        let shrink = 1.0 - self.rate * self.weight_decay;
        for at in (0..gradient.len()).step_by(V::LANES) {
            let (master, first, second) = (&mut master[at..], &mut first[at..], &mut second[at..]);
            let gradient = V::load_or(&gradient[at..], 0.0) * V::splat(self.factor);
            let mean = V::load_or(first, 0.0)
                .mul_add(V::splat(keep_first), gradient * V::splat(take_first));
            let square = V::load_or(second, 0.0).mul_add(
                V::splat(keep_second),
                gradient * gradient * V::splat(take_second),
            );
            let change = mean * V::splat(stride)
                / ((square * V::splat(unbias)).sqrt() + V::splat(self.epsilon));
            V::load_or(master, 0.0)
                .mul_add(V::splat(shrink), -change)
                .store_some(master);
            mean.store_some(first);
            square.store_some(second);
        }
    }
}

/// The sum of the squares of `values`. The threads do not decide its bits.
pub fn sum_of_squares(pool: &Pool, values: &[f32]) -> f32 {
    const PIECE: usize = 2 * TASK_VALUES;
    with_scratch(values.len().div_ceil(PIECE), |sums: &mut [f32]| {
        pool.for_chunks(sums, 1, |first, sums| {
            for (sum, piece) in sums.iter_mut().zip(values[first * PIECE..].chunks(PIECE)) {
                *sum = dispatch!(V => piece_squares::<V>(piece));
            }
        });
        sums.iter().map(|&sum| f64::from(sum)).sum::<f64>() as f32
    })
}

/// Reads several parts at once, since one stream does not fill a core's path to memory.
#[inline(always)]
fn piece_squares<V: Vector>(values: &[f32]) -> f32 {
    const STREAMS: usize = 4;
    let len = values.len() / (STREAMS * V::LANES) * V::LANES;
    let mut sums = [V::zero(); STREAMS];
    for at in (0..len).step_by(V::LANES) {
        for (stream, sum) in sums.iter_mut().enumerate() {
            let x = V::load(&values[stream * len + at..]);
            *sum = x.mul_add(x, *sum);
        }
    }
    for rest in values[STREAMS * len..].chunks(V::LANES) {
        let x = V::load_or(rest, 0.0);
        sums[0] = x.mul_add(x, sums[0]);
    }
    (sums[0] + sums[1] + (sums[2] + sums[3])).sum()
}
