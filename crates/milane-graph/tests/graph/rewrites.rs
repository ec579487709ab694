//! Each rewrite fires on the spellings that exporters use, and changes no result.

use std::f64::consts::SQRT_2;

use milane_graph::ops::{BatchNorm, Conv2d, LayerNorm, Pad};
use milane_graph::{Builder, Dim, Graph, Op, Operand, Result, Sizes, Type};

use crate::support::{CPU, Operands, assert_same, graph, op_names};

#[track_caller]
fn optimized(graph: &Graph) -> Graph {
    let optimized = graph.optimize(&*CPU).unwrap();
    assert_same(graph, &optimized, "rewritten");
    optimized
}

/// The ops that are left, apart from views.
#[track_caller]
fn becomes(recipe: impl for<'b> Fn(&'b Builder) -> Result<Operand<'b>>) -> Vec<&'static str> {
    let mut names = op_names(&optimized(&graph(recipe)));
    names.retain(|name| !["reshape", "transpose"].contains(name));
    names
}

pub fn gelu(x: Operand<'_>) -> Result<Operand<'_>> {
    (x * ((x / SQRT_2)?.erf()? + 1.0))? * 0.5
}

pub fn normalized(x: Operand<'_>) -> Result<Operand<'_>> {
    x / (x.pow(x.scalar(2)?)?.reduce_mean([x.rank() - 1], true)? + 0.01)?.sqrt()
}

pub fn centred(x: Operand<'_>) -> Result<Operand<'_>> {
    x - x.reduce_mean([x.rank() - 1], true)
}

/// `softmax(mask(q·kᵀ / 2)) · v`, with PyTorch's guard for rows that see no key.
pub fn attention<'b>(
    [q, k, v]: [Operand<'b>; 3],
    mask: impl Fn(Operand<'b>) -> Result<Operand<'b>>,
) -> Result<Operand<'b>> {
    let mut axes: Vec<_> = k.axes().collect();
    axes.swap(k.rank() - 1, k.rank() - 2);
    let weights = mask((q.matmul(k.transpose(axes)?)? / 2.0)?)?;
    let weights = weights.softmax(weights.rank() - 1)?;
    weights
        .is_nan()?
        .select(weights.scalar(0)?, weights)?
        .matmul(v)
}

fn heads(b: &Builder) -> [Operand<'_>; 3] {
    [(); 3].map(|()| b.floats(&[2, 2, 3, 4]))
}

#[test]
fn activations_and_norms_are_recognised() {
    assert_eq!(becomes(|b| gelu(b.floats(&[5]))), ["gelu"]);
    assert_eq!(
        becomes(|b| normalized(centred(b.floats(&[2, 5]))?) * b.weights(&[5]) + b.weights(&[5])),
        ["layerNormalization"]
    );
    assert_eq!(
        becomes(|b| b.weights(&[5]) * normalized(b.floats(&[2, 5]))),
        ["rmsNorm"]
    );
    let gated = |gate: for<'b> fn(Operand<'b>) -> Result<Operand<'b>>| {
        becomes(|b| {
            let x = b.floats(&[5]);
            gate(x) * x
        })
    };
    assert_eq!(gated(|x| x.sigmoid()), ["silu"]);
    assert_eq!(gated(|x| x.hard_sigmoid(1.0 / 6.0, 0.5)), ["hardSwish"]);
    assert_eq!(gated(|x| x.hard_sigmoid(0.2, 0.5)), ["hardSigmoid", "mul"]);
    assert!(gated(|x| ((x / 1.4)?.erf()? + 1.0)? * 0.5).contains(&"erf"));
}

#[test]
fn attention_is_recognised_under_each_kind_of_mask() {
    assert_eq!(becomes(|b| attention(heads(b), Ok)), ["attention"]);
    assert_eq!(
        becomes(|b| attention([(); 3].map(|()| b.floats(&[2, 3, 4])), Ok)),
        ["attention"]
    );
    assert_eq!(
        becomes(|b| attention(heads(b), |scores| scores + b.weights(&[2, 1, 1, 3]))),
        ["attention"]
    );
    for hidden in [f64::from(f32::MIN), f64::NEG_INFINITY] {
        let names = becomes(|b| {
            let sees_nothing_first = b.values(&[3, 3], &[0u8, 0, 0, 1, 0, 1, 1, 1, 1]);
            attention(heads(b), |scores| {
                sees_nothing_first.select(scores, scores.scalar(hidden)?)
            })
        });
        assert_eq!(
            names,
            ["attention", "isNaN", "where"][..if hidden.is_finite() { 1 } else { 3 }]
        );
    }
}

#[test]
fn constant_masks_become_options() {
    let hidden = f32::MIN;
    for (mask, causal) in [
        ([0.0; 9], false),
        ([0.0, hidden, hidden, 0.0, 0.0, hidden, 0.0, 0.0, 0.0], true),
    ] {
        let graph = optimized(&graph(|b| {
            attention(heads(b), |scores| scores + b.values(&[3, 3], &mask))
        }));
        let is_plain = |node: &milane_graph::Node| {
            matches!(node.op, Op::Attention(op) if op.causal == causal) && node.slots.len() == 3
        };
        assert!(graph.nodes().iter().any(is_plain), "{graph}");
    }
}

#[test]
fn repeated_key_heads_are_not_copied() {
    let names = becomes(|b| {
        let repeated = || {
            b.floats(&[1, 2, 1, 3, 4])
                .expand([1, 2, 3, 3, 4])?
                .reshape([1, 6, 3, 4])
        };
        attention([b.floats(&[1, 6, 3, 4]), repeated()?, repeated()?], Ok)
    });
    assert_eq!(names, ["attention"]);
}

#[test]
fn named_dimensions_do_not_hide_attention() {
    let dynamic = graph(|b| {
        let ty = Type::f32([
            Dim::named("batch", 8),
            2.into(),
            Dim::named("tokens", 64),
            4.into(),
        ]);
        attention(
            [
                b.input("q", ty.clone())?,
                b.input("k", ty.clone())?,
                b.input("v", ty)?,
            ],
            Ok,
        )
    });
    let (fused, sizes) = (
        dynamic.optimize(&*CPU).unwrap(),
        Sizes::from([("batch".into(), 3), ("tokens".into(), 5)]),
    );
    assert!(op_names(&fused).contains(&"attention"));
    assert_same(
        &dynamic.bind(&sizes).unwrap(),
        &fused.bind(&sizes).unwrap(),
        "bound",
    );
}

pub fn batch_norm(x: Operand<'_>, axis: usize) -> Result<Operand<'_>> {
    let vector = || x.builder().weights(&[x.dims()[axis].bound()]);
    x.batch_normalization(
        vector(),
        vector().exp()?,
        Some(vector()),
        Some(vector()),
        BatchNorm {
            axis,
            epsilon: 0.01,
        },
    )
}

#[test]
fn a_convolution_takes_in_padding_and_scaling() {
    fn conv(b: &Builder) -> Result<Operand<'_>> {
        let border = |widths: [usize; 4]| widths.map(Dim::from).to_vec();
        let pad = Pad {
            beginning: border([0, 0, 1, 0]),
            ending: border([0, 0, 0, 2]),
            ..Pad::default()
        };
        b.floats(&[1, 2, 4, 3])
            .pad(pad)?
            .conv2d(b.weights(&[3, 2, 3, 3]), None, Conv2d::default())
    }
    assert_eq!(becomes(|b| batch_norm(conv(b)?, 1)), ["conv2d"]);
    assert_eq!(
        becomes(|b| (b.weights(&[3, 1, 1]) * conv(b) + b.weights(&[1, 3, 1, 1]))? * 2.0),
        ["conv2d"]
    );
    assert_eq!(becomes(|b| conv(b) * b.weights(&[3])), ["conv2d", "mul"]);
    assert_eq!(
        becomes(|b| batch_norm(conv(b)?, 2)),
        ["conv2d", "batchNormalization"]
    );
    assert_eq!(
        becomes(|b| conv(b).and_then(|y| batch_norm(y, 1) + y)),
        ["conv2d", "batchNormalization", "add"]
    );
}

#[test]
fn constants_are_folded_and_repeats_merged() {
    assert_eq!(
        becomes(|b| b.floats(&[2]) + b.weights(&[3, 2]).exp()?.reduce_sum([0], false)),
        ["add"]
    );
    assert_eq!(
        becomes(|b| b.floats(&[2]).identity().and_then(|x| x.tanh() * x.tanh()?)),
        ["tanh", "mul"]
    );
}

#[test]
fn only_the_token_that_is_read_passes_the_last_layer() {
    let graph = optimized(&graph(|b| {
        let x = b.floats(&[2, 6, 8]);
        let project = || {
            x.matmul(b.weights(&[8, 8]))?
                .reshape([2, 6, 2, 4])?
                .transpose([0, 2, 1, 3])
        };
        let mixed = attention([project()?, project()?, project()?], |scores| {
            scores + b.weights(&[6, 6])
        })?;
        let x = (x + mixed.transpose([0, 2, 1, 3])?.reshape([2, 6, 8]))?;
        let last_axis = LayerNorm {
            axes: Some(vec![2]),
            ..LayerNorm::default()
        };
        let x = (x + gelu(
            x.layer_normalization(None, None, last_axis)?
                .matmul(b.weights(&[8, 8]))?,
        ))?;
        x.gather(b.values(&[], &[-1]), 1)
    }));
    let products = graph
        .nodes()
        .iter()
        .filter(|node| matches!(node.op, Op::MatMul(_)));
    assert_eq!(
        products
            .map(|node| graph.ty(node.output()).sizes()[1])
            .collect::<Vec<_>>(),
        [1, 6, 6, 1]
    );
}
