//! Model folders and exports.

use std::fs;
use std::path::Path;

use milane_llm::export::{ExportOptions, Exported, Format, export};
use milane_llm::{Config, Result, Source};
use serde_json::json;

use crate::fixtures::{Dir, PROSE, assert_refused, small_config};

fn options(format: Format, out: &Path) -> ExportOptions {
    ExportOptions {
        format,
        out: out.into(),
        ..ExportOptions::default()
    }
}

pub fn write(source: &Source, format: Format, out: &Path) -> Result<Exported> {
    export(source, &options(format, out), |_, _| {})
}

fn values(source: &Source) -> Vec<Vec<f32>> {
    let weights = source.weights.as_ref().unwrap();
    source
        .config
        .parameters()
        .iter()
        .map(|it| weights.get(it).unwrap().to_f32())
        .collect()
}

#[test]
fn shards_are_one_model_and_a_bad_one_is_named() {
    let dir = Dir::sharded();
    assert_eq!(
        values(&dir.source().unwrap()),
        values(&Dir::with_model(&small_config()).source().unwrap())
    );
    let whole = fs::read(dir.join("2.safetensors")).unwrap();
    for length in [0, 20, whole.len() / 2, whole.len() - 1] {
        dir.write("2.safetensors", &whole[..length]);
        assert_refused(dir.source(), &["2.safetensors", "cut off"]);
    }
    dir.write(
        "2.safetensors",
        "version https://git-lfs.github.com/spec/v1\n",
    );
    assert_refused(dir.source(), &["2.safetensors", "git lfs pull"]);
    fs::remove_file(dir.join("2.safetensors")).unwrap();
    assert_refused(dir.source(), &["2.safetensors", "is missing"]);
}

#[test]
fn weights_must_be_those_of_the_config() {
    for (field, value, cause) in [
        (
            "intermediate_size",
            json!(48),
            "has shape [32, 64], but config.json needs [32, 48]",
        ),
        ("num_hidden_layers", json!(1), "has no place"),
        (
            "tie_word_embeddings",
            json!(false),
            "has no tensor lm_head.weight",
        ),
    ] {
        let dir = Dir::with_model(&small_config());
        dir.edit("config.json", |it| it[field] = value);
        assert_refused(dir.source(), &["model.safetensors", cause]);
    }
    assert_refused(
        Source::open("stories15m", None).unwrap().require_weights(),
        &["random weights", "--scratch"],
    );
}

#[test]
fn no_name_or_link_leads_out_of_a_folder() {
    let (dir, other) = (Dir::sharded(), Dir::with_model(&small_config()));
    let outside = other.join("model.safetensors");
    for name in [outside.to_str().unwrap(), "../model.safetensors"] {
        dir.write(
            "model.safetensors.index.json",
            json!({"weight_map": {"a": name}}).to_string(),
        );
        assert_refused(dir.source(), &["not a file of this folder"]);
    }
    #[cfg(unix)]
    for name in [
        "model.safetensors",
        "config.json",
        "tokenizer.json",
        "chat_template.jinja",
    ] {
        let dir = Dir::with_model(&small_config());
        fs::remove_file(dir.join(name)).unwrap();
        std::os::unix::fs::symlink(other.join(name), dir.join(name)).unwrap();
        assert_refused(
            dir.source().and_then(|it| it.tokenizer()),
            &[name, "leaves the model's folder"],
        );
    }
}

#[test]
#[cfg(unix)]
fn a_checkpoints_tokenizer_lies_in_its_folder() {
    let (dir, out, other) = (Dir::with_model(&small_config()), Dir::new(), Dir::new());
    let files = write(&dir.source().unwrap(), Format::Llama2c, &out.join("a.bin"))
        .unwrap()
        .files;
    fs::rename(&files[1], other.join("moved.bin")).unwrap();
    std::os::unix::fs::symlink(other.join("moved.bin"), out.join("tokenizer.bin")).unwrap();
    let source = Source::open(files[0].to_str().unwrap(), None).unwrap();
    assert_refused(
        source.tokenizer(),
        &["tokenizer.bin", "leaves the model's folder"],
    );
}

#[test]
fn grouped_heads_and_the_tokenizer_survive_llama2c_and_back() {
    for tied in [true, false] {
        let (dir, out) = (
            Dir::with_model(&Config {
                tied,
                ..small_config()
            }),
            Dir::new(),
        );
        write(
            &dir.source().unwrap(),
            Format::Llama2c,
            &out.join("model.bin"),
        )
        .unwrap();
        let imported = Source::open(out.join("model.bin").to_str().unwrap(), None).unwrap();
        let back = Dir::new();
        write(&imported, Format::Hf, back.path()).unwrap();
        assert_eq!(
            values(&back.source().unwrap()),
            values(&dir.source().unwrap())
        );
        assert_eq!(
            back.tokenizer().encode(PROSE).unwrap(),
            dir.tokenizer().encode(PROSE).unwrap()
        );
    }
}

#[test]
fn an_export_replaces_nothing_unasked_and_never_its_model() {
    let (dir, out) = (Dir::with_model(&small_config()), Dir::new());
    let source = dir.source().unwrap();
    let force = |format, out: &Path| {
        export(
            &source,
            &ExportOptions {
                force: true,
                ..options(format, out)
            },
            |_, _| {},
        )
    };
    for (format, name) in [
        (Format::Hf, "hf"),
        (Format::Gguf, "a.gguf"),
        (Format::Llama2c, "a.bin"),
    ] {
        write(&source, format, &out.join(name)).unwrap();
        assert_refused(write(&source, format, &out.join(name)), &["--force"]);
        force(format, &out.join(name)).unwrap();
    }
    assert_refused(force(Format::Hf, out.path()), &["never replaced"]);
    assert_refused(
        force(Format::Hf, dir.path()),
        &["is the model being exported"],
    );
    assert_refused(
        force(Format::Gguf, &dir.join("model.safetensors")),
        &["is the model being exported"],
    );
    dir.edit("config.json", |it| it["rope_theta"] = json!(5e5));
    assert_refused(
        write(&dir.source().unwrap(), Format::Llama2c, &out.join("b.bin")),
        &["rope_theta"],
    );
}
