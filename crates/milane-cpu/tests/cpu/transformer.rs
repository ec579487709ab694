//! Each fused transformer op against its decomposition, on sizes that no tile divides.

use fastrand::Rng;
use milane_graph::ops::{
    AdamW, Attention, AttentionGrad, CrossEntropyGrad, RmsNorm, RmsNormGrad, Rope, SwiGluGrad,
};
use milane_graph::{
    Array, Builder, DataType, Format, Graph, Operand, Precision, Result, Role, Type, Update,
};

use crate::support::{check, check_with, cpu, random_data, step_names};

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

#[test]
fn attention_and_its_gradient_under_every_mask() -> Result<()> {
    // Tokens, keys, causal, and which of positions, segments and bias there are.
    let cases = [
        (1, 1, true, ""),
        (7, 19, false, ""),
        (7, 19, true, ""),
        (2, 21, true, "p"),
        (70, 70, true, "s"),
        (9, 9, false, "sb"),
        (5, 18, true, "pb"),
    ];
    for (tokens, keys, causal, masks) in cases {
        let builder = Builder::new();
        let shapes: [&[usize]; 5] = [
            &[2, tokens, 4, 10],
            &[2, keys, 2, 10],
            &[2, keys, 2, 7],
            &[2, tokens, 4, 7],
            &[2, 1, 1, keys],
        ];
        let [q, k, v, dout, bias] = floats(&builder, DataType::F32, shapes);
        let ids = |id: fn(i32) -> i32| {
            builder.constant(Array::new(
                &[2, tokens],
                (0..2 * tokens as i32).map(id).collect(),
            )?)
        };
        let masks = [
            ('p', ids(|at| 3 * at + 1)?),
            ('s', ids(|at| at / 4 % 3)?),
            ('b', bias),
        ]
        .map(|(letter, mask)| masks.contains(letter).then_some(mask));
        let (options, slots) = (
            Attention { scale: 0.7, causal },
            [[q, k, v].map(Some), masks].concat(),
        );
        let results = builder.op(options, &slots)?;
        let gradients = builder.op(
            AttentionGrad(options),
            &[&[dout, results[0], results[1]].map(Some), &slots[..]].concat(),
        )?;
        check_both_precisions(&graph_of(&builder, results.into_iter().chain(gradients))?);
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
        assert!(!sets_moments || step_names(&cpu(Precision::F32), &graph) == ["adamW"]);
    }
    Ok(())
}
