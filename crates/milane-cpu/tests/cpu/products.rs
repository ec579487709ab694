use fastrand::Rng;
use milane_graph::ops::{Gemm, MatMul};
use milane_graph::{Array, Builder, DataType, Format, Precision, Result, Role, Type, Update};

use crate::support::{assert_close, check, check_with, cpu, random, random_data, run, step_names};

#[test]
fn every_kind_of_factor_matches_a_sum_of_products() -> Result<()> {
    let (m, k, n) = (7, 19, 67);
    let mut rng = Rng::with_seed(1);
    let weights = [false, true].map(|transposed_too| {
        Some(Role::Weight {
            format: Format::F32,
            transposed_too,
        })
    });
    for role in [None, Some(Role::Plain), weights[0], weights[1]] {
        for (transpose_a, transpose_b) in
            [(false, false), (false, true), (true, false), (true, true)]
        {
            let builder = Builder::new();
            let a = builder.input(
                "a",
                Type::f32(if transpose_a { [2, k, m] } else { [2, m, k] }),
            )?;
            let ty = Type::f32(if transpose_b { [n, k] } else { [k, n] });
            let b = role.map_or_else(
                || builder.constant(random(&mut rng, &ty)),
                |role| builder.input_as("b", ty.clone(), role),
            )?;
            let product = builder.apply(
                MatMul {
                    transpose_a,
                    transpose_b,
                },
                [a, b],
            )?;
            let rows = if transpose_a {
                a.transpose([0, 2, 1])?
            } else {
                a
            }
            .reshape([2, m, 1, k])?;
            let columns = if transpose_b { b } else { b.transpose([1, 0])? };
            let graph = builder.build([
                ("product", product),
                ("sum", (rows * columns)?.reduce_sum([3], false)?),
            ])?;
            let results = run(&cpu(Precision::F32), &graph, &random_data(&mut rng, &graph));
            assert_close(&results[..1], &results[1..], 1e-5, &graph);
        }
    }
    Ok(())
}

#[test]
fn batches_broadcast_and_views_are_read_in_place() -> Result<()> {
    let builder = Builder::new();
    let a = builder
        .input("a", Type::f32([2, 5, 1, 9]))?
        .transpose([0, 2, 1, 3])?;
    let b = builder
        .input("b", Type::f32([20, 3, 12]))?
        .narrow(2, 1, 9)?
        .transpose([1, 2, 0])?;
    let graph = builder.build([(
        "y",
        (a.matmul(b)? + builder.input("c", Type::f32([2, 3, 5, 20]))?)?,
    )])?;
    assert_eq!(
        step_names(&cpu(Precision::F32), &graph),
        ["matmul+residual"]
    );
    check(&graph);
    Ok(())
}

#[test]
fn scale_bias_residual_and_activation_are_one_step() -> Result<()> {
    let builder = Builder::new();
    let mut rng = Rng::with_seed(1);
    let (x, residual) = (
        builder.input("x", Type::f32([14, 33]))?,
        builder.input("residual", Type::f32([2, 7, 21]))?,
    );
    let [w, bias] =
        [Type::f32([21, 33]), Type::f32([21])].map(|ty| builder.constant(random(&mut rng, &ty)));
    let product = x.gemm(
        w?,
        Some(bias?),
        Gemm {
            alpha: 0.5,
            transpose_b: true,
            ..Gemm::default()
        },
    )?;
    let graph = builder.build([("y", (residual + product.reshape([2, 7, 21])?)?.gelu()?)])?;
    assert_eq!(
        step_names(&cpu(Precision::F32), &graph),
        ["matmul+bias+residual+activation"]
    );
    check(&graph);
    check_with(
        &graph,
        &random_data(&mut rng, &graph),
        Precision::Bf16,
        1e-2,
    );
    Ok(())
}

#[test]
fn a_few_rows_meet_three_weights_in_one_step() -> Result<()> {
    for (rows, format, tolerance) in [(1, Format::F32, 1e-5), (3, Format::Int8, 2e-2)] {
        let (builder, role) = (
            Builder::new(),
            Role::Weight {
                format,
                transposed_too: false,
            },
        );
        let x = builder.input("x", Type::f32([rows, 100]))?;
        let layer = |n: usize| {
            Ok((
                n.to_string(),
                x.matmul_transposed(builder.input_as(
                    &n.to_string(),
                    Type::f32([n, 100]),
                    role,
                )?)?,
            ))
        };
        let graph = builder.build(
            [330, 17, 128, 70]
                .map(layer)
                .into_iter()
                .collect::<Result<Vec<_>>>()?,
        )?;
        assert_eq!(
            step_names(&cpu(Precision::F32), &graph),
            ["3 matmuls", "matmul"]
        );
        check_with(
            &graph,
            &random_data(&mut Rng::with_seed(1), &graph),
            Precision::F32,
            tolerance,
        );
    }
    Ok(())
}

#[test]
fn a_gradient_is_added_inside_its_product() -> Result<()> {
    let builder = Builder::new();
    let (dy, x) = (
        builder.input("dy", Type::f32([13, 9]))?,
        builder.input("x", Type::f32([13, 70]))?,
    );
    builder
        .state("sum", Type::f32([9, 70]), Role::Plain)?
        .update(Update::Add, dy.transposed_matmul(x)?)?;
    let graph = builder.build_updates()?;
    assert_eq!(step_names(&cpu(Precision::F32), &graph), ["matmul+update"]);
    check(&graph);
    Ok(())
}

#[test]
fn rows_are_looked_up_in_a_staged_weight() -> Result<()> {
    for dtype in [DataType::F32, DataType::F16] {
        let builder = Builder::new();
        let role = Role::Weight {
            format: Format::F32,
            transposed_too: true,
        };
        let table = builder.input_as("table", Type::new(dtype, [70, 9]), role)?;
        let rows = builder.constant(Array::new(&[2, 3], vec![0, 69, -1, 70, -500, 64])?)?;
        let graph = builder.build([("y", table.gather(rows, 0)?)])?;
        assert_eq!(step_names(&cpu(Precision::F32), &graph), ["gather"]);
        check(&graph);
    }
    Ok(())
}

#[test]
fn an_adapter_is_added_inside_its_layers_product() -> Result<()> {
    for adapter_first in [false, true] {
        let builder = Builder::new();
        let role = Role::Weight {
            format: Format::F32,
            transposed_too: true,
        };
        let weight = |name, shape: [usize; 2]| builder.input_as(name, Type::f32(shape), role);
        let x = builder.input("x", Type::f32([13, 150]))?;
        let (w, a, b) = (
            weight("w", [150, 150])?,
            weight("a", [3, 150])?,
            weight("b", [150, 3])?,
        );
        let adapter = || (x.matmul_transposed(a)? * 2.0)?.matmul_transposed(b);
        let y = match adapter_first {
            true => ((adapter()? + x)? + x.matmul(w)?)?,
            false => ((x.matmul_transposed(w)? + adapter()?)? + x)?,
        };
        let graph = builder.build([("y", y)])?;
        assert_eq!(
            step_names(&cpu(Precision::F32), &graph),
            ["matmul", "matmul+low-rank+residual"]
        );
        check(&graph);
    }
    Ok(())
}

#[test]
fn misaligned_constants_give_the_bits_of_aligned_ones() -> Result<()> {
    let (mut rng, ty) = (Rng::with_seed(3), Type::f32([70, 90]));
    let weight = random(&mut rng, &ty);
    let graph = |offset: usize| {
        let file = bytes::Bytes::from([&[0; 3][..offset], weight.bytes()].concat());
        let builder = Builder::new();
        let stored = || builder.constant(Array::from_bytes(ty.clone(), file.slice(offset..))?);
        let (x, rows) = (
            builder.input("x", Type::f32([5, 70]))?,
            builder.input("rows", Type::i32([4]))?,
        );
        let shared = stored()?;
        builder.build([
            ("packed", x.matmul(stored()?)?),
            ("gathered", stored()?.gather(rows, 0)?),
            ("read", shared.exp()?),
            ("packed after reading", x.matmul(shared)?),
        ])
    };
    let (data, cpu) = (random_data(&mut rng, &graph(0)?), cpu(Precision::F32));
    for offset in 1..=3 {
        assert_eq!(
            run(&cpu, &graph(offset)?, &data),
            run(&cpu, &graph(0)?, &data)
        );
    }
    Ok(())
}

#[test]
fn a_gate_between_given_weights_stays_transposed() -> Result<()> {
    let builder = Builder::new();
    let input = |name, shape| builder.input(name, Type::f32(shape));
    let (x, gate, up) = (
        input("x", [21, 70])?,
        input("gate", [150, 70])?,
        input("up", [150, 70])?,
    );
    let gated = x
        .matmul_transposed(gate)?
        .swiglu(x.matmul_transposed(up)?)?;
    let graph = builder.build([("y", gated.matmul_transposed(input("down", [70, 150])?)?)])?;
    let data = random_data(&mut Rng::with_seed(1), &graph);
    check_with(&graph, &data, Precision::F32, 1e-5);
    check_with(&graph, &data, Precision::Bf16, 2e-2);
    let steps = step_names(&cpu(Precision::F32), &graph);
    assert_eq!(
        steps,
        [
            "matmul",
            "matmul, transposed",
            "matmul, transposed",
            "pack for matmul",
            "swiGlu"
        ]
    );
    Ok(())
}
