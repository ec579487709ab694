//! Tokenizes documents into one split of the data.

use std::path::Path;

use super::corpus::{Content, Document};
use super::example::{Encoder, Example};
use super::row::{Fit, Row};
use super::stream::{Part, Stream};
use crate::error::{Error, Result};
use crate::parallel;

/// Running text and examples.
#[derive(Debug, Default)]
pub(super) struct Split {
    pub stream: Stream,
    /// The rows of each example that fits.
    pub examples: Vec<Vec<Row>>,
    pub cut: usize,
    /// The `seq` that each skipped example would need.
    pub too_long: Vec<usize>,
}

impl Split {
    pub fn encode(
        documents: Vec<Document>,
        encoder: Option<&Encoder>,
        vocab: usize,
    ) -> Result<Self> {
        let needed = |path: &Path| {
            encoder.ok_or_else(|| Error::file(path, "text needs a tokenizer; pass --tokenizer"))
        };
        let texts = parallel::map(&documents, |Document { path, content, .. }| match content {
            Content::Text(text) if !text.is_empty() => {
                let encoded = needed(path)?.tokenizer.encode_prompt(text);
                encoded
                    .and_then(|ids| check_ids(&ids, vocab).map(|()| ids))
                    .map_err(|e| Error::file(path, e))
            }
            _ => Ok(Vec::new()),
        })?;
        let mut split = Self::default();
        let end = encoder
            .and_then(|it| it.tokenizer.eos())
            .filter(|&id| (id as usize) < vocab);
        for (Document { path, content, .. }, ids) in documents.into_iter().zip(texts) {
            match content {
                Content::Text(_) => split.add_text(ids, end),
                Content::Examples(examples) => {
                    split.add_examples(&path, &examples, needed(&path)?, vocab)?
                }
                Content::Tokens(file) => {
                    file.check(vocab)?;
                    split.stream.push(Part::Mapped(file));
                }
            }
        }
        Ok(split)
    }

    /// The end token comes between files, so that one file has exactly the tokenizer's ids.
    fn add_text(&mut self, ids: Vec<u32>, end: Option<u32>) {
        let len = self.stream.len();
        if let Some(end) = end
            && len > 0
            && !ids.is_empty()
            && self.stream.read(len - 1..len) != [end]
        {
            self.stream.push(Part::Encoded(vec![end]));
        }
        self.stream.push(Part::Encoded(ids));
    }

    fn add_examples(
        &mut self,
        path: &Path,
        examples: &[(usize, Example)],
        encoder: &Encoder,
        vocab: usize,
    ) -> Result<()> {
        let fits = parallel::map(examples, |(line, example)| {
            encoder
                .encode(example)
                .map_err(|e| Error::line(path, *line, e))
        })?;
        for (fit, (line, _)) in fits.into_iter().zip(examples) {
            match fit {
                Fit::TooLong { needs } => self.too_long.push(needs),
                Fit::Cut(_) => self.cut += 1,
                Fit::Whole(_) | Fit::Split(_) => {}
            }
            let mut rows = fit.into_rows();
            rows.retain(|it| it.targets() > 0);
            rows.iter()
                .try_for_each(|it| check_ids(it.tokens(), vocab))
                .map_err(|e| Error::line(path, *line, e))?;
            self.examples.extend((!rows.is_empty()).then_some(rows));
        }
        Ok(())
    }

    /// Refuses to lose over 5% of the examples, and names the length that would not.
    pub fn check_losses(&self, seq: usize) -> Result<()> {
        let (lost, all) = (
            self.too_long.len(),
            self.examples.len() + self.too_long.len(),
        );
        let allowed = all / 20;
        if lost <= allowed {
            return Ok(());
        }
        let mut needs = self.too_long.clone();
        needs.sort_unstable();
        let (enough, longest) = (needs[lost - allowed - 1], needs[lost - 1]);
        let most = if enough < longest {
            format!("--seq {enough} keeps 95% of them, and ")
        } else {
            String::new()
        };
        Err(Error::Invalid(format!(
            "{lost} of {all} rows do not fit --seq {seq}; {most}--seq {longest} keeps all"
        )))
    }
}

fn check_ids(ids: &[u32], vocab: usize) -> Result<()> {
    match ids.iter().max().filter(|&&id| id as usize >= vocab) {
        Some(id) => Err(Error::Invalid(format!(
            "the tokenizer gives id {id}, outside the model's vocabulary of {vocab}"
        ))),
        None => Ok(()),
    }
}
