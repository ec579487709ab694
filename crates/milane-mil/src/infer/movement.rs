//! Result types of the ops that move elements.

use super::{
    ANY, FLOATS, Inferred, NUMBERS, Scope, WIDE, resolve_axes, resolve_axis, scalar_like, sizes,
};
use crate::error::require;
use crate::{DType, Op, PadMode, Type, Var};

/// The first index and the count of a forward `slice_by_index` over an axis of `extent`. A masked
/// bound is `None`, and a negative one counts from the end.
pub fn slice_range(
    extent: usize,
    begin: Option<i32>,
    end: Option<i32>,
    stride: usize,
) -> (usize, usize) {
    let extent = extent as i64;
    let clamp =
        |index: i32| (i64::from(index) + if index < 0 { extent } else { 0 }).clamp(0, extent);
    let (begin, end) = (begin.map_or(0, clamp), end.map_or(extent, clamp));
    (
        begin as usize,
        ((end - begin).max(0) as usize).div_ceil(stride),
    )
}

impl Scope<'_> {
    pub(super) fn movement(self, op: &Op) -> Inferred {
        match op {
            Op::Reshape { x, shape } => reshaped(self.tensor(*x, ANY)?, shape),
            Op::Transpose { x, perm } => {
                let x = self.tensor(*x, ANY)?;
                let perm = resolve_axes(perm, x.rank())?;
                require!(perm.len() == x.rank(), "perm {perm:?} does not cover {x}");
                Ok(with_extents(x, perm.iter().map(|&axis| x.shape[axis])))
            }
            Op::SliceBySize { x, begin, size } => {
                let x = self.ranked(*x, ANY)?;
                let begin = sizes("begin", begin, x.rank(), 0)?;
                require!(size.len() == x.rank(), "size {size:?} does not cover {x}");
                let rest = |axis: usize| x.shape[axis].saturating_sub(begin[axis]);
                let extent = |axis: usize| {
                    if size[axis] == -1 {
                        rest(axis)
                    } else {
                        size[axis] as usize
                    }
                };
                let fits = (0..x.rank()).all(|axis| extent(axis) <= rest(axis));
                require!(fits, "begin {begin:?} and size {size:?} leave {x}");
                Ok(with_extents(x, (0..x.rank()).map(extent)))
            }
            Op::SliceByIndex {
                x,
                begin,
                end,
                stride,
                begin_mask,
                end_mask,
                squeeze_mask,
            } => {
                let x = self.ranked(*x, ANY)?;
                let stride = sizes("stride", stride, x.rank(), 1)?;
                let lens = [
                    begin.len(),
                    end.len(),
                    begin_mask.len(),
                    end_mask.len(),
                    squeeze_mask.len(),
                ];
                require!(lens == [x.rank(); 5], "bounds and masks must cover {x}");
                require!(
                    !squeeze_mask.contains(&true),
                    "squeeze_mask is not supported"
                );
                let extent = |i: usize| {
                    let (begin, end) = (
                        (!begin_mask[i]).then_some(begin[i]),
                        (!end_mask[i]).then_some(end[i]),
                    );
                    slice_range(x.shape[i], begin, end, stride[i]).1
                };
                Ok(with_extents(x, (0..x.rank()).map(extent)))
            }
            Op::Concat {
                values,
                axis,
                interleave,
            } => {
                require!(!interleave, "interleaving is not supported");
                self.concat(values, *axis)
            }
            Op::Tile { x, reps } => {
                let x = self.ranked(*x, WIDE)?;
                let reps = sizes("reps", reps, x.rank(), 1)?;
                Ok(with_extents(
                    x,
                    x.shape
                        .iter()
                        .zip(reps)
                        .map(|(extent, count)| extent * count),
                ))
            }
            Op::Reverse { x, axes } => {
                let x = self.tensor(*x, ANY)?;
                resolve_axes(axes, x.rank()).map(|_| x.clone())
            }
            Op::Pad {
                x,
                pad,
                mode,
                constant_val,
            } => {
                let x = self.ranked(*x, FLOATS)?;
                scalar_like("constant_val", constant_val, x)?;
                padded(x, pad, *mode)
            }
            Op::Gather {
                x,
                indices,
                axis,
                batch_dims,
                ..
            } => {
                require!(*batch_dims == 0, "batch_dims {batch_dims} is not supported");
                let (x, indices) = (self.tensor(*x, ANY)?, self.tensor(*indices, &[DType::I32])?);
                let axis = resolve_axis(*axis, x.rank())?;
                Ok(Type::new(
                    x.dtype,
                    [&x.shape[..axis], &indices.shape, &x.shape[axis + 1..]].concat(),
                ))
            }
            Op::GatherAlongAxis {
                x, indices, axis, ..
            } => self.picked(self.tensor(*x, ANY)?, *indices, *axis),
            Op::ScatterAlongAxis {
                data,
                indices,
                updates,
                axis,
                ..
            } => {
                let data = self.tensor(*data, NUMBERS)?;
                let (wanted, given) = (
                    self.picked(data, *indices, *axis)?,
                    self.tensor(*updates, NUMBERS)?,
                );
                require!(wanted == *given, "updates must be {wanted}, not {given}");
                Ok(data.clone())
            }
            _ => unreachable!("{} moves no elements", op.name()),
        }
    }

    fn ranked(&self, x: Var, allowed: &[DType]) -> Inferred<&Type> {
        let x = self.tensor(x, allowed)?;
        require!(x.rank() > 0, "does not take a scalar");
        Ok(x)
    }

    fn concat(self, values: &[Var], axis: i32) -> Inferred {
        let (first, rest) = values.split_first().ok_or("needs a value")?;
        let mut joined = self.tensor(*first, WIDE)?.clone();
        let axis = resolve_axis(axis, joined.rank())?;
        for &value in rest {
            let next = self.tensor(value, &[joined.dtype])?;
            require!(
                agree_beside(&joined, next, axis),
                "cannot join {next} to {joined} on axis {axis}"
            );
            joined.shape[axis] += next.shape[axis];
        }
        Ok(joined)
    }

    /// The type of the elements that `indices` pick from `x` along `axis`.
    fn picked(self, x: &Type, indices: Var, axis: i32) -> Inferred {
        let (indices, axis) = (
            self.tensor(indices, &[DType::I32])?,
            resolve_axis(axis, x.rank())?,
        );
        require!(
            agree_beside(x, indices, axis),
            "{indices} and {x} may differ only on axis {axis}"
        );
        Ok(Type::new(x.dtype, indices.shape.clone()))
    }
}

fn with_extents(x: &Type, extents: impl Iterator<Item = usize>) -> Type {
    Type::new(x.dtype, extents.collect::<Vec<_>>())
}

fn agree_beside(a: &Type, b: &Type, axis: usize) -> bool {
    a.rank() == b.rank() && (0..a.rank()).all(|i| i == axis || a.shape[i] == b.shape[i])
}

fn reshaped(x: &Type, shape: &[i32]) -> Inferred {
    let mut result = with_extents(x, shape.iter().map(|extent| extent.unsigned_abs() as usize));
    let free: Vec<_> = (0..shape.len()).filter(|&axis| shape[axis] < 1).collect();
    match free[..] {
        [] => require!(!shape.is_empty(), "cannot make a scalar"),
        [axis] if shape[axis] == -1 => result.shape[axis] = x.elements() / result.elements(),
        _ => return Err(format!("shape {shape:?} must be positive, but for one -1")),
    }
    require!(
        result.elements() == x.elements(),
        "cannot view {x} as {shape:?}"
    );
    Ok(result)
}

/// `pad` covers the last axes.
fn padded(x: &Type, pad: &[i32], mode: PadMode) -> Inferred {
    let pad = sizes("pad", pad, 2 * (pad.len() / 2).min(x.rank()), 0)?;
    let mut result = x.clone();
    for (from_end, sides) in pad.chunks(2).rev().enumerate() {
        let extent = &mut result.shape[x.rank() - 1 - from_end];
        let limit = match mode {
            PadMode::Constant => usize::MAX,
            _ if from_end >= 2 => 0,
            PadMode::Reflect => *extent - 1,
            PadMode::Replicate => *extent,
        };
        require!(
            sides[0].max(sides[1]) <= limit,
            "cannot {mode}-pad {x} by {pad:?}"
        );
        *extent += sides[0] + sides[1];
    }
    Ok(result)
}
