//! Data as a run would read it, for a user to see what a model will learn.

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;

use super::{Corpus, DataOptions, Dataset, Row, Summary};
use crate::chat::ChatOptions;
use crate::config::Config;
use crate::error::Result;
use crate::loading;
use crate::source::Source;
use crate::tokenizer::Tokenizer;
use crate::train::default_seq;

/// What to look at. The fields mean what they do in training.
#[derive(Clone, Debug, Default)]
pub struct InspectOptions {
    /// Text, JSONL or token files, or folders.
    pub data: Vec<PathBuf>,
    /// The model; it may be left out if a tokenizer is given.
    pub model: Option<String>,
    /// A tokenizer in place of the model's.
    pub tokenizer: Option<String>,
    /// Tokens in a window of text, or in the longest row.
    pub seq: Option<usize>,
    /// How chats are rendered.
    pub chat: ChatOptions,
    /// How many rows to show.
    pub rows: usize,
}

/// Counts of the data, and its first training rows. It displays with the trained text in `⟦ ⟧`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// What was read.
    #[serde(flatten)]
    pub summary: Summary,
    /// Each row, cut wherever the loss begins or ends.
    pub rows: Vec<Vec<Passage>>,
}

/// A run of a row's tokens that the loss falls on, or does not.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Passage {
    /// The tokens.
    pub ids: Vec<u32>,
    /// Their text, special tokens included; with no tokenizer, their numbers.
    pub text: String,
    /// Whether the loss falls on them.
    pub trained: bool,
}

/// Reads and checks all of the data.
pub fn inspect(options: &InspectOptions) -> Result<Inspection> {
    let corpus = Corpus::read(&options.data)?;
    let named = options.tokenizer.as_deref();
    let mut source = Source::open(options.model.as_deref().unwrap_or(Config::PRESETS[0]), None)?;
    if options.model.is_none() && named.is_some() {
        (source.config.vocab, source.config.context) = (u32::MAX as usize, usize::MAX);
    }
    let tokenizer = loading::tokenizer_for_data(&source, named, &corpus)?;
    let settings = DataOptions {
        seq: options.seq.unwrap_or(default_seq(&corpus, &source.config)),
        vocab: source.config.vocab,
        chat: options.chat.clone().or(&source.chat),
        hold_out: true,
    };
    let dataset = Dataset::new(corpus, tokenizer.as_ref(), &settings)?;
    let rows = dataset.in_order().take(options.rows);
    Ok(Inspection {
        rows: rows.map(|it| passages(&it, tokenizer.as_ref())).collect(),
        summary: dataset.summary().clone(),
    })
}

fn passages(row: &Row, tokenizer: Option<&Tokenizer>) -> Vec<Passage> {
    let mut reader = tokenizer.map(|it| (it, it.decoder(&[])));
    let mut passages: Vec<Passage> = Vec::new();
    for (at, &id) in row.tokens().iter().enumerate() {
        let trained = row.trained().iter().any(|it| it.contains(&at));
        let text = match &mut reader {
            Some((it, _)) if it.is_special(id) => it.token(id).unwrap_or_default(),
            Some((_, decoder)) => decoder.push(id),
            None => format!("{id} "),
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

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.summary)?;
        for (number, row) in (1..).zip(&self.rows) {
            let tokens: usize = row.iter().map(|it| it.ids.len()).sum();
            write!(
                f,
                "\n\nrow {number}: {tokens} tokens, with the loss on ⟦these⟧\n"
            )?;
            for Passage { text, trained, .. } in row {
                if *trained {
                    write!(f, "⟦{text}⟧")?
                } else {
                    f.write_str(text)?
                }
            }
        }
        Ok(())
    }
}
