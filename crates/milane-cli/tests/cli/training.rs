//! What `train` does by default, and what it refuses.

use std::fs;

use serde_json::json;

use crate::workshop::{TRAIN, Workshop, text};

#[test]
fn learns_a_text_with_no_flag_but_the_data() {
    let shop = Workshop::new();
    shop.write(
        "book.txt",
        "one two three four five six seven\n".repeat(300),
    );
    let output = shop.run("train --data book.txt --steps 40 --batch 2 --seq 16", "");
    let (told, result) = (text(&output.stderr), text(&output.stdout));
    assert!(
        ["tiny", "tokens", "lr", "memory"]
            .iter()
            .all(|it| told.contains(it)),
        "{told}"
    );
    assert!(
        result.contains("three four five") && result.contains("Validation loss"),
        "{result}"
    );
    let losses = shop.series("runs/tiny-1", "validation", "loss");
    assert!(
        losses.len() == 10 && losses[9] < losses[0] / 4.0,
        "{losses:?}"
    );
    let done =
        shop.json("generate --model runs/tiny-1 --prompt one --temperature 0 --max-tokens 3");
    assert_eq!(done["text"], " two three four");
}

#[test]
fn defaults_follow_the_kind_of_run() {
    let shop = Workshop::with_base();
    let settings = |flags: &str, names: &[&str]| {
        let settings = shop.json(&format!("train {flags} --stop-after 0"))["settings"].clone();
        names
            .iter()
            .map(|it| settings[it].as_f64().unwrap())
            .collect::<Vec<_>>()
    };
    let names = ["batch", "steps", "warmup", "weight_decay", "clip", "seed"];
    shop.write_tokens("long.bin", (0..60_000).map(|it| it % 200));
    assert_eq!(
        settings("--data long.bin", &names),
        [10.0, 67.0, 3.0, 0.1, 1.0, 0.0]
    );
    assert_eq!(
        settings("--model config.json --data long.bin --seq 1", &names)[1..3],
        [10_000.0, 100.0]
    );
    let names = ["batch", "steps", "lr", "weight_decay"];
    assert_eq!(
        settings("--model base --data chat.jsonl", &names),
        [8.0, 15.0, 2e-5, 0.0]
    );
    assert_eq!(
        settings("--model base --data chat.jsonl --lora 4 --out lora", &names),
        [8.0, 15.0, 2e-4, 0.0]
    );
    let adapter: serde_json::Value =
        serde_json::from_slice(&shop.read("lora/adapter_config.json")).unwrap();
    assert_eq!(
        (
            &adapter["lora_alpha"],
            adapter["target_modules"].as_array().unwrap().len()
        ),
        (&json!(8), 7)
    );
}

#[test]
fn the_schedule_counts_updates_whatever_the_accumulation() {
    let shop = Workshop::new();
    for accum in [1, 4] {
        let run = format!("run{accum}");
        shop.json(&format!(
            "{TRAIN} --steps 12 --warmup 4 --lr 0.01 --accum {accum} --out {run}"
        ));
        let rates = shop.series(&run, "step", "lr");
        assert_eq!(
            (rates.len(), rates[0], rates[3], rates[11]),
            (12, 0.0025, 0.01, 0.001)
        );
        assert_eq!(
            shop.series(&run, "step", "tokens"),
            [16.0 * f64::from(accum); 12]
        );
    }
}

#[test]
fn a_step_that_is_split_to_fit_memory_is_the_same_step() {
    let shop = Workshop::new();
    shop.write_tokens("long.bin", (0..4000).map(|it| it * 7 % 200));
    let train =
        "train --model config.json --data long.bin --steps 2 --precision f32 --eval-every 0";
    let whole = shop.json(&format!("{train} --out whole"))["settings"]["memory_bytes"]
        .as_u64()
        .unwrap();
    let split = shop.json(&format!("{train} --out split --max-memory {}B", whole - 1));
    assert_eq!(
        [&split["settings"]["batch"], &split["settings"]["accum"]],
        [5, 2]
    );
    let kept = shop.json(&format!(
        "{train} --out kept --batch 10 --max-memory {}B",
        whole - 1
    ));
    assert_eq!(kept["settings"]["recompute"], true);
    for (run, field) in [
        ("split", "loss"),
        ("split", "grad_norm"),
        ("kept", "grad_norm"),
    ] {
        let [ours, expected] = [run, "whole"].map(|it| shop.series(it, "step", field)[1]);
        assert!(
            (ours / expected - 1.0).abs() < 1e-5,
            "{run}: {ours} and {expected}"
        );
    }
}

#[test]
fn refuses_bad_data_and_shapes_before_making_a_folder() {
    let shop = Workshop::new();
    let train = "train --model config.json --seq 8 --steps 1 --out run --data";
    for (ids, words) in [
        (0..0, ["few.bin", ""]),
        (0..8, ["8 tokens", "needs 9"]),
        (200..257, ["256", "vocabulary"]),
    ] {
        shop.write_tokens("few.bin", ids);
        shop.refuses(&format!("{train} few.bin"), &words);
    }
    shop.write(
        "long.jsonl",
        json!({"prompt": "x".repeat(40), "completion": "y"}).to_string(),
    );
    shop.refuses(
        &format!("{train} long.jsonl --tokenizer tokenizer"),
        &["1 of 1 rows", "--seq"],
    );
    shop.refuses(
        &format!("{train} data.bin --lora 4"),
        &["random weights", "--scratch"],
    );
    shop.refuses(
        &format!("{train} data.bin --max-memory 1MB"),
        &["memory", "--max-memory"],
    );
    shop.refuses(
        "train --model qwen3-0.6b --data data.bin --batch 60000 --out run",
        &["of memory"],
    );
    shop.edit_json("config.json", |it| it["num_key_value_heads"] = json!(3));
    shop.refuses(
        &format!("{train} data.bin"),
        &["config.json", "num_key_value_heads"],
    );
    shop.edit_json("config.json", |it| {
        (
            it["num_key_value_heads"],
            it["hidden_size"],
            it["intermediate_size"],
        ) = (json!(2), json!(1 << 20), json!(1 << 22));
    });
    shop.refuses(
        &format!("{train} data.bin"),
        &["of memory", "smaller model"],
    );
    assert!(!shop.path("run").exists());
    shop.write_tokens("few.bin", 0..9);
    assert_eq!(
        shop.json("train --seq 8 --steps 1 --data few.bin")["step"],
        1
    );
}

#[test]
fn replaces_nothing_unless_forced() {
    let shop = Workshop::with_base();
    let weights = shop.read("base/model.safetensors");
    shop.refuses(
        &format!("{TRAIN} --out base"),
        &["already holds a run", "--resume", "--force"],
    );
    shop.refuses(
        &format!("{TRAIN} --out tokenizer --force"),
        &["other files"],
    );
    shop.refuses(
        "train --model base --data data.bin --out base --force",
        &["starts from"],
    );
    shop.refuses(
        "train --model base/best --data data.bin --out base --force",
        &["starts from"],
    );
    shop.refuses(
        &format!("{TRAIN} --out base --force --data missing.bin"),
        &["missing.bin"],
    );
    assert!(shop.read("base/model.safetensors") == weights);
    shop.write("base/notes.txt", "mine");
    shop.json(&format!("{TRAIN} --out base --force --steps 3"));
    assert_eq!(shop.series("base", "step", "step"), [1.0, 2.0, 3.0]);
    assert!(shop.path("base/notes.txt").exists() && !shop.path("base/tokenizer.json").exists());
}

#[test]
fn a_diverging_run_keeps_its_last_good_checkpoint() {
    let shop = Workshop::new();
    // Each step multiplies the matrices by about -1e6.
    let flags = "--lr 1 --weight-decay 1e6 --steps 30 --save-every 1 --eval-every 0 --out run";
    shop.refuses(
        &format!("{TRAIN} {flags}"),
        &["diverged", "is kept", "--lr"],
    );
    assert_eq!(shop.events("run", "end")[0]["outcome"], "failed");
    assert!(shop.json("eval --model run --data data.bin")["loss"].is_f64());
}

#[test]
fn names_the_best_weights_when_the_last_are_worse() {
    let shop = Workshop::new();
    // The held-out tail counts backwards, which training makes ever less likely.
    shop.write_tokens(
        "data.bin",
        (0..400).map(|it| if it < 380 { it % 5 } else { 4 - it % 5 }),
    );
    let result = text(
        &shop
            .run(&format!("{TRAIN} --steps 50 --lr 0.02 --out run"), "")
            .stdout,
    );
    assert!(result.contains("run/best"), "{result}");
    shop.write_tokens("tail.bin", (0..20).map(|it| 4 - it % 5));
    let best = shop
        .series("run", "validation", "loss")
        .into_iter()
        .fold(f64::MAX, f64::min);
    let loss = shop.json("eval --model run/best --data tail.bin --seq 8")["loss"]
        .as_f64()
        .unwrap();
    assert!((loss / best - 1.0).abs() < 0.01, "{loss} and {best}");
}

#[test]
fn fine_tuning_lowers_the_loss_and_leaves_the_base_alone() {
    let shop = Workshop::with_base();
    let weights = shop.read("base/model.safetensors");
    for (run, flags) in [("full", ""), ("lora", "--lora 4 --system Brief.")] {
        shop.json(&format!(
            "train --model base --data chat.jsonl --out {run} {flags}"
        ));
        let losses = shop.series(run, "validation", "loss");
        assert!(losses.last() < losses.first(), "{losses:?}");
    }
    assert!(shop.read("base/model.safetensors") == weights);
    let ask = |flags| {
        shop.json(&format!("generate --prompt 1? --max-tokens 1 {flags}"))["prompt_ids"].clone()
    };
    assert_eq!(ask("--model lora"), ask("--model base --system Brief."));
    shop.refuses("generate --model full --adapter lora", &["lora"]);
    fs::remove_file(shop.path("base/model.safetensors")).unwrap();
    shop.refuses("generate --model lora", &["base model", "--adapter"]);
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "takes half a minute"]
fn slow_memory_is_flat_over_10000_steps() {
    let shop = Workshop::with_base();
    let train = "train --model base --data chat.jsonl --batch 3 --steps 20000 --save-every 500 --eval-every 250 --threads 1 --out run";
    let mut child = shop
        .command(train)
        .stderr(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    let status = format!("/proc/{}/status", child.id());
    let mut lines = std::io::BufRead::lines(std::io::BufReader::new(child.stderr.take().unwrap()));
    let [early, late] = [" 1000/", " 11000/"].map(|step| {
        assert!(lines.any(|line| line.unwrap().contains(step)));
        let status = fs::read_to_string(&status).unwrap();
        let resident = status
            .split_whitespace()
            .skip_while(|it| *it != "RssAnon:")
            .nth(1);
        resident.unwrap().parse::<usize>().unwrap()
    });
    child.kill().unwrap();
    child.wait().unwrap();
    println!("{early} KiB, and then {late} KiB");
    assert!(late < early + 1024);
}
