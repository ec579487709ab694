//! Each fused transformer op against its decomposition, on sizes that no tile divides.

use fastrand::Rng;
use milane_cpu::{Cpu, Options};
use milane_graph::ops::{
    AdamW, Attention, AttentionGrad, CrossEntropyGrad, RmsNorm, RmsNormGrad, Rope, SwiGluGrad,
};
use milane_graph::{
    Array, Builder, DataType, Format, Graph, Operand, Precision, Result, Role, Type, Update,
};

use crate::support::{check, check_with, cpu, random_data, run, step_names};

fn floats<'b, const N: usize>(
    builder: &'b Builder,
    dtype: DataType,
    shapes: [&[usize]; N],
) -> [Operand<'b>; N] {
    std::array::from_fn(|index| {
        builder
            .input(&format!("x{index}"), Type::new(dtype, shapes[index]))
            .unwrap()
    })
}

fn graph_of<'b>(
    builder: &'b Builder,
    outputs: impl IntoIterator<Item = Operand<'b>>,
) -> Result<Graph> {
    builder.build(
        outputs
            .into_iter()
            .enumerate()
            .map(|(index, output)| (format!("y{index}"), output)),
    )
}

fn check_both_precisions(graph: &Graph) {
    check(graph);
    check_with(
        graph,
        &random_data(&mut Rng::with_seed(2), graph),
        Precision::Bf16,
        2e-2,
    );
}

#[test]
fn norms_rotations_and_gates() -> Result<()> {
    for (dtype, width) in [(DataType::F32, 2), (DataType::F32, 38), (DataType::F16, 22)] {
        let builder = Builder::new();
        let (shape, table): (&[usize], &[usize]) = (&[2, 3, 5, width], &[2, 3, width / 2]);
        let [x, y, dy, gain, cos, sin] = floats(
            &builder,
            dtype,
            [shape, shape, shape, &[width], table, table],
        );
        let mut outputs = vec![x.rms_norm(gain, 1e-2)?, x.rope(cos, sin)?, x.swiglu(y)?];
        outputs.push(builder.apply(Rope { inverse: true }, [x, cos, sin])?);
        outputs.extend(builder.op(
            RmsNormGrad(RmsNorm { epsilon: 1e-2 }),
            &[x, gain, dy].map(Some),
        )?);
        outputs.extend(builder.op(SwiGluGrad, &[x, y, dy].map(Some))?);
        check(&graph_of(&builder, outputs)?);
    }
    Ok(())
}

#[test]
fn a_norms_gradient_joins_the_sums_that_follow_it() -> Result<()> {
    let builder = Builder::new();
    let [x, dy, residual, gain] = floats(
        &builder,
        DataType::F32,
        [&[9, 21], &[9, 21], &[9, 21], &[21]],
    );
    let gradients = builder.op(
        RmsNormGrad(RmsNorm { epsilon: 1e-5 }),
        &[x, gain, dy].map(Some),
    )?;
    builder
        .state("sum", gain.ty(), Role::Plain)?
        .update(Update::Add, gradients[1])?;
    let graph = builder.build([("dx", (residual + gradients[0])?)])?;
    assert_eq!(step_names(&cpu(Precision::F32), &graph), ["rmsNormGrad"]);
    check(&graph);
    Ok(())
}

/// Attention and its gradients. `traits` has a letter for each of: `c`ausal, `p`ositions, `s`egments
/// that are runs, `g`apped segments, a `b`ias on keys, a `B`ias on everything, a `r`epeated bias,
/// `t`ransposed operands, and results that are only `n`arrowed.
fn attention(sizes: [usize; 6], traits: &str) -> Result<Graph> {
    let [tokens, keys, heads, kv_heads, width, value_width] = sizes;
    let (builder, has) = (Builder::new(), |letter| traits.contains(letter));
    let operand = |name, [len, heads, width]: [usize; 3]| match has('t') {
        true => builder
            .input(name, Type::f32([2, heads, len, width]))?
            .transpose([0, 2, 1, 3]),
        false => builder.input(name, Type::f32([2, len, heads, width])),
    };
    let q = operand("q", [tokens, heads, width])?;
    let k = operand("k", [keys, kv_heads, width])?;
    let v = operand("v", [keys, kv_heads, value_width])?;
    let dout = operand("dout", [tokens, heads, value_width])?;
    let ids = |id: &dyn Fn(usize) -> usize| {
        builder.constant(Array::new(
            &[2, tokens],
            (0..2 * tokens).map(|at| id(at) as i32).collect(),
        )?)
    };
    let positions = has('p').then(|| ids(&|at| (37 * at + keys / 2) % (keys + 2)));
    let runs = has('s').then(|| ids(&|at| (at * at / 9000) + usize::from(at > 2)));
    let segments = runs.or(has('g').then(|| ids(&|at| at / 4 % 3)));
    let shapes = [
        ('b', vec![2, 1, 1, keys]),
        ('B', vec![heads, tokens, keys]),
        ('r', vec![tokens, 1]),
    ];
    let bias = shapes.into_iter().find(|(letter, _)| has(*letter));
    let bias = bias.map(|(_, shape)| builder.input("bias", Type::f32(&shape)));
    let slots = [
        Some(q),
        Some(k),
        Some(v),
        positions.transpose()?,
        segments.transpose()?,
        bias.transpose()?,
    ];
    let options = Attention {
        scale: 0.7,
        causal: has('c'),
    };
    let mut results = builder.op(options, &slots)?;
    let saved = [dout, results[0], results[1]].map(Some);
    results.extend(builder.op(AttentionGrad(options), &[&saved[..], &slots].concat())?);
    let role = if has('n') { Role::Saved } else { Role::Plain };
    builder.build_as(
        results
            .into_iter()
            .enumerate()
            .map(|(index, y)| (format!("y{index}"), y, role)),
    )
}

#[test]
fn attention_and_its_gradient_under_every_mask() -> Result<()> {
    // Tokens, keys, heads, key heads, width and value width.
    let cases = [
        ([1, 1, 4, 2, 10, 7], "c"),
        ([7, 19, 4, 2, 10, 7], "t"),
        ([7, 19, 3, 3, 1, 1], "cr"),
        ([2, 21, 4, 2, 10, 7], "cp"),
        ([70, 70, 6, 3, 9, 17], "cgn"),
        ([9, 9, 4, 2, 10, 7], "gb"),
        ([5, 18, 4, 1, 70, 81], "cpB"),
        ([97, 97, 2, 2, 32, 32], "btn"),
    ];
    for (sizes, traits) in cases {
        check_both_precisions(&attention(sizes, traits)?);
    }
    Ok(())
}

#[test]
fn attention_over_several_blocks() -> Result<()> {
    let cases = [
        ([259, 259, 2, 1, 5, 3], "cn"),
        ([531, 531, 1, 1, 3, 2], "cs"),
        ([270, 270, 1, 1, 3, 2], "s"),
        ([13, 600, 2, 1, 3, 2], "cpb"),
        ([300, 40, 1, 1, 3, 2], "n"),
    ];
    for (sizes, traits) in cases {
        check_both_precisions(&attention(sizes, traits)?);
    }
    Ok(())
}

#[test]
fn attention_for_a_few_queries() -> Result<()> {
    let cases = [
        ([1, 1, 2, 2, 16, 16], "c"),
        ([1, 131, 6, 2, 16, 80], "cp"),
        ([3, 77, 2, 1, 48, 16], "cpBt"),
        ([2, 2, 2, 1, 16, 16], "s"),
        ([1, 421, 10, 2, 32, 112], "cB"),
    ];
    for (sizes, traits) in cases {
        check_both_precisions(&attention(sizes, traits)?);
    }
    Ok(())
}

/// Two chunks of rows and two slabs of classes, the second with far larger logits.
fn large_loss() -> Result<Graph> {
    let (builder, rows, classes) = (Builder::new(), 1100, 2100);
    let [hidden, classifier, weights] = floats(
        &builder,
        DataType::F32,
        [&[rows, 3], &[classes, 3], &[rows]],
    );
    let gains = (0..classes)
        .map(|class| if class < 2000 { 1f32 } else { 30.0 })
        .collect();
    let classifier = (classifier * builder.constant(Array::new(&[classes, 1], gains)?)?)?;
    let targets = (0..rows).map(|row| (row * 7 % classes) as i32).collect();
    let targets = builder.constant(Array::new(&[rows], targets)?)?;
    let operands = [hidden, classifier, targets, weights.abs()?];
    graph_of(&builder, builder.op(CrossEntropyGrad, &operands.map(Some))?)
}

#[test]
fn cross_entropy_over_chunks_and_slabs() -> Result<()> {
    check(&large_loss()?);
    Ok(())
}

#[test]
fn threads_do_not_change_the_bits() -> Result<()> {
    let graphs = [
        attention([90, 90, 6, 2, 16, 16], "c")?,
        attention([270, 270, 2, 1, 8, 8], "cs")?,
        attention([1, 300, 6, 2, 32, 32], "cp")?,
        large_loss()?,
    ];
    for graph in graphs {
        let data = random_data(&mut Rng::with_seed(1), &graph);
        let [one, many] = [1, 16].map(|threads| {
            let cpu = Cpu::new(Options {
                threads,
                precision: Precision::Bf16,
            });
            run(&cpu.unwrap(), &graph, &data)
        });
        assert!(
            one.iter().zip(&many).all(|(a, b)| a.bytes() == b.bytes()),
            "{graph}"
        );
    }
    Ok(())
}

#[test]
fn cross_entropy_with_any_classifier() -> Result<()> {
    let staged = |transposed_too| Role::Weight {
        format: Format::F32,
        transposed_too,
    };
    for (role, delivery) in [
        (Role::Plain, None),
        (staged(false), Some(Update::Set)),
        (staged(true), Some(Update::Add)),
    ] {
        let builder = Builder::new();
        let hidden = builder.input("hidden", Type::f32([7, 13]))?;
        let classifier = builder.input_as("classifier", Type::f32([71, 13]), role)?;
        let targets = builder.constant(Array::new(&[7], vec![0, 70, 5, -1, 99, 64, 5])?)?;
        let weights =
            builder.constant(Array::new(&[7], vec![1f32, 0.5, 0.0, 2.0, 1.0, -1.0, 0.0])?)?;
        let mut outputs = builder.op(
            CrossEntropyGrad,
            &[hidden, classifier, targets, weights].map(Some),
        )?;
        if let Some(how) = delivery {
            builder
                .state("sum", classifier.ty(), Role::Plain)?
                .update(how, outputs.remove(2))?;
        }
        outputs.push(hidden.cross_entropy(classifier, targets, weights)?);
        check_both_precisions(&graph_of(&builder, outputs)?);
    }
    Ok(())
}

#[test]
fn adamw_is_one_pass_with_its_updates() -> Result<()> {
    for (shape, sets_moments) in [(&[67, 35][..], true), (&[35], true), (&[5, 3], false)] {
        let builder = Builder::new();
        let state = |name: &str, role| builder.state(name, Type::f32(shape), role);
        let gradient = builder.input("gradient", Type::f32(shape))?;
        let [master, first, second] =
            ["master", "first", "second"].map(|name| state(name, Role::Plain).unwrap());
        let staged = state(
            "staged",
            Role::Weight {
                format: Format::F32,
                transposed_too: true,
            },
        )?;
        let step = builder.constant(Array::new(&[5], vec![0.1f32, 0.2, 0.5, 0.3, 0.4])?)?;
        let results = master.adamw(
            gradient,
            [first, second],
            step,
            AdamW {
                beta1: 0.9,
                beta2: 0.95,
                epsilon: 1e-8,
            },
        )?;
        for (state, result) in [master, first, second]
            .into_iter()
            .zip(results)
            .take(if sets_moments { 3 } else { 1 })
        {
            state.update(Update::Set, result)?;
        }
        staged.update(Update::Set, results[0])?;
        let graph = graph_of(&builder, (!sets_moments).then_some(results[2]))?;
        let mut data = random_data(&mut Rng::with_seed(1), &graph);
        data[3] = Array::new(
            shape,
            data[3]
                .values::<f32>()?
                .iter()
                .map(|moment| moment.abs())
                .collect(),
        )?;
        check_with(&graph, &data, Precision::F32, 1e-5);
        // A vector is not packed, so its staged form is a plain copy.
        let steps = ["adamW", "update"];
        let expected = &steps[..3 - shape.len()];
        assert!(!sets_moments || step_names(&cpu(Precision::F32), &graph) == expected);
    }
    Ok(())
}
