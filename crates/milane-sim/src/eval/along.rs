//! Ops along axes: reductions, scans and normalizations.

use bytemuck::cast_slice_mut;
use milane_kernels::Binary::{Add, Div, Mul, Sub};
use milane_kernels::{
    Along, ArgExtreme, CumulativeSum, Element, Pool, Reduce, Reduction, Unary, convert, softmax,
    with_scratch,
};
use milane_mil::{self as mil, ArgReduce, Op, Tensor};

use super::elementwise::scalar;
use super::planner::{Planner, Slot};
use crate::Result;

/// Elements that a softmax widens at a time, so that they stay in the cache.
const SOFTMAX_BLOCK: usize = 16 << 10;

impl Planner<'_> {
    pub fn along(&mut self, op: &Op) -> Result<Slot> {
        let given = self.slot(op.operands()[0]);
        let x = if given.element.is_float() {
            given.clone()
        } else {
            self.rounded(&given, Element::F32)?
        };
        let resolve = |axes: &[i32]| {
            axes.iter()
                .map(|&axis| x.axis(axis))
                .collect::<Result<Vec<_>>>()
        };
        let result = match *op {
            Op::Reduce { kind, ref axes, .. } => {
                self.reduce(reduction(kind), &x, &resolve(axes)?)?
            }
            Op::ArgReduce { kind, axis, .. } => return self.arg_reduce(kind, &x, x.axis(axis)?),
            Op::Softmax { axis, .. } => self.softmax(&x, x.axis(axis)?)?,
            Op::CumSum {
                axis,
                exclusive,
                reverse,
                ..
            } => {
                let along = Along::new(&x.shape, x.axis(axis)?);
                let sums = CumulativeSum {
                    element: x.element,
                    along,
                    exclusive,
                    reversed: reverse,
                };
                self.step(
                    &[&x],
                    x.element,
                    &x.shape,
                    move |context, inputs, output| sums.run(context.pool, inputs[0], output),
                )?
            }
            Op::LayerNorm {
                ref axes,
                ref gamma,
                ref beta,
                ref epsilon,
                ..
            } => {
                return self.layer_norm(&x, &resolve(axes)?, [gamma, beta], scalar(epsilon));
            }
            _ => unreachable!("{} runs along no axis", op.name()),
        };
        self.rounded(&result, given.element)
    }

    /// Keeps the reduced axes.
    pub fn reduce(&mut self, reduction: Reduction, x: &Slot, axes: &[usize]) -> Result<Slot> {
        let kernel = Reduce::new(reduction, x.element, &x.shape, axes);
        let mut shape = x.shape.clone();
        axes.iter().for_each(|&axis| shape[axis] = 1);
        self.step(&[x], x.element, &shape, move |context, inputs, output| {
            kernel.run(context.pool, inputs[0], output)
        })
    }

    fn arg_reduce(&mut self, kind: ArgReduce, x: &Slot, axis: usize) -> Result<Slot> {
        let extreme = if kind == ArgReduce::Max {
            Reduction::Max
        } else {
            Reduction::Min
        };
        let along = Along::new(&x.shape, axis);
        let kernel = ArgExtreme::new(extreme, x.element, along, Element::I32);
        self.step(
            &[x],
            Element::I32,
            &[along.outer, along.inner],
            move |context, inputs, output| {
                kernel.run(context.pool, inputs[0], output);
            },
        )
    }

    pub fn softmax(&mut self, x: &Slot, axis: usize) -> Result<Slot> {
        let (along, element) = (Along::new(&x.shape, axis), x.element);
        let plane = along.len * along.inner;
        let block = element.bytes((SOFTMAX_BLOCK / plane).max(1) * plane);
        self.step(&[x], element, &x.shape, move |context, inputs, output| {
            context.pool.for_chunks(output, block, |start, chunk| {
                for (source, target) in inputs[0][start..]
                    .chunks(block)
                    .zip(chunk.chunks_mut(block))
                {
                    let count = target.len() / element.bytes(1);
                    with_scratch(2 * count, |scratch: &mut [f32]| {
                        let (before, after) = scratch.split_at_mut(count);
                        convert(count, element, source, Element::F32, cast_slice_mut(before));
                        softmax(
                            Pool::serial(),
                            Along {
                                outer: count / plane,
                                ..along
                            },
                            before,
                            after,
                        );
                        convert(count, Element::F32, cast_slice_mut(after), element, target);
                    });
                }
            });
        })
    }

    fn layer_norm(
        &mut self,
        x: &Slot,
        axes: &[usize],
        affine: [&Option<Tensor>; 2],
        epsilon: f32,
    ) -> Result<Slot> {
        let wide = self.rounded(x, Element::F32)?;
        let mean = self.reduce(Reduction::Mean, &wide, axes)?;
        let centred = self.map(&x.shape, |_, each| {
            let (x, mean) = (each.number(&wide), each.number(&mean));
            each.binary(Sub, x, mean)
        })?;
        let squares = self.reduce(Reduction::SumSquare, &centred, axes)?;
        let variance = Unary::Linear {
            alpha: squares.count() as f32 / x.count() as f32,
            beta: epsilon,
        };

        let spread: Vec<_> = x
            .shape
            .iter()
            .zip(&mean.shape)
            .map(|(all, kept)| all / kept)
            .collect();
        let mut steps = Vec::new();
        for (op, tensor) in [Mul, Add].into_iter().zip(affine) {
            if let Some(tensor) = tensor {
                steps.push((op, self.constant(tensor)?.reshaped(&spread)));
            }
        }
        self.map(&x.shape, |_, each| {
            let (centred, squares) = (each.number(&centred), each.number(&squares));
            let variance = each.unary(variance, squares);
            let deviation = each.unary(Unary::Sqrt, variance);
            let mut result = each.binary(Div, centred, deviation);
            for (op, operand) in &steps {
                let operand = each.number(operand);
                result = each.binary(*op, result, operand);
            }
            each.store(result, x.element)
        })
    }
}

fn reduction(kind: mil::Reduce) -> Reduction {
    match kind {
        mil::Reduce::Sum => Reduction::Sum,
        mil::Reduce::Mean => Reduction::Mean,
        mil::Reduce::Max => Reduction::Max,
        mil::Reduce::Min => Reduction::Min,
        mil::Reduce::Product => Reduction::Product,
        mil::Reduce::L1 => Reduction::L1,
        mil::Reduce::L2 => Reduction::L2,
        mil::Reduce::SumSquare => Reduction::SumSquare,
    }
}
