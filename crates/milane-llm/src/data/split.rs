//! Tokenizes files into one split of the data.

use super::corpus::{examples, pieces};
use super::discover::{Found, Kind};
use super::example::Encoder;
use super::row::{Fit, Row};
use super::stream::{Stream, TokenFile, TokenWriter};
use crate::error::{Error, Result};
use crate::parallel;
use crate::text::Piece;
use crate::tokenizer::Tokenizer;

const PREVIEW_TOKENS: usize = 24;

/// Running text and examples.
#[derive(Debug, Default)]
pub(super) struct Split {
    pub stream: Stream,
    /// The rows of each example that fits.
    pub examples: Vec<Vec<Row>>,
    pub cut: usize,
    /// The `seq` that each skipped example would need.
    pub too_long: Vec<usize>,
    /// How the first token file begins.
    pub preview: Vec<u32>,
}

impl Split {
    pub fn encode(files: &[Found], encoder: Option<&Encoder>, vocab: usize) -> Result<Self> {
        let mut split = Self::default();
        let of = |kind| files.iter().filter(move |it| it.kind == kind);
        if let Some(file) = files.iter().find(|it| it.kind != Kind::Tokens) {
            let missing = || Error::file(&file.path, "text needs a tokenizer; pass --tokenizer");
            let encoder = encoder.ok_or_else(missing)?;
            split.add_examples(of(Kind::Examples), encoder, vocab)?;
            if of(Kind::Text).next().is_some() {
                split
                    .stream
                    .push(encode_text(of(Kind::Text), encoder.tokenizer, vocab)?);
            }
        }
        for found in of(Kind::Tokens) {
            let file = TokenFile::open(&found.path, vocab)?;
            if split.preview.is_empty() {
                file.read(0..file.len().min(PREVIEW_TOKENS), &mut split.preview);
            }
            split.stream.push(file);
        }
        Ok(split)
    }

    fn add_examples<'a>(
        &mut self,
        files: impl Iterator<Item = &'a Found> + Send,
        encoder: &Encoder,
        vocab: usize,
    ) -> Result<()> {
        let encode = |(file, piece): (&Found, Piece)| {
            let mut fits = Vec::new();
            for example in examples(&file.path, &piece) {
                let (line, example) = example?;
                let at_line = |cause| Error::line(&file.path, line, cause);
                let fit = encoder.encode(&example).map_err(at_line)?;
                let mut rows = fit.rows().iter();
                rows.try_for_each(|it| check_ids(it.tokens(), vocab))
                    .map_err(at_line)?;
                fits.push(fit);
            }
            Ok(fits)
        };
        parallel::for_each(pieces(files, |_, reader| reader.lines()), encode, |fits| {
            fits.into_iter().for_each(|it| self.add_example(it));
            Ok(())
        })
    }

    fn add_example(&mut self, fit: Fit) {
        match fit {
            Fit::TooLong { needs } => self.too_long.push(needs),
            Fit::Cut(_) => self.cut += 1,
            Fit::Whole(_) | Fit::Split(_) => {}
        }
        let rows: Vec<Row> = fit
            .rows()
            .iter()
            .filter(|it| it.targets() > 0)
            .cloned()
            .collect();
        self.examples.extend((!rows.is_empty()).then_some(rows));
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

/// The end token comes between files, so that one file has exactly the tokenizer's ids.
fn encode_text<'a>(
    files: impl Iterator<Item = &'a Found> + Send,
    tokenizer: &Tokenizer,
    vocab: usize,
) -> Result<TokenFile> {
    let encode = |(file, piece): (&Found, Piece)| {
        let in_file = |cause| Error::file(&file.path, cause);
        let ids = tokenizer.encode_piece(&piece).map_err(in_file)?;
        check_ids(&ids, vocab).map_err(in_file)?;
        Ok((piece.repeated == 0, ids))
    };
    let end = tokenizer.eos().filter(|&id| (id as usize) < vocab);
    let (mut writer, mut last) = (TokenWriter::new(vocab)?, end);
    let pieces = pieces(files, |_, reader| tokenizer.pieces(reader));
    parallel::for_each(pieces, encode, |(begins_file, ids)| {
        if begins_file && last != end {
            writer.write(end.as_slice())?;
        }
        last = ids.last().copied();
        writer.write(&ids)
    })?;
    writer.finish()
}

fn check_ids(ids: &[u32], vocab: usize) -> Result<()> {
    match ids.iter().max().filter(|&&id| id as usize >= vocab) {
        Some(id) => Err(Error::Invalid(format!(
            "the tokenizer gives id {id}, outside the model's vocabulary of {vocab}"
        ))),
        None => Ok(()),
    }
}
