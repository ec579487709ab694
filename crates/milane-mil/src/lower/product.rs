//! Matrix products.

use milane_graph::ops::{Gemm, MatMul};

use super::shape::{MAX_RANK, broadcast_views};
use super::site::Site;
use crate::{Result, Var};

impl Site<'_> {
    pub fn matmul(&mut self, op: MatMul) -> Result<Var> {
        let (shapes, result) = ([self.shape(0), self.shape(1)], self.result());
        let batch_of = |shape: &Vec<usize>| shape[..shape.len() - 2].to_vec();
        let batch = batch_of(&result);
        let views = broadcast_views(&shapes.each_ref().map(batch_of), &batch, MAX_RANK - 2);
        let mut operands = [self.var(0), self.var(1)];
        for (slot, (x, shape)) in operands.iter_mut().zip(&shapes).enumerate() {
            let matrix = &shape[shape.len() - 2..];
            let outer = match &views {
                Some(views) => views[slot].clone(),
                None => {
                    *x = self.expand(*x, shape, &[&batch, matrix].concat())?;
                    vec![batch.iter().product()]
                }
            };
            *x = self.b.reshape(*x, &[&outer, matrix].concat())?;
        }
        self.b
            .matmul(operands[0], operands[1], op.transpose_a, op.transpose_b)
    }

    pub fn gemm(&mut self, op: Gemm) -> Result<Var> {
        let product = self
            .b
            .matmul(self.var(0), self.var(1), op.transpose_a, op.transpose_b)?;
        let product = self.scaled(product, op.alpha)?;
        let Some(addend) = self.optional(2) else {
            return Ok(product);
        };
        let addend = self.scaled(addend, op.beta)?;
        self.b.add(product, addend)
    }

    fn scaled(&mut self, x: Var, factor: f64) -> Result<Var> {
        if factor == 1.0 {
            Ok(x)
        } else {
            self.b.mul(x, factor)
        }
    }
}
