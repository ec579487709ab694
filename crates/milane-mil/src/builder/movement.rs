//! One method for each op that moves elements. Those that would change nothing return their operand.

use super::Builder;
use super::ops::{int, ints};
use crate::{Op, PadMode, Result, ScatterMode, Var};

/// Ops that move elements.
impl Builder {
    /// The same elements under another shape. A constant stays a constant, and consecutive
    /// reshapes become one.
    pub fn reshape(&mut self, x: Var, shape: &[usize]) -> Result<Var> {
        if self.shape(x) == shape {
            return Ok(x);
        }
        match self.value(x).op() {
            Some(Op::Const { val }) => Ok(self.constant(val.reshaped(shape)?)),
            Some(&Op::Reshape { x: source, .. }) => self.reshape(source, shape),
            _ => self.push(Op::Reshape {
                x,
                shape: ints(shape),
            }),
        }
    }

    /// Axis `i` of the result is axis `perm[i]` of `x`.
    pub fn transpose(&mut self, x: Var, perm: &[usize]) -> Result<Var> {
        if perm.iter().copied().eq(0..self.ty(x).rank()) {
            return Ok(x);
        }
        self.push(Op::Transpose {
            x,
            perm: ints(perm),
        })
    }

    /// The block of `size` that starts at `begin`.
    pub fn slice(&mut self, x: Var, begin: &[usize], size: &[usize]) -> Result<Var> {
        if self.shape(x) == size && begin.iter().all(|&offset| offset == 0) {
            return Ok(x);
        }
        self.push(Op::SliceBySize {
            x,
            begin: ints(begin),
            size: ints(size),
        })
    }

    /// `len` entries along `axis`, from `start`.
    pub fn slice_axis(&mut self, x: Var, axis: usize, start: usize, len: usize) -> Result<Var> {
        crate::resolve_axis(int(axis), self.ty(x).rank())?;
        let (mut begin, mut size) = (vec![0; self.ty(x).rank()], self.shape(x).to_vec());
        (begin[axis], size[axis]) = (start, len);
        self.slice(x, &begin, &size)
    }

    /// Every `stride`th element from `begin` up to, but not including, `end`.
    pub fn slice_strided(
        &mut self,
        x: Var,
        begin: &[usize],
        end: &[usize],
        stride: &[usize],
    ) -> Result<Var> {
        let unmasked = vec![false; begin.len()];
        self.push(Op::SliceByIndex {
            x,
            begin: ints(begin),
            end: ints(end),
            stride: ints(stride),
            begin_mask: unmasked.clone(),
            end_mask: unmasked.clone(),
            squeeze_mask: unmasked,
        })
    }

    /// Joins `values` along `axis`.
    pub fn concat(&mut self, values: &[Var], axis: usize) -> Result<Var> {
        match values {
            [only] => Ok(*only),
            _ => self.push(Op::Concat {
                values: values.into(),
                axis: int(axis),
                interleave: false,
            }),
        }
    }

    /// Repeats the whole of `x`, `reps[i]` times along axis `i`.
    pub fn tile(&mut self, x: Var, reps: &[usize]) -> Result<Var> {
        if reps.len() == self.ty(x).rank() && reps.iter().all(|&count| count == 1) {
            return Ok(x);
        }
        self.push(Op::Tile {
            x,
            reps: ints(reps),
        })
    }

    /// Reverses the order along `axes`.
    pub fn reverse(&mut self, x: Var, axes: &[usize]) -> Result<Var> {
        self.push(Op::Reverse {
            x,
            axes: ints(axes),
        })
    }

    /// Adds `pad[i]` = (before, after) entries of `value` around axis `i`.
    pub fn pad(&mut self, x: Var, pad: &[(usize, usize)], value: f64) -> Result<Var> {
        if pad.iter().all(|&sides| sides == (0, 0)) {
            return Ok(x);
        }
        let pad = pad
            .iter()
            .flat_map(|&(before, after)| [int(before), int(after)])
            .collect();
        self.push(Op::Pad {
            x,
            pad,
            mode: PadMode::Constant,
            constant_val: self.like(x, value),
        })
    }

    /// Replaces `axis` by the entries at `indices`, which must lie within it.
    pub fn gather(&mut self, x: Var, indices: Var, axis: usize) -> Result<Var> {
        self.push(Op::Gather {
            x,
            indices,
            axis: int(axis),
            batch_dims: 0,
            validate_indices: false,
        })
    }

    /// Picks one element along `axis` for each of `indices`.
    pub fn gather_along_axis(&mut self, x: Var, indices: Var, axis: usize) -> Result<Var> {
        self.push(Op::GatherAlongAxis {
            x,
            indices,
            axis: int(axis),
            validate_indices: false,
        })
    }

    /// `data`, with each of `updates` put at its index along `axis`.
    pub fn scatter_along_axis(
        &mut self,
        data: Var,
        indices: Var,
        updates: Var,
        axis: usize,
        mode: ScatterMode,
    ) -> Result<Var> {
        let axis = int(axis);
        self.push(Op::ScatterAlongAxis {
            data,
            indices,
            updates,
            axis,
            mode,
            validate_indices: false,
        })
    }
}
