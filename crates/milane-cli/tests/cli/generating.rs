//! `generate` and `chat`, with models that are built to say a given thing.

use std::fs;

use milane_llm::Config;
use milane_llm::config::Parameter;
use milane_llm::weights::{self, Dtype, Entry, Stored};
use serde_json::{Value, json};

use crate::workshop::{VOCAB, Workshop, text};

const WIDTH: usize = 32;

/// Saves a model in `model` after whose every token of `chain` comes the next. None may repeat.
fn save_reciter(shop: &Workshop, chain: &[u32], context: usize) {
    let config = Config {
        tied: false,
        ..Config::llama(VOCAB, WIDTH, 8, 1, (2, 1), context)
    };
    let parameters = config.parameters();
    let entry = |it: &Parameter| Entry {
        name: it.to_string(),
        dtype: Dtype::F32,
        shape: it.shape(&config),
    };
    let entries: Vec<_> = parameters.iter().map(entry).collect();
    let tensor = |at: usize| {
        let shape = entries[at].shape.clone();
        let mut values = vec![f32::from(shape.len() == 1); shape.iter().product()];
        for (place, pair) in chain.windows(2).enumerate() {
            match parameters[at] {
                Parameter::Embedding => values[pair[0] as usize * WIDTH + place] = 1.0,
                Parameter::Classifier => values[pair[1] as usize * WIDTH + place] = 10.0,
                _ => {}
            }
        }
        Ok(Stored::from_f32(shape, values))
    };
    let dir = shop.path("model");
    fs::create_dir_all(&dir).unwrap();
    weights::write(&dir.join("model.safetensors"), &entries, &[], tensor).unwrap();
    config.save(&dir, Dtype::F32).unwrap();
    shop.tokenizer.save(&dir).unwrap();
}

/// A model that continues `>` with `words`, and then ends.
fn reciter(words: &str) -> Workshop {
    let shop = Workshop::new();
    let chain = [
        shop.tokenizer.encode(&format!(">{words}")).unwrap(),
        vec![shop.tokenizer.eos().unwrap()],
    ]
    .concat();
    save_reciter(&shop, &chain, 64);
    shop
}

fn outcome(shop: &Workshop, flags: &str) -> [Value; 2] {
    let done = shop.json(&format!("generate --model model --prompt > {flags}"));
    [done["text"].clone(), done["finish_reason"].clone()]
}

#[test]
fn streams_whole_characters() {
    let shop = reciter("é猫🙂e\u{301}");
    assert_eq!(
        text(&shop.run("generate --model model --prompt >", "").stdout),
        ">é猫🙂e\u{301}\n"
    );
    assert_eq!(outcome(&shop, ""), ["é猫🙂e\u{301}", "stop"]);
    assert_eq!(outcome(&shop, "--stop 🙂e --stop x"), ["é猫", "stop"]);
    assert_eq!(outcome(&shop, "--max-tokens 7"), ["é猫\u{fffd}", "length"]);
    let output = shop.run(
        "generate --model model --prompt - --max-tokens 2",
        "\u{feff}>",
    );
    assert!(text(&output.stdout) == ">é\n" && text(&output.stderr).contains("--max-tokens 2"));
}

#[test]
fn stops_at_the_end_token_of_any_file() {
    let shop = reciter("abcdef");
    let id = |letter| shop.tokenizer.encode(letter).unwrap()[0];
    assert_eq!(outcome(&shop, ""), ["abcdef", "stop"]);
    shop.write(
        "model/generation_config.json",
        json!({"eos_token_id": id("e")}).to_string(),
    );
    assert_eq!(outcome(&shop, ""), ["abcd", "stop"]);
    shop.edit_json("model/config.json", |it| {
        it["eos_token_id"] = json!([id("z"), id("c")])
    });
    assert_eq!(outcome(&shop, ""), ["ab", "stop"]);
    assert_eq!(
        outcome(&shop, "--ignore-eos --max-tokens 6"),
        ["abcdef", "length"]
    );
}

#[test]
fn an_id_that_the_tokenizer_lacks_is_no_text() {
    let shop = Workshop::new();
    let ids = shop.tokenizer.encode(">ab").unwrap();
    assert!(shop.tokenizer.len() <= 253);
    save_reciter(&shop, &[ids[0], ids[1], 253, ids[2]], 64);
    assert_eq!(outcome(&shop, "--max-tokens 3"), ["ab", "length"]);
}

#[test]
fn stays_inside_the_context() {
    let shop = Workshop::new();
    save_reciter(&shop, &shop.tokenizer.encode("xx").unwrap(), 16);
    let generate = |length| {
        format!(
            "generate --model model --max-tokens 8 --prompt {}",
            "x".repeat(length)
        )
    };
    let done = shop.json(&generate(15));
    assert_eq!([&done["text"], &done["finish_reason"]], ["x", "length"]);
    shop.refuses(&generate(16), &["16 tokens", "context of 16"]);
    shop.refuses(&generate(17), &["17 tokens", "context of 16"]);
}

#[test]
fn control_characters_reach_json_but_no_terminal() {
    let shop = reciter("\x1b[2J\r\u{9b}\x07");
    let shown = text(&shop.run("generate --model model --prompt >", "").stdout);
    assert!(
        shown.contains("[2J") && !shown.trim_end().contains(char::is_control),
        "{shown:?}"
    );
    assert_eq!(outcome(&shop, "")[0], "\x1b[2J\r\u{9b}\x07");
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let shop = reciter("abc");
    let mut child = shop
        .command("generate --model model --prompt -")
        .spawn()
        .unwrap();
    drop(child.stdout.take());
    let output = child.wait_with_output().unwrap();
    assert_eq!(
        (output.status.code(), text(&output.stderr)),
        (Some(0), String::new())
    );
}

#[test]
fn a_seed_repeats_a_sample() {
    let shop = Workshop::with_base();
    let sample = |seed| {
        shop.json(&format!(
            "generate --model base --max-tokens 12 --ignore-eos --seed {seed}"
        ))["ids"]
            .clone()
    };
    assert!(sample(1) == sample(1) && sample(1) != sample(2));
}

#[test]
fn quantized_weights_give_nearly_the_same_loss() {
    let shop = Workshop::with_base();
    shop.json("train --model base --data data.bin --seq 8 --steps 30 --lr 0.01 --out run");
    let loss = |flags| {
        shop.json(&format!("eval --model run --data data.bin {flags}"))["loss"]
            .as_f64()
            .unwrap()
    };
    let exact = loss("");
    for (flags, within) in [("--quantize int8", 0.01), ("--quantize int4", 0.1)] {
        let error = (loss(flags) / exact - 1.0).abs();
        assert!(error > 0.0 && error < within, "{flags}: {error}");
    }
}

#[test]
fn chat_reads_only_the_new_turn() {
    let shop = Workshop::with_base();
    shop.json("train --model base --data chat.jsonl --steps 20 --lr 0.01 --out run");
    let output = shop.run(
        "chat --model run --temperature 0 --max-tokens 4 --json",
        "1?\r\n\n2?\n/reset\n1?\n",
    );
    let result: Value = serde_json::from_slice(&output.stdout).unwrap();
    let [first, second, again] = &result["turns"].as_array().unwrap()[..] else {
        panic!("{result}")
    };
    let length = first["prompt_ids"].as_array().unwrap().len() as u64;
    assert!(
        first["cached_tokens"] == 0 && second["cached_tokens"].as_u64().unwrap() > length,
        "{result}"
    );
    assert_eq!(
        [&again["prompt_ids"], &again["ids"]],
        [&first["prompt_ids"], &first["ids"]]
    );

    let ids: Vec<u32> = serde_json::from_value(second["prompt_ids"].clone()).unwrap();
    let prompt: String = ids
        .iter()
        .map(|&id| shop.tokenizer.token(id).unwrap().replace('Ċ', "\n"))
        .collect();
    let fresh = shop.run(
        "generate --model run --raw --prompt - --temperature 0 --max-tokens 4 --json",
        &prompt,
    );
    let fresh: Value = serde_json::from_slice(&fresh.stdout).unwrap();
    assert_eq!(
        [&fresh["prompt_ids"], &fresh["ids"]],
        [&second["prompt_ids"], &second["ids"]]
    );
}

#[test]
fn says_what_to_do_about_a_model_that_cannot_answer() {
    let shop = reciter("abc");
    shop.refuses(
        "generate --model qwen3-0.6b",
        &["random weights", "Qwen/Qwen3-0.6B", "--scratch"],
    );
    shop.refuses(
        "chat --model model",
        &["no chat template", "milane generate"],
    );
    shop.refuses(
        "generate --model model --max-tokens 1 --logits model/model.safetensors",
        &["another file"],
    );
    shop.refuses(
        "generate --model model --top-p 2",
        &["top-p", "from 0 to 1"],
    );
    fs::remove_file(shop.path("model/tokenizer.json")).unwrap();
    shop.refuses("generate --model model --prompt a", &["--tokenizer"]);
}
