//! A classifier, its loss and both its gradients.
//!
//! Logits exist for one slab of classes and one chunk of rows at a time. What is kept of them is
//! `e = exp(logit - offset)`, with one offset for each row, in the precision of the products. With
//! the target's entry replaced by minus the sum of the others, `e` is the logits' gradient but for
//! a factor on each row, and that factor goes on the much smaller hidden rows. So no pass over the
//! kept values is needed to normalize them. Rows of weight 0 are left out altogether.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use super::TASK_VALUES;
use crate::{
    Disjoint, Floats, FloatsMut, Matrix, MatrixMut, Pool,
    matmul::{Epilogue, Precision, Product, Rhs},
    simd::{self, Vector, dispatch, greatest, math::exp_of_score},
    with_scratch,
};

/// The bytes of kept values that a chunk aims for. Each chunk reads all the classifier's gradient.
const CHUNK_BYTES: usize = 64 << 20;
const FEWEST_CHUNK_ROWS: usize = 256;
const MOST_CHUNK_ROWS: usize = 1024;
/// The logits in a slab, which should stay in the last-level cache.
const SLAB_VALUES: usize = 1 << 20;
/// A longer running sum loses the many small terms of a peaked softmax.
const MOST_SLAB_CLASSES: usize = 4096;
/// A slab's classes are a multiple of this, which is a multiple of every panel's width.
const SLAB_GRAIN: usize = 256;
/// How far a logit may rise above its row's offset before the row is rescaled.
const HEADROOM: f32 = 30.0;

/// The classifier `W[classes, width]`.
#[derive(Clone, Copy, Debug)]
pub struct Classifier<'a> {
    /// `Wᵀ`.
    pub forward: Rhs<'a>,
    /// `W`, which only the hidden rows' gradient needs.
    pub backward: Option<Rhs<'a>>,
}

/// The sum over rows of `weight · -log softmax(hidden·Wᵀ)[target]`.
#[derive(Clone, Copy, Debug)]
pub struct CrossEntropy<'a> {
    /// `[rows, width]`.
    pub hidden: Floats<'a>,
    /// It has at least one class and one column.
    pub classifier: Classifier<'a>,
    /// Each row's class. Negative ones count from the end, and those out of range are clamped.
    pub targets: &'a [i32],
    /// Each row's share of the loss.
    pub weights: &'a [f32],
    /// What the factors of the products are rounded to.
    pub precision: Precision,
}

/// Where the gradients of [`CrossEntropy`] go. One that is empty is not computed.
#[derive(Debug)]
pub struct LossGradients<'a> {
    /// `[rows, width]`.
    pub dhidden: FloatsMut<'a>,
    /// `[classes, width]`.
    pub dclassifier: &'a mut [f32],
    /// Whether to add to `dclassifier`.
    pub accumulates: bool,
}

/// One row's softmax so far.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Row {
    index: usize,
    target: usize,
    weight: f32,
    offset: f32,
    target_logit: f32,
    /// The sum of `exp(logit - offset)` over the classes other than the target.
    others: f32,
}

impl Row {
    fn sum(&self) -> f32 {
        self.others + (self.target_logit - self.offset).exp()
    }

    fn loss(&self) -> f64 {
        let gap = f64::from(self.target_logit) - f64::from(self.offset);
        f64::from(self.weight) * ((f64::from(self.others) + gap.exp()).ln() - gap)
    }
}

impl CrossEntropy<'_> {
    /// The working memory that the gradients need for so many rows and classes.
    pub fn workspace_bytes(rows: usize, classes: usize, precision: Precision) -> usize {
        let row_bytes = kept_stride(classes) * value_bytes(precision);
        (CHUNK_BYTES / row_bytes)
            .clamp(FEWEST_CHUNK_ROWS, MOST_CHUNK_ROWS)
            .min(rows)
            * row_bytes
    }

    /// Gives the loss, and writes the gradients. `workspace` may be empty if neither is wanted.
    pub fn run(&self, pool: &Pool, mut gradients: LossGradients, workspace: &mut [u8]) -> f32 {
        let classes = self.classifier.forward.shape().1;
        let most = match workspace.len() {
            0 => MOST_CHUNK_ROWS,
            bytes => bytes / (kept_stride(classes) * value_bytes(self.precision)),
        };
        with_scratch(self.targets.len(), |rows: &mut [Row]| {
            let (mut count, last) = (0, classes as i64 - 1);
            for (index, (&target, &weight)) in self.targets.iter().zip(self.weights).enumerate() {
                let target = i64::from(target)
                    .clamp(-last - 1, last)
                    .rem_euclid(last + 1) as usize;
                rows[count] = Row {
                    index,
                    target,
                    weight,
                    offset: f32::MIN,
                    target_logit: 0.0,
                    others: 0.0,
                };
                count += usize::from(weight != 0.0);
            }
            if count < rows.len() {
                gradients.dhidden.clear();
            }
            if count == 0 && !gradients.accumulates {
                gradients.dclassifier.fill(0.0);
            }
            let size = count.div_ceil(count.div_ceil(most).max(1)).max(1);
            for chunk in rows[..count].chunks_mut(size) {
                self.run_chunk(pool, chunk, &mut gradients, workspace);
                gradients.accumulates = true;
            }
            rows[..count].iter().map(Row::loss).sum::<f64>() as f32
        })
    }

    fn run_chunk(
        &self,
        pool: &Pool,
        rows: &mut [Row],
        gradients: &mut LossGradients,
        workspace: &mut [u8],
    ) {
        let ((width, classes), count) = (self.classifier.forward.shape(), rows.len());
        let (stride, has_gradients) = (kept_stride(classes), !workspace.is_empty());
        let mut kept = self.floats(workspace);
        with_scratch(count * width * size_of::<f32>(), |scratch: &mut [u8]| {
            let mut hidden = self.floats(scratch);
            self.gather(pool, rows, |_| 1.0, hidden.slice(0..count * width));
            let table = has_gradients
                .then(|| MatrixMut::strided(kept.slice(0..count * stride), count, classes, stride));
            self.exponentiate(
                pool,
                Matrix::new(hidden.as_floats(), count, width),
                rows,
                table,
            );
            if !has_gradients {
                return;
            }
            for (index, row) in rows.iter().enumerate() {
                let at = index * stride + row.target;
                kept.slice(at..at + 1)
                    .copy_from(Floats::F32(&[-row.others]));
            }
            let dlogits = Matrix::strided(kept.as_floats(), count, classes, stride);
            if !gradients.dclassifier.is_empty() {
                self.gather(
                    pool,
                    rows,
                    |row| row.weight / row.sum(),
                    hidden.slice(0..count * width),
                );
                Product::new(
                    dlogits.transposed(),
                    Matrix::new(hidden.as_floats(), count, width),
                    self.precision,
                )
                .with(Epilogue::scaled(1.0, gradients.accumulates))
                .run(
                    pool,
                    MatrixMut::new(&mut *gradients.dclassifier, classes, width),
                );
            }
            if !gradients.dhidden.as_floats().is_empty() {
                let sums: &mut [f32] = cast_slice_mut(scratch);
                let classifier = self.classifier.backward.expect("this gradient needs it");
                Product::new(dlogits, classifier, self.precision)
                    .run(pool, MatrixMut::new(&mut *sums, count, width));
                let (sums, dhidden) = (
                    Floats::F32(sums),
                    gradients.dhidden.slice(0..self.hidden.len()),
                );
                // SAFETY: no two rows have the same index.
                unsafe {
                    copy_rows(
                        pool,
                        rows,
                        sums,
                        MatrixMut::new(dhidden, self.targets.len(), width),
                        |at, row| (at, row.index, row.weight / row.sum()),
                    )
                };
            }
        });
    }

    /// `bytes` as the values that products read in place.
    fn floats<'a>(&self, bytes: &'a mut [u8]) -> FloatsMut<'a> {
        match self.precision {
            Precision::F32 => FloatsMut::F32(cast_slice_mut(bytes)),
            Precision::Bf16 => FloatsMut::Bf16(cast_slice_mut(bytes)),
        }
    }

    /// Copies the hidden values of these rows, each times a factor.
    fn gather(&self, pool: &Pool, rows: &[Row], factor: fn(&Row) -> f32, out: FloatsMut) {
        let out = MatrixMut::new(out, rows.len(), self.classifier.forward.shape().0);
        // SAFETY: each row goes to its own place.
        unsafe {
            copy_rows(pool, rows, self.hidden, out, |at, row| {
                (row.index, at, factor(row))
            })
        };
    }

    /// Completes each row's softmax, and fills `kept` if it is given.
    fn exponentiate(&self, pool: &Pool, hidden: Matrix, rows: &mut [Row], kept: Option<MatrixMut>) {
        let ((width, classes), count) = (self.classifier.forward.shape(), rows.len());
        let slabs = classes.div_ceil((SLAB_VALUES / count).min(MOST_SLAB_CLASSES));
        let size = classes.div_ceil(slabs).next_multiple_of(SLAB_GRAIN);
        let (stride, rows) = (kept_stride(size), Disjoint::new(rows));
        with_scratch(count * stride, |logits: &mut [f32]| {
            for slab in (0..classes)
                .step_by(size)
                .map(|first| first..classes.min(first + size))
            {
                let classifier = self.classifier.forward.block(0..width, slab.clone());
                let out = MatrixMut::strided(FloatsMut::F32(logits), count, slab.len(), stride);
                Product::new(hidden, classifier, self.precision).run(pool, out);
                let logits = Disjoint::new(logits);
                pool.for_ranges(count, TASK_VALUES.div_ceil(slab.len()), |part| {
                    dispatch!(bf16 V => for index in part {
                        // SAFETY: the tasks' rows do not overlap.
                        let (row, logits, mut kept) = unsafe {
                            let kept = kept.as_ref().map(|kept| kept.share(index..index + 1, 0..classes));
                            (&mut rows.slice(index..index + 1)[0], logits.slice(index * stride..(index + 1) * stride), kept)
                        };
                        row.take::<V>(&slab, logits, kept.as_mut().map(|kept| kept.row(0)));
                    });
                });
            }
        });
    }
}

impl Row {
    /// Takes in the logits of one slab. They reach to the next row's, in whole pairs of vectors.
    #[inline(always)]
    fn take<V: Vector>(
        &mut self,
        slab: &Range<usize>,
        logits: &mut [f32],
        mut kept: Option<FloatsMut>,
    ) {
        let stride = logits.len();
        let kept_stride = kept
            .as_ref()
            .map_or(0, |it| kept_stride(it.as_floats().len()));
        let logits = &mut logits[..slab.len().next_multiple_of(2 * V::LANES)];
        logits[slab.len()..].fill(f32::NEG_INFINITY);
        let max = greatest::<V>(logits);
        if max - self.offset > HEADROOM {
            let factor = (self.offset - max).exp();
            (self.offset, self.others) = (max, self.others * factor);
            if let Some(kept) = &mut kept {
                for at in (0..slab.start).step_by(V::LANES) {
                    kept.store(at, kept.as_floats().load::<V>(at) * V::splat(factor));
                }
            }
        }
        if slab.contains(&self.target) {
            self.target_logit =
                std::mem::replace(&mut logits[self.target - slab.start], f32::NEG_INFINITY);
        }
        let (offset, mut sums) = (V::splat(self.offset), [V::zero(); 2]);
        // The next row's memory is asked for meanwhile.
        let (later, size) = kept
            .as_ref()
            .map_or((logits.as_ptr().cast(), 0), |it| it.as_floats().raw());
        let later = later.wrapping_add((kept_stride + slab.start) * size);
        for at in (0..slab.len()).step_by(V::LANES) {
            simd::prefetch::<false>(logits.as_ptr().wrapping_add(stride + at).cast());
            simd::prefetch::<false>(later.wrapping_add(at * size));
            let term = exp_of_score(V::load(&logits[at..]) - offset);
            sums = [sums[1], sums[0] + term];
            if let Some(kept) = &mut kept {
                kept.store(slab.start + at, term);
            }
        }
        self.others += (sums[0] + sums[1]).sum();
    }
}

/// For each of `rows`, copies a row of `source` to a row of `out`, times a factor. `route` gives
/// those three from the row and its place in `rows`.
///
/// # Safety
/// No two rows may go to the same place.
unsafe fn copy_rows(
    pool: &Pool,
    rows: &[Row],
    source: Floats,
    out: MatrixMut,
    route: impl Fn(usize, &Row) -> (usize, usize, f32) + Sync,
) {
    let (width, route): (_, &(dyn Fn(usize, &Row) -> _ + Sync)) = (out.columns, &route);
    pool.for_ranges(rows.len(), TASK_VALUES.div_ceil(width), |part| {
        dispatch!(bf16 V => for index in part {
            let (from, to, factor) = route(index, &rows[index]);
            // SAFETY: the caller vouches for it.
            let mut out = unsafe { out.share(to..to + 1, 0..width) };
            let (source, mut out) = (source.slice(from * width..(from + 1) * width), out.row(0));
            for at in (0..width).step_by(V::LANES) {
                out.store(at, source.load::<V>(at) * V::splat(factor));
            }
        });
    });
}

/// The values between rows of `len`: an odd multiple of 32, so that rows use all of a cache's sets.
fn kept_stride(len: usize) -> usize {
    (len.div_ceil(32) | 1) * 32
}

fn value_bytes(precision: Precision) -> usize {
    match precision {
        Precision::F32 => 4,
        Precision::Bf16 => 2,
    }
}
