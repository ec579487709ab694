//! Turns tokens into text as they come.

use super::stop::StopStrings;
use crate::error::{Error, Result};
use crate::tokenizer::{Decoder, Tokenizer};

pub(super) struct TextStream<'a> {
    /// Without one, a token is shown as its number.
    decoder: Option<Decoder>,
    stops: StopStrings<'a>,
    text: String,
}

impl<'a> TextStream<'a> {
    pub fn new(tokenizer: Option<&Tokenizer>, prompt: &[u32], stops: &'a [String]) -> Result<Self> {
        if stops.iter().any(String::is_empty) {
            return Err(Error::invalid("a stop string is empty"));
        }
        let decoder = tokenizer.map(|it| it.decoder(prompt));
        Ok(Self {
            decoder,
            stops: StopStrings::new(stops),
            text: String::new(),
        })
    }

    /// The text that this token settles.
    pub fn push(&mut self, id: u32) -> &str {
        let piece = self
            .decoder
            .as_mut()
            .map_or_else(|| format!("{id} "), |it| it.push(id));
        let settled = self.stops.push(&piece);
        self.append(&settled)
    }

    /// The text that was still held back.
    pub fn finish(&mut self) -> &str {
        let piece = self
            .decoder
            .as_mut()
            .map(Decoder::finish)
            .unwrap_or_default();
        let rest = self.stops.push(&piece) + &self.stops.flush();
        self.append(&rest)
    }

    fn append(&mut self, piece: &str) -> &str {
        self.text.push_str(piece);
        &self.text[self.text.len() - piece.len()..]
    }

    pub fn has_stopped(&self) -> bool {
        self.stops.is_found()
    }

    pub fn into_text(self) -> String {
        self.text
    }
}
