//! Which integer computations are left to Core ML.

use milane_graph::DataType::{self, *};
use milane_graph::ops::CumulativeSum;
use milane_graph::{Builder, Graph, Operand, Result, Type};

use super::{array, assert_agrees, on_core_ml, on_cpu, refusals};

/// Beyond float32, and beyond int32 where the type allows it.
const AWKWARD: [f64; 6] = [16_777_217.0, -16_777_219.0, 0.0, 3.0, -2.0, 1.0e12];

fn graph(dtype: DataType, body: impl for<'b> FnOnce(Operand<'b>) -> Result<Operand<'b>>) -> Graph {
    let builder = Builder::new();
    let x = builder.input("x", Type::new(dtype, [6])).unwrap();
    builder.build([("y", body(x).unwrap())]).unwrap()
}

#[track_caller]
fn assert_exact(dtype: DataType, body: impl for<'b> FnOnce(Operand<'b>) -> Result<Operand<'b>>) {
    let graph = graph(dtype, body);
    assert_eq!(refusals(&graph), [""; 0]);
    assert_agrees(&graph, &[array(Type::new(dtype, [6]), AWKWARD)], false);
}

#[test]
fn arithmetic_on_unknown_integers_is_refused_and_would_be_wrong() {
    let sum = graph(I32, |x| x + 2.0);
    assert_eq!(refusals(&sum), ["add"]);
    let data = [array(Type::i32([6]), AWKWARD)];
    assert_ne!(on_core_ml(&sum, &data, false), on_cpu(&sum, &data));

    assert_eq!(refusals(&graph(I32, |x| x.reverse([0]))), ["reverse"]);
    assert_eq!(refusals(&graph(I32, |x| x.cast(I8))), ["cast"]);
    assert_eq!(refusals(&graph(I64, |x| x.cast(F32))), ["cast"]);
    assert_eq!(refusals(&graph(F32, |x| x.cast(I64))), ["cast"]);
    assert_eq!(
        refusals(&graph(I32, |x| x.equal(x.reverse([0])?))),
        ["reverse", "equal"]
    );
    assert_eq!(refusals(&graph(I8, |x| x.pow(x))), ["pow"]);
    assert_eq!(refusals(&graph(U8, |x| x.cast(U32)? - 1.0)), ["sub"]);
    assert_eq!(refusals(&graph(F32, |x| x.cast(Bf16))), ["cast"]);
}

#[test]
fn integers_that_are_known_to_be_small_stay() {
    assert_exact(I64, |x| (x.clamp(-100, 100)? * 1000.0)? / 7.0);
    assert_exact(F32, |x| (x.arg_max(0, true, I64)? * 3.0)? + 1.0);
    // RoBERTa's positions.
    assert_exact(I64, |ids| {
        let mask = ids.not_equal(ids.scalar(3)?)?.cast(I64)?;
        (mask.cumulative_sum(CumulativeSum::default())? * mask)? + 1.0
    });
}

#[test]
fn large_integers_stay_where_no_reader_can_tell() {
    assert_exact(I64, |x| {
        x.builder()
            .iota(5)?
            .gather(x.reverse([0])?.reshape([2, 3])?, 0)
    });
    assert_exact(I64, |x| x.tile([2])?.greater(x.scalar(0)?));
    assert_exact(I32, |x| x.expand([2, 6])?.cast(F32));
    assert_exact(U32, |x| x.min(x.scalar(9)?));
}

#[test]
fn one_exact_reader_is_enough_to_refuse() {
    let builder = Builder::new();
    let x = builder
        .input("x", Type::i32([6]))
        .unwrap()
        .reverse([0])
        .unwrap();
    let graph = builder
        .build([("float", x.cast(F32).unwrap()), ("exact", x)])
        .unwrap();
    assert_eq!(refusals(&graph), ["reverse"]);
}

#[test]
fn an_axis_too_long_for_float32_indices_is_refused() {
    let picked = graph(I32, |x| {
        x.builder()
            .input("table", Type::f32([1 << 24]))?
            .gather(x, 0)
    });
    assert_eq!(refusals(&picked), ["gather"]);
}
