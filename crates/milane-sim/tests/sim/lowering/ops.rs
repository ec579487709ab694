//! Each op family at random: ranks up to 8, scalars, empty tensors, constants and 8-bit integers.

use milane_graph::ops::*;
use milane_graph::{DataType, Dim, Operand, Result, Type};

use super::{Case, array, check_cases};

trait Then<'b> {
    /// Any op, with this operand first.
    fn then<const N: usize>(self, op: impl Into<Op>, rest: [Operand<'b>; N])
    -> Result<Operand<'b>>;
}

impl<'b> Then<'b> for Operand<'b> {
    fn then<const N: usize>(self, op: impl Into<Op>, rest: [Self; N]) -> Result<Self> {
        self.builder().apply(op, [self].into_iter().chain(rest))
    }
}

fn dims(lengths: &[usize]) -> Vec<Dim> {
    lengths.iter().map(Dim::from).collect()
}

#[test]
fn unary_ops() {
    use Unary::*;
    let (alpha, beta) = (0.3, 0.6);
    let ops = [
        Abs,
        Ceil,
        Cos,
        Erf,
        Exp,
        Floor,
        Identity,
        Log,
        Neg,
        Reciprocal,
        RoundEven,
        Sign,
        Sin,
        Sqrt,
        Tan,
        Gelu,
        HardSwish,
        Relu,
        Sigmoid,
        Softplus,
        Softsign,
        Tanh,
        Silu,
        Elu { alpha },
        LeakyRelu { alpha },
        HardSigmoid { alpha, beta },
        Linear { alpha, beta },
        IsNan,
        IsInfinite,
    ];
    check_cases(200, |c| c.floats(&c.shape(0))?.then(c.pick(&ops), []));
    check_cases(20, |c| {
        c.tensor(DataType::I8, &c.shape(0))?
            .then(c.pick(&[Abs, Neg, Relu, Sign]), [])
    });
    check_cases(10, |c| c.tensor(DataType::U8, &c.shape(0))?.logical_not());
}

#[test]
fn clamps_and_casts() {
    let bounds = [
        f64::NEG_INFINITY,
        -1.0,
        0.5,
        0.5,
        100.0,
        f64::INFINITY,
        f64::NAN,
    ];
    check_cases(60, |c| {
        c.tensor(c.number_type(), &c.shape(0))?
            .clamp(c.pick(&bounds), c.pick(&bounds))
    });
    use DataType::*;
    check_cases(60, |c| {
        c.tensor(c.number_type(), &c.shape(0))?
            .cast(c.pick(&[F32, F16, I32, I8, U8]))
    });
}

#[test]
fn binary_ops_and_where_broadcast_in_any_rank() {
    use Binary::*;
    let ops = [
        Add,
        Sub,
        Mul,
        Div,
        Max,
        Min,
        Prelu,
        Equal,
        NotEqual,
        Greater,
        GreaterOrEqual,
        Lesser,
        LesserOrEqual,
        LogicalAnd,
        LogicalOr,
        LogicalXor,
    ];
    check_cases(250, |c| {
        let (shape, dtype) = (c.shape(0), c.number_type());
        c.tensor(dtype, &c.within(&shape))?
            .then(c.pick(&ops), [c.tensor(dtype, &c.within(&shape))?])
    });
    check_cases(10, |c| {
        c.floats(&[4, 3])?
            .pow(c.drawn(c.float, &[3], |unit| (unit * 3.0).round())?)
    });
    check_cases(60, |c| {
        let (shape, dtype) = (c.shape(0), c.number_type());
        let [a, b] = [(); 2].map(|()| c.tensor(dtype, &c.within(&shape)));
        c.tensor(DataType::U8, &c.within(&shape))?.select(a?, b?)
    });
}

#[test]
fn reductions_and_scans() {
    use Reduction::*;
    check_cases(250, |c| {
        let shape = c.shape(0);
        let kind = c.pick(&[
            L1, L2, LogSum, LogSumExp, Max, Mean, Min, Product, Sum, SumSquare,
        ]);
        let op = Reduce {
            kind,
            axes: c.some_axes(shape.len()),
            keep_dimensions: c.flip(),
        };
        let x = match kind {
            Max | Min if c.least > 0 => c.tensor(c.number_type(), &shape),
            _ => c.drawn(c.float, &shape, |unit| 1.0 + unit / 8.0),
        };
        x?.then(op, [])
    });
    check_cases(100, |c| {
        let shape = c.shape(1);
        let (x, axis) = (c.tensor(c.number_type(), &shape)?, c.below(shape.len()));
        match c.below(4) {
            0 => x.arg_max(axis, c.flip(), DataType::I64),
            1 => x.arg_min(axis, c.flip(), DataType::I32),
            2 => x.softmax(axis),
            _ => x.cumulative_sum(CumulativeSum {
                axis,
                exclusive: c.flip(),
                reversed: c.flip(),
            }),
        }
    });
}

#[test]
fn movements() {
    check_cases(400, |c| {
        let shape = c.shape(0);
        let (x, rank) = (c.tensor(c.number_type(), &shape)?, shape.len());
        let each = |draw: &dyn Fn(usize) -> usize| {
            shape.iter().map(|&length| draw(length)).collect::<Vec<_>>()
        };
        match c.below(6) {
            0 => x.transpose(c.order(rank)),
            1 => x.reverse(c.some_axes(rank)),
            2 => x.tile(each(&|_| c.pick(&[1, 1, 1, 2]))),
            3 => c.tensor(x.dtype(), &c.within(&shape))?.expand(&shape),
            4 => x.triangular(Triangular {
                upper: c.flip(),
                diagonal: c.pick(&[i32::MIN, -1, 0, 1, i32::MAX]),
            }),
            _ => {
                let starts = each(&|length| c.below(length.max(1)));
                let sizes = shape
                    .iter()
                    .zip(&starts)
                    .map(|(length, start)| length - start);
                x.slice_strided(&starts, sizes, each(&|_| 1 + c.below(2)))
            }
        }
    });
    check_cases(60, |c| {
        let (mut shape, dtype) = (c.shape(1), c.number_type());
        let axis = c.below(shape.len());
        let pieces = (0..1 + c.below(3)).map(|_| {
            shape[axis] = c.below(3);
            c.tensor(dtype, &shape)
        });
        c.builder.concat(pieces.collect::<Result<Vec<_>>>()?, axis)
    });
}

#[test]
fn padding_in_every_mode_and_rank() {
    check_cases(200, |c| {
        let shape = c.shape(0);
        let mode = c.pick(&[
            PadMode::Constant(7.5.into()),
            PadMode::Edge,
            PadMode::Reflection,
        ]);
        let (first, most) = (c.below(shape.len() + 1), c.pick(&[2, 2, 5]));
        let width = |axis: usize| match mode {
            _ if axis < first || axis > first + 2 => 0,
            PadMode::Reflection => c.below(shape[axis].max(1)),
            _ => c.below(most),
        };
        let [beginning, ending] =
            [(); 2].map(|()| (0..shape.len()).map(|axis| width(axis).into()).collect());
        c.tensor(c.number_type(), &shape)?.pad(Pad {
            beginning,
            ending,
            mode,
        })
    });
}

#[test]
fn gathers_clamp_their_indices() {
    check_cases(250, |c| {
        let shape = c.shape(1);
        let (x, axis) = (c.tensor(c.number_type(), &shape)?, c.below(shape.len()));
        let mut given: Vec<_> = (0..c.below(3)).map(|_| c.length()).collect();
        match c.below(3) {
            0 => x.gather(c.indices(&given)?, axis),
            1 => {
                given.push(c.below(shape.len() + 1));
                x.gather_nd(c.indices(&given)?)
            }
            _ => {
                given = shape;
                given[axis] = c.length();
                x.gather_elements(c.indices(&given)?, axis)
            }
        }
    });
}

#[test]
fn scatters_clamp_their_indices() {
    check_cases(200, |c| {
        let (shape, add) = (c.shape(1), c.flip());
        let dtype = if add { c.float } else { c.number_type() };
        // Which of two updates to one place wins is not defined.
        let count = if add { c.length() } else { 1 };
        let (x, axis) = (c.tensor(dtype, &shape)?, c.below(shape.len()));
        if c.flip() {
            let mut given = shape;
            given[axis] = count;
            return x.then(
                ScatterElements { axis, add },
                [c.indices(&given)?, c.tensor(dtype, &given)?],
            );
        }
        let depth = c.below(shape.len() + 1);
        let updates = c.tensor(dtype, &[&[count], &shape[depth..]].concat())?;
        x.then(ScatterNd { add }, [c.indices(&[count, depth])?, updates])
    });
}

#[test]
fn products() {
    check_cases(150, |c| {
        let (batch, [m, k, n]) = (c.shape(2), [(); 3].map(|()| c.length()));
        let (transpose_a, transpose_b, is_gemm) = (c.flip(), c.flip(), c.below(3) == 0);
        let operand = |rows, columns, transposed| {
            let batch = if is_gemm {
                Vec::new()
            } else {
                c.within(&batch[2..])
            };
            c.floats(
                &[
                    batch,
                    if transposed {
                        vec![columns, rows]
                    } else {
                        vec![rows, columns]
                    },
                ]
                .concat(),
            )
        };
        let (a, b) = (operand(m, k, transpose_a)?, operand(k, n, transpose_b)?);
        if !is_gemm {
            return a.then(
                MatMul {
                    transpose_a,
                    transpose_b,
                },
                [b],
            );
        }
        let options = Gemm {
            alpha: c.pick(&[1.0, 0.5]),
            beta: c.pick(&[1.0, -2.0]),
            transpose_a,
            transpose_b,
        };
        a.gemm(b, optional(c, &c.within(&[m, n]))?, options)
    });
}

fn optional<'c>(c: &'c Case, shape: &[usize]) -> Result<Option<Operand<'c>>> {
    c.flip().then(|| c.floats(shape)).transpose()
}

fn sliding(c: &Case) -> Sliding {
    Sliding {
        padding: [(); 4].map(|()| c.pick(&[0, 0, 1, 3])),
        strides: [(); 2].map(|()| c.pick(&[1, 2, 3])),
        dilations: [(); 2].map(|()| c.pick(&[1, 1, 1, 2])),
    }
}

/// A shape in which axis `axes[i]` has `lengths[i]`.
fn arranged(axes: [usize; 4], lengths: [usize; 4]) -> Vec<usize> {
    Transpose(axes.into())
        .inverse()
        .0
        .iter()
        .map(|&at| lengths[at])
        .collect()
}

fn image(c: &Case, dtype: DataType, channels: usize) -> Result<(Operand<'_>, ImageLayout)> {
    let layout = c.pick(&[ImageLayout::Nchw, ImageLayout::Nhwc]);
    let lengths = [
        c.length(),
        channels,
        c.pick(&[c.least, 4, 5, 6]),
        3 + c.below(4),
    ];
    Ok((c.tensor(dtype, &arranged(layout.axes(), lengths))?, layout))
}

#[test]
fn convolutions() {
    use FilterLayout::*;
    check_cases(250, |c| {
        let [groups, inputs, outputs, rows, columns] =
            [2, 2, 2, 3, 3].map(|most| 1 + c.below(most));
        let ((x, input_layout), sliding) = (image(c, c.float, groups * inputs)?, sliding(c));
        let filter_layout = c.pick(&[Oihw, Hwio, Ohwi, Ihwo, Iohw, Hwoi]);
        let filter = |outputs, inputs| {
            c.floats(&arranged(
                filter_layout.axes(),
                [outputs, inputs, rows, columns],
            ))
        };
        let bias = optional(c, &[groups * outputs])?;
        if c.flip() {
            return x.conv2d(
                filter(groups * outputs, inputs)?,
                bias,
                Conv2d {
                    sliding,
                    groups,
                    input_layout,
                    filter_layout,
                },
            );
        }
        let output_padding = sliding.strides.map(|stride| c.below(stride));
        let options = ConvTranspose2d {
            sliding,
            output_padding,
            output_sizes: None,
            groups,
            input_layout,
            filter_layout,
        };
        x.conv_transpose2d(filter(outputs, groups * inputs)?, bias, options)
    });
}

#[test]
fn pools_dilate_round_up_and_follow_a_pad() {
    check_cases(250, |c| {
        let kind = c.pick(&[Pooling::Average, Pooling::L2, Pooling::Max]);
        let (mut x, layout) = image(
            c,
            if kind == Pooling::Max {
                c.number_type()
            } else {
                c.float
            },
            2,
        )?;
        if c.below(4) == 0 {
            let (border, mode) = (dims(&[0, 1, 1, 1]), PadMode::Constant(9.into()));
            x = x.pad(Pad {
                beginning: border.clone(),
                ending: border,
                mode,
            })?;
        }
        let options = PoolOptions {
            window: (c.below(5) > 0).then(|| [(); 2].map(|()| 1 + c.below(4))),
            sliding: if c.below(4) == 0 {
                Sliding::default()
            } else {
                sliding(c)
            },
            layout,
            rounding: c.pick(&[Rounding::Floor, Rounding::Ceil]),
            output_sizes: None,
        };
        x.then(Pool2d { kind, options }, [])
    });
}

#[test]
fn resampling_along_any_two_axes() {
    check_cases(60, |c| {
        let (mode, axes) = (
            c.pick(&[Interpolation::NearestNeighbor, Interpolation::Linear]),
            c.order(4),
        );
        let scales = [(); 2].map(|()| c.pick(&[0.5, 1.0, 1.5, 2.0]));
        c.floats(&[2, 3, 4, 5])?.resample2d(Resample2d {
            mode,
            scales,
            sizes: None,
            axes: [axes[0], axes[1]],
        })
    });
}

#[test]
fn normalizations() {
    let epsilon = 0.01;
    check_cases(120, |c| {
        let shape = c.shape(0);
        let axes = c.some_axes(shape.len());
        let lengths: Vec<_> = axes.iter().map(|&axis| shape[axis]).collect();
        let options = LayerNorm {
            axes: Some(axes),
            epsilon,
        };
        c.floats(&shape)?.layer_normalization(
            optional(c, &lengths)?,
            optional(c, &lengths)?,
            options,
        )
    });
    check_cases(30, |c| {
        let (x, layout) = image(c, c.float, 3)?;
        x.instance_normalization(
            optional(c, &[3])?,
            optional(c, &[3])?,
            InstanceNorm { layout, epsilon },
        )
    });
    check_cases(30, |c| {
        let shape = c.shape(1);
        let axis = c.below(shape.len());
        let along = &shape[axis..=axis];
        let (mean, variance) = (c.floats(along)?, c.drawn(c.float, along, f64::abs)?);
        let options = BatchNorm { axis, epsilon };
        c.floats(&shape)?.batch_normalization(
            mean,
            variance,
            optional(c, along)?,
            optional(c, along)?,
            options,
        )
    });
}

#[test]
fn quantization_by_tensor_axis_and_block() {
    use DataType::*;
    check_cases(250, |c| {
        let (mut shape, dtype) = (c.shape(0), c.pick(&[I8, U8, I4, U4]));
        let blocks: Vec<_> = shape
            .iter()
            .map(|&length| c.pick(&[1, 1, 1, length.max(1)]))
            .collect();
        if let Some(last) = shape.last_mut() {
            *last *= 1 + c.below(2);
        }
        let scale = c.drawn(c.float, &blocks, |unit| (unit * 3.0).round().exp2() / 8.0)?;
        let zero = match c.flip() {
            true => c.tensor(dtype, &blocks)?,
            false => c.drawn(dtype, &blocks, |_| 0.0)?,
        };
        let levels = match c.flip() {
            true => c.floats(&shape)?.quantize_linear(scale, zero)?,
            false => c.tensor(dtype, &shape)?,
        };
        if c.below(3) == 0 {
            Ok(levels)
        } else {
            levels.dequantize_linear(scale, zero)
        }
    });
}

#[test]
fn a_transformer_layer_and_its_loss() {
    check_cases(12, |c| {
        let small = |shape: &[usize]| c.drawn(c.float, shape, |unit| unit);
        let (cos, sin) = (small(&[2, 3, 2])?, small(&[2, 3, 2])?);
        // Squares of these overflow float16.
        let x = c.drawn(c.float, &[2, 3, 4, 4], |unit| unit * 1000.0)?;
        let queries = x.rms_norm(small(&[4])?, 1e-6)?.rope(cos, sin)?;
        let positions = c.given(array(Type::i32([2, 3]), [0.0, 1.0, 2.0, 2.0, 3.0, 4.0]))?;
        let mask = AttentionMask {
            positions: c.flip().then_some(positions),
            ..Default::default()
        };
        let options = Attention {
            scale: 0.5,
            causal: true,
        };
        let seen =
            queries.attention(small(&[2, 5, 2, 4])?, small(&[2, 5, 2, 4])?, mask, options)?;
        let hidden = seen.reshape([6, 16])?.swiglu(small(&[6, 16])?)?;
        let targets = c.drawn(DataType::I32, &[6], |unit| unit * 9.0)?;
        hidden.cross_entropy(small(&[7, 16])?, targets, small(&[6])?)
    });
}
