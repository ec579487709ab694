//! From files to rows and batches.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::{Corpus, DataOptions, Dataset, Packing, Row, pack};
use crate::chat::ChatOptions;
use crate::fixtures::{Dir, PROSE, as_people_save, assert_refused};
use crate::{Result, Tokenizer};

fn open(
    paths: &[&Path],
    tokenizer: Option<&Tokenizer>,
    seq: usize,
    hold_out: bool,
) -> Result<Dataset> {
    let paths: Vec<PathBuf> = paths.iter().map(|it| it.into()).collect();
    let options = DataOptions {
        seq,
        vocab: 300,
        chat: ChatOptions::default(),
        hold_out,
    };
    Dataset::new(Corpus::read(&paths)?, tokenizer, &options)
}

/// Every token of some running text.
fn tokens(paths: &[&Path], tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    let dataset = open(paths, Some(tokenizer), usize::MAX / 2, false)?;
    Ok(dataset.in_order().next().unwrap().tokens().to_vec())
}

fn token_file(ids: impl IntoIterator<Item = u16>) -> Vec<u8> {
    ids.into_iter().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn text_gives_the_same_tokens_however_it_was_saved() {
    let dir = Dir::with_tokenizer(None);
    let tokenizer = dir.tokenizer();
    // Long enough to be read in blocks, which the shift makes end inside each kind of character.
    let long = (0..8).map(|shift| "x".repeat(shift) + &"🙂é\n".repeat(34_000));
    for text in long.chain(["a\nb\n\nc".to_owned()]) {
        let expected = tokenizer.encode(&text).unwrap();
        for bytes in as_people_save(&text) {
            assert!(tokens(&[&dir.write("a.txt", bytes)], &tokenizer).unwrap() == expected);
        }
    }
}

#[test]
fn a_long_text_has_the_tokens_that_it_has_whole() {
    let dir = Dir::with_tokenizer(None);
    let mut rng = fastrand::Rng::with_seed(0);
    let parts = [
        " the",
        " cat",
        "sat",
        "\n",
        "  ",
        "'s",
        "<|endoftext|>",
        "12",
        "私",
    ];
    let mixed: String = (0..150_000)
        .map(|_| parts[rng.usize(..parts.len())])
        .collect();
    for adds_space in [false, true] {
        dir.edit("tokenizer.json", |it| {
            it["pre_tokenizer"]["add_prefix_space"] = json!(adds_space)
        });
        let tokenizer = dir.tokenizer();
        for text in [&mixed, &"thecat。".repeat(40_000)] {
            assert!(
                tokens(&[&dir.write("a.txt", text)], &tokenizer).unwrap()
                    == tokenizer.encode(text).unwrap()
            );
        }
    }
}

#[test]
fn what_is_not_text_is_refused_with_its_line() {
    let dir = Dir::with_tokenizer(None);
    let read = |name, bytes: &[u8]| tokens(&[&dir.write(name, bytes)], &dir.tokenizer());
    assert_refused(
        read("a.txt", b"one\ncaf\xe9 au lait\n"),
        &["a.txt:2", "UTF-8"],
    );
    assert_refused(
        read(
            "a.txt",
            &["a b\n".repeat(99_999).as_bytes(), b"\xc3"].concat(),
        ),
        &["a.txt:100000:"],
    );
    assert_refused(read("a.txt", b"a\0b\0c\0"), &["a.txt:1", "NUL"]);
    assert_refused(read("a.txt", b""), &["a.txt", "holds no data"]);
    assert_refused(read("a.parquet", b"PAR1"), &["a.parquet", "convert it"]);
    assert_refused(Corpus::read(&[dir.join("typo.txt")]), &["typo.txt"]);
}

#[test]
fn a_window_of_8_needs_9_tokens_inside_the_vocabulary() {
    let dir = Dir::new();
    let read = |bytes: Vec<u8>| open(&[&dir.write("a.bin", bytes)], None, 8, true);
    assert_refused(read(Vec::new()), &["a.bin", "holds no data"]);
    assert_refused(
        read(token_file(0..8)),
        &["a.bin", "has 8 tokens", "needs 9"],
    );
    assert_refused(
        read(token_file(292..=300)),
        &["a.bin", "token 8 is 300", "vocabulary of 300"],
    );
    assert_refused(read(vec![0; 19]), &["a.bin", "odd size"]);
    assert_eq!(
        read(token_file(0..9)).unwrap().step(0, 5, 2),
        vec![Row::text((0..9).collect()); 2]
    );
}

#[test]
fn a_token_file_shows_how_it_begins() {
    let dir = Dir::with_tokenizer(None);
    let ids = dir.tokenizer().encode(PROSE).unwrap();
    let path = dir.write("a.bin", token_file(ids.iter().map(|&it| it as u16)));
    let dataset = open(&[&path], Some(&dir.tokenizer()), 8, true).unwrap();
    assert!(
        dataset
            .summary()
            .to_string()
            .contains("begins \"The cat sat")
    );
}

#[test]
fn training_never_sees_the_held_out_tail() {
    let dir = Dir::new();
    let paths = [
        dir.write("a.bin", token_file(0..100)),
        dir.write("b.bin", token_file(100..300)),
    ];
    let dataset = open(&[&paths[0], &paths[1]], None, 16, true).unwrap();
    assert_eq!(dataset.validation(), [Row::text((285..300).collect())]);
    let rows = dataset.step(7, 0, 200);
    for row in &rows {
        let first = row.tokens()[0];
        assert!(row.tokens().iter().copied().eq(first..first + 17) && first + 17 <= 285);
    }
    assert_eq!(dataset.step(7, 19, 10), rows[190..]);
    assert_ne!(dataset.step(8, 0, 200), rows);
}

#[test]
fn each_pass_takes_every_row_once() {
    let dir = Dir::with_tokenizer(None);
    let lines: String = (0..100)
        .map(|it| format!("{}\n", json!({"text": it.to_string()})))
        .collect();
    let dataset = open(
        &[&dir.write("a.jsonl", lines)],
        Some(&dir.tokenizer()),
        16,
        true,
    )
    .unwrap();
    assert_eq!(
        (dataset.rows_per_pass(), dataset.validation().len()),
        (95, 5)
    );
    let passes = [0, 1].map(|pass| dataset.step(0, pass, 95));
    assert_ne!(passes[0], passes[1]);
    for pass in passes {
        let mut all = [pass, dataset.validation()].concat();
        all.sort_by_key(|it| it.tokens().to_vec());
        all.dedup();
        assert_eq!(all.len(), 100);
    }
}

#[test]
fn jsonl_gives_the_same_rows_however_it_was_saved() {
    let dir = Dir::with_tokenizer(None);
    let read = |bytes: &[u8]| {
        open(
            &[&dir.write("a.jsonl", bytes)],
            Some(&dir.tokenizer()),
            32,
            true,
        )
        .unwrap()
    };
    let clean = read(
        "{\"text\": \"a\\nb\u{2028}\"}\n{\"prompt\": \"é\", \"completion\": \"d\"}".as_bytes(),
    );
    assert_eq!(clean.summary().examples, 2);
    let loose = "\n{\"text\": \"a\\nb\u{2028}\", \"id\": 1} \n \n\u{feff}{\"prompt\": \"é\", \"completion\": \"d\"}\n\n";
    for bytes in as_people_save(loose) {
        assert_eq!(read(&bytes).fingerprint(), clean.fingerprint());
    }
}

#[test]
fn a_bad_line_is_named() {
    let dir = Dir::with_tokenizer(None);
    let (good, tokenizer) = ("{\"text\": \"the cat\"}\n", dir.tokenizer());
    dir.write("data/train.jsonl", good);
    for (line, cause) in [
        (r#"{"text": "the c"#, "cut off"),
        (r#"{'text': 'a'}"#, "not valid JSON"),
        (r#"[{"text": "a"}]"#, "JSON array"),
        (r#"{"text": "é"} ,"#, "no comma after a row"),
        (r#"{"text": "a",}"#, "trailing comma"),
        ("{\"text\": \"a\"}\r{}", "one object on each line"),
        (r#"{"input": "a"}"#, "has [\"input\"]"),
        (r#"{"text": 1}"#, "text"),
        (r#"{"prompt": "a"}"#, "completion is missing"),
        (
            r#"{"messages": [{"role": "user", "content": "a"}]}"#,
            "no assistant turn",
        ),
        (
            r#"{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": null}]}"#,
            "messages[1]: has no content",
        ),
        (
            r#"{"messages": [{"role": "robot", "content": "a"}]}"#,
            "robot",
        ),
        (
            r#"{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}"#,
            "no chat template",
        ),
        (&"{\"a\":".repeat(1000), "recursion limit"),
    ] {
        dir.write("data/valid.jsonl", format!("{good}\n{line}\n{good}"));
        assert_refused(
            open(&[&dir.join("data")], Some(&tokenizer), 32, true),
            &["valid.jsonl:3: ", cause],
        );
    }
    let late = dir.write("late.jsonl", good.repeat(10_000) + "{");
    assert_refused(
        open(&[&late], Some(&tokenizer), 32, true),
        &["late.jsonl:10001: "],
    );
}

#[test]
fn rows_that_are_too_long_are_counted_up_to_a_twentieth() {
    let dir = Dir::with_tokenizer(None);
    let row = |length: usize| {
        format!(
            "{}\n",
            json!({"prompt": "#".repeat(length), "completion": "1"})
        )
    };
    let read = |short: usize| {
        open(
            &[&dir.write("a.jsonl", row(40) + &row(3).repeat(short))],
            Some(&dir.tokenizer()),
            32,
            true,
        )
    };
    assert_eq!(read(19).unwrap().summary().skipped_examples, 1);
    assert_refused(
        read(18),
        &["1 of 19 rows do not fit --seq 32", "--seq 41 keeps all"],
    );
    assert_refused(read(0), &["1 of 1 rows"]);
}

#[test]
fn a_folder_gives_its_text_and_nothing_else() {
    let (dir, tokenizer) = (Dir::new(), Dir::with_tokenizer(None).tokenizer());
    for name in [
        ".hidden",
        "test.txt",
        "ignored.txt",
        "run/metrics.jsonl",
        "run/notes.txt",
    ] {
        dir.write(name, "no");
    }
    dir.write(".gitignore", "ignored.txt");
    dir.write("image.png", b"\x89PNG\0");
    dir.write("a.md", "first");
    dir.write("b/c.rs", "second");
    assert_eq!(
        tokens(&[dir.path()], &tokenizer).unwrap(),
        tokenizer.encode("first<|endoftext|>second").unwrap()
    );
}

#[test]
fn a_folder_never_drops_text_for_its_encoding() {
    let tokenizer = Dir::with_tokenizer(None).tokenizer();
    for (name, bytes, cause) in [
        ("b.md", &b"caf\xe9 au lait\r\n"[..], "Latin-1"),
        ("b.txt", b"c\0a\0t\0", "no byte-order mark"),
    ] {
        let dir = Dir::new();
        dir.write("a.txt", PROSE);
        dir.write(name, bytes);
        assert_refused(tokens(&[dir.path()], &tokenizer), &[name, cause]);
    }
}

#[test]
fn a_folder_with_splits_validates_on_its_own() {
    let (dir, tokenizer) = (Dir::new(), Dir::with_tokenizer(None).tokenizer());
    dir.write("LICENSE", PROSE);
    for name in ["train", "valid", "test"] {
        dir.write(&format!("{name}.jsonl"), json!({"text": name}).to_string());
    }
    let dataset = open(&[dir.path()], Some(&tokenizer), 32, true).unwrap();
    let texts = |rows: Vec<Row>| {
        rows.iter()
            .map(|it| tokenizer.decode(it.tokens()))
            .collect::<Vec<_>>()
    };
    assert_eq!(texts(dataset.in_order().collect()), ["train"]);
    assert_eq!(texts(dataset.validation()), ["valid"]);
}

#[test]
fn packing_keeps_rows_apart_and_weighs_every_target_alike() {
    let mut rng = fastrand::Rng::with_seed(4);
    // A token is its row's number and its place in the row.
    let row = |number: u32| {
        let length = rng.u32(2..33);
        let trained = rng.usize(1..length as usize)..length as usize;
        Row::new(
            (0..length).map(|at| number * 100 + at).collect(),
            Some(trained),
        )
    };
    let rows: Vec<Row> = (1..200).map(row).collect();
    let targets: usize = rows.iter().map(Row::targets).sum();
    for lines in [1, 3] {
        let batches = pack(
            &rows,
            Packing {
                lines,
                seq: 64,
                round_to: 8,
            },
        );
        let mut trained = 0;
        for batch in &batches {
            for at in (0..batch.tokens.len()).filter(|&at| batch.tokens[at] > 0) {
                let (number, place) = (batch.tokens[at] / 100, batch.tokens[at] % 100);
                assert_eq!(
                    (batch.positions[at], batch.targets[at]),
                    (place, batch.tokens[at] + 1)
                );
                assert!(
                    at % batch.seq == 0
                        || (batch.segments[at] == batch.segments[at - 1]) == (place > 0)
                );
                let is_trained =
                    rows[number as usize - 1].trained()[0].contains(&(place as usize + 1));
                assert_eq!(batch.weights[at], f32::from(is_trained) / targets as f32);
            }
            trained += batch.weights.iter().filter(|&&it| it > 0.0).count();
        }
        assert_eq!(trained, targets);
        let positions: usize = batches.iter().map(|it| it.tokens.len()).sum();
        assert!(positions * 9 < rows.iter().map(Row::inputs).sum::<usize>() * 10);
    }
}
