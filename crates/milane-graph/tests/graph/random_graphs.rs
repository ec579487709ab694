//! Random graphs, rich in what the rewrites look for, give the same results with and without them.

use std::collections::BTreeSet;

use fastrand::Rng;
use milane_graph::ops::{
    Conv2d, FilterLayout, ImageLayout, LayerNorm, MatMul, Pad, PadMode, Sliding,
};
use milane_graph::{Builder, Dim, Graph, Operand, Result};

use crate::rewrites::{attention, batch_norm, centred, gelu, normalized};
use crate::support::{CPU, Operands, assert_same, op_names};

const SHAPES: [&[usize]; 8] = [
    &[4, 4, 4, 4],
    &[1, 4, 4, 4],
    &[2, 1, 4, 4],
    &[4, 4, 4],
    &[4, 1, 1],
    &[4, 4],
    &[4],
    &[1],
];

fn convolution<'b>(rng: &mut Rng, x: Operand<'b>) -> Result<Operand<'b>> {
    let options = Conv2d {
        sliding: Sliding {
            padding: [rng.usize(..2); 4],
            ..Sliding::default()
        },
        input_layout: [ImageLayout::Nchw, ImageLayout::Nhwc][rng.usize(..2)],
        filter_layout: FilterLayout::Hwio,
        groups: 1,
    };
    let (b, side) = (x.builder(), rng.usize(1..4));
    x.conv2d(
        b.weights(&[side, side, 4, 4]),
        rng.bool().then(|| b.weights(&[4])),
        options,
    )
}

/// Some op on `x` and the others, which have an axis or more. It fails if their shapes do not suit it.
fn random_op<'b>(rng: &mut Rng, [x, y, z]: [Operand<'b>; 3]) -> Result<Operand<'b>> {
    let (b, axis, mut axes) = (x.builder(), rng.usize(..x.rank()), Vec::from_iter(x.axes()));
    rng.shuffle(&mut axes);
    let (length, constant) = (
        x.dims()[axis].bound(),
        b.weights(SHAPES[rng.usize(..SHAPES.len())]),
    );
    let mut widths = || {
        x.axes()
            .map(|_| Dim::from(usize::from(rng.usize(..4) == 0)))
            .collect()
    };
    let (beginning, ending) = (widths(), widths());
    match rng.usize(..26) {
        0 | 1 => x + y,
        2 => x * y.tanh(),
        3 | 4 => constant * x,
        5 | 6 => x + constant,
        7 => x * x.sigmoid(),
        8 => gelu(x),
        9 => normalized(centred(x)?),
        10 => normalized(x),
        11 => x.layer_normalization(
            None,
            None,
            LayerNorm {
                axes: Some(vec![axis]),
                epsilon: 0.1,
            },
        ),
        12 => x.softmax(axis),
        13 => b
            .apply(
                MatMul {
                    transpose_a: rng.bool(),
                    transpose_b: rng.bool(),
                },
                [x, y],
            )?
            .tanh(),
        14 if x.rank().min(y.rank()) > 1 => attention([x, y, z], Ok),
        15 if x.rank().min(y.rank()) > 1 => attention([x, y, y], |scores| scores + z),
        16 => x.transpose(axes),
        17 => x.reshape(axes.iter().map(|&axis| x.dims()[axis].clone())),
        18 => x.reshape([x.ty().count() / 4, 4]),
        19 => x.narrow(axis, rng.usize(..length), 1),
        20 => x.gather(b.values(&[1], &[rng.i32(-6..6)]), axis),
        21 => x.pad(Pad {
            beginning,
            ending,
            mode: PadMode::Constant((rng.i32(0..4) / 3).into()),
        }),
        22 => batch_norm(x, axis),
        23 => x.expand(y.dims()),
        _ => convolution(rng, x),
    }
}

fn random_graph(rng: &mut Rng) -> Graph {
    let builder = Builder::new();
    let mut values = vec![
        builder.weights(&[4, 4]),
        builder.floats(SHAPES[rng.usize(..SHAPES.len())]),
        builder.floats(SHAPES[rng.usize(..2)]),
    ];
    for _ in 0..14 {
        let mut operands = [(); 3].map(|()| values[rng.usize(..values.len())]);
        if rng.usize(..4) > 0 {
            operands[0] = values[values.len() - 1];
        }
        values.extend(random_op(rng, operands));
    }
    let outputs = [values[values.len() - 1], values[rng.usize(..values.len())]];
    builder
        .build(
            ["last", "other"]
                .into_iter()
                .zip(outputs)
                .take(rng.usize(1..3)),
        )
        .unwrap()
}

#[test]
fn rewrites_change_no_result() {
    let mut made = BTreeSet::new();
    for seed in 0..600 {
        let graph = random_graph(&mut Rng::with_seed(seed));
        let optimized = graph.optimize(&*CPU).unwrap();
        assert_same(&graph, &optimized, format_args!("seed {seed}"));
        made.extend(op_names(&optimized));
    }
    assert!(
        ["attention", "gelu", "silu", "rmsNorm"]
            .iter()
            .all(|name| made.contains(name)),
        "{made:?}"
    );
}
