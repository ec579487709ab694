//! A row as text, for a user to see what a model will learn.

use serde::Serialize;

use super::Row;
use crate::tokenizer::Tokenizer;

/// A run of a row's tokens that the loss falls on, or does not.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Passage {
    /// The tokens.
    pub ids: Vec<u32>,
    /// Their text, special tokens included.
    pub text: String,
    /// Whether the loss falls on them.
    pub trained: bool,
}

impl Row {
    /// The row, cut wherever the loss begins or ends.
    pub fn passages(&self, tokenizer: &Tokenizer) -> Vec<Passage> {
        let mut decoder = tokenizer.decoder(&[]);
        let mut passages: Vec<Passage> = Vec::new();
        for (at, &id) in self.tokens().iter().enumerate() {
            let trained = self.trained().iter().any(|it| it.contains(&at));
            let text = match tokenizer.token(id) {
                Some(special) if tokenizer.is_special(id) => special,
                _ => decoder.push(id),
            };
            match passages.last_mut() {
                Some(last) if last.trained == trained => {
                    last.ids.push(id);
                    last.text += &text;
                }
                _ => passages.push(Passage {
                    ids: vec![id],
                    text,
                    trained,
                }),
            }
        }
        passages
    }
}
