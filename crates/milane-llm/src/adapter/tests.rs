use std::fs;

use super::*;
use crate::Source;
use crate::chat::{ChatOptions, Message};
use crate::config::Parameter;
use crate::export::{ExportOptions, export};
use crate::fixtures::{Dir, assert_refused, small_config, write_random};

fn adapter_of(base: &Source) -> Dir {
    let (dir, lora) = (Dir::new(), Lora::new(2, 6.0, &[Linear::Query], 1..2));
    lora.save(dir.path(), &base.base()).unwrap();
    write_random(
        &dir.join("adapter_model.safetensors"),
        &lora.entries(&base.config),
    );
    dir
}

#[test]
fn an_adapter_finds_its_base_and_is_refused_on_another() {
    let base = Dir::with_model(&small_config());
    let adapter = adapter_of(&base.source().unwrap());
    assert_eq!(
        adapter.source().unwrap().adapter.unwrap().lora.targets,
        [(1, Linear::Query)]
    );
    let on = |model: &Dir| Source::open(model.name(), Some(adapter.path()));
    assert!(
        on(&Dir::sharded()).is_ok(),
        "the same weights, moved and sharded"
    );
    assert_refused(
        on(&Dir::with_model(&Config {
            tied: false,
            ..small_config()
        })),
        &["was trained on"],
    );
    assert_refused(
        on(&Dir::with_model(&Config {
            width: 16,
            ..small_config()
        })),
        &["adapter_model.safetensors", "has shape [2, 32]"],
    );
    adapter.write("adapter_base.json", r#"{"version": 2, "fingerprint": []}"#);
    assert_refused(on(&base), &["format version 2"]);
    adapter.edit("adapter_config.json", |it| it["use_dora"] = json!(true));
    assert_refused(on(&base), &["adapter_config.json", "use_dora"]);
}

#[test]
fn an_adapter_reaches_no_model_whose_weights_it_does_not_know() {
    let private = Dir::with_model(&small_config());
    let adapter = adapter_of(&private.source().unwrap());
    adapter.edit("adapter_base.json", |it| it["fingerprint"] = json!("guess"));
    assert_refused(adapter.source(), &["are not at", "--adapter"]);
    fs::remove_file(adapter.join("adapter_base.json")).unwrap();
    assert_refused(adapter.source(), &["is not a Hub id", "--adapter"]);
    Source::open(private.name(), Some(adapter.path())).unwrap();
}

#[test]
fn an_export_has_the_adapter_and_the_chat_options_built_in() {
    let (base, out) = (Dir::with_model(&small_config()), Dir::new());
    let adapter = adapter_of(&base.source().unwrap());
    let system = "say \"{{ 1 }}\" %} \\ é\n";
    ChatOptions {
        system: Some(system.into()),
        think: None,
    }
    .save(adapter.path())
    .unwrap();
    let source = adapter.source().unwrap();
    let options = ExportOptions {
        out: out.path().into(),
        ..ExportOptions::default()
    };
    export(&source, &options, |_, _| {}).unwrap();

    let (a, b) = source
        .adapter
        .as_ref()
        .unwrap()
        .pair(1, Linear::Query)
        .unwrap()
        .unwrap();
    let (a, b) = (a.to_f32(), b.to_f32());
    let query = |it: &Dir| {
        it.source()
            .unwrap()
            .weights
            .unwrap()
            .get(Parameter::Weight(1, Linear::Query))
            .unwrap()
            .to_f32()
    };
    for (at, (merged, plain)) in query(&out).into_iter().zip(query(&base)).enumerate() {
        let change: f32 = (0..2)
            .map(|rank| b[at / 32 * 2 + rank] * a[rank * 32 + at % 32])
            .sum();
        assert!((merged - plain - 3.0 * change).abs() < 1e-6);
    }
    let prompt = |dir: &Dir, options| {
        dir.tokenizer()
            .chat_template()
            .unwrap()
            .unwrap()
            .prompt(&[Message::user("hi")], options)
            .unwrap()
    };
    assert_eq!(
        prompt(&out, &ChatOptions::default()),
        prompt(&base, &source.chat)
    );
}
