//! The ops that layers are made of, at random.

use milane_graph::ops::*;
use milane_graph::{DataType, Dim, Operand, Result, Type};

use super::{Case, Then, array, check_cases};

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
            let (border, mode) = (
                [0, 1, 1, 1].map(Dim::from).to_vec(),
                PadMode::Constant(9.into()),
            );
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
