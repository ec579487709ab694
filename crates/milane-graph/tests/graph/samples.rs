//! A small graph for each differentiable op, and for each option that changes its arithmetic.

use milane_graph::ops::*;
use milane_graph::{Builder, DataType, Dim, Graph, Operand, Result};

use crate::support::{Operands, graph};

/// Values from 0.5 to 1.5.
fn positive<'b>(b: &'b Builder, shape: &[usize]) -> Result<Operand<'b>> {
    b.floats(shape).linear(0.5, 1.0)
}

pub fn all() -> Vec<Graph> {
    [
        elementwise(),
        reductions(),
        movement(),
        indexing(),
        products(),
        windows(),
        norms(),
        recurrent(),
        transformer(),
    ]
    .concat()
}

fn elementwise() -> Vec<Graph> {
    let mut graphs = vec![
        graph(|b| b.floats(&[9]).clamp(-0.4, 0.3)),
        graph(|b| {
            b.values(&[3], &[1u8, 0, 7])
                .select(b.floats(&[2, 1]), b.floats(&[3]))
        }),
        graph(|b| b.floats(&[3]).pow(b.scalar(DataType::F32, 3)?)),
        graph(|b| {
            b.values(&[2, 4], &[1i8, -2, 3, 4, 5, 6, -7, 8])
                .dequantize_linear(b.floats(&[1, 2]), b.values(&[1, 2], &[1i8, 2]))
        }),
    ];
    for &op in Unary::ALL
        .iter()
        .filter(|op| !matches!(op, Unary::LogicalNot | Unary::IsNan | Unary::IsInfinite))
    {
        graphs.push(graph(|b| match op {
            Unary::Log | Unary::Sqrt | Unary::Reciprocal => b.apply(op, [positive(b, &[9])?]),
            Unary::HardSwish | Unary::HardSigmoid { .. } | Unary::Gelu => {
                b.apply(op, [(b.floats(&[9]) * 4.0)?])
            }
            _ => b.apply(op, [b.floats(&[9])]),
        }));
    }
    for &op in Binary::ALL.iter().filter(|op| !op.is_predicate()) {
        graphs.push(graph(|b| match op {
            Binary::Div | Binary::Pow => {
                b.apply(op, [positive(b, &[2, 1, 3])?, positive(b, &[4, 1])?])
            }
            _ => b.apply(op, [b.floats(&[2, 1, 3]), b.floats(&[4, 1])]),
        }));
    }
    graphs
}

fn reductions() -> Vec<Graph> {
    let mut graphs = vec![graph(|b| b.floats(&[2, 3, 2]).softmax(1))];
    for &kind in Reduction::ALL {
        for (axes, keep_dimensions) in [(vec![2, 0], false), (vec![1], true), (vec![], false)] {
            let op = Reduce {
                kind,
                axes,
                keep_dimensions,
            };
            graphs.push(graph(|b| match kind {
                Reduction::LogSum => b.apply(op.clone(), [positive(b, &[2, 3, 2])?]),
                _ => b.apply(op.clone(), [b.floats(&[2, 3, 2])]),
            }));
        }
    }
    for (exclusive, reversed) in [(false, false), (true, false), (false, true), (true, true)] {
        graphs.push(graph(|b| {
            b.floats(&[4, 2]).cumulative_sum(CumulativeSum {
                axis: 0,
                exclusive,
                reversed,
            })
        }));
    }
    graphs
}

fn movement() -> Vec<Graph> {
    let mut graphs = vec![
        graph(|b| b.floats(&[2, 3]).reshape([3, 1, 2])),
        graph(|b| b.floats(&[2, 1]).expand([3, 2, 4])),
        graph(|b| b.floats(&[2, 3, 4]).transpose([1, 2, 0])),
        graph(|b| b.floats(&[5, 7]).slice_strided([1, 1], [3, 6], [1, 4])),
        graph(|b| b.concat([b.floats(&[2, 1]), b.floats(&[2, 3])], 1)),
        graph(|b| Ok(b.floats(&[2, 5]).split([2, 3], 1)?[1])),
        graph(|b| b.floats(&[2, 3]).tile([2, 3])),
        graph(|b| b.floats(&[2, 3]).reverse([1])),
        graph(|b| {
            b.floats(&[2, 3, 4]).triangular(Triangular {
                upper: false,
                diagonal: 1,
            })
        }),
        graph(|b| b.floats(&[3, 4]).triangular(Triangular::default())),
    ];
    for mode in [
        PadMode::Constant(2.into()),
        PadMode::Edge,
        PadMode::Reflection,
    ] {
        let widths = |widths: [usize; 2]| widths.map(Dim::from).to_vec();
        graphs.push(graph(|b| {
            b.floats(&[3, 4]).pad(Pad {
                beginning: widths([2, 0]),
                ending: widths([1, 3]),
                mode,
            })
        }));
    }
    graphs
}

fn indexing() -> Vec<Graph> {
    vec![
        graph(|b| {
            b.floats(&[2, 3, 2])
                .gather(b.values(&[2, 2], &[2, -1, 0, 9]), 1)
        }),
        graph(|b| b.floats(&[3, 2]).gather(b.values(&[], &[1i64]), 0)),
        graph(|b| {
            b.floats(&[3, 2])
                .gather_elements(b.values(&[2, 2], &[2, -3, 2, 7]), 0)
        }),
        graph(|b| {
            b.floats(&[3, 2, 2])
                .gather_nd(b.values(&[3, 2], &[2, 0, -1, 0, 0, 5]))
        }),
        graph(|b| {
            b.floats(&[3, 2]).scatter_elements(
                b.values(&[2, 2], &[2, -3, 0, 7]),
                b.floats(&[2, 2]),
                0,
            )
        }),
        graph(|b| {
            b.floats(&[4, 2])
                .scatter_nd(b.values(&[2, 1], &[-1, 1]), b.floats(&[2, 2]))
        }),
        graph(|b| {
            b.apply(
                ScatterNd { add: true },
                [
                    b.floats(&[4, 2]),
                    b.values(&[2, 1], &[1, 1]),
                    b.floats(&[2, 2]),
                ],
            )
        }),
    ]
}

fn products() -> Vec<Graph> {
    let mut graphs = Vec::new();
    for (transpose_a, transpose_b) in [(false, false), (true, false), (false, true), (true, true)] {
        let a = if transpose_a { [3, 2] } else { [2, 3] };
        let w = if transpose_b { [4, 3] } else { [3, 4] };
        let gemm = Gemm {
            alpha: 0.5,
            beta: -2.0,
            transpose_a,
            transpose_b,
        };
        graphs.push(graph(|b| {
            b.floats(&a).gemm(b.floats(&w), Some(b.floats(&[4])), gemm)
        }));
        for (left, right) in [(&[2][..], &[][..]), (&[], &[2]), (&[2, 1], &[3])] {
            let shapes = [[left, &a].concat(), [right, &w].concat()];
            graphs.push(graph(|b| {
                b.apply(
                    MatMul {
                        transpose_a,
                        transpose_b,
                    },
                    shapes.iter().map(|shape| b.floats(shape)),
                )
            }));
        }
    }
    graphs
}

/// `sizes`, which follow `axes`, as a shape.
fn laid_out(sizes: [usize; 4], axes: [usize; 4]) -> Vec<usize> {
    Transpose(axes.into())
        .inverse()
        .0
        .iter()
        .map(|&axis| sizes[axis])
        .collect()
}

fn windows() -> Vec<Graph> {
    use {FilterLayout::*, ImageLayout::*};
    let uneven = Sliding {
        padding: [1, 0, 2, 1],
        strides: [2, 3],
        dilations: [1, 2],
    };
    let mut graphs = Vec::new();
    for (sliding, groups, input_layout, filter_layout) in [
        (Sliding::default(), 1, Nchw, Oihw),
        (uneven, 2, Nhwc, Hwio),
        (uneven, 4, Nchw, Ihwo),
        (uneven, 1, Nhwc, Hwoi),
    ] {
        let image = laid_out([2, 4, 5, 4], input_layout.axes());
        let filter = |outputs, inputs| laid_out([outputs, inputs, 3, 2], filter_layout.axes());
        let conv = Conv2d {
            sliding,
            groups,
            input_layout,
            filter_layout,
        };
        graphs.push(graph(|b| {
            b.floats(&image)
                .conv2d(b.floats(&filter(4, 4 / groups)), Some(b.floats(&[4])), conv)
        }));
        let output_padding = sliding.strides.map(|stride| stride - 1);
        let conv = ConvTranspose2d {
            sliding,
            groups,
            input_layout,
            filter_layout,
            output_padding,
            output_sizes: None,
        };
        graphs.push(graph(|b| {
            b.floats(&image).conv_transpose2d(
                b.floats(&filter(2, 4)),
                Some(b.floats(&[2 * groups])),
                conv.clone(),
            )
        }));
    }
    for kind in [Pooling::Average, Pooling::L2, Pooling::Max] {
        let overhanging = PoolOptions {
            window: Some([2, 2]),
            sliding: uneven,
            layout: Nhwc,
            rounding: Rounding::Ceil,
            output_sizes: None,
        };
        let overlapping = PoolOptions {
            window: Some([2, 3]),
            ..PoolOptions::default()
        };
        for options in [PoolOptions::default(), overhanging, overlapping] {
            graphs.push(graph(|b| {
                b.apply(
                    Pool2d {
                        kind,
                        options: options.clone(),
                    },
                    [b.floats(&[1, 4, 3, 4])],
                )
            }));
        }
    }
    for mode in [Interpolation::NearestNeighbor, Interpolation::Linear] {
        let resample = Resample2d {
            mode,
            scales: [1.7, 0.5],
            sizes: None,
            axes: [2, 1],
        };
        graphs.push(graph(|b| {
            b.floats(&[1, 4, 3, 2]).resample2d(resample.clone())
        }));
    }
    graphs
}

fn norms() -> Vec<Graph> {
    let mut graphs = vec![graph(|b| {
        let (x, mean, variance) = (b.floats(&[2, 3, 2]), b.floats(&[3]), positive(b, &[3])?);
        x.batch_normalization(
            mean,
            variance,
            Some(b.floats(&[3])),
            Some(b.floats(&[3])),
            BatchNorm::default(),
        )
    })];
    for layout in [ImageLayout::Nchw, ImageLayout::Nhwc] {
        let options = InstanceNorm {
            layout,
            ..InstanceNorm::default()
        };
        graphs.push(graph(|b| {
            b.floats(&[2, 3, 2, 3]).instance_normalization(
                Some(b.floats(&[3])),
                Some(b.floats(&[3])),
                options,
            )
        }));
    }
    for (axes, shape) in [
        (vec![2], vec![4]),
        (vec![1, 2], vec![3, 4]),
        (vec![2, 0], vec![4, 2]),
    ] {
        let options = LayerNorm {
            axes: Some(axes),
            ..LayerNorm::default()
        };
        graphs.push(graph(|b| {
            b.floats(&[2, 3, 4]).layer_normalization(
                Some(b.floats(&shape)),
                Some(b.floats(&shape)),
                options.clone(),
            )
        }));
    }
    graphs
}

/// A cell of `gates` gates and width 2, on 2 rows of 3, for which `lead` counts the directions.
fn cell_operands<'b>(b: &'b Builder, lead: &[usize], gates: usize) -> RecurrentOperands<'b> {
    let input = |shape: &[usize]| b.floats(&[lead, shape].concat());
    RecurrentOperands {
        bias: Some(input(&[2 * gates])),
        recurrent_bias: Some(input(&[2 * gates])),
        hidden_state: Some(input(&[2, 2])),
        cell_state: (gates == 4).then(|| input(&[2, 2])),
        peephole_weight: (gates == 4).then(|| input(&[6])),
        ..RecurrentOperands::new(input(&[2 * gates, 3]), input(&[2 * gates, 2]))
    }
}

fn recurrent() -> Vec<Graph> {
    let sequence = Sequence {
        steps: 3,
        direction: Direction::Both,
        return_sequence: true,
    };
    let before = Gru {
        reset_after: false,
        layout: GruLayout::Rzn,
        ..Gru::default()
    };
    vec![
        graph(|b| {
            Ok(b.floats(&[3, 2, 3]).lstm(
                cell_operands(b, &[2], 4),
                2,
                sequence,
                Lstm::default(),
            )?[2])
        }),
        graph(|b| {
            Ok(b.floats(&[3, 2, 3])
                .gru(cell_operands(b, &[2], 3), 2, sequence, Gru::default())?[0])
        }),
        graph(|b| {
            b.floats(&[2, 3])
                .gru_cell(cell_operands(b, &[], 3), 2, before)
        }),
        graph(|b| {
            let [hidden, cell] =
                b.floats(&[2, 3])
                    .lstm_cell(cell_operands(b, &[], 4), 2, Lstm::default())?;
            hidden + cell
        }),
    ]
}

fn transformer() -> Vec<Graph> {
    let mut graphs = vec![
        graph(|b| b.floats(&[2, 4]).rms_norm(b.floats(&[4]), 1e-5)),
        graph(|b| b.floats(&[2, 4]).swiglu(b.floats(&[2, 4]))),
        graph(|b| {
            b.floats(&[1, 2, 2, 4])
                .rope(b.weights(&[1, 2, 2]), b.weights(&[1, 2, 2]))
        }),
        graph(|b| {
            b.floats(&[1, 2, 2, 4])
                .rope(b.floats(&[1, 2, 2]), b.floats(&[1, 2, 2]))
        }),
        graph(|b| {
            b.floats(&[3, 4]).cross_entropy(
                b.floats(&[5, 4]),
                b.values(&[3], &[4, 0, 2]),
                b.weights(&[3]),
            )
        }),
        graph(|b| {
            b.floats(&[3, 4]).cross_entropy(
                b.floats(&[5, 4]),
                b.values(&[3], &[4, 0, 2]),
                b.floats(&[3]),
            )
        }),
    ];
    for causal in [false, true] {
        graphs.push(graph(|b| {
            let mask = AttentionMask {
                bias: (!causal).then(|| b.floats(&[3, 3])),
                ..AttentionMask::default()
            };
            let [q, k, v] = [4, 2, 2].map(|heads| b.floats(&[1, 3, heads, 2]));
            q.attention(k, v, mask, Attention { scale: 0.7, causal })
        }));
    }
    graphs
}
