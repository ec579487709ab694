//! Learning a tokenizer, and decoding as tokens arrive.

use std::collections::BTreeMap;

use milane_llm::Tokenizer;
use serde_json::json;

use crate::fixtures::{Dir, PROSE, assert_refused};

#[test]
fn a_learned_tokenizer_spells_any_text_and_survives_saving() {
    let tokenizer = Tokenizer::train(&[&PROSE.repeat(2)], 300).unwrap();
    assert!(tokenizer.encode(PROSE).unwrap().len() < PROSE.len() / 2);
    let dir = Dir::new();
    tokenizer.save(dir.path()).unwrap();
    let (saved, mut rng) = (dir.tokenizer(), fastrand::Rng::with_seed(1));
    for _ in 0..100 {
        let any = |_| {
            if rng.bool() {
                rng.char('\0'..='~')
            } else {
                rng.char(..)
            }
        };
        let text: String = (0..40).map(any).collect();
        let ids = tokenizer.encode(&text).unwrap();
        assert_eq!(tokenizer.decode(&ids), text);
        assert_eq!(saved.encode(&text).unwrap(), ids);
    }
    assert!(Tokenizer::train(&[PROSE], 256).unwrap().len() <= 256);
    assert_refused(
        Tokenizer::train(&[PROSE], 100),
        &["vocabulary of 100 is too small"],
    );
}

/// Counts every pair again for every merge. Ties go to the lowest ids.
#[test]
fn merges_are_those_of_the_plain_algorithm() {
    let mut rng = fastrand::Rng::with_seed(2);
    let word = |_| (0..rng.usize(1..9)).map(|_| rng.char('a'..='d')).collect();
    let texts: Vec<String> = (0..400).map(word).collect();
    let tokenizer =
        Tokenizer::train(&texts.iter().map(String::as_str).collect::<Vec<_>>(), 300).unwrap();
    let letters = |word: &String| {
        word.chars()
            .map(|it| tokenizer.id(&it.to_string()).unwrap())
            .collect()
    };
    let mut words: Vec<Vec<u32>> = texts.iter().map(letters).collect();
    for id in 259..300 {
        let mut counts = BTreeMap::new();
        for pair in words.iter().flat_map(|it| it.windows(2)) {
            *counts.entry([pair[0], pair[1]]).or_insert(0) += 1;
        }
        let (pair, _) = counts.into_iter().rev().max_by_key(|it| it.1).unwrap();
        assert_eq!(tokenizer.decode(&[id]), tokenizer.decode(&pair));
        for word in &mut words {
            while let Some(at) = word.windows(2).position(|it| it == pair) {
                word.splice(at..at + 2, [id]);
            }
        }
    }
}

#[test]
fn streamed_pieces_are_whole_characters_and_join_to_the_text() {
    let tokenizer = Tokenizer::train(&[], 259).unwrap();
    let ids = tokenizer.encode("é私🙂e\u{301}").unwrap();
    let mut decoder = tokenizer.decoder(&[]);
    let pieces: Vec<String> = ids.iter().map(|&id| decoder.push(id)).collect();
    assert_eq!(
        pieces,
        ["", "é", "", "", "私", "", "", "", "🙂", "e", "", "\u{301}"]
    );
    assert_eq!(tokenizer.decode(&ids[..7]), "é私\u{fffd}");

    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..200 {
        let bytes: Vec<u8> = (0..12).map(|_| rng.u8(0x70..)).collect();
        let ids: Vec<u32> = bytes.iter().map(|&it| u32::from(it) + 3).collect();
        assert_eq!(tokenizer.decode(&ids), String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn an_id_that_the_tokenizer_lacks_decodes_to_nothing() {
    let tokenizer = Tokenizer::train(&[PROSE], 250).unwrap();
    let mut ids = tokenizer.encode("the cat").unwrap();
    ids.insert(1, 253);
    assert_eq!(tokenizer.decode(&ids), "the cat");
}

#[test]
fn a_tokenizer_that_would_take_all_memory_is_refused() {
    let step = json!({"type": "Replace", "pattern": {"String": "a"}, "content": "aa"});
    for (place, value, cause) in [
        ("/model/vocab/a", json!(u32::MAX - 1), "id 4294967294"),
        ("/added_tokens/0/id", json!(1 << 24), "id 16777216"),
        (
            "/normalizer",
            json!({"type": "Sequence", "normalizers": vec![&step; 99]}),
            "256 times",
        ),
        (
            "/decoder",
            json!({"type": "Sequence", "decoders": vec![&step; 99]}),
            "256 times",
        ),
    ] {
        let dir = Dir::with_tokenizer(None);
        dir.edit("tokenizer.json", |it| {
            *it.pointer_mut(place).unwrap() = value
        });
        assert_refused(Tokenizer::open(dir.name()), &["tokenizer.json", cause]);
    }
}
