//! A model exported for Core ML, run on the simulator as an app would run it.

use milane::{Array, Difference};
use milane_mil::package::{MODEL_PATH, WEIGHTS_PATH};
use milane_mil::{DType, Package, Tensor, Type};
use milane_sim::{CoreMl, Settings};

use crate::prefilling::generate;
use crate::workshop::Workshop;

const EXPORT: &str = "export --model base --format coreml --out m.mlpackage";

fn integers(values: &[i64]) -> Tensor {
    Tensor::from_values(
        Type::new(DType::I32, [values.len()]),
        values.iter().map(|&it| it as f64),
    )
    .unwrap()
}

/// The logits after `prompt`, which is read in two chunks, and after each of `next`.
fn logits(shop: &Workshop, prompt: &[i64], next: &[i64]) -> Array {
    let [model, weights] =
        [MODEL_PATH, WEIGHTS_PATH].map(|it| shop.read(&format!("m.mlpackage/{it}")).into());
    let mut session = CoreMl::new(Settings::default())
        .open(&Package { model, weights })
        .unwrap();
    let mut predict = |function, tokens: &[i64], position: usize, count: usize| {
        let [position, last] = [position, count - 1].map(|it| integers(&[it as i64]));
        let outputs = session.predict(
            function,
            &[
                ("tokens", integers(tokens)),
                ("position", position),
                ("last", last),
            ],
        );
        Vec::from_iter(outputs.unwrap()["logits"].values().map(|it| it as f32))
    };
    let mut all = Vec::new();
    for (start, chunk) in [(0, &prompt[..10]), (10, &prompt[10..])] {
        all = predict(
            "prefill",
            &[chunk, &[0; 64][chunk.len()..]].concat(),
            start,
            chunk.len(),
        );
    }
    for (at, &token) in next.iter().enumerate() {
        all.extend(predict("decode", &[token], prompt.len() + at, 1));
    }
    Array::new(&[all.len()], all).unwrap()
}

#[test]
fn prefill_and_decode_share_a_state_and_follow_the_cpu() {
    let shop = Workshop::with_base();
    let (result, expected) = generate(&shop, "--max-tokens 4 --precision f32");
    let ids = |field: &str| {
        Vec::from_iter(
            result[field]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| it.as_i64().unwrap()),
        )
    };
    let mut sizes = Vec::new();
    for (flags, tolerance) in [
        ("", 0.005),
        ("--quantize int8", 0.02),
        ("--quantize int4", 0.1),
    ] {
        shop.json(&format!("{EXPORT} --context 96 --force {flags}"));
        let difference = Difference::between(
            &logits(&shop, &ids("prompt_ids"), &ids("ids")[..3]),
            &expected,
        );
        assert!(difference.is_within(tolerance), "{flags}: {difference}");
        sizes.push(shop.read(&format!("m.mlpackage/{WEIGHTS_PATH}")).len());
    }
    assert!(sizes.is_sorted_by(|a, b| a > b), "{sizes:?}");
    assert!(shop.path("m.tokenizer/tokenizer.json").is_file());
    shop.refuses(EXPORT, &["--force"]);
    shop.refuses(&format!("{EXPORT} --force --context 257"), &["257", "256"]);
    shop.refuses(&format!("{EXPORT} --force --dtype f32"), &["f16"]);
}
