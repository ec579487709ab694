//! Prompts on one of Apple's devices, and decoding on the other.

use milane::{Array, Difference};
use serde_json::Value;

use crate::workshop::Workshop;

const GENERATE: &str =
    "generate --model base --raw --ignore-eos --temperature 0 --threads 1 --logits logits";

/// The result, and the logits of each token.
pub fn generate(shop: &Workshop, flags: &str) -> (Value, Array) {
    let (result, file) = (
        shop.json(&format!(
            "{GENERATE} --prompt two-devices-share-one-cache {flags}"
        )),
        shop.read("logits"),
    );
    let header = u64::from_le_bytes(file[..8].try_into().unwrap()) as usize;
    let values: Vec<_> = file[8 + header..]
        .as_chunks()
        .0
        .iter()
        .map(|&it| f32::from_le_bytes(it))
        .collect();
    (result, Array::new(&[values.len()], values).unwrap())
}

#[test]
fn either_direction_follows_the_cpu_and_copies_no_cache() {
    let shop = Workshop::with_base();
    let (_, expected) = generate(&shop, "--max-tokens 4 --precision f32");
    for (prefill, decode) in [("coreml-sim", "ane-sim"), ("ane-sim", "coreml-sim")] {
        let (result, logits) = generate(
            &shop,
            &format!("--max-tokens 4 --prefill-device {prefill} --device {decode}"),
        );
        let difference = Difference::between(&logits, &expected);
        assert!(difference.is_within(0.005), "{prefill}: {difference}");

        let [decoder, reader] = [0, 1].map(|at| &result["devices"][at]);
        assert!(reader["dispatches"].as_u64() > Some(0), "{result}");
        let coreml = if prefill == "ane-sim" {
            decoder
        } else {
            reader
        };
        assert_eq!(coreml["coreml"]["bytes_copied"], 0);
        // The decoder's host traffic is what it is when there is nothing to hand over.
        let alone = shop.json(&format!(
            "{GENERATE} --prompt x --max-tokens 3 --device {decode}"
        ));
        for count in ["dispatches", "host_bytes"] {
            assert_eq!(
                decoder[count], alone["devices"][0][count],
                "{count} of {decode}"
            );
        }
    }
    shop.refuses(
        &format!("{GENERATE} --prefill-device coreml-sim"),
        &["share a cache", "cpu"],
    );
}

#[test]
fn core_ml_copies_nothing_of_a_bf16_embedding() {
    let shop = Workshop::with_base();
    shop.json("export --model base --format hf --dtype bf16 --out narrow");
    let result =
        shop.json("generate --model narrow --raw --prompt abc --max-tokens 3 --device coreml-sim");
    assert_eq!(
        result["devices"][0]["coreml"]["bytes_copied"], 0,
        "{result}"
    );
}
