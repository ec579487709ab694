//! What was read, for the user to see before training.

use std::fmt;

use indicatif::HumanCount;
use serde::Serialize;

/// Counts of the data. It displays as a line or a few.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// Files read.
    pub files: usize,
    /// Files of a folder that are not data.
    pub skipped_files: usize,
    /// JSONL lines read.
    pub examples: usize,
    /// Conversations that lost their later answers to the limit on length.
    pub cut_examples: usize,
    /// Examples of which not even one answer fits.
    pub skipped_examples: usize,
    /// Tokens to train on.
    pub tokens: usize,
    /// Those of them that the loss falls on.
    pub target_tokens: usize,
    /// Tokens that validation's loss falls on.
    pub validation_tokens: usize,
    /// How the first token file begins, decoded, so that a wrong tokenizer shows.
    pub preview: Option<String>,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = |number: usize| HumanCount(number as u64);
        let plural = |number: usize| if number == 1 { "" } else { "s" };
        write!(f, "{} file{}", count(self.files), plural(self.files))?;
        if self.skipped_files > 0 {
            write!(f, " ({} more skipped)", count(self.skipped_files))?;
        }
        if self.examples > 0 {
            write!(f, ", {} row{}", count(self.examples), plural(self.examples))?;
        }
        if self.cut_examples + self.skipped_examples > 0 {
            let (cut, skipped) = (count(self.cut_examples), count(self.skipped_examples));
            write!(f, " (too long: {cut} cut, {skipped} skipped)")?;
        }
        write!(f, ", {} tokens", count(self.tokens))?;
        if self.examples > 0 && self.target_tokens < self.tokens {
            write!(f, " (loss on {})", count(self.target_tokens))?;
        }
        if self.validation_tokens > 0 {
            write!(f, ", {} more for validation", count(self.validation_tokens))?;
        }
        match &self.preview {
            Some(text) => write!(f, "; the token file begins {text:?}"),
            None => Ok(()),
        }
    }
}
