//! Training on the simulated Neural Engine.

use serde_json::Value;

use crate::workshop::{TRAIN, Workshop, text};

const ENGINE: &str = "--device ane-sim";
const SHORT: &str = "--steps 6 --eval-every 0 --sample-tokens 0";

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[track_caller]
fn assert_same_losses(shop: &Workshop, run: &str, reference: &str) {
    let [ours, theirs] = [run, reference].map(|it| shop.series(it, "step", "loss"));
    let is_near = |(ours, theirs): (&f64, &f64)| (ours / theirs - 1.0).abs() < 2e-3;
    assert!(
        ours.len() == theirs.len() && ours.iter().zip(&theirs).all(is_near),
        "{run}: {ours:?}, not {theirs:?}"
    );
}

#[test]
fn a_run_resumes_exactly_and_on_either_device() {
    let shop = Workshop::new();
    let summary = text(
        &shop
            .run(&format!("{TRAIN} {SHORT} {ENGINE} --out whole"), "")
            .stdout,
    );
    assert!(
        summary.contains("simulated M4")
            && summary.contains("5 dispatches")
            && summary.contains("programs"),
        "{summary}"
    );
    let program = shop
        .path("whole/programs")
        .read_dir()
        .unwrap()
        .next()
        .unwrap()
        .unwrap();
    assert!(program.path().join("model.mil").is_file());

    let cpu = "--device cpu --precision f32";
    for (run, first, second) in [
        ("same", ENGINE, ""),
        ("leaves", ENGINE, cpu),
        ("joins", cpu, ENGINE),
    ] {
        shop.json(&format!(
            "{TRAIN} {SHORT} {first} --stop-after 3 --out {run}"
        ));
        shop.json(&format!("train --resume {second} --out {run}"));
        assert_same_losses(&shop, run, "whole");
        assert_eq!(
            shop.events(run, "step")[5]["dispatches"].is_u64(),
            second != cpu
        );
    }
    assert!(shop.read("same/model.safetensors") == shop.read("whole/model.safetensors"));
}

#[test]
fn every_fault_ends_in_a_warning_and_the_same_training() {
    let shop = Workshop::new();
    shop.json(&format!(
        "{TRAIN} {SHORT} --device cpu --precision f32 --out cpu"
    ));
    let faults = [
        "fail-compile@2",
        "fail-load",
        "wrong-program@3",
        "fail-evaluate@20..",
        "stale-result@21",
        "wrong-result@22",
    ];
    for fault in faults {
        let mut command = shop.command(&format!("{TRAIN} {SHORT} {ENGINE} --out run --force"));
        let output = command.env("MILANE_SIM", fault).output().unwrap();
        let message = text(&output.stderr);
        assert!(
            output.status.success() && message.contains("warning"),
            "{fault}: {message}"
        );
        assert_same_losses(&shop, "run", "cpu");
    }
}

#[test]
fn the_counts_of_a_dry_run_are_those_of_a_step() {
    let shop = Workshop::new();
    for plan in ["fast", "safe"] {
        let command = format!("{TRAIN} {SHORT} {ENGINE} --plan {plan} --accum 2 --out {plan}");
        let forecast = shop.json(&format!("{command} --dry-run"));
        assert!(!shop.path(plan).exists());
        let counted = &shop.json(&command)["counts"];
        for count in [
            "dispatches",
            "device_flops",
            "host_flops",
            "device_bytes",
            "host_bytes",
        ] {
            let (planned, counted) = (number(&forecast["counts"][count]), number(&counted[count]));
            // A step also writes RoPE's tables.
            assert!(
                (planned - counted).abs() <= 0.005 * counted,
                "{plan} {count}: {planned}, not {counted}"
            );
        }
    }
}

#[test]
fn stories110m_stays_within_its_counts() {
    let shop = Workshop::new();
    let forecast = shop.json(&format!("train --model stories110m --data data.bin --eval-every 0 --max-memory 8GB {ENGINE} --dry-run"));
    assert_eq!(forecast["tokens"], 2560);
    let per_256_tokens = |value| number(value) / 10.0;
    assert!(per_256_tokens(&forecast["counts"]["dispatches"]) <= 24.0);
    assert!(per_256_tokens(&forecast["counts"]["host_bytes"]) <= 120e6);
    assert!(number(&forecast["counts"]["compiles"]) <= 16.0);
    assert!(per_256_tokens(&forecast["estimate"]["seconds"]) <= 0.045);
    let layers = forecast["graphs"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["times"] == 12);
    let pieces: Vec<_> = layers
        .flat_map(|it| it["plan"]["pieces"].as_array().unwrap())
        .filter(|it| it["overlapped"] == false)
        .collect();
    assert!(
        pieces.len() == 2 && pieces.iter().all(|it| it["on_device"] == true),
        "a layer's pass is one program"
    );
}

#[test]
fn lora_on_the_qwen3_shape_is_planned_within_4_gb() {
    let shop = Workshop::new();
    shop.write_tokens("long.bin", 0..2000);
    let model = "--model qwen3-0.6b --scratch --lora 8 --seq 1024 --batch 1 --max-memory 4GB";
    let forecast = shop.json(&format!(
        "train {model} --data long.bin --eval-every 0 {ENGINE} --dry-run"
    ));
    assert_eq!(forecast["settings"]["recompute"], false);
    assert!(number(&forecast["counts"]["compiles"]) <= 16.0);
}

#[test]
fn what_the_engine_cannot_do_is_refused() {
    let shop = Workshop::with_base();
    shop.refuses(
        &format!("{TRAIN} {ENGINE} --precision bf16 --out run"),
        &["f16, not bf16"],
    );
    let generate = format!("generate --model base --prompt a --max-tokens 2 {ENGINE}");
    shop.refuses(&format!("{generate} --quantize int4"), &["no int4"]);
    shop.write("empty.txt", "");
    shop.refuses(
        &format!("{generate} --quantize int8 --calibration empty.txt"),
        &["empty.txt", "no text"],
    );
    assert_eq!(
        shop.json(&format!("{generate} --quantize int8 --ignore-eos"))["token_counts"]["dispatches"],
        1
    );
}
