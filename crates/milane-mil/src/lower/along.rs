//! Ops along axes: reductions, scans and normalizations.

use milane_graph::ops::{
    self, ArgExtreme, CumulativeSum, InstanceNorm, LayerNorm, Reduction, Transpose,
};

use super::shape::{MAX_RANK, along, fold, legal};
use super::site::{Site, converted};
use crate::{ArgReduce, DType, Op, Reduce, Result, Tensor, Var};

/// The least float16 above 0.
const LEAST_HALF: f64 = 1.0 / (1 << 24) as f64;

impl Site<'_> {
    /// MIL's own `reduce_log_sum_exp` overflows, so the logarithms are decomposed.
    pub fn reduce(&mut self, op: &ops::Reduce) -> Result<Option<Var>> {
        let x = self.number(0)?;
        let kind = match op.kind {
            Reduction::Sum => Reduce::Sum,
            Reduction::Mean => Reduce::Mean,
            Reduction::Max => Reduce::Max,
            Reduction::Min => Reduce::Min,
            Reduction::Product => Reduce::Product,
            Reduction::L1 => Reduce::L1,
            Reduction::SumSquare => Reduce::SumSquare,
            Reduction::L2 if !self.widens(x) => Reduce::L2,
            _ => return Ok(None),
        };
        self.reduced(kind, x, &self.shape(0), &op.axes).map(Some)
    }

    pub fn reduced(
        &mut self,
        kind: Reduce,
        x: Var,
        shape: &[usize],
        axes: &[usize],
    ) -> Result<Var> {
        if shape.len() <= MAX_RANK && !axes.is_empty() {
            let mut axes = axes.to_vec();
            axes.sort_unstable();
            return self.b.reduce(kind, x, &axes, true);
        }
        let folded = fold((0..shape.len()).map(|axis| (shape[axis], axes.contains(&axis))));
        let places: Vec<_> = (0..folded.len()).filter(|&at| folded[at].1).collect();
        if folded.len() <= MAX_RANK && !places.is_empty() {
            let view: Vec<_> = folded.iter().map(|&(length, _)| length).collect();
            let x = self.b.reshape(x, &view)?;
            return self.b.reduce(kind, x, &places, true);
        }
        let rows = self.rows(x, shape, axes)?;
        self.b
            .reduce(kind, rows, &[self.b.ty(rows).rank() - 1], true)
    }

    /// `x` with `axes`, in the order given, joined into a new last axis.
    fn rows(&mut self, x: Var, shape: &[usize], axes: &[usize]) -> Result<Var> {
        let order = axes_last(shape.len(), axes);
        let x = self.transpose(x, shape, &order)?;
        let mut view: Vec<_> = order.iter().map(|&axis| shape[axis]).collect();
        let length = view.drain(shape.len() - axes.len()..).product();
        view.push(length);
        self.b.reshape(x, &legal(&view))
    }

    /// The first operand in a view that has `axis`, and that axis.
    fn first_along(&mut self, axis: usize) -> Result<(Var, usize)> {
        let (x, (view, axis)) = (self.number(0)?, along(&self.shape(0), axis));
        Ok((self.b.reshape(x, &view)?, axis))
    }

    pub fn arg_extreme(&mut self, op: ArgExtreme) -> Result<Var> {
        let kind = if op.greatest {
            ArgReduce::Max
        } else {
            ArgReduce::Min
        };
        let (x, axis) = self.first_along(op.axis)?;
        self.b.arg_reduce(kind, x, axis, true)
    }

    pub fn cumulative_sum(&mut self, op: CumulativeSum) -> Result<Var> {
        let (x, axis) = self.first_along(op.axis)?;
        self.b.cumsum(x, axis, op.exclusive, op.reversed)
    }

    pub fn softmax(&mut self, axis: usize) -> Result<Var> {
        let (x, axis) = self.first_along(axis)?;
        self.b.softmax(x, axis)
    }

    pub fn layer_norm(&mut self, op: &LayerNorm) -> Result<Var> {
        let axes = op.axes(self.shape(0).len());
        let length = axes.iter().map(|&axis| self.shape(0)[axis]).product();
        self.normalized(&axes, op.epsilon, &[length])
    }

    pub fn instance_norm(&mut self, op: InstanceNorm) -> Result<Var> {
        let axes = op.layout.axes();
        self.normalized(&axes[2..], op.epsilon, &[self.shape(0)[axes[1]], 1])
    }

    /// Normalizes over `axes`, which are first made the last axis, since `layer_norm` crashes on
    /// others. The optional scale and bias are viewed as `parameters` to broadcast to that.
    fn normalized(&mut self, axes: &[usize], epsilon: f64, parameters: &[usize]) -> Result<Var> {
        let (x, shape) = (self.widened(self.var(0))?, self.shape(0));
        let (rows, dtype) = (self.rows(x, &shape, axes)?, self.b.dtype(x));
        let mut affine = [None; 2];
        for (slot, parameter) in (1..).zip(&mut affine) {
            if let Some(given) = self.optional(slot) {
                let given = converted(self.b, given, dtype)?;
                *parameter = Some(self.b.reshape(given, parameters)?);
            }
        }
        // `layer_norm` takes only constants that run along its axis, and no bias alone.
        let data = |var: Option<Var>| self.b.value(var?).constant().cloned();
        let fits = |var: &Var| data(Some(*var)).is_some() && parameters.len() == 1;
        let is_fused = affine[0].is_some() && affine.iter().flatten().all(fits);
        let [gamma, beta] = affine.map(|var| data(var).filter(|_| is_fused));
        let is_lost = dtype == DType::F16 && epsilon > 0.0 && epsilon < LEAST_HALF;
        let mut y = self.b.push(Op::LayerNorm {
            x: rows,
            axes: vec![-1],
            gamma,
            beta,
            epsilon: Tensor::scalar(dtype, if is_lost { LEAST_HALF } else { epsilon }),
        })?;
        if !is_fused {
            y = affine[0].map_or(Ok(y), |scale| self.b.mul(y, scale))?;
            y = affine[1].map_or(Ok(y), |bias| self.b.add(y, bias))?;
        }
        let order = Transpose(axes_last(shape.len(), axes));
        let moved: Vec<_> = order.0.iter().map(|&axis| shape[axis]).collect();
        self.transpose(y, &moved, &order.inverse().0)
    }
}

fn axes_last(rank: usize, axes: &[usize]) -> Vec<usize> {
    let others = (0..rank).filter(|axis| !axes.contains(axis));
    others.chain(axes.iter().copied()).collect()
}
