//! Attention and its gradient.

use milane_graph::{Node, Value, ops};
use milane_kernels::attention::{Attention, Bias, Heads, Mask, Saved, Shape};
use milane_kernels::matmul::Precision;
use milane_kernels::{Element, View};

use crate::plan::{Operand, Planner, Strided, Typed};

/// Where a tensor of rank 4 lies whose last axis is contiguous.
#[derive(Clone, Copy, Default)]
struct Rows {
    offset: usize,
    strides: [usize; 3],
}

impl Rows {
    fn of(strided: &Strided, shape: &[usize]) -> Option<Self> {
        let stride = |axis: usize| match shape[axis] {
            1 => Some(0),
            _ => usize::try_from(strided.view.strides[axis]).ok(),
        };
        let strides = [stride(0)?, stride(1)?, stride(2)?];
        (shape[3] == 1 || stride(3)? == 1).then_some(Self {
            offset: strided.view.offset,
            strides,
        })
    }

    /// `strided`, which has `shape`, where it lies if that suits, or else a row-major copy.
    fn read(plan: &mut Planner<'_>, strided: Strided, shape: &[usize]) -> (Typed, Self) {
        let element = strided.element;
        let strided = match Self::of(&strided, shape) {
            Some(_) => strided,
            None => Strided::dense(
                plan.arrange(strided, shape.to_vec(), &View::dense(shape)),
                element,
                shape,
            ),
        };
        let rows = Self::of(&strided, shape).expect("row-major order suits");
        (
            Typed {
                slot: strided.slot,
                element,
            },
            rows,
        )
    }

    fn read_value(plan: &mut Planner<'_>, value: Value) -> (Typed, Self) {
        let (strided, shape) = (plan.view(value), plan.shape(value));
        Self::read(plan, strided, &shape)
    }

    /// A bias in f32, repeated along `keys` if it must be, and along the other axes by strides of 0.
    fn read_bias(plan: &mut Planner<'_>, bias: Value, keys: usize) -> (Typed, Self) {
        let (mut strided, mut shape) = (plan.view(bias), plan.shape(bias));
        if strided.element != Element::F32 {
            strided = Strided::dense(plan.read_as(bias, Element::F32), Element::F32, &shape);
        }
        while shape.len() < 4 {
            shape.insert(0, 1);
            strided.view.strides.insert(0, 0);
        }
        if shape[3] != keys {
            (shape[3], strided.view.strides[3]) = (keys, 0);
        }
        Self::read(plan, strided, &shape)
    }

    fn heads(self, operand: Operand<'_>) -> Heads<'_> {
        let values = operand.floats();
        Heads {
            values: values.slice(self.offset..values.len()),
            strides: self.strides,
        }
    }
}

/// What the forward and the backward step both know about the six operands.
#[derive(Clone, Copy)]
struct Layout {
    options: ops::Attention,
    shape: Shape,
    precision: Precision,
    /// The queries, the keys, the values and the bias.
    rows: [Rows; 4],
}

impl Layout {
    /// Reads the node's operands from slot `first` on.
    fn read(
        plan: &mut Planner<'_>,
        node: &Node,
        first: usize,
        options: ops::Attention,
    ) -> ([Typed; 6], Self) {
        let (q, v) = (
            plan.shape(node.input(first)),
            plan.shape(node.input(first + 2)),
        );
        let shape = Shape {
            batch: q[0],
            tokens: q[1],
            keys: v[1],
            heads: q[2],
            kv_heads: v[2],
            width: q[3],
            value_width: v[3],
        };
        let [q, k, v] = [0, 1, 2].map(|slot| Rows::read_value(plan, node.input(first + slot)));
        let [positions, segments] =
            [3, 4].map(|slot| plan.read_typed_as(node.optional(first + slot), Element::I32));
        let bias = node.optional(first + 5);
        let bias = bias.map_or((Typed::NONE, Rows::default()), |bias| {
            Rows::read_bias(plan, bias, shape.keys)
        });
        let (precision, rows) = (plan.device.product_precision(), [q.1, k.1, v.1, bias.1]);
        (
            [q.0, k.0, v.0, positions, segments, bias.0],
            Self {
                options,
                shape,
                precision,
                rows,
            },
        )
    }

    fn kernel<'a>(&self, [q, k, v, positions, segments, bias]: [Operand<'a>; 6]) -> Attention<'a> {
        let Rows { offset, strides } = self.rows[3];
        let mask = Mask {
            causal: self.options.causal,
            positions: positions.present().map(Operand::values),
            segments: segments.present().map(Operand::values),
            bias: bias.present().map(|bias| Bias {
                values: &bias.values()[offset..],
                strides,
            }),
        };
        Attention {
            shape: self.shape,
            scale: self.options.scale as f32,
            precision: self.precision,
            q: self.rows[0].heads(q),
            k: self.rows[1].heads(k),
            v: self.rows[2].heads(v),
            mask,
        }
    }

    /// The operations of the forward products, where the mask's shape is known.
    fn flops(&self, has_positions: bool) -> usize {
        match (self.options.causal, has_positions) {
            (_, true) => 0,
            (true, _) => self.shape.work(),
            (false, _) => self.shape.work().saturating_mul(2),
        }
    }
}

pub(super) fn forward(plan: &mut Planner<'_>, node: &Node, options: ops::Attention) {
    let (reads, layout) = Layout::read(plan, node, 0, options);
    let writes = [
        plan.write_typed(node.output()),
        plan.write_f32_if_needed(node.outputs[1]),
    ];
    let work = plan.typed_step(reads, writes, move |pool, operands, [out, log_sums]| {
        layout
            .kernel(operands)
            .forward(pool, out, log_sums.into_f32());
    });
    work.flops = layout.flops(node.optional(3).is_some());
}

pub(super) fn backward(plan: &mut Planner<'_>, node: &Node, options: ops::Attention) {
    let ([q, k, v, positions, segments, bias], layout) = Layout::read(plan, node, 3, options);
    let [(dout, dout_rows), (out, out_rows)] =
        [0, 1].map(|slot| Rows::read_value(plan, node.input(slot)));
    let log_sums = plan.read_typed_as(node.input(2), Element::F32);
    let reads = [dout, out, log_sums, q, k, v, positions, segments, bias];
    let writes = [0, 1, 2].map(|index| plan.write_typed(node.outputs[index]));
    let work = plan.typed_step(
        reads,
        writes,
        move |pool, [dout, out, log_sums, operands @ ..], gradients| {
            let saved = Saved {
                dout: dout_rows.heads(dout),
                out: out_rows.heads(out),
                log_sums: log_sums.values(),
            };
            layout.kernel(operands).backward(pool, saved, gradients);
        },
    );
    work.flops = layout.flops(node.optional(6).is_some()) / 2 * 5;
}
