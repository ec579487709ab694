//! A BPE tokenizer taken apart, for formats that list its tokens.

use std::collections::HashMap;

use serde_json::Value;

use crate::error::{Error, Result};
use crate::tokenizer::{Tokenizer, fallback_byte};

/// The score of a token that no merge makes.
const UNMERGED: f32 = -1e9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Normal,
    Unknown,
    Special,
    /// Matched whole like a special token, but printed.
    Added,
    /// A row of the embedding that the tokenizer has no token for.
    Unused,
    /// SentencePiece's `<0xNN>`.
    Byte,
}

pub(super) struct Token {
    pub text: String,
    pub kind: Kind,
    /// Higher for a token that an earlier merge makes, as SentencePiece ranks them.
    pub score: f32,
}

pub(super) struct Vocabulary {
    /// One for each row of the embedding.
    pub tokens: Vec<Token>,
    pub merges: Vec<[String; 2]>,
    /// Whether it is SentencePiece's kind, with `▁` for a space, and not byte-level.
    pub sentencepiece: bool,
    /// `tokenizer.json`'s steps that split a text into words.
    pub splitters: Vec<Value>,
}

impl Vocabulary {
    pub fn new(tokenizer: &Tokenizer, rows: usize) -> Result<Self> {
        let json: Value = serde_json::from_str(tokenizer.json()).map_err(Error::invalid)?;
        let model = &json["model"];
        let merges = model["merges"]
            .as_array()
            .ok_or_else(|| Error::invalid("only a BPE tokenizer can be exported to this format"))?;
        let merges: Vec<[String; 2]> = merges.iter().filter_map(merge).collect();
        let ranks: HashMap<String, usize> = merges
            .iter()
            .enumerate()
            .rev()
            .map(|(rank, it)| (it.concat(), rank))
            .collect();
        let added = json["added_tokens"].as_array().into_iter().flatten();
        let added: Vec<u64> = added.filter_map(|it| it["id"].as_u64()).collect();
        let sentencepiece = model["byte_fallback"] == true;
        let token = |id: u32| {
            let text = tokenizer.token(id);
            let kind = match &text {
                None => Kind::Unused,
                Some(text) if sentencepiece && model["unk_token"] == **text => Kind::Unknown,
                Some(_) if tokenizer.is_special(id) => Kind::Special,
                Some(_) if added.contains(&id.into()) => Kind::Added,
                Some(text) if sentencepiece && fallback_byte(text).is_some() => Kind::Byte,
                Some(_) => Kind::Normal,
            };
            let text = text.unwrap_or_else(|| format!("[PAD{id}]"));
            let score = ranks.get(&text).map_or(UNMERGED, |&rank| -(rank as f32));
            Token { text, kind, score }
        };
        let splitters = match &json["pre_tokenizer"] {
            Value::Null => Vec::new(),
            one => one["pretokenizers"]
                .as_array()
                .cloned()
                .unwrap_or_else(|| vec![one.clone()]),
        };
        Ok(Self {
            tokens: (0..rows as u32).map(token).collect(),
            merges,
            sentencepiece,
            splitters,
        })
    }
}

/// A merge is a pair, or in older files its two parts with a space between.
fn merge(value: &Value) -> Option<[String; 2]> {
    let (left, right) = match value.as_str() {
        Some(text) if text.starts_with("#version") => return None,
        Some(text) => text.split_once(' ')?,
        None => (value[0].as_str()?, value[1].as_str()?),
    };
    Some([left.to_owned(), right.to_owned()])
}
