//! The limits that are reported are those that the builder keeps.

use milane_graph::ops::{ImageLayout, SupportLimits};
use milane_graph::{Builder, DataType, MAX_RANK};
use serde_json::Value;

use crate::samples;

fn limits() -> SupportLimits {
    SupportLimits::of_builder(ImageLayout::Nchw)
}

#[test]
fn all_of_webnn_is_listed() {
    let limits = limits();
    assert_eq!(
        (limits.ops.len(), limits.input.rank_range.max),
        (95, MAX_RANK)
    );
    assert_eq!(
        serde_json::to_value(&limits).unwrap()["gemm"]["c"].to_string(),
        r#"{"dataTypes":["float32","float16"],"rankRange":{"min":0,"max":2}}"#
    );
}

#[test]
fn an_op_takes_just_the_types_that_are_listed() {
    let limits = limits();
    for graph in samples::all() {
        let node = graph.producer(graph.outputs()[0].value);
        let listed = limits
            .ops
            .get(node.op.name())
            .filter(|_| node.op.name() != "dequantizeLinear");
        let Some(listed) = listed.and_then(|op| {
            ["input", "inputs", "a", "trueValue"]
                .iter()
                .find_map(|name| op.get(name))
        }) else {
            continue;
        };
        for dtype in DataType::ALL {
            let builder = Builder::new();
            let input = |(slot, value): (usize, &Option<_>)| {
                let ty = graph.ty((*value)?);
                builder
                    .input(
                        &slot.to_string(),
                        ty.with_dtype(if ty.dtype.is_float() { dtype } else { ty.dtype }),
                    )
                    .ok()
            };
            let result = builder.op(
                node.op.clone(),
                &node.slots.iter().enumerate().map(input).collect::<Vec<_>>(),
            );
            assert_eq!(
                result.is_ok(),
                listed.data_types.contains(&dtype),
                "{node} of {dtype}"
            );
        }
    }
}

#[test]
#[ignore = "needs ../shared"]
fn the_limits_cover_those_that_web_platform_tests_requires() {
    let path = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../../shared/wpt/limits/minimum_datatype_set.json"
    );
    let required: Value = serde_json::from_str(&std::fs::read_to_string(path).unwrap()).unwrap();
    let ours = serde_json::to_value(limits()).unwrap();
    for (op, operands) in required.as_object().unwrap() {
        for (name, required) in operands.as_object().unwrap() {
            // It requires nothing of l2Pool2d.
            if required["dataTypes"] == Value::Array(Vec::new()) {
                continue;
            }
            // The specification calls the operand of isNaN and isInfinite `a`.
            let ours = ours[op].get(name).unwrap_or(&ours[op]["a"]);
            let (types, rank) = (
                |limits: &Value| limits["dataTypes"].as_array().unwrap().clone(),
                |limits: &Value, end: &str| limits["rankRange"][end].as_u64(),
            );
            assert!(
                types(required)
                    .iter()
                    .all(|dtype| types(ours).contains(dtype)),
                "{op} {name}"
            );
            // It asks for a concat and a split of scalars, which have no axis.
            let least =
                rank(required, "min").max(["concat", "split"].contains(&&op[..]).then_some(1));
            assert!(
                rank(ours, "min") <= least && rank(required, "max") <= rank(ours, "max"),
                "{op} {name}"
            );
        }
    }
}
