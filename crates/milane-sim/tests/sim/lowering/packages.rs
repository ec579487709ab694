//! What an app sees of a lowered graph: names, states, sizes and compressed weights.

use milane_graph::DataType::*;
use milane_graph::ops::{Attention, AttentionMask};
use milane_graph::{Builder, Dim, Graph, Result, Role, Sizes, Type, Update};
use milane_mil::lower::{Lowered, Options, lower};
use milane_mil::{DType, Package, Program};

use super::{array, assert_agrees, core_ml, features, on_cpu};

fn lowered(graph: &Graph, function: &str) -> Lowered {
    lower(
        graph,
        &Options {
            function: function.into(),
            stay_half: true,
        },
    )
    .unwrap()
}

#[test]
fn any_name_works_and_legal_ones_are_kept() -> Result<()> {
    let names = [
        "a b", "a_b", "a.b", "ü", "é", "tensor", "1", "v1", "p0", "\"); x\n", "unused",
    ];
    let builder = Builder::new();
    let mut outputs = Vec::new();
    for name in names {
        outputs.push((name, (builder.input(name, Type::f32([1]))? + 1.0)?));
    }
    let graph = builder.build(outputs)?;
    let data: Vec<_> = (0..names.len())
        .map(|at| array(Type::f32([1]), [at as f64]))
        .collect();
    assert_agrees(&graph, &data, false);
    let inputs = lowered(&graph, "main").inputs;
    let name = |at: usize| inputs[at].as_ref().unwrap().name.as_str();
    assert_eq!(
        [1, 5, 6, 7, 10].map(name),
        ["a_b", "_tensor", "_1", "v1", "unused"]
    );
    Ok(())
}

#[test]
fn unread_inputs_go_and_repeated_outputs_get_an_op() -> Result<()> {
    let builder = Builder::new();
    builder.input("unread", Type::f32([2]))?;
    let (x, constant) = (
        builder.input("x", Type::scalar(F32))?,
        builder.scalar(U8, 7)?,
    );
    let graph = builder.build([("a", x), ("b", x), ("c", constant)])?;
    assert_agrees(
        &graph,
        &[
            array(Type::f32([2]), [0.0; 2]),
            array(Type::scalar(F32), [5.0]),
        ],
        false,
    );
    let Lowered {
        inputs, outputs, ..
    } = lowered(&graph, "main");
    assert_eq!(inputs[0], None);
    assert_eq!(
        outputs[2].as_ref().unwrap().ty,
        milane_mil::Type::new(DType::I32, [1])
    );
    Ok(())
}

/// Attention of `tokens` new tokens over a cache of four slots.
fn cached_attention(tokens: usize) -> Result<Graph> {
    let builder = Builder::new();
    let cache = builder.state("cache", Type::new(F16, [1, 4, 1, 2]), Role::Cache)?;
    let x = builder.input("x", Type::new(F16, [1, tokens, 1, 2]))?;
    let positions = builder.input("positions", Type::i32([1, tokens]))?;
    let cache = cache.update_rows(Update::SetRows, x, positions)?;
    let mask = AttentionMask {
        positions: Some(positions),
        ..Default::default()
    };
    builder.build([(
        "y",
        x.attention(
            cache,
            cache,
            mask,
            Attention {
                scale: 1.0,
                causal: true,
            },
        )?,
    )])
}

#[test]
fn prefill_and_decode_share_a_state() -> Result<()> {
    let (prefill, decode) = (
        lowered(&cached_attention(3)?, "prefill"),
        lowered(&cached_attention(1)?, "decode"),
    );
    let values = prefill.function.values();
    assert!(values.iter().all(|value| value.ty.dtype != DType::F32));
    let program = Program::new(vec![prefill.function.clone(), decode.function.clone()]).unwrap();
    let mut session = core_ml().open(&program.to_package().unwrap()).unwrap();

    let rows = [1.0, 0.0, 0.0, 1.0, 0.5, 0.5, 0.0, 0.0];
    let mut step = |lowered: &Lowered, first: usize, count: usize| {
        let data = [
            array(
                Type::new(F16, [1, count, 1, 2]),
                rows[2 * first..][..2 * count].to_vec(),
            ),
            array(
                Type::i32([1, count]),
                (first..first + count).map(|at| at as f64),
            ),
        ];
        let outputs = session.predict(lowered.function.name(), &features(&lowered.inputs, &data));
        outputs.unwrap()["y"].values().collect::<Vec<_>>()
    };
    assert_eq!(step(&prefill, 0, 3)[..2], rows[..2]);
    // A query of zeros weighs all four slots alike.
    assert_eq!(step(&decode, 3, 1), [0.375, 0.375]);
    assert!(session.state("cache").unwrap().values().eq(rows));
    Ok(())
}

#[test]
fn a_state_must_be_float16() -> Result<()> {
    let builder = Builder::new();
    let sum = builder.state("sum", Type::f32([2]), Role::Plain)?;
    sum.update(Update::Add, builder.input("x", Type::f32([2]))?)?;
    let error = lower(&builder.build_updates()?, &Options::default()).unwrap_err();
    assert_eq!(
        error.to_string(),
        "state \"sum\" is float32[2], but Core ML's states are float16"
    );
    Ok(())
}

#[test]
fn one_function_takes_each_enumerated_size() -> Result<()> {
    let builder = Builder::new();
    let batch = Dim::named("batch", 8);
    let x = builder.input("x", Type::f32([batch.clone(), 2.into(), 3.into()]))?;
    let weight = builder.constant(array(Type::f32([6, 2]), (0..12).map(f64::from)))?;
    let graph = builder.build([(
        "y",
        x.reshape([batch, 6.into()])?.matmul(weight)?.softmax(1)?,
    )])?;
    assert!(lower(&graph, &Options::default()).is_err());

    let at = |size| graph.bind(&Sizes::from([("batch".into(), size)])).unwrap();
    let functions = [1, 2, 8].map(|size| lowered(&at(size), "main").function);
    let mut session = core_ml()
        .open(&Package::flexible(&functions).unwrap())
        .unwrap();
    for size in [8, 1, 3] {
        let data = [array(
            Type::f32([size, 2, 3]),
            (0..6 * size).map(|at| at as f64 / 64.0),
        )];
        let outputs = session.predict("main", &features(&lowered(&at(size), "main").inputs, &data));
        if size == 3 {
            assert!(outputs.unwrap_err().to_string().contains("x cannot be"));
            continue;
        }
        let (outputs, wanted) = (outputs.unwrap(), on_cpu(&at(size), &data).remove(0));
        assert_eq!(outputs["y"].ty().shape, [size, 2]);
        assert!(
            outputs["y"]
                .values()
                .zip(wanted)
                .all(|(a, b)| (a - b).abs() < 1e-5)
        );
    }
    Ok(())
}

#[test]
fn quantized_weights_stay_compressed() -> Result<()> {
    for dtype in [I8, I4] {
        let builder = Builder::new();
        let constant = |dtype, shape: [usize; 2], value: fn(usize) -> f64| {
            builder.constant(array(
                Type::new(dtype, shape),
                (0..shape[0] * shape[1]).map(value),
            ))
        };
        let levels = constant(dtype, [128, 128], |at| (at % 15) as f64 - 7.0)?;
        let scales = constant(F16, [128, 4], |at| (1 + at % 3) as f64 / 64.0)?;
        let weight = levels.dequantize_linear(scales, constant(dtype, [128, 4], |_| 0.0)?)?;
        let ty = Type::new(F16, [1, 128]);
        let graph = builder.build([(
            "y",
            builder.input("x", ty.clone())?.matmul_transposed(weight)?,
        )])?;
        assert_agrees(
            &graph,
            &[array(ty, (0..128).map(|at| f64::from(at % 5)))],
            true,
        );

        let package = Program::from(lowered(&graph, "main").function)
            .to_package()
            .unwrap();
        assert_eq!(
            package.weights.len(),
            dtype.bytes(128 * 128) + 2 * 128 * 4 + 3 * 64
        );
    }
    Ok(())
}
