//! `config.json`: a field that changes the result is honoured or refused by name.

use milane_llm::Config;
use milane_llm::config::{Linear, RopeScaling};
use serde_json::{Value, json};

use crate::fixtures::{Dir, as_people_save, assert_refused, small_config};

fn with(fields: &Value) -> milane_llm::Result<Config> {
    let mut json = json!({
        "model_type": "llama", "vocab_size": 256, "hidden_size": 32, "intermediate_size": 64,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
    });
    json.as_object_mut()
        .unwrap()
        .extend(fields.as_object().unwrap().clone());
    Config::from_json(json)
}

#[test]
fn both_spellings_of_rope_mean_the_same() {
    let nested =
        with(&json!({"rope_parameters": {"rope_type": "default", "rope_theta": 500000}})).unwrap();
    assert_eq!(nested.rope.theta, 5e5);
    assert_eq!(
        nested,
        with(&json!({"rope_theta": 5e5, "rope_scaling": null})).unwrap()
    );
    for (outer, key) in [
        ("rope_scaling", "type"),
        ("rope_scaling", "rope_type"),
        ("rope_parameters", "rope_type"),
    ] {
        let scaling = json!({key: "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 16});
        let config = with(&json!({outer: scaling})).unwrap();
        assert_eq!(
            config.rope.scaling,
            RopeScaling::Llama3 {
                factor: 8.0,
                low: 1.0,
                high: 4.0,
                original_context: 16
            }
        );
        assert_eq!(Config::from_json(config.to_json()).unwrap(), config);
    }
}

#[test]
fn qwen3_has_its_own_head_size() {
    let config = with(&json!({"model_type": "qwen3", "head_dim": 16})).unwrap();
    assert_eq!(Linear::Query.shape(&config), [64, 32]);
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    for (fields, name) in [
        (json!({"model_type": "gemma"}), "gemma"),
        (
            json!({"architectures": ["LlamaForSequenceClassification"]}),
            "architectures",
        ),
        (
            json!({"rope_scaling": {"type": "yarn", "factor": 4}}),
            "yarn",
        ),
        (
            json!({"rope_scaling": {"rope_type": "llama3", "factor": 4}}),
            "low_freq_factor",
        ),
        (
            json!({"partial_rotary_factor": 0.5}),
            "partial_rotary_factor",
        ),
        (json!({"hidden_act": "gelu"}), "hidden_act"),
        (json!({"sliding_window": 8}), "sliding_window"),
        (
            json!({"model_type": "qwen2", "use_sliding_window": true, "max_window_layers": 1}),
            "use_sliding_window",
        ),
        (
            json!({"quantization_config": {"bits": 4}}),
            "quantization_config",
        ),
        (json!({"auto_map": {"AutoModel": "code.Model"}}), "auto_map"),
        (json!({"num_key_value_heads": 3}), "num_key_value_heads"),
        (json!({"num_attention_heads": 0}), "num_attention_heads"),
        (json!({"head_dim": 7}), "head_dim"),
        (json!({"hidden_size": "32"}), "hidden_size"),
        (json!({"vocab_size": -1}), "vocab_size"),
        (
            json!({"num_hidden_layers": 1u64 << 40}),
            "num_hidden_layers",
        ),
        (json!({"rms_norm_eps": 0}), "rms_norm_eps"),
    ] {
        assert_refused(with(&fields), &[name]);
    }
}

#[test]
fn the_presets_have_their_published_sizes() {
    let count = |name| Config::preset(name).unwrap().parameter_count();
    assert_eq!(count("stories110m"), 109_529_856);
    assert_eq!(count("qwen3-0.6b"), 596_049_920);
}

#[test]
fn a_config_reads_the_same_however_it_was_saved() {
    let (dir, config) = (Dir::new(), small_config());
    for bytes in as_people_save(&format!("{:#}\n", config.to_json())) {
        assert_eq!(
            Config::read(&dir.write("config.json", bytes)).unwrap(),
            config
        );
    }
    assert_refused(
        Config::read(&dir.write("config.json", "{\n\"a\": 1,\n}")),
        &["config.json", "line 3"],
    );
    assert_refused(
        Config::read(&dir.write("config.json", "[".repeat(1 << 20))),
        &["config.json"],
    );
}

#[test]
fn every_file_that_names_an_end_token_is_heard() {
    let dir = Dir::with_model(&Config {
        eos: vec![2, 7],
        ..small_config()
    });
    dir.write("generation_config.json", r#"{"eos_token_id": 9}"#);
    let spelled = dir.tokenizer().token(11).unwrap();
    dir.edit("tokenizer_config.json", |it| {
        it["eos_token"] = json!({"content": spelled})
    });
    let tokenizer = dir.tokenizer();
    let end_of_turn = tokenizer.id("<|im_end|>").unwrap();
    assert_eq!(
        dir.source().unwrap().stop_ids(&tokenizer).unwrap(),
        [2, 7, 9, 11, end_of_turn]
    );
}
