//! Ops that move elements.

use bytemuck::cast_slice;
use milane_kernels::Binary::Mul;
use milane_kernels::{
    Along, Element, ElementIndex, Scatter, SliceIndex, StridedCopy, View, convert,
};
use milane_mil::{DType, Op, PadMode, ScatterMode, Tensor, Type, slice_range};

use super::Context;
use super::elementwise::scalar;
use super::planner::{Planner, Slot};
use crate::Result;

impl Planner<'_> {
    pub fn movement(&mut self, op: &Op, ty: &Type) -> Result<Slot> {
        let operands: Vec<_> = op
            .operands()
            .into_iter()
            .map(|var| self.slot(var))
            .collect();
        let (x, shape) = (&operands[0], &ty.shape[..]);
        let resolve = |axes: &[i32]| {
            axes.iter()
                .map(|&axis| x.axis(axis))
                .collect::<Result<Vec<_>>>()
        };
        match op {
            Op::Reshape { .. } => Ok(x.clone()),
            Op::Transpose { perm, .. } => self.permute(x, &resolve(perm)?),
            Op::SliceBySize { begin, .. } => self.slice(
                x,
                shape,
                begin.iter().map(|&first| (first as usize, 1)).collect(),
            ),
            Op::SliceByIndex {
                begin,
                begin_mask,
                stride,
                ..
            } => {
                let first = |i: usize| {
                    slice_range(x.shape[i], (!begin_mask[i]).then_some(begin[i]), None, 1).0
                };
                self.slice(
                    x,
                    shape,
                    (0..shape.len())
                        .map(|i| (first(i), stride[i] as isize))
                        .collect(),
                )
            }
            Op::Reverse { axes, .. } => {
                let view = resolve(axes)?.into_iter().fold(x.view(), |view, axis| {
                    view.sliced(axis, shape[axis] - 1, -1)
                });
                self.copy(x, shape, &view)
            }
            Op::Tile { reps, .. } => {
                let split: Vec<_> = reps
                    .iter()
                    .zip(&x.shape)
                    .flat_map(|(&count, &extent)| [count as usize, extent])
                    .collect();
                let strides = x
                    .view()
                    .strides
                    .into_iter()
                    .flat_map(|stride| [0, stride])
                    .collect();
                self.copy(x, &split, &View { offset: 0, strides })
            }
            Op::Concat { axis, .. } => self.concat(&operands, x.axis(*axis)?, shape),
            Op::Pad {
                pad,
                mode,
                constant_val,
                ..
            } => {
                let mut before = vec![0; shape.len() - pad.len() / 2];
                before.extend(pad.iter().step_by(2).map(|&count| count as usize));
                match mode {
                    PadMode::Constant => self.embed(
                        x,
                        shape,
                        &before,
                        &vec![1; shape.len()],
                        scalar(constant_val),
                    ),
                    _ => self.extend_edges(x, shape, &before, *mode),
                }
            }
            Op::Gather { axis, .. } => self.gather(x, &operands[1], x.axis(*axis)?),
            Op::GatherAlongAxis { axis, .. } => {
                let index = element_index(x, &operands[1], x.axis(*axis)?);
                self.step(
                    &[x, &operands[1]],
                    x.element,
                    shape,
                    move |context, inputs, output| {
                        check_indices(
                            context,
                            inputs[1],
                            index.table.outer * index.count * index.table.inner,
                            index.table.len,
                        );
                        index.gather(context.pool, inputs[0], inputs[1], output);
                    },
                )
            }
            Op::ScatterAlongAxis { axis, mode, .. } => {
                self.scatter(x, &operands[1], &operands[2], x.axis(*axis)?, *mode)
            }
            _ => unreachable!("{} moves no elements", op.name()),
        }
    }

    /// `steps` holds each axis's first index and stride.
    fn slice(&mut self, x: &Slot, shape: &[usize], steps: Vec<(usize, isize)>) -> Result<Slot> {
        let view = steps
            .iter()
            .enumerate()
            .fold(x.view(), |view, (axis, &(first, stride))| {
                view.sliced(axis, first, stride)
            });
        let (slice, column) = (
            self.copy(x, shape, &view)?,
            steps.last().map_or(0, |step| step.0),
        );
        if column == 0 || x.element != Element::F16 || !self.behaviour.offset_slices_overflow {
            return Ok(slice);
        }
        let drift = if self.behaviour.odd_slices_drift && column % 2 == 1 {
            0.98
        } else {
            1.0
        };
        // The published limit, 4094, is the largest fp16 value over 16.
        self.map(shape, |_, each| {
            let x = each.number(&slice);
            let raised = each.with(Mul, x, 16.0);
            let raised = each.cast(raised, Element::F16);
            let raised = each.cast(raised, Element::F32);
            let x = each.with(Mul, raised, drift / 16.0);
            each.cast(x, Element::F16)
        })
    }

    fn concat(&mut self, parts: &[Slot], axis: usize, shape: &[usize]) -> Result<Slot> {
        let (element, mut start) = (parts[0].element, 0);
        let mut copies = Vec::new();
        for part in parts {
            let place = View::dense(shape).sliced(axis, start, 1);
            copies.push(StridedCopy::new(
                element.bytes(1),
                &part.shape,
                &part.view(),
                &place,
            ));
            start += part.shape[axis];
        }
        self.step(
            &parts.iter().collect::<Vec<_>>(),
            element,
            shape,
            move |context, inputs, output| {
                copies
                    .iter()
                    .zip(inputs)
                    .for_each(|(copy, input)| copy.run(context.pool, input, output));
            },
        )
    }

    /// A tensor of `shape` full of `fill`, with `x` placed from `first` at intervals of `strides`.
    pub fn embed(
        &mut self,
        x: &Slot,
        shape: &[usize],
        first: &[usize],
        strides: &[usize],
        fill: f32,
    ) -> Result<Slot> {
        if x.shape == shape {
            return Ok(x.clone());
        }
        let width = x.element.bytes(1);
        let place = (0..shape.len()).fold(View::dense(shape), |view, axis| {
            view.sliced(axis, first[axis], strides[axis] as isize)
        });
        let (flood, copy) = (
            StridedCopy::gather(width, shape, &View::broadcast(&[], shape)),
            StridedCopy::new(width, &x.shape, &x.view(), &place),
        );
        let mut value = [0; 4];
        convert(1, Element::F32, &fill.to_ne_bytes(), x.element, &mut value);
        self.step(&[x], x.element, shape, move |context, inputs, output| {
            flood.run(context.pool, &value, output);
            copy.run(context.pool, inputs[0], output);
        })
    }

    fn extend_edges(
        &mut self,
        x: &Slot,
        shape: &[usize],
        before: &[usize],
        mode: PadMode,
    ) -> Result<Slot> {
        let mut result = x.clone();
        for axis in (0..shape.len()).filter(|&axis| shape[axis] != x.shape[axis]) {
            let last = x.shape[axis] as f64 - 1.0;
            let sources = (0..shape[axis])
                .map(|index| index as f64 - before[axis] as f64)
                .map(|index| match mode {
                    PadMode::Reflect => last - (last - index.abs()).abs(),
                    _ => index.clamp(0.0, last),
                });
            let sources = Tensor::from_values(Type::new(DType::I32, [shape[axis]]), sources);
            let sources = self.constant(&sources.map_err(|error| error.to_string())?)?;
            result = self.gather(&result, &sources, axis)?;
        }
        Ok(result)
    }

    fn gather(&mut self, x: &Slot, indices: &Slot, axis: usize) -> Result<Slot> {
        let (Along { outer, len, inner }, count) = (Along::new(&x.shape, axis), indices.count());
        let index = SliceIndex {
            element: x.element,
            index: Element::I32,
            outer,
            sizes: vec![len],
            inner,
            count,
        };
        let mut shape = x.shape.clone();
        shape[axis] = count;
        self.step(
            &[x, indices],
            x.element,
            &shape,
            move |context, inputs, output| {
                check_indices(context, inputs[1], count, len);
                index.gather(context.pool, inputs[0], inputs[1], output);
            },
        )
    }

    fn scatter(
        &mut self,
        data: &Slot,
        indices: &Slot,
        updates: &Slot,
        axis: usize,
        mode: ScatterMode,
    ) -> Result<Slot> {
        let (how, element) = match mode {
            ScatterMode::Update => (Scatter::Set, data.element),
            ScatterMode::Add => (Scatter::Add, Element::F32),
        };
        let (table, updates) = (
            self.rounded(data, element)?,
            self.rounded(updates, element)?,
        );
        let (index, count) = (element_index(&table, indices, axis), indices.count());
        let result = self.step(
            &[&table, indices, &updates],
            element,
            &data.shape,
            move |context, inputs, output| {
                check_indices(context, inputs[1], count, index.table.len);
                output.copy_from_slice(&inputs[0][..output.len()]);
                index.scatter(context.pool, how, inputs[2], inputs[1], output);
            },
        )?;
        self.rounded(&result, data.element)
    }
}

fn element_index(table: &Slot, indices: &Slot, axis: usize) -> ElementIndex {
    ElementIndex {
        element: table.element,
        index: Element::I32,
        table: Along::new(&table.shape, axis),
        count: indices.shape[axis],
    }
}

fn check_indices(context: &Context, indices: &[u8], count: usize, len: usize) {
    if cast_slice::<u8, u32>(&indices[..4 * count])
        .iter()
        .any(|&index| index as usize >= len)
    {
        context.index_escaped.set(true);
    }
}
