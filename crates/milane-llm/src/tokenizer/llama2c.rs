//! llama2.c's `tokenizer.bin`: SentencePiece's pieces with their scores.
//!
//! An i32 (the longest piece), then for each piece an f32 score, an i32 length and its bytes, with
//! a space for `▁`. Ids 0 to 2 are `<unk>`, `<s>` and `</s>`, and 3 to 258 are the bytes.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use super::{Tokenizer, byte_level, special_tokens_json};
use crate::error::{Error, Result};
use crate::files;

const SPECIAL: [&str; 3] = ["<unk>", "<s>", "</s>"];
const FIRST_TEXT_PIECE: usize = SPECIAL.len() + 256;
const MAX_PIECE_BYTES: usize = 256;
const MAX_PIECES: usize = 1 << 20;

/// A token's bytes and its score.
type Piece<'a> = (&'a [u8], f32);

/// Where an exported checkpoint's own tokenizer lies.
pub(crate) fn path_beside(checkpoint: &Path) -> PathBuf {
    checkpoint.with_extension("tokenizer.bin")
}

pub(super) fn read(path: &Path) -> Result<Tokenizer> {
    let file = files::map(path)?;
    let pieces = parse(&file).filter(|it| it.len() >= FIRST_TEXT_PIECE);
    let pieces = pieces.ok_or_else(|| {
        let limit = format!("{MAX_PIECES} tokens of {MAX_PIECE_BYTES} bytes");
        Error::file(
            path,
            format!("is cut off, or is not a llama2.c tokenizer within the limit of {limit}"),
        )
    })?;
    let is_ours = pieces[1].0 == byte_level::END_OF_TEXT.as_bytes();
    let tokenizer = if is_ours {
        own_tokenizer(&pieces)
    } else {
        sentencepiece(&pieces)
    };
    tokenizer.map_err(|e| Error::file(path, e))
}

fn parse(bytes: &[u8]) -> Option<Vec<Piece<'_>>> {
    let (_longest, mut rest) = bytes.split_first_chunk::<4>()?;
    let mut pieces = Vec::new();
    while !rest.is_empty() {
        let (score, after) = rest.split_first_chunk()?;
        let (length, after) = after.split_first_chunk()?;
        let (text, after) = after.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        if text.len() > MAX_PIECE_BYTES || pieces.len() == MAX_PIECES {
            return None;
        }
        pieces.push((text, f32::from_le_bytes(*score)));
        rest = after;
    }
    Some(pieces)
}

/// One of our byte-level tokenizers, exported earlier. A token's merge is the two parts that the
/// tokens before it leave of its bytes.
fn own_tokenizer(pieces: &[Piece]) -> Result<Tokenizer> {
    let mut tokens = byte_level::SPECIAL.map(String::from).to_vec();
    tokens.extend((0..=u8::MAX).map(|it| byte_level::spell(&[it])));
    let mut ranks: HashMap<[&[u8]; 2], usize> = HashMap::new();
    let mut merges = Vec::new();
    for &(piece, _) in pieces[FIRST_TEXT_PIECE..]
        .iter()
        .filter(|it| !it.0.is_empty())
    {
        let mut cuts: Vec<usize> = (0..=piece.len()).collect();
        let parts = |cuts: &[usize]| [&piece[cuts[0]..cuts[1]], &piece[cuts[1]..cuts[2]]];
        while cuts.len() > 3 {
            let known = cuts
                .windows(3)
                .enumerate()
                .filter_map(|(at, it)| Some((ranks.get(&parts(it))?, at)));
            let Some((_, at)) = known.min() else { break };
            cuts.remove(at + 1);
        }
        if cuts.len() == 3 {
            ranks.insert(parts(&cuts), merges.len());
            merges.push(parts(&cuts).map(byte_level::spell));
        }
        tokens.push(byte_level::spell(piece));
    }
    byte_level::tokenizer(tokens, merges)
}

fn sentencepiece(pieces: &[Piece]) -> Result<Tokenizer> {
    let fixed = SPECIAL
        .map(String::from)
        .into_iter()
        .chain((0..=255).map(|it| format!("<0x{it:02X}>")));
    let text = pieces[FIRST_TEXT_PIECE..]
        .iter()
        .map(|it| String::from_utf8_lossy(it.0).replace(' ', "▁"));
    let pieces: Vec<(String, f32)> = fixed
        .chain(text)
        .zip(pieces.iter().map(|it| it.1))
        .collect();
    let config = json!({
        "tokenizer_class": "PreTrainedTokenizerFast",
        "unk_token": SPECIAL[0],
        "bos_token": SPECIAL[1],
        "eos_token": SPECIAL[2],
    });
    Tokenizer::build(tokenizer_json(&pieces).to_string(), config, None)
}

/// SentencePiece joins the neighbours whose union scores best: a BPE whose merges are all the ways
/// to make each piece from two, best piece first.
fn merges(pieces: &[(String, f32)]) -> Vec<[&str; 2]> {
    let text = &pieces[FIRST_TEXT_PIECE..];
    let ids: HashMap<&str, usize> = text.iter().map(|it| it.0.as_str()).zip(0..).collect();
    let mut merges = Vec::new();
    for (piece, score) in text {
        for (at, _) in piece.char_indices().skip(1) {
            let (left, right) = piece.split_at(at);
            if ids.contains_key(left) && ids.contains_key(right) {
                merges.push((*score, [left, right]));
            }
        }
    }
    merges.sort_by(|a, b| b.0.total_cmp(&a.0));
    merges.into_iter().map(|it| it.1).collect()
}

fn tokenizer_json(pieces: &[(String, f32)]) -> Value {
    let vocab: Map<String, Value> = pieces
        .iter()
        .map(|it| it.0.clone())
        .zip((0..).map(Value::from))
        .collect();
    let bos = json!({"SpecialToken": {"id": SPECIAL[1], "type_id": 0}});
    let text = |id| json!({"Sequence": {"id": id, "type_id": 0}});
    json!({
        "version": "1.0",
        "truncation": null,
        "padding": null,
        "added_tokens": special_tokens_json(&SPECIAL),
        "normalizer": {"type": "Sequence", "normalizers": [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ]},
        "pre_tokenizer": null,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, text("A")],
            "pair": [bos, text("A"), bos, text("B")],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]},
        "model": {
            "type": "BPE",
            "unk_token": SPECIAL[0],
            "fuse_unk": true,
            "byte_fallback": true,
            "vocab": vocab,
            "merges": merges(pieces),
        },
    })
}
