//! Encodes a long text in pieces, with the same tokens as if it were whole.
//!
//! A piece is encoded after the end of the piece before, whose tokens are then dropped. So nothing
//! that a tokenizer does at the start of a text, such as adding a space, happens at a cut.

use super::Tokenizer;
use crate::error::Result;
use crate::text::{Piece, TextReader};

/// How much text on each side of a cut is taken to decide the tokens there.
const AROUND: usize = 256;
const TRIES: usize = 16;

impl Tokenizer {
    /// A file's text, in pieces for [`Tokenizer::encode_piece`].
    pub(crate) fn pieces(
        &self,
        reader: TextReader,
    ) -> impl Iterator<Item = Result<Piece>> + use<'_> {
        reader.pieces(AROUND, |text| self.last_cut(text))
    }

    pub(crate) fn encode_piece(&self, piece: &Piece) -> Result<Vec<u32>> {
        if piece.repeated == 0 {
            return self.encode_prompt(&piece.text);
        }
        let mut ids = self.encode(&piece.text)?;
        let repeated = self.encode(&piece.text[..piece.repeated])?.len();
        ids.drain(..repeated.min(ids.len()));
        Ok(ids)
    }

    /// A place near the end of `text` where what follows changes no token before it. The end of
    /// a word is one for most tokenizers, but not every language has spaces.
    fn last_cut(&self, text: &str) -> Result<Option<usize>> {
        let head = &text[..text.floor_char_boundary(text.len().saturating_sub(AROUND))];
        let places = || head.char_indices().rev().take(TRIES * AROUND);
        let word_ends = places().filter(|&(at, next)| {
            next.is_whitespace() && !text[..at].ends_with(char::is_whitespace)
        });
        for (at, _) in word_ends.take(TRIES).chain(places().take(TRIES)) {
            let from = text.ceil_char_boundary(at.saturating_sub(AROUND));
            let around = self.encode(&text[from..text.floor_char_boundary(at + AROUND)])?;
            if around.starts_with(&self.encode(&text[from..at])?) {
                return Ok(Some(at));
            }
        }
        Ok(None)
    }
}
