//! Reading and writing by index. MIL leaves an index that is negative or too large undefined.

use milane_graph::ops::{ScatterElements, Update};

use super::shape::{MAX_RANK, along, around};
use super::site::Site;
use crate::{Binary, DType, Reduce, Result, ScatterMode, Tensor, Type, Var};

impl Site<'_> {
    pub fn gather(&mut self, axis: usize) -> Result<Var> {
        let (shape, given) = (self.shape(0), self.shape(1));
        let mut indices = self.in_range(1, &shape[axis..=axis])?;
        if !given.is_empty() && self.result().len() <= MAX_RANK {
            return self.b.gather(self.var(0), indices, axis);
        }
        indices = self.b.reshape(indices, &[given.iter().product()])?;
        let (view, axis) = along(&shape, axis);
        let x = self.b.reshape(self.var(0), &view)?;
        self.b.gather(x, indices, axis)
    }

    pub fn gather_elements(&mut self, axis: usize) -> Result<Var> {
        let (x, indices, axis) = self.elements(self.var(0), axis)?;
        self.b.gather_along_axis(x, indices, axis)
    }

    pub fn scatter_elements(&mut self, op: ScatterElements) -> Result<Var> {
        let (x, updates) = (self.number(0)?, self.number(2)?);
        let (x, indices, axis) = self.elements(x, op.axis)?;
        let updates = self.b.reshape(updates, &along(&self.shape(1), op.axis).0)?;
        self.b
            .scatter_along_axis(x, indices, updates, axis, mode(op.add))
    }

    /// Views of `x` and of the indices into it, and the axis in them.
    fn elements(&mut self, x: Var, axis: usize) -> Result<(Var, Var, usize)> {
        let (view, at) = along(&self.shape(0), axis);
        let indices = self.in_range(1, &view[at..=at])?;
        let indices = self.b.reshape(indices, &along(&self.shape(1), axis).0)?;
        Ok((self.b.reshape(x, &view)?, indices, at))
    }

    /// MIL's own `gather_nd` aborts at rank 5.
    pub fn gather_nd(&mut self) -> Result<Var> {
        let (rows, view) = self.blocks()?;
        let x = self.b.reshape(self.var(0), &view)?;
        self.b.gather(x, rows, 0)
    }

    pub fn scatter_nd(&mut self, add: bool) -> Result<Var> {
        let (rows, view) = self.blocks()?;
        self.scatter_rows(view, rows, 2, add)
    }

    /// The new value of a state.
    pub fn update(&mut self, op: Update) -> Result<Var> {
        let (state, value) = (self.var(0), self.var(1));
        let add = match op {
            Update::Set => return Ok(value),
            Update::Add => return self.b.add(state, value),
            Update::SetRows => false,
            Update::AddRows => true,
        };
        let count: usize = self.shape(2).iter().product();
        let width = self.b.ty(value).elements() / count;
        let view = [self.b.ty(state).elements() / width, width];
        let rows = self.in_range(2, &view[..1])?;
        self.scatter_rows(view, rows, 1, add)
    }

    /// The first operand as the matrix `view`, with the operand in `slot` put at `rows`.
    fn scatter_rows(&mut self, view: [usize; 2], rows: Var, slot: usize, add: bool) -> Result<Var> {
        let (x, updates) = (self.number(0)?, self.number(slot)?);
        let (b, width) = (&mut *self.b, view[1]);
        let count = b.ty(rows).elements();
        let (x, updates) = (b.reshape(x, &view)?, b.reshape(updates, &[count, width])?);
        let column = b.reshape(rows, &[count, 1])?;
        let indices = b.tile(column, &[1, width])?;
        b.scatter_along_axis(x, indices, updates, 0, mode(add))
    }

    /// Views the first operand as a list of blocks, and gives the block that each tuple names.
    fn blocks(&mut self) -> Result<(Var, [usize; 2])> {
        let (shape, given) = (self.shape(0), self.shape(1));
        let [count, depth, _] = around(&given, given.len() - 1);
        let extents = &shape[..depth];
        let view = [extents.iter().product(), shape[depth..].iter().product()];
        if depth == 0 {
            return Ok((self.integers(vec![0.0; count])?, view));
        }
        let tuples = self.in_range(1, extents)?;
        let strides: Vec<_> = (0..depth)
            .map(|axis| around(extents, axis)[2] as f64)
            .collect();
        let rows = if let Some(data) = self.b.value(tuples).constant() {
            let terms = data.values().zip(strides.iter().cycle());
            let terms: Vec<_> = terms.map(|(index, stride)| index * stride).collect();
            self.integers(
                terms
                    .chunks(depth)
                    .map(|tuple| tuple.iter().sum())
                    .collect(),
            )?
        } else if depth > 1 {
            let strides = self.integers(strides)?;
            let terms = self.b.mul(tuples, strides)?;
            self.b
                .reduce(Reduce::Sum, terms, &[self.b.ty(terms).rank() - 1], true)?
        } else {
            tuples
        };
        Ok((self.b.reshape(rows, &[count])?, view))
    }

    /// The indices in `slot`, clamped and counted from the start. Each addresses an axis of
    /// `extents`: the only one, or the one at its own place along the last axis.
    fn in_range(&mut self, slot: usize, extents: &[usize]) -> Result<Var> {
        let extents: Vec<_> = extents.iter().map(|&extent| extent as f64).collect();
        if let Some(data) = self.data(slot) {
            let pairs = data.values().zip(extents.iter().cycle());
            let indices = pairs.map(|(index, &n)| index.clamp(-n, n - 1.0).rem_euclid(n));
            let ty = Type::new(DType::I32, data.ty().shape.clone());
            return Ok(self.b.constant(Tensor::from_values(ty, indices)?));
        }
        let least = self.integers(extents.iter().map(|n| -n).collect())?;
        let most = self.integers(extents.iter().map(|n| n - 1.0).collect())?;
        let (x, extents) = (self.number(slot)?, self.integers(extents)?);
        let b = &mut *self.b;
        let x = b.maximum(x, least)?;
        let x = b.minimum(x, most)?;
        let (is_negative, from_end) = (b.binary(Binary::Less, x, 0.0)?, b.add(x, extents)?);
        b.select(is_negative, from_end, x)
    }

    fn integers(&mut self, values: Vec<f64>) -> Result<Var> {
        let ty = Type::new(DType::I32, [values.len()]);
        Ok(self.b.constant(Tensor::from_values(ty, values)?))
    }
}

fn mode(add: bool) -> ScatterMode {
    if add {
        ScatterMode::Add
    } else {
        ScatterMode::Update
    }
}
