//! Byte-level BPE as GPT-2 has it, with bytes spelled as printable characters.

use serde_json::{Map, Value, json};

use super::{Tokenizer, special_tokens_json};
use crate::error::Result;

pub(super) const END_OF_TEXT: &str = "<|endoftext|>";
/// The first ids of our own tokenizers. With the bytes after them, this is the layout that
/// llama2.c assumes: it starts and stops at id 1.
pub(super) const SPECIAL: [&str; 3] = ["<|pad|>", END_OF_TEXT, "<|unused|>"];

/// The tokenizer with these tokens, which begin with [`SPECIAL`].
pub(super) fn tokenizer(tokens: Vec<String>, merges: Vec<[String; 2]>) -> Result<Tokenizer> {
    let vocab: Map<String, Value> = tokens.into_iter().zip((0..).map(Value::from)).collect();
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    let json = json!({
        "version": "1.0",
        "truncation": null,
        "padding": null,
        "added_tokens": special_tokens_json(&SPECIAL),
        "normalizer": null,
        "pre_tokenizer": byte_level,
        "post_processor": null,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    });
    let config = json!({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_TEXT, "pad_token": SPECIAL[0]});
    Tokenizer::build(json.to_string(), config, None)
}

const fn is_printable(byte: u8) -> bool {
    matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff)
}

/// A printable byte stands for itself; the others, in order, for the characters from U+0100.
const CHARACTERS: [char; 256] = {
    let mut table = ['\0'; 256];
    let (mut byte, mut next) = (0, 0x100);
    while byte < 256 {
        if is_printable(byte as u8) {
            table[byte] = byte as u8 as char;
        } else {
            table[byte] = char::from_u32(next).unwrap();
            next += 1;
        }
        byte += 1;
    }
    table
};

pub(super) fn spell(bytes: &[u8]) -> String {
    bytes
        .iter()
        .map(|&it| CHARACTERS[usize::from(it)])
        .collect()
}

pub(super) fn unspell(token: &str) -> Option<Vec<u8>> {
    let byte = |character| CHARACTERS.iter().position(|&it| it == character);
    token.chars().map(|it| Some(byte(it)? as u8)).collect()
}
