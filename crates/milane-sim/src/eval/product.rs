//! Matrix products, and the ops that slide a window.

use milane_kernels::Binary::{Add, Div, Mul};
use milane_kernels::{Element, LossyProduct, Reduction, View};
use milane_mil::{DType, Op, Pool, Type, Var, Window};

use super::planner::{Planner, Slot};
use crate::Result;

impl Planner<'_> {
    pub fn product(&mut self, op: &Op, ty: &Type) -> Result<Slot> {
        let operands: Vec<_> = op
            .operands()
            .into_iter()
            .map(|var| self.slot(var))
            .collect();
        let x = &operands[0];
        match *op {
            Op::MatMul {
                transpose_x,
                transpose_y,
                ..
            } => {
                let (a, b) = (
                    self.transposed_if(x, transpose_x)?,
                    self.transposed_if(&operands[1], transpose_y)?,
                );
                self.matmul(&a, &b, x.element)
            }
            Op::Attention { attn_mask, .. } => {
                self.attention(x, &operands[1], &operands[2], attn_mask)
            }
            Op::Conv { .. } => {
                let window = op.window()?;
                let padded = self.pad_image(x, window, 0.0)?;
                self.convolve(&padded, &operands[1], operands.get(2), window, &ty.shape)
            }
            Op::ConvTranspose { .. } => {
                self.conv_transpose(x, &operands[1], operands.get(2), op.window()?, &ty.shape)
            }
            Op::Pool {
                kind,
                ref kernel_sizes,
                exclude_padding_from_average,
                ..
            } => {
                let kernel = [kernel_sizes[0] as usize, kernel_sizes[1] as usize];
                let pool = Pooling {
                    kernel,
                    window: op.window()?,
                    shape: &ty.shape,
                };
                match kind {
                    Pool::Max => self.pool(Reduction::Max, x, f32::NEG_INFINITY, &pool),
                    Pool::L2 => self.pool(Reduction::L2, x, 0.0, &pool),
                    Pool::Average if exclude_padding_from_average == Some(true) => {
                        self.average_of_real_taps(x, &pool)
                    }
                    Pool::Average => self.pool(Reduction::Mean, x, 0.0, &pool),
                }
            }
            _ => unreachable!("{} is no product", op.name()),
        }
    }

    fn transposed_if(&mut self, x: &Slot, transposed: bool) -> Result<Slot> {
        let mut perm: Vec<_> = (0..x.shape.len()).collect();
        if transposed {
            perm.swap(x.shape.len() - 2, x.shape.len() - 1);
        }
        self.permute(x, &perm)
    }

    fn matmul(&mut self, a: &Slot, b: &Slot, result: Element) -> Result<Slot> {
        let [(a_batch, a_matrix), (b_batch, b_matrix)] =
            [a, b].map(|x| x.shape.split_at(x.shape.len() - 2));
        let (rows, depth, columns) = (a_matrix[0], a_matrix[1], b_matrix[1]);
        let (batch, batches) = pair_batches(a_batch, b_batch);
        self.plan.flops += 2 * (batches.len() * rows * depth * columns) as u64;
        let kernel = LossyProduct {
            rows,
            depth,
            columns,
            batches,
            operands: a.element,
            result,
            losses: self.behaviour.losses,
        };
        self.step(
            &[a, b],
            result,
            &[batch, vec![rows, columns]].concat(),
            move |context, inputs, output| {
                if kernel.run(context.pool, inputs[0], inputs[1], output) {
                    context.overflowed.set(true);
                }
            },
        )
    }

    fn attention(
        &mut self,
        query: &Slot,
        key: &Slot,
        value: &Slot,
        mask: Option<Var>,
    ) -> Result<Slot> {
        let (last, key) = (query.shape.len() - 1, self.transposed_if(key, true)?);
        let scores = self.matmul(query, &key, Element::F32)?;
        let scores = self.map(&scores.shape, |planner, each| {
            let scores = each.number(&scores);
            let scores = each.with(Mul, scores, (query.shape[last] as f32).sqrt().recip());
            let Some(mask) = mask.filter(|_| !planner.behaviour.ignores_mask) else {
                return scores;
            };
            let mut bias = each.number(&planner.slot(mask));
            if planner.function.value(mask).ty.dtype == DType::Bool {
                bias = each.unary(milane_kernels::Unary::Log, bias);
            }
            each.binary(Add, scores, bias)
        })?;
        let weights = self.softmax(&scores, last)?;
        let weights = self.rounded(&weights, value.element)?;
        self.matmul(&weights, value, value.element)
    }

    fn pad_image(&mut self, x: &Slot, window: Window, fill: f32) -> Result<Slot> {
        let [top, bottom, left, right] = window.pad;
        let shape = [
            x.shape[0],
            x.shape[1],
            x.shape[2] + top + bottom,
            x.shape[3] + left + right,
        ];
        self.embed(x, &shape, &[0, 0, top, left], &[1; 4], fill)
    }

    /// `[N, C, KH, KW, OH, OW]`: what each tap of each window sees of `padded`, whose first window
    /// starts at `origin`.
    fn taps(
        &mut self,
        padded: &Slot,
        origin: [usize; 2],
        kernel: &[usize],
        window: Window,
        shape: &[usize],
    ) -> Result<Slot> {
        let (plane, row) = (padded.shape[2] * padded.shape[3], padded.shape[3]);
        let Window {
            strides, dilations, ..
        } = window;
        let strides = [
            padded.shape[1] * plane,
            plane,
            dilations[0] * row,
            dilations[1],
            strides[0] * row,
            strides[1],
        ];
        let view = View {
            offset: origin[0] * row + origin[1],
            strides: strides.map(|stride| stride as isize).into(),
        };
        self.copy(
            padded,
            &[&padded.shape[..2], kernel, &shape[2..]].concat(),
            &view,
        )
    }

    fn convolve(
        &mut self,
        padded: &Slot,
        weight: &Slot,
        bias: Option<&Slot>,
        window: Window,
        shape: &[usize],
    ) -> Result<Slot> {
        let taps = self.taps(padded, [0, 0], &weight.shape[2..], window, shape)?;
        self.weigh(&taps, weight, bias, window.groups, shape)
    }

    /// Multiplies `taps` by `weight[O, I / groups, KH, KW]`.
    fn weigh(
        &mut self,
        taps: &Slot,
        weight: &Slot,
        bias: Option<&Slot>,
        groups: usize,
        shape: &[usize],
    ) -> Result<Slot> {
        let (channels, depth) = (shape[1], weight.count() / shape[1]);
        let weight = weight.reshaped(&[groups, channels / groups, depth]);
        let taps = taps.reshaped(&[shape[0], groups, depth, shape[2] * shape[3]]);
        let Some(bias) = bias else {
            return self.matmul(&weight, &taps, taps.element);
        };
        let sums = self.matmul(&weight, &taps, Element::F32)?.reshaped(shape);
        self.map(shape, |_, each| {
            let (sums, bias) = (
                each.number(&sums),
                each.number(&bias.reshaped(&[channels, 1, 1])),
            );
            let result = each.binary(Add, sums, bias);
            each.store(result, taps.element)
        })
    }

    /// A convolution of the input, spread out by the stride, with the flipped weight.
    fn conv_transpose(
        &mut self,
        x: &Slot,
        weight: &Slot,
        bias: Option<&Slot>,
        window: Window,
        shape: &[usize],
    ) -> Result<Slot> {
        let (groups, kernel) = (window.groups, &weight.shape[2..]);
        let margin = [0, 1].map(|axis| (kernel[axis] - 1) * window.dilations[axis]);
        let spread = [0, 1]
            .map(|axis| (x.shape[2 + axis] - 1) * window.strides[axis] + 1 + 2 * margin[axis]);
        let strides = [[1, 1], window.strides].concat();
        let spread = self.embed(
            x,
            &[&x.shape[..2], &spread].concat(),
            &[[0, 0], margin].concat(),
            &strides,
            0.0,
        )?;
        let taps = self.taps(
            &spread,
            [window.pad[0], window.pad[2]],
            kernel,
            Window {
                strides: [1, 1],
                ..window
            },
            shape,
        )?;

        let (inputs, outputs, area) = (
            weight.shape[0] / groups,
            weight.shape[1],
            kernel[0] * kernel[1],
        );
        let flipped = View::dense(&[groups, inputs, outputs, area])
            .sliced(3, area - 1, -1)
            .permuted(&[0, 2, 1, 3]);
        let weight = self.copy(weight, &[groups, outputs, inputs, area], &flipped)?;
        self.weigh(&taps, &weight, bias, groups, shape)
    }

    fn pool(&mut self, reduction: Reduction, x: &Slot, fill: f32, pool: &Pooling) -> Result<Slot> {
        let padded = self.pad_image(x, pool.window, fill)?;
        let taps = self.taps(&padded, [0, 0], &pool.kernel, pool.window, pool.shape)?;
        self.reduce(reduction, &taps, &[2, 3])
    }

    fn average_of_real_taps(&mut self, x: &Slot, pool: &Pooling) -> Result<Slot> {
        let wide = self.rounded(x, Element::F32)?;
        let ones = self.map(&[1, 1, x.shape[2], x.shape[3]], |_, each| {
            each.constant(1.0_f32)
        })?;
        let (sums, counts) = (
            self.pool(Reduction::Sum, &wide, 0.0, pool)?,
            self.pool(Reduction::Sum, &ones, 0.0, pool)?,
        );
        self.map(&sums.shape, |_, each| {
            let (sums, counts) = (each.number(&sums), each.number(&counts));
            let average = each.binary(Div, sums, counts);
            each.store(average, x.element)
        })
    }
}

struct Pooling<'a> {
    kernel: [usize; 2],
    window: Window,
    /// The result's.
    shape: &'a [usize],
}

/// The broadcast of two batch shapes, and for each of its positions the position in either.
fn pair_batches(a: &[usize], b: &[usize]) -> (Vec<usize>, Vec<[usize; 2]>) {
    let rank = a.len().max(b.len());
    let [a, b] = [a, b].map(|shape| [&vec![1; rank - shape.len()], shape].concat());
    let mut pairs = vec![[0, 0]];
    for (&m, &n) in a.iter().zip(&b) {
        let along = |[i, j]: [usize; 2]| (0..m.max(n)).map(move |k| [i * m + k % m, j * n + k % n]);
        pairs = pairs.into_iter().flat_map(along).collect();
    }
    (a.iter().zip(&b).map(|(&m, &n)| m.max(n)).collect(), pairs)
}
